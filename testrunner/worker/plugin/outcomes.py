"""The pytest plugin that picks a job's cases and reports what becomes of each."""

import os
from collections.abc import Generator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from testrunner.protocol import case_ids
from testrunner.protocol.journal import clip
from testrunner.protocol.unmocked import real
from testrunner.worker.case_reporter import CaseReporter
from testrunner.worker.job_process import JobProcess
from testrunner.worker.plugin import marker, partial_session, unittest_names

_RERUN = "rerun"  # the outcome that pytest-rerunfailures gives to a failure after which it tries again


class Outcomes:
    def __init__(self, job: JobProcess) -> None:
        self._job = job
        self._reporter = CaseReporter(job)
        self._modules: dict[Path, str] = {}
        self._found: list[pytest.Item] = []  # before pytest's options and hooks dropped any
        self._collected: list[pytest.Item] = []  # after that
        self._shown: list[pytest.Item] = []  # after our own deselection
        self._names: dict[int, str] = {}  # by the identity of each chosen item
        self._waiting: dict[int, list[str]] = {}  # the names of those yet to start, the next one last
        self._has_all = False  # no case of its modules was left to another process or failed to collect
        self._given_up: int | None = None  # the number of the running case's last try that a plugin discarded

    def pytest_sessionstart(self) -> None:
        self._job.watch_for_faults()  # pytest's configuration has pointed the handler elsewhere

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        path = self._module(collector.path)
        ours = any(f"{module}/".startswith(f"{path}/") or path == "." for module in self._job.order.modules)
        if ours and not report.passed:
            whole = isinstance(collector, pytest.Directory) and self._job.order.modules[0]
            name = whole or path + "".join(report.nodeid.partition("::")[1:])
            if report.skipped:
                self._reporter.outside_cases(name, "skipped", _skip_reason(report))
            else:
                self._reporter.outside_cases(name, "errored", *_failure(report), _output(report))
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        self._found = list(items)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None, None, None]:
        """Deselect what this process will not run now, since this is when plugins look at the selection."""
        reporter, items = self._reporter, session.items
        if named := unittest_names.selected(session.config, reporter.order.modules):
            reporter.order = replace(reporter.order, select=[*reporter.order.select, named])
        self._collected = list(items)
        if case_ids.narrows(reporter.order):
            names = case_ids.name_cases(map(self._case_id, items))
            # With no case left, a hook that guards against an empty collection would fail the job.
            if kept := case_ids.choose(names, reporter.order, ordered=_is_ordered(session, items)).run:
                _keep(session, [items[place] for place in kept.values()])
        self._shown = list(items)
        return (yield)

    @pytest.hookimpl(wrapper=True, trylast=True)  # the other wrappers have then had their say on the items
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        self._choose(session)
        try:
            return (yield)
        except (session.Failed, session.Interrupted) as stop:
            reason = f"pytest stopped the module: {stop}"
            self._job.journal.write("stopped", reason=reason, by_failures=isinstance(stop, session.Failed))
            raise

    def _choose(self, session: pytest.Session) -> None:
        items = self._collected
        if session.items != self._shown:  # a hook has changed them since the collection ended
            items = [*session.items, *_without(self._collected, self._shown)]
        names = case_ids.name_cases(map(self._case_id, items))
        ranked = {
            name: needs for name, item in zip(names, items, strict=True) if (needs := self._needs(item))
        }
        deselected = {case_ids.function_of(self._case_id(item)) for item in _without(self._found, items)}
        chosen = self._reporter.choose(
            names,
            ranked,
            ordered=_is_ordered(session, items),
            dependent=any(map(_builds_on_others, items)),
            deselected=sorted(case_ids.name_cases(deselected)),
        )
        _keep(session, [items[place] for place in chosen.values()])
        for name, place in reversed(chosen.items()):
            self._waiting.setdefault(id(items[place]), []).append(name)
            self._names[id(items[place])] = name
        self._has_all = len(chosen) == len(items) and not session.testsfailed

    def _module(self, path: Path) -> str:
        if path not in self._modules:
            self._modules[path] = Path(os.path.relpath(path, self._job.root)).as_posix()
        return self._modules[path]

    def _case_id(self, item: pytest.Item) -> str:
        """Our ids start at our root. pytest's start at its rootdir, and lack the path of a file outside that."""
        root = self._job.root
        if str(item.config.rootpath) == root and str(item.path).startswith(root + os.sep):
            return item.nodeid
        return self._module(item.path) + "".join(item.nodeid.partition("::")[1:])

    def _needs(self, item: pytest.Item) -> tuple[str, int] | None:
        """The backend and world size of a marked case, unless this process is one of its ranks."""
        return None if self._job.order.marked else marker.ranks_wanted(item)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        """The project's own loop may run the items in any order, twice, or from within each other."""
        if self._reporter.current:
            return (yield)
        waiting = self._waiting.pop(id(item), [])
        chosen = bool(waiting)
        name = waiting.pop() if chosen else self._names.get(id(item))
        if waiting:  # it was collected more than once
            self._waiting[id(item)] = waiting
        self._given_up = None
        self._reporter.start(name or case_ids.name_cases([self._case_id(item)])[0])
        result = yield
        line = item.location[1]
        go_on = self._reporter.finish(line + 1 if isinstance(line, int) and line >= 0 else 0, chosen=chosen)
        if self._waiting and not go_on:
            _keep(item.session, [each for each in item.session.items if id(each) not in self._waiting])
        return result

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        note = self._reporter.note
        subtest = hasattr(report, "context")
        if str(report.outcome) == _RERUN:
            self._discard_try(report)
        elif report.failed:
            self._job.doubt_failure()
            reason, text = _failure(report)
            title = f"{report.head_line}\n" if subtest else ""
            outcome = "failed" if report.when == "call" else "errored"
            note(outcome, reason, title + text, _output(report))
        elif subtest:
            return
        elif report.skipped:
            expected = hasattr(report, "wasxfail")
            note("xfailed" if expected else "skipped", report.wasxfail if expected else _skip_reason(report))
        elif report.when == "call" and report.passed:
            output = _output(report) if self._job.order.ranks > 1 else ""  # another rank may fail
            note(
                "passed", "passed, though marked xfail" if hasattr(report, "wasxfail") else "", output=output
            )

    def _discard_try(self, report: pytest.TestReport) -> None:
        number = getattr(report, "rerun", None)
        if number is None or number != self._given_up:  # each failed phase of one try is reported
            self._given_up = number
            reason, text = _failure(report) if report.longrepr else ("a subtest failed", "")
            self._reporter.try_again(
                "failed" if report.when == "call" else "errored", reason, text, _output(report)
            )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        if self._has_all and not self._waiting:
            return (yield)
        order = self._job.order
        partial_session.excuse_the_rest(session.config)
        # Ranks must end together, as their teardown may hold a collective.
        split = (order.claim or order.piece is not None) and order.ranks == 1
        with (
            partial_session.taking_turns(os.path.join(self._job.root, order.modules[0]))
            if split
            else nullcontext()
        ):
            return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        if fixturedef.scope == "function":
            return (yield)
        journal = self._job.journal
        journal.write("fixture", scope=fixturedef.scope)
        start = real.clock()
        try:
            return (yield)
        finally:
            journal.write("fixture", scope=fixturedef.scope, seconds=real.clock() - start)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if isinstance(excinfo.value, pytest.exit.Exception):
            self._job.journal.write("stopped", reason=f"pytest.exit was called: {excinfo.value.msg}")

    def pytest_internalerror(self, excrepr: object) -> None:
        self._reporter.outside_cases(
            self._job.order.modules[0], "errored", "internal error in pytest", str(excrepr)
        )


