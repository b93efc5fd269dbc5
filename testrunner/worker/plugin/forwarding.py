"""Packing a job's reports and warnings as text, and unpacking them in the controller."""

import ast
import base64
import json
import sys
import warnings
from collections.abc import Generator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pytest

from testrunner.protocol import origins
from testrunner.protocol.clipping import clip
from testrunner.protocol.controller_inbox import COUNTS_PASSES
from testrunner.protocol.journal import Journal, Reports
from testrunner.worker.compat import other_plugins
from testrunner.worker.plugin.objections import reached_maxfail

_LONGEST_SECTION = 1_000_000  # characters of captured output
_BYTES = "=bytes"
PLAIN_PASS = "="  # in place of the reports of a case that the controller only counts


def _plain(value: object) -> object:
    """What a plugin has put on a report, as near as JSON can hold it."""
    if isinstance(value, bytes):
        return {_BYTES: base64.b64encode(value).decode()}
    return list(value) if isinstance(value, set | frozenset) else str(value)


_encode = json.JSONEncoder(default=_plain, skipkeys=True, separators=(",", ":")).encode
_decode = json.JSONDecoder(
    object_hook=lambda each: base64.b64decode(each[_BYTES]) if _BYTES in each else each
).decode


class JobEnd(NamedTuple):
    """What `pytest --testrunner` must know of a job's session to end as plain pytest would."""

    status: int = 0
    reason: str = ""  # why it ended early, unless that was for --maxfail
    deselected: int = 0  # by pytest's options and hooks


class Forwarding:
    """A pytest plugin for jobs. `Outcomes` takes what it has gathered whenever a case ends."""

    def __init__(self, config: pytest.Config, journal: Journal, *, sends_import_warnings: bool) -> None:
        self._config, self._journal = config, journal
        self._sends_import_warnings = sends_import_warnings
        self._reports: list[object] = []
        self._warnings: list[object] = []
        self._import_warnings: list[object] = []
        self._passes: list[pytest.TestReport] = []  # held back while the running case may yet be a plain pass
        self._reason = ""
        self._deselected = 0
        self._has_collected = False  # any later deselection is ours, and leaves the cases to another process

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection(self) -> Generator[None, object, object]:
        try:
            return (yield)
        except pytest.UsageError as error:
            self._reason = "\n".join(map(str, error.args))
            raise

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self) -> Generator[None, None, None]:
        yield
        self._has_collected = True

    def pytest_deselected(self, items: Sequence[pytest.Item]) -> None:
        # Only the job's first attempt counts them.
        if self._sends_import_warnings and not self._has_collected:
            self._deselected += len(items)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._reason = str(excinfo.value) or excinfo.typename

    def add(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        if data and data.get("sections"):
            data["sections"] = [(title, clip(text, _LONGEST_SECTION)) for title, text in data["sections"]]
        self._reports.append(data and data | other_plugins.bdd_context(report))

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self._passes.append(report)
        is_plain = report.passed and not hasattr(report, "wasxfail") and not hasattr(report, "context")
        if self._reports or not is_plain or COUNTS_PASSES not in vars(self._config)["workerinput"]:
            self._add_passes()

    def _add_passes(self) -> None:
        for report in self._passes:
            self.add(report)
        self._passes.clear()

    def pytest_warning_recorded(
        self, warning_message: warnings.WarningMessage, when: str, nodeid: str
    ) -> None:
        category = warning_message.category
        fields = (
            str(warning_message.message),
            category.__module__,
            category.__name__,
            warning_message.filename,
            warning_message.lineno,
            when,
            nodeid,
        )
        (self._warnings if when == "runtest" else self._import_warnings).append(fields)

    def take(self, case: str) -> Reports:
        if self._passes and not self._warnings:
            self._passes.clear()
            return Reports(case, PLAIN_PASS)
        self._add_passes()
        gathered, self._reports, self._warnings = (self._reports, self._warnings), [], []
        try:
            return Reports(case, _encode(gathered))
        except (ValueError, RecursionError):  # a plugin has put something circular on a report
            return Reports(case, "")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> Generator[None, None, None]:
        output = vars(self._config)["workeroutput"]
        output.update(exitstatus=int(exitstatus), shouldfail=False, shouldstop=False)
        try:
            return (yield)
        finally:
            other_plugins.publish_snapshot_counts(self._config)
            warned = self._warnings + (self._import_warnings if self._sends_import_warnings else [])
            should_fail = "" if reached_maxfail(session) else session.shouldfail or ""
            end = JobEnd(int(session.exitstatus), self._reason or str(should_fail), self._deselected)
            self._journal.write(
                Reports("", _encode(({key: repr(each) for key, each in output.items()}, warned, end)))
            )


def unpack_case(config: pytest.Config, data: str) -> tuple[list[Any], list[Any]]:
    """The reports and the warnings of a case. Nothing if a secret was masked in a way that broke the text."""
    try:
        packed, warned = _decode(data)
    except ValueError:
        return [], []
    reports = []
    for each in filter(None, packed):
        for name in ("location", "longrepr"):  # JSON has turned their tuples into lists
            if isinstance(each.get(name), list):
                each[name] = tuple(each[name])
        for name in each.keys() & ("sections", "user_properties"):
            each[name] = list(map(tuple, each[name]))
        if report := config.hook.pytest_report_from_serializable(config=config, data=each):
            other_plugins.restore_bdd_context(report)
            reports.append(report)
    return reports, warned


def unpack_attempt(data: str) -> tuple[dict[str, Any], list[Any], JobEnd]:
    """A job's `workeroutput`, less the values that are no literals, the warnings outside its cases, and its end."""
    output, warned, end = {}, [], ()
    with suppress(ValueError):
        packed, warned, end = _decode(data)
        for key, text in packed.items():
            with suppress(ValueError, SyntaxError):
                output[key] = ast.literal_eval(text)
    return output, warned, JobEnd(*end)


def warning_of(text: str, module: str, name: str, filename: str, line: int) -> warnings.WarningMessage:
    """The controller imports nothing for this, so a category that it lacks gets a stand-in of the same name."""
    category = origins.namespace_of(sys.modules.get(module)).get(name)
    if not (isinstance(category, type) and issubclass(category, Warning)):
        category = type(name, (Warning,), {"__module__": module})
    return warnings.WarningMessage(text, category, filename, line)
