"""Reading timing files, ours and other tools', into one shape. The content decides the format."""

import bz2
import codecs
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Annotated
from xml.etree import ElementTree

import msgspec
from msgspec import Meta, Struct

from testrunner.errors import UsageError
from testrunner.files import MAX_INPUT_BYTES
from testrunner.history.runs import Seconds
from testrunner.history.timing_files import json_outline, junit_tree
from testrunner.history.timing_files.module_names import ModuleNames
from testrunner.model import Value
from testrunner.protocol.journal import Outcome

VERSION = 1
# JUnit's elements and PyTorch's statuses.
_STATUSES = {
    **dict.fromkeys(["failure", "failed"], Outcome.FAILED),
    **dict.fromkeys(["error", "errored"], Outcome.ERRORED),
    "skipped": Outcome.SKIPPED,
}


class JobDetail(Value, frozen=True):
    overhead: Seconds = 0.0
    whole: bool = False
    partial: bool = False
    cases: dict[str, Seconds] = {}  # node id, less the module and its `::` -> seconds


class TimesFile(Value, frozen=True, kw_only=True):
    """stats/test-times.json. Without `version` and `jobs` it is the `.pytorch-test-times` of 2021."""

    version: Annotated[int, Meta(ge=0)] = 0
    commit: str | None = None
    history_key: str | None = msgspec.field(default=None, name="CIRCLE_JOB")
    job_times: dict[str, Seconds]  # by module, followed by `@variant` where it has variants
    jobs: dict[str, JobDetail] = {}


class _ReportCase(Struct):
    seconds: Seconds
    status: str | None = None


class _ReportSuite(Struct):
    cases: dict[str, _ReportCase]


class _ReportFile(Struct):
    total_seconds: Seconds
    suites: dict[str, _ReportSuite]


class _Report(Struct):
    files: dict[str, _ReportFile]


@dataclass
class ModuleTimes:
    """What a file says about one module, in one variant."""

    seconds: float | None = None  # None: the sum of its cases
    cases: dict[str, float] = field(default_factory=dict)  # by node id, less the module
    outcomes: dict[str, Outcome] = field(default_factory=dict)  # of the cases that did not pass
    overhead: float = 0.0
    whole: bool = False
    partial: bool = False


@dataclass
class TimingSheet:
    entries: dict[tuple[str, str], ModuleTimes] = field(default_factory=dict)  # by module name and variant
    commit: str = ""
    table: str = ""  # which of several tables was read

    def entry(self, name: str, variant: str = "") -> ModuleTimes:
        return self.entries.get((name, variant)) or self.entries.setdefault((name, variant), ModuleTimes())


class NamesNoModules(UsageError):
    """Raised for a PyTorch report older than format 2, which does not say which module a case is in."""


def read(data: bytes, what: str, names: ModuleNames, history_key: str) -> TimingSheet:
    """Parse a timing file. `what` names it in errors. `history_key` picks a table of a PyTorch file."""
    try:
        if data.startswith(b"BZh"):
            data = bz2.BZ2Decompressor().decompress(data, MAX_INPUT_BYTES + 1)
            if len(data) > MAX_INPUT_BYTES:
                raise UsageError(f"{what} unpacks to over the limit of {MAX_INPUT_BYTES // 2**20} MiB.")
        data = data.removeprefix(codecs.BOM_UTF8).lstrip()
        if data.startswith(b"<"):
            return _junit(data, names)
        return _json(data, what, names, history_key)
    except (ValueError, SyntaxError, OSError, LookupError, RecursionError) as error:
        raise UsageError(
            f"{what} is not a timing file: {error}. Give UTF-8 JSON or JUnit XML as docs/history.md lists, "
            "or write one with --export-past-test-times."
        ) from error


def _json(data: bytes, what: str, names: ModuleNames, history_key: str) -> TimingSheet:
    if data.startswith(b"["):  # pytest-split's older list of pairs
        return _by_node_id(dict(msgspec.json.decode(data, type=list[tuple[str, Seconds]])))
    document = json_outline.outline(data)
    if isinstance(version := document.get("version"), int) and version > VERSION:
        raise UsageError(f"{what} has format {version}, and this testrunner reads {VERSION}. Upgrade it.")
    if "job_times" in document:
        return _ours(msgspec.json.decode(data, type=TimesFile), names)
    if "format_version" in document:
        if document["format_version"] != 2:
            raise ValueError(f"its format_version is {document['format_version']!r}, not 2")
        return _pytorch_report(msgspec.json.decode(data, type=_Report))
    if "suites" in document and "total_seconds" in document:
        raise NamesNoModules(f"{what} has no format_version, so it names no modules.")
    if isinstance(next(iter(document.values()), None), dict):
        return _pytorch_tables(data, what, history_key)
    return _by_node_id(msgspec.json.decode(data, type=dict[str, Seconds]))


