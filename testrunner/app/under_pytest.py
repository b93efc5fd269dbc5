"""Running a marked case on real ranks for a plain pytest session, and reporting it there as one case."""

import os
from functools import cached_property
from pathlib import Path
from typing import cast

import pytest
from msgspec.structs import replace

from testrunner import system
from testrunner.errors import RunnerError
from testrunner.execution import questions, single_task
from testrunner.execution.host import Host
from testrunner.execution.local_executor import LocalExecutor
from testrunner.execution.recipes import Invocation
from testrunner.execution.relay import verdict_of
from testrunner.execution.servers.hints import PreloadHints
from testrunner.execution.tasks import Slot
from testrunner.model import Job, Settings
from testrunner.planning.admission import Admission
from testrunner.project.source_index import SourceIndex
from testrunner.protocol.case_ids import module_of
from testrunner.protocol.journal import Backend, Outcome
from testrunner.record import CaseResult
from testrunner.worker.compat import pytest_fixtures
from testrunner.worker.plugin import made_up_reports, marker
from testrunner.worker.plugin.users_pytest import without_session_options


class RankedCases:
    """Runs `distributed` cases on ranks, with the session's own arguments and without rules or history."""

    def __init__(self, session: pytest.Session) -> None:
        config = session.config
        self._session, self._root = session, config.rootpath
        cwd = os.path.relpath(config.invocation_params.dir, self._root)
        self._settings = Settings(cwd="" if cwd == "." else cwd)
        files = {target: module_of(target) for target in config.args}  # each job selects its own case
        given = [files.get(arg, arg) for arg in config.invocation_params.args]
        rootdir = [f"--rootdir={self._root}"] if self._settings.cwd else []
        self._invocation = Invocation(
            self._settings,
            passthrough=(*rootdir, *without_session_options(given)),
            no_capture=config.getoption("capture") == "no",
        )
        self._host = Host(self._root, system.usable_cores())
        self._host.warm_up(self._invocation)
        config.add_cleanup(self._host.close)

    @cached_property
    def _executor(self) -> LocalExecutor:
        cache = self._host.scratch.path
        hints = PreloadHints(self._root, SourceIndex(self._root, cache), cache)
        executor = LocalExecutor(
            self._host, self._invocation, questions.survey(self._host, self._invocation), hints
        )
        executor.prepare([self._job(each) for each in self._session.items if marker.ranks_wanted(each)])
        return executor

    def run(self, item: pytest.Item, nextitem: pytest.Item | None) -> None:
        hook = item.ihook
        hook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        try:
            result = self._result(item)
        except (RunnerError, pytest.fail.Exception) as error:  # the second is how pytest-timeout ends a case
            result = CaseResult(item.nodeid, Outcome.ERRORED, reason=str(error))
        for report in made_up_reports.for_case(verdict_of(result), item.nodeid, item.location, item.keywords):
            hook.pytest_runtest_logreport(report=report)
        # Tear down the class, module and session fixtures of earlier cases that the next case does not need.
        teardown = pytest.CallInfo.from_call(
            lambda: pytest_fixtures.tear_down(item, nextitem), "teardown", KeyboardInterrupt
        )
        hook.pytest_runtest_logreport(report=pytest.TestReport.from_item_and_call(item, teardown))
        hook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)

    def _result(self, item: pytest.Item) -> CaseResult:
        job, executor = self._job(item), self._executor
        settings, refusal = Admission((), (), lambda: executor.hardware).admit(job.settings)
        if refusal:
            return refusal
        slot = Slot("", (0,), executor.hardware.gpus[: settings.devices])
        results = single_task.run(executor, job, slot, purpose="ranked", settings=settings, marked=True).cases
        lost = CaseResult(
            item.nodeid, Outcome.ERRORED, reason="its ranks did not collect it. Is its id stable?"
        )
        return min(results, key=lambda result: result.outcome.is_green, default=lost)

    def _job(self, item: pytest.Item) -> Job:
        backend, world_size = cast(tuple[Backend, int], marker.ranks_wanted(item))
        module = Path(os.path.relpath(item.path, self._root)).as_posix()
        settings = replace(self._settings, launch="ranks", backend=backend, world_size=world_size)
        return Job(module, settings=settings, select=(f"{module}::{item.nodeid.partition('::')[2]}",))
