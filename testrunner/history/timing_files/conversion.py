"""Converting timing files into timings for planning or runs for the history, and timings into a file."""

import math
from collections.abc import Iterator

import msgspec

from testrunner.history import runs
from testrunner.history.runs import Row, StoredJob, StoredRun
from testrunner.history.timing_files import formats
from testrunner.history.timing_files.formats import JobDetail, ModuleTimes, TimesFile, TimingSheet
from testrunner.history.timing_files.module_names import ModuleNames
from testrunner.model import Timing, Timings
from testrunner.protocol.journal import Outcome

_BATCH = "batch:"  # starts the key of a job that runs several modules, whose case ids stay whole


def timings_of(sheet: TimingSheet, names: ModuleNames) -> Timings:
    jobs = {}
    for key, module, _, entry in _matched(sheet, names):
        if entry.cases and len(entry.cases) == list(entry.outcomes.values()).count(Outcome.SKIPPED):
            continue  # the time of a skipped module says nothing
        cases = {_node_id(module, case): seconds for case, seconds in entry.cases.items()}
        jobs[key] = Timing(_total(entry), entry.overhead, cases, whole=entry.whole, partial=entry.partial)
    return Timings(jobs)


def run_of(
    sheet: TimingSheet, names: ModuleNames, run_id: str, started: float, history_key: str
) -> StoredRun:
    """Turn a timing file into a stored run. It is marked instrumented, so our own measurements replace it."""
    jobs: list[StoredJob] = []
    rows: list[Row] = []
    for key, module, variant, entry in _matched(sheet, names):
        rows += [
            (_node_id(module, case), entry.outcomes.get(case, Outcome.PASSED), seconds)
            for case, seconds in entry.cases.items()
        ]
        total = _total(entry)
        overhead = max(0.0, total - math.fsum(entry.cases.values())) if entry.cases else None
        jobs.append(StoredJob(key, module, len(entry.cases), total, variant, overhead))
    return StoredRun(
        runs.VERSION,
        run_id,
        started,
        history_key,
        tuple(jobs),
        *runs.columns(rows),
        commit=sheet.commit,
        instrumented=True,
    )


def mismatch(sheet: TimingSheet, names: ModuleNames, what: str) -> str:
    """A warning when fewer than half of a file's names are our modules, else nothing."""
    named = {name for name, _ in sheet.entries if not name.startswith(_BATCH)}
    unknown = named - names.match(named).keys()
    if not sheet.entries:
        return f"{what} holds no timings."
    if 2 * len(unknown) <= len(named):
        return ""
    example = min(unknown, key=lambda name: (len(name), name))
    few = "None" if unknown == named else f"Only {len(named) - len(unknown)}"
    return (
        f"{few} of the {len(named)} modules in {what} match this project's; "
        f"{example!r} does not. Names must start at the project's root or at a test folder."
    )


def export(timings: Timings, commit: str, history_key: str) -> bytes:
    """Encode timings as JSON. One rounded number on each line keeps the diff between two exports small."""
    jobs = sorted(timings.jobs.items())
    details = {
        key: JobDetail(
            overhead=_rounded(timing.overhead),
            whole=timing.whole,
            partial=timing.partial,
            cases={
                case if key.startswith(_BATCH) else case.partition("::")[2]: _rounded(seconds)
                for case, seconds in timing.cases.items()
            },
        )
        for key, timing in jobs
        if timing.cases
    }
    file = TimesFile(
        version=formats.VERSION,
        commit=commit,
        history_key=history_key,
        job_times={key: _rounded(timing.seconds) for key, timing in jobs},
        jobs=details,
    )
    return msgspec.json.format(msgspec.json.encode(file), indent=1) + b"\n"


def _rounded(seconds: float) -> float:
    return round(float(f"{seconds:.3g}"), 3)


def _matched(sheet: TimingSheet, names: ModuleNames) -> Iterator[tuple[str, str, str, ModuleTimes]]:
    """Yield the job key, module, variant and times of each entry that matches a module of this project."""
    modules = names.match({name for name, _ in sheet.entries})
    for (name, variant), entry in sheet.entries.items():
        if module := name if name.startswith(_BATCH) else modules.get(name):
            yield f"{module}@{variant}" if variant else module, module, variant, entry


def _node_id(module: str, case: str) -> str:
    if module.startswith(_BATCH):
        return case
    return f"{module}::{case}" if case else module


def _total(entry: ModuleTimes) -> float:
    return math.fsum(entry.cases.values()) if entry.seconds is None else entry.seconds