def _by_node_id(durations: dict[str, float]) -> TimingSheet:
    sheet = TimingSheet()
    for node, seconds in durations.items():
        module, _, case = node.partition("::")
        if case:
            sheet.entry(module).cases[case] = seconds
        else:
            sheet.entry(module).seconds = seconds
    return sheet


def _ours(file: TimesFile, names: ModuleNames) -> TimingSheet:
    sheet = TimingSheet(commit=file.commit or "")
    for key, seconds in file.job_times.items():
        name, _, variant = key.rpartition("@") if "@" in key and not names.knows(key) else (key, "", "")
        job = file.jobs.get(key, JobDetail())
        sheet.entries[name, variant] = ModuleTimes(
            seconds, job.cases, {}, job.overhead, job.whole, job.partial
        )
    return sheet


def _pytorch_tables(data: bytes, what: str, history_key: str) -> TimingSheet:
    """Read the table for the history key, which is JOB/CONFIG, JOB or CONFIG. JOB may contain a slash."""
    tables = msgspec.json.decode(data, type=dict[str, dict[str, dict[str, Seconds]]])
    job, _, config = history_key.rpartition("/")
    candidates = [(job, config), (history_key, "default"), ("default", config), ("default", "default")]
    for job, config in candidates:
        if config in tables.get(job, ()):
            entries = {(name, ""): ModuleTimes(seconds) for name, seconds in tables[job][config].items()}
            return TimingSheet(entries, table=f"{job}/{config}")
    raise UsageError(
        f"{what} has no table for {history_key} and no default. Name one with --history-key JOB/CONFIG."
    )


def _pytorch_report(report: _Report) -> TimingSheet:
    sheet = TimingSheet()
    for name, file in report.files.items():
        entry = sheet.entry(name)
        entry.seconds = file.total_seconds
        for suite_name, suite in file.suites.items():
            for case_name, case in suite.cases.items():
                entry.cases[f"{suite_name}::{case_name}"] = case.seconds
                if case.status in _STATUSES:
                    entry.outcomes[f"{suite_name}::{case_name}"] = _STATUSES[case.status]
    return sheet


def _junit(data: bytes, names: ModuleNames) -> TimingSheet:
    root = junit_tree.parse(data)
    if root.tag not in ("testsuites", "testsuite"):
        raise ValueError(f"its root element is <{root.tag}>")
    sheet, locate = TimingSheet(), cache(partial(_locate, names))
    for suite in root.iter("testsuite"):
        marked = suite.find("properties/property[@name='variant']")  # only our own reports have it
        variant = "" if marked is None else marked.get("value", "")
        for case in suite.iterfind("testcase"):
            if classname := case.get("classname"):  # a module that was skipped or failed whole has none
                module, classes = locate(classname, case.get("file", ""))
                name = case.get("name", "").removesuffix(f"@{variant}" if variant else "")
                _add_case(sheet.entry(module, variant), "::".join([*classes, name]), case)
    return sheet


def _add_case(entry: ModuleTimes, name: str, case: ElementTree.Element) -> None:
    seconds = float(case.get("time") or 0)
    if not 0 <= seconds < 1e9:
        raise ValueError(f"{name} has the time {seconds}")
    entry.cases[name] = entry.cases.get(name, 0.0) + seconds
    for child in case:
        if child.tag in _STATUSES:
            xfailed = child.get("type", "").lower().endswith("xfail")
            entry.outcomes[name] = Outcome.XFAILED if xfailed else _STATUSES[child.tag]


def _locate(names: ModuleNames, classname: str, file: str) -> tuple[str, list[str]]:
    """Split a JUnit classname into module and classes. `file` is a fallback, as it may be a base class's."""
    parts = classname.split(".")
    for cut in range(len(parts), 0, -1):
        if names.knows("/".join(parts[:cut])):
            return "/".join(parts[:cut]), parts[cut:]
    classes = [part for part in parts if part[:1].isupper()]
    return file or "/".join(part for part in parts if part not in classes), classes
