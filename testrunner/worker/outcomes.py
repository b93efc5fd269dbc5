"""The pytest plugin that picks a job's cases and reports what becomes of each."""

import os
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

from testrunner.worker import cases, marker
from testrunner.worker.journal import clip
from testrunner.worker.process import JobProcess
from testrunner.worker.progress import Progress
from testrunner.worker.unmocked import real

_ORDERING_MARKS = {"order", "run", "dependency", "depends", "incremental", "xdist_group", "first", "last"}


class Outcomes:
    def __init__(self, job: JobProcess) -> None:
        self._job = job
        self._progress = Progress(job)
        self._queue: Iterator[tuple[int, str]] = iter(())

    def pytest_sessionstart(self) -> None:
        self._job.watch_for_faults()  # pytest's configuration has pointed the handler elsewhere

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        path = Path(os.path.relpath(collector.path, self._job.root)).as_posix()
        ours = any(f"{module}/".startswith(f"{path}/") or path == "." for module in self._job.order.modules)
        if ours and not report.passed:
            whole = isinstance(collector, pytest.Directory) and self._job.order.modules[0]
            name = whole or (report.nodeid if "::" in report.nodeid else path)
            if report.skipped:
                self._progress.outside_cases(name, "skipped", _skip_reason(report))
            else:
                self._progress.outside_cases(name, "errored", *_failure(report), _output(report))
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        items = session.items
        names = cases.name_cases(self._case_id(item) for item in items)
        ranked = {
            name: needs for name, item in zip(names, items, strict=True) if (needs := self._needs(item))
        }
        ordered = any(mark.name in _ORDERING_MARKS for item in items for mark in item.iter_markers())
        chosen = self._progress.choose(names, ranked, divisible=not ordered)
        items[:] = [items[place] for place in chosen.values()]
        self._queue = iter(enumerate(chosen))
        try:
            return (yield)
        except (session.Failed, session.Interrupted) as stop:
            self._job.journal.write("stopped", reason=f"pytest stopped the module: {stop}")
            raise

    def _case_id(self, item: pytest.Item) -> str:
        """pytest leaves the path out of the ids of files outside its root."""
        inside = str(item.path).startswith(self._job.root + os.sep)
        path = "" if inside else Path(os.path.relpath(item.path, self._job.root)).as_posix()
        return item.nodeid if inside else f"{path}::{item.nodeid.partition('::')[2]}"

    def _needs(self, item: pytest.Item) -> tuple[str, int] | None:
        """The backend and world size of a marked case, unless this process is one of its ranks."""
        return None if self._job.order.marked else marker.ranks_wanted(item)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        place, name = next(self._queue)
        self._progress.start(name)
        result = yield
        line = item.location[1]
        if not self._progress.finish(line + 1 if isinstance(line, int) and line >= 0 else 0):
            del item.session.items[place + 1 :]
        return result

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        note = self._progress.note
        subtest = hasattr(report, "context")
        if report.failed:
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
        self._progress.outside_cases(
            self._job.order.modules[0], "errored", "internal error in pytest", str(excrepr)
        )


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