def _is_ordered(session: pytest.Session, items: Sequence[pytest.Item]) -> bool:
    """Whether marks or a loop of the project's own decide the order, so that one process must run them all."""
    loops = [impl for impl in session.config.hook.pytest_runtestloop.get_hookimpls() if not impl.wrapper]
    if any(not impl.hookwrapper and impl.plugin_name != "main" for impl in loops):
        return True
    return any(mark.name in case_ids.ORDERING_MARKS for item in items for mark in item.iter_markers())


def _builds_on_others(item: pytest.Item) -> bool:
    """So does a step with an ordering mark, or the cell of a notebook."""
    marks = {mark.name for mark in item.iter_markers()} - {"xdist_group"}
    return item.path.suffix == ".ipynb" or not marks.isdisjoint(case_ids.ORDERING_MARKS)


def _without(items: Sequence[pytest.Item], others: Sequence[pytest.Item]) -> list[pytest.Item]:
    dropped = set(map(id, others))
    return [item for item in items if id(item) not in dropped]


def _keep(session: pytest.Session, kept: list[pytest.Item]) -> None:
    """Narrow the session as pytest's own options do, so that plugins hear of it."""
    if dropped := _without(session.items, kept):
        session.config.hook.pytest_deselected(items=dropped)
    session.items[:] = kept


def _failure(report: pytest.TestReport | pytest.CollectReport) -> tuple[str, str]:
    """The one-line reason, and pytest's own account."""
    text = str(report.longrepr).strip("\n")
    if text.startswith(("def ", "async def ", "@")):  # pytest has stripped the first line's indentation
        text = f"    {text}"
    errors = [line[1:] for line in text.splitlines() if line.startswith("E ")]
    crash = getattr(report.longrepr, "reprcrash", None)
    return crash.message if crash else (errors or [text])[-1], text


def _skip_reason(report: pytest.TestReport | pytest.CollectReport) -> str:
    reason = report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longreprtext
    return reason.removeprefix("Skipped: ")


def _output(report: pytest.TestReport | pytest.CollectReport) -> str:
    return "\n".join(f"----- {title} -----\n{clip(text).rstrip()}" for title, text in report.sections)
