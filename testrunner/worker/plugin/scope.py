"""The pytest plugin that narrows a collection to a job's modules.

Naming a file on pytest's command line would change how it is collected: ignore rules and name patterns
stop applying. So pytest walks from the same starting points as ever, and everything else is hidden from it.
"""

import os
import sys
from collections.abc import Generator, Sequence
from pathlib import Path

import pytest

from testrunner.protocol.case_ids import module_of
from testrunner.protocol.clipping import first_line
from testrunner.protocol.journal import Outcome, Problem, ProcessResult
from testrunner.protocol.requests import as_argument
from testrunner.worker.compat import pytest_shortcuts
from testrunner.worker.job_process import JobProcess


class Scope:
    def __init__(self, job: JobProcess, config: pytest.Config) -> None:
        order = job.order
        self._job = job
        self._modules = {os.path.normpath(os.path.join(job.root, module)) for module in order.modules}
        self._visible = {str(path) for end in map(Path, self._modules) for path in (end, *end.parents)}
        self._unseen = set(self._modules)
        wanted = [t for t in order.targets if module_of(t) in self._visible or not os.path.isabs(t)]
        config.args = [as_argument(target, str(config.invocation_params.dir)) for target in wanted]
        # Plugins read what was asked for from here. syrupy would find the other modules' snapshots unused.
        config.option.file_or_dir = sorted(self._modules)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        with pytest_shortcuts.listing_only(self._visible):
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_ignore_collect(self, collection_path: Path) -> bool | None:
        return None if str(collection_path) in self._visible else True

    @pytest.hookimpl(wrapper=True)
    def pytest_collect_file(self, file_path: Path) -> Generator[None, Sequence[object], Sequence[object]]:
        collectors = yield
        if collectors:
            self._unseen.discard(str(file_path))
        return collectors if str(file_path) in self._modules else []

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._unseen.clear()  # the report explains it

    def pytest_collection_finish(self) -> None:
        is_interrupted = isinstance(sys.exception(), KeyboardInterrupt)  # pytest calls this hook even then
        for path in () if is_interrupted else sorted(self._unseen):
            module = Path(os.path.relpath(path, self._job.root)).as_posix()
            reason = "pytest listed it, but did not collect it in the job's own process"
            if detail := self._job.order.survey_errors.get(module, ""):
                cause = first_line(detail.rpartition("\nE ")[2])
                reason = f"pytest cannot collect it along with the other folders: {cause}"
            self._job.journal.write(Problem(ProcessResult(module, Outcome.ERRORED, reason, detail)))
