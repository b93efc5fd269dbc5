"""The pytest plugin that picks a job's cases and reports what becomes of each."""

import os
from collections.abc import Generator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import pytest

from testrunner.protocol import case_ids
from testrunner.protocol.case_filters import First, InPiece, Select, Share
from testrunner.protocol.clipping import clip
from testrunner.protocol.journal import Backend, FixtureCost, Outcome, Stopped
from testrunner.protocol.unmocked import real
from testrunner.worker import case_choice, thread_limit
from testrunner.worker.case_reporter import CaseReporter
from testrunner.worker.compat import other_plugins
from testrunner.worker.job_process import JobProcess
from testrunner.worker.plugin import marker, partial_session, unittest_names
from testrunner.worker.plugin.forwarding import Forwarding
from testrunner.worker.plugin.objections import reached_maxfail

_NO_TERMINAL = "it reached a breakpoint, and has no terminal for the debugger. Run it with -s"
_RERUN = "rerun"  # the outcome that pytest-rerunfailures gives to a failure after which it tries again


class Outcomes:
    def __init__(self, job: JobProcess, forwarding: Forwarding | None) -> None:
        self._job, self._forwarding = job, forwarding
        self._reporter = CaseReporter(job)
        self._modules: dict[Path, str] = {}
        self._found: list[pytest.Item] = []  # before pytest's options and hooks dropped any
        self._collected: list[pytest.Item] = []  # after pytest's options and hooks dropped some
        self._shown: list[pytest.Item] = []  # after our own deselection
        self._names: dict[int, str] = {}  # by the identity of each chosen item
        self._waiting: dict[int, list[str]] = {}  # item's id() -> its unstarted names, the next one last
        self._has_all = False  # no case of its modules was left to another process or failed to collect
        self._given_up: int | None = None  # the number of the running case's last try that a plugin discarded

    def pytest_sessionstart(self) -> None:
        self._job.watch_for_faults()  # pytest's configuration has pointed the handler elsewhere

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> None:
        other_plugins.set_seed(session.config, self._job.order.plugin_seed)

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
            if self._forwarding:
                self._forwarding.add(report)
                self._job.journal.write(self._forwarding.take(name))
            if report.skipped:
                self._reporter.outside_cases(name, Outcome.SKIPPED, _skip_reason(report))
            else:
                self._reporter.outside_cases(name, Outcome.ERRORED, *_failure(report), _output(report))
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Generator[None, None, None]:
        self._found = list(items)
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> Generator[None, None, None]:
        """Deselect the cases that this process will not run. Plugins read the selection in this hook."""
        reporter, items = self._reporter, session.items
        if named := unittest_names.selected(session.config, self._job.order.modules):
            reporter.filters.insert(0, Select(named))
        self._collected = list(items)
        if filters := [each for each in reporter.filters if not isinstance(each, First | Share)]:
            names = case_choice.name_cases(map(self._case_id, items))
            ordered = bool(_ordering_marks(items)) or _has_own_loop(session)
            # With no case left, a hook that guards against an empty collection would fail the job.
            if kept := case_choice.choose(names, filters, ordered=ordered).run:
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
            by_failures = isinstance(stop, session.Failed) and reached_maxfail(session)
            self._job.journal.write(Stopped(reason, by_failures))
            raise

    def _choose(self, session: pytest.Session) -> None:
        items = self._collected
        if session.items != self._shown:  # a hook has changed them since the collection ended
            items = [*session.items, *_without(self._collected, self._shown)]
        names = case_choice.name_cases(map(self._case_id, items))
        ranked = {
            name: needs for name, item in zip(names, items, strict=True) if (needs := self._needs(item))
        }
        deselected = {case_ids.function_of(self._case_id(item)) for item in _without(self._found, items)}
        marks = _ordering_marks(items)
        chosen = self._reporter.choose(
            names,
            ranked,
            ordered=bool(marks) or _has_own_loop(session),
            dependent=bool(marks - {"xdist_group"}) or any(item.path.suffix == ".ipynb" for item in items),
            deselected=sorted(case_choice.name_cases(deselected)),
            groups=_groups(items) if "xdist_group" in marks else (),
        )
        _keep(session, [items[place] for place in chosen.values()])
        for name, place in reversed(chosen.items()):
            self._waiting.setdefault(id(items[place]), []).append(name)
            self._names[id(items[place])] = name
        named = any("::" in target for target in self._job.order.targets)
        self._has_all = len(chosen) == len(items) and not session.testsfailed and not named

    def _module(self, path: Path) -> str:
        if path not in self._modules:
            self._modules[path] = Path(os.path.relpath(path, self._job.root)).as_posix()
        return self._modules[path]

    def _case_id(self, item: pytest.Item) -> str:
        """Return the item's id relative to our root. pytest's own is relative to its rootdir."""
        root = self._job.root
        if str(item.config.rootpath) == root and str(item.path).startswith(root + os.sep):
            return item.nodeid
        return self._module(item.path) + "".join(item.nodeid.partition("::")[1:])

    def _needs(self, item: pytest.Item) -> tuple[Backend, int] | None:
        """The backend and world size of a marked case, unless this process is one of its ranks."""
        return None if self._job.order.marked else marker.ranks_wanted(item)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        """Report one case. A project's own loop may run items in any order, twice, or nested."""
        if self._reporter.current:
            return (yield)
        waiting = self._waiting.pop(id(item), [])
        chosen = bool(waiting)
        name = waiting.pop() if chosen else self._names.get(id(item))
        if waiting:  # it was collected more than once
            self._waiting[id(item)] = waiting
        self._given_up, thread_limit.was_asked_for = None, False
        self._reporter.start(name or case_choice.name_cases([self._case_id(item)])[0])
        result = yield
        line = item.location[1]
        reports = self._forwarding.take(self._reporter.current) if self._forwarding else None
        properties = tuple((str(key), clip(str(value))) for key, value in item.user_properties)
        line = line + 1 if isinstance(line, int) and line >= 0 else 0
        go_on = self._reporter.finish(line, chosen=chosen, reports=reports, properties=properties)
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
            reason, text = _failure(report)
            if reason.startswith("bdb.BdbQuit") and not self._job.interactive:
                reason = _NO_TERMINAL
            title = f"{report.head_line}\n" if subtest else ""
            outcome = Outcome.FAILED if report.when == "call" else Outcome.ERRORED
            note(outcome, reason, title + text, _output(report))
            self._job.doubt_failure()
        elif subtest:
            return
        elif report.skipped:
            expected = hasattr(report, "wasxfail")
            note(
                Outcome.XFAILED if expected else Outcome.SKIPPED,
                report.wasxfail if expected else _skip_reason(report),
            )
        elif report.when == "call" and report.passed:
            output = _output(report) if self._job.order.ranks > 1 else ""  # another rank may fail
            note(
                Outcome.PASSED,
                "passed, though marked xfail" if hasattr(report, "wasxfail") else "",
                output=output,
            )

    def _discard_try(self, report: pytest.TestReport) -> None:
        number = getattr(report, "rerun", None)
        if number is None or number != self._given_up:  # each failed phase of one try is reported
            self._given_up = number
            reason, text = _failure(report) if report.longrepr else ("a subtest failed", "")
            self._reporter.try_again(
                Outcome.FAILED if report.when == "call" else Outcome.ERRORED, reason, text, _output(report)
            )

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        if self._has_all and not self._waiting:
            return (yield)
        order = self._job.order
        partial_session.excuse_the_rest(session.config)
        # Ranks must end together, as their teardown may hold a collective.
        split = (order.case_filter(Share) or order.case_filter(InPiece)) and order.ranks == 1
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
        journal.write(FixtureCost(fixturedef.scope))
        start = real.clock()
        try:
            return (yield)
        finally:
            journal.write(FixtureCost(fixturedef.scope, real.clock() - start))

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if isinstance(excinfo.value, pytest.exit.Exception):
            self._job.journal.write(
                Stopped(
                    _NO_TERMINAL
                    if excinfo.value.msg == "Quitting debugger" and not self._job.interactive
                    else f"pytest.exit was called: {excinfo.value.msg}"
                )
            )

    def pytest_internalerror(self, excrepr: object) -> None:
        self._reporter.outside_cases(
            self._job.order.modules[0], Outcome.ERRORED, "internal error in pytest", str(excrepr)
        )


