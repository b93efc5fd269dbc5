"""The pytest plugin that makes a session the run's controller: it runs no case, and replays those of all jobs.

Plugins take it for xdist's controller, and each slot for one of its workers.
"""

import os
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import pytest

from testrunner import system
from testrunner.protocol import controller_inbox
from testrunner.protocol.clipping import clip
from testrunner.protocol.controller_inbox import (
    AttemptOver,
    CaseOver,
    Expecting,
    Listed,
    Message,
    RunOver,
    WorkerWanted,
    usual_input,
)
from testrunner.protocol.journal import Journal, Outcome, Stopped, WorkerReady
from testrunner.protocol.requests import Files
from testrunner.worker.compat import other_plugins
from testrunner.worker.plugin import forwarding, made_up_reports, xdist_roles
from testrunner.worker.plugin.nodes import Node, Spec

_A_PASS = pytest.TestReport("", ("", None, ""), {}, "passed", None, "call")
_LONGEST_PAUSE = 0.005
_MOST_WARNINGS = 1000  # different ones in the record


class ControllerPlugin:
    def __init__(self, config: pytest.Config, root: str, files: Files, slots: int = 0) -> None:
        """Register it as "dsession", the name by which plugins know xdist's controller."""
        self.is_runner_alive: Callable[[], bool] = lambda: True
        self.is_users_pytest = False  # its output and exit status are what the user gets
        self.ending: forwarding.JobEnd | None = None  # of the first job that would have ended a plain session
        self._config, self._root, self._files = config, root, files
        self._slots = slots or xdist_roles.asked_for(config).number or system.usable_cores()
        self._journal = Journal(files.journal)
        self._nodes: dict[int, Node] = {}
        self._specs: list[Spec] = []
        self._variables: dict[str, str] = {}  # those that xdist's hooks have set
        self._outputs: dict[int, list[dict[str, Any]]] = {}
        self._warnings: Counter[tuple[str, str]] = Counter()
        self._early_warnings: set[tuple[str, str]] = set()
        self._told_to_stop = False
        self.ended_green = False  # no case that it replayed has failed

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        xdist_roles.become_controller(config, self._slots)
        other_plugins.adapt_to_controller()

    @pytest.hookimpl(trylast=True)
    def pytest_sessionstart(self) -> None:
        self._specs = [Spec(slot) for slot in range(self._slots)]
        with self._noting_variables():
            self._config.hook.pytest_xdist_setupnodes(config=self._config, specs=self._specs)

    @contextmanager
    def _noting_variables(self) -> Iterator[None]:
        before = dict(os.environ)
        yield
        self._variables.update(os.environ.items() - before.items())

    def pytest_warning_recorded(self, warning_message: warnings.WarningMessage, when: str) -> None:
        key = self._describe(warning_message)
        self._warnings[key] += 1
        if when == "config":
            self._early_warnings.add(key)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if terminal := self._config.pluginmanager.get_plugin("terminalreporter"):
            terminal.showfspath = False  # the cases of several modules arrive in turn
        try:
            for message in self._messages():
                if isinstance(message, RunOver):
                    if message.interrupted:
                        raise session.Interrupted("the run was interrupted")
                    break
                self._hear(message, session)
                reason = session.shouldstop or (self.ending and self.ending.reason)
                if reason and not self._told_to_stop:
                    self._told_to_stop = True
                    self._journal.write(Stopped(str(reason)))
        finally:
            for slot, node in self._nodes.items():
                for output in self._outputs.get(slot, ()):
                    vars(node)["workeroutput"] = output
                    self._config.hook.pytest_testnodedown(node=node, error=None)
                if slot not in self._outputs:
                    error = "no job of this worker reached the end of its session"
                    self._config.hook.pytest_testnodedown(node=node, error=error)
        if session.shouldfail or session.shouldstop:
            raise (
                session.Failed(session.shouldfail)
                if session.shouldfail
                else session.Interrupted(session.shouldstop)
            )
        self.ended_green = not session.testsfailed
        return True

    def _messages(self) -> Iterator[Message]:
        pause, line = 0.0, b""
        with open(self._files.inbox, "rb") as inbox:
            while True:
                is_last_look = pause and not self.is_runner_alive()
                line += inbox.readline()
                if line.endswith(b"\n"):
                    yield controller_inbox.decode(line)
                    pause, line = 0.0, b""
                elif is_last_look:
                    return
                else:
                    time.sleep(pause := min(_LONGEST_PAUSE, 2 * pause or 0.0005))

    def _hear(self, message: Message, session: pytest.Session) -> None:
        match message:
            case WorkerWanted(slot, slots, run_uid):
                self._add_node(slot, usual_input(slot, slots, run_uid) | {"mainargv": sys.argv})
            case Expecting(cases):
                session.testscollected = cases
                other_plugins.tell_sugar_the_total(self._config, cases)
            case Listed(slot, cases) if slot in self._nodes:
                ids = list(map(self._node_id, cases))
                self._config.hook.pytest_xdist_node_collection_finished(node=self._nodes[slot], ids=ids)
                other_plugins.tell_sugar_the_total(self._config, session.testscollected)
            case CaseOver() if not self._repeats_ending(message):
                self._replay(message)
            case AttemptOver(slot, data):
                output, warned, end = forwarding.unpack_attempt(data)
                if self.is_users_pytest:
                    self._follow(end)
                other_plugins.take_snapshot_counts(self._config, output)
                outputs = self._outputs.setdefault(slot, [{}])
                try:
                    outputs[-1] = _added_up(outputs[-1], output)
                except ValueError:
                    outputs.append(output)
                self._warn(warned)

    def _follow(self, end: forwarding.JobEnd) -> None:
        if end.deselected and (terminal := self._config.pluginmanager.get_plugin("terminalreporter")):
            # Only their number is shown, and the items themselves cannot leave the job.
            terminal.stats.setdefault("deselected", []).extend([SimpleNamespace(nodeid="")] * end.deselected)
        if end.reason:
            self.ending = self.ending or end

    def _repeats_ending(self, verdict: CaseOver) -> bool:
        """Whether it blames a module or its running case for an early end, which pytest shows in its own way."""
        blame = Outcome.NOT_RUN if "::" in verdict.case else Outcome.ERRORED
        if not self.ending or verdict.reports or verdict.outcome != blame:
            return False
        return self.ending.reason in f"{verdict.reason}\n{verdict.detail}"

    def _add_node(self, slot: int, worker_input: dict[str, Any]) -> None:
        hook = self._config.hook
        spec = self._specs[slot] if slot < len(self._specs) else Spec(slot)  # a cluster brings more slots
        node = self._nodes[slot] = Node(self._config, spec, worker_input)
        with self._noting_variables():
            hook.pytest_xdist_newgateway(gateway=node.gateway)
            hook.pytest_configure_node(node=node)
        variables = self._variables | {name: str(value) for name, value in spec.env.items()}
        self._journal.write(WorkerReady(slot, repr(node.workerinput), variables))
        hook.pytest_testnodeready(node=node)

    def _replay(self, verdict: CaseOver) -> None:
        hook = self._config.hook
        if verdict.reports == forwarding.PLAIN_PASS and self._count_pass(verdict):
            return
        reports, warned = forwarding.unpack_case(self._config, verdict.reports)
        reports = reports or self._made_up(verdict)
        for report in reports:
            if verdict.quarantined and report.failed:
                vars(report).update(outcome="skipped", wasxfail="quarantined")
                if isinstance(report, pytest.CollectReport):
                    report.longrepr = (report.nodeid, 1, "Skipped: quarantined")
        first = reports[0]
        if isinstance(first, pytest.CollectReport):
            hook.pytest_collectreport(report=first)
        else:
            node = self._nodes.get(verdict.slot)
            hook.pytest_runtest_logstart(nodeid=first.nodeid, location=first.location)
            other_plugins.tell_vscode_the_file(self._config, first.nodeid)
            for report in reports:
                if node:
                    vars(report).update(node=node, worker_id=node.gateway.id, item_index=0)
                hook.pytest_runtest_logreport(report=report)
            hook.pytest_runtest_logfinish(nodeid=first.nodeid, location=first.location)
        other_plugins.tell_vscode_of_errors(self._config, reports)
        self._warn(warned)

    def _count_pass(self, verdict: CaseOver) -> bool:
        """Count it without calling a hook, unless pytest's cache has to hear that a failure is over."""
        if verdict.outcome != Outcome.PASSED or (
            self._failed_before and self._node_id(verdict.case) in self._failed_before
        ):
            return False
        if terminal := self._config.pluginmanager.get_plugin("terminalreporter"):
            terminal.stats.setdefault("passed", []).append(_A_PASS)
        return True

    @cached_property
    def _failed_before(self) -> set[str]:
        return set(other_plugins.last_failed(self._config))

    def _made_up(self, verdict: CaseOver) -> list[Any]:
        nodeid = self._node_id(verdict.case)
        path, separator, name = nodeid.partition("::")
        if not separator:
            return [made_up_reports.for_module(verdict, nodeid)]
        location = (path, max(0, verdict.line - 1), name.replace("::", "."))
        teardown = pytest.TestReport(nodeid, location, {}, "passed", None, "teardown")
        return [*made_up_reports.for_case(verdict, nodeid, location), teardown]

    def _node_id(self, case: str) -> str:
        """Our ids start at our root, and pytest's at its rootdir."""
        path, separator, name = case.partition("::")
        if self._root != str(self._config.rootpath):
            path = os.path.relpath(os.path.join(self._root, path), self._config.rootpath).replace(os.sep, "/")
        return path + separator + name

    def _warn(self, warned: list[Any]) -> None:
        for *fields, when, nodeid in warned:
            message = forwarding.warning_of(*fields)
            if (
                when != "config" or self._describe(message) not in self._early_warnings
            ):  # each job repeats those
                arguments = {"warning_message": message, "when": when, "nodeid": nodeid, "location": None}
                self._config.hook.pytest_warning_recorded.call_historic(kwargs=arguments)

    def _describe(self, warning: warnings.WarningMessage) -> tuple[str, str]:
        place = warning.filename.removeprefix(os.path.join(self._root, ""))
        return clip(f"{warning.category.__name__}: {warning.message}", 2000), f"{place}:{warning.lineno}"

    def counted_warnings(self) -> tuple[tuple[str, str, int], ...]:
        return tuple((*key, count) for key, count in self._warnings.most_common(_MOST_WARNINGS))


def _added_up(earlier: Any, later: Any) -> Any:
    """One `workeroutput` for the jobs of a slot. Raises ValueError if that would lose a value."""
    if isinstance(earlier, dict) and isinstance(later, dict):
        shared = earlier.keys() & later.keys() - {"exitstatus"}
        return earlier | later | {key: _added_up(earlier[key], later[key]) for key in shared}
    if type(earlier) is type(later) and type(later) in (int, float, list):
        return earlier + later
    if isinstance(earlier, set) and isinstance(later, set):
        return earlier | later
    if earlier != later:
        raise ValueError("the values differ, and cannot be added")
    return later