def _has_own_loop(session: pytest.Session) -> bool:
    """Whether the project or a plugin replaces pytest's loop over the cases, and so decides their order."""
    loops = session.config.pluginmanager.hook.pytest_runtestloop.get_hookimpls()
    return any(not (loop.wrapper or loop.hookwrapper) and loop.plugin_name != "main" for loop in loops)


def _ordering_marks(items: Sequence[pytest.Item]) -> set[str]:
    return {mark.name for item in items for mark in item.iter_markers()}.intersection(case_ids.ORDERING_MARKS)


def _groups(items: Sequence[pytest.Item]) -> list[str]:
    marks = (mark for item in items for mark in item.iter_markers("xdist_group"))
    return sorted({str(mark.args[0] if mark.args else mark.kwargs.get("name", "default")) for mark in marks})


def _without(items: Sequence[pytest.Item], others: Sequence[pytest.Item]) -> list[pytest.Item]:
    dropped = set(map(id, others))
    return [item for item in items if id(item) not in dropped]


def _keep(session: pytest.Session, kept: list[pytest.Item]) -> None:
    """Narrow the session as pytest's own options do, so that plugins hear of it."""
    if dropped := _without(session.items, kept):
        session.config.hook.pytest_deselected(items=dropped)
    session.items[:] = kept


def _failure(report: pytest.TestReport | pytest.CollectReport) -> tuple[str, str]:
    """Return a one-line reason, and pytest's full failure text."""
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
