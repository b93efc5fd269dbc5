"""The estimates that a store's runs add up to, kept in the store so that nobody reads all the runs.

The summary is only a cache. It lists the recent runs that it includes, and every reader adds those that it
lacks, so nothing is lost when several writers replace it at once.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

import msgspec
from msgspec import Raw

from testrunner.files import slug
from testrunner.history import packing, runs
from testrunner.history.runs import StoredRun
from testrunner.history.samples import Samples
from testrunner.history.store import BadRecord, Store, StoreError
from testrunner.model import Timings, Value

VERSION = 1
LISTED = 500  # the newest runs that are compared with the summary
FETCHED = 100  # at most this many of them are read
LATE_SECONDS = 86400  # a run this much older than a job's latest run is ignored for that job
FORGOTTEN_SECONDS = 180 * 86400


class Entry(Value, frozen=True):
    started: float  # of its latest run
    updated: float  # when that run was added, which for an import is much later
    samples: Raw  # of Samples, decoded only for the jobs that a new run holds


class Summary(Value, frozen=True):
    version: int
    included: tuple[str, ...] = ()  # keys of runs
    timings: Timings = Timings()
    jobs: dict[str, Entry] = {}


def read(store: Store, history_key: str, skipped: Callable[[str], object], repair: bool = False) -> Summary:
    """Load the stored summary, and add the recent runs that it does not include yet.

    With `repair`, a summary that was damaged or out of date is written back for the next reader.
    """
    summary, damaged = Summary(VERSION), False
    try:
        summary = packing.load(store, _key(history_key), Summary, VERSION) or summary
    except BadRecord as error:
        skipped(f"Rebuilt the estimates from the latest runs: {error}")
        damaged = True
    newest, included = store.list(runs.folder_of(history_key), LISTED), set(summary.included)
    lacking = [key for key in newest if key not in included][:FETCHED]
    summary = extend(summary, runs.fetch(store, lacking[::-1], skipped))
    summary = msgspec.structs.replace(summary, included=tuple(newest))
    if repair and (damaged or lacking):
        with suppress(StoreError):
            write(store, history_key, summary)
    return summary


def write(store: Store, history_key: str, summary: Summary, compress: bool = True) -> None:
    store.put(_key(history_key), packing.pack(summary, level=int(compress)))


def add_runs(
    store: Store, new: Sequence[StoredRun], skipped: Callable[[str], object], compress: bool = True
) -> int:
    """Store runs of one history key, oldest first. Returns the size of the largest record."""
    key = new[0].history_key
    known = read(store, key, skipped)
    size = max(runs.write_run(store, run) for run in new)
    write(store, key, extend(known, new), compress)
    return size


def extend(summary: Summary, oldest_first: Iterable[StoredRun]) -> Summary:
    changed: dict[str, Samples] = {}
    latest = {key: entry.started for key, entry in summary.jobs.items()}
    included, now = set(summary.included), time.time()
    for run in oldest_first:
        if runs.key_of(run) in included:
            continue
        included.add(runs.key_of(run))
        for job, rows in run.by_job():
            if run.started < latest.get(job.key, 0.0) - LATE_SECONDS:
                continue
            if job.key not in changed:
                changed[job.key] = _samples(summary.jobs.get(job.key))
            changed[job.key].add(run, job, rows)
            latest[job.key] = max(min(run.started, now), latest.get(job.key, 0.0))
    if not changed:
        return summary

    jobs, timings, failed = dict(summary.jobs), dict(summary.timings.jobs), dict(summary.timings.failed)
    for key, samples in changed.items():
        jobs[key] = Entry(latest[key], now, Raw(msgspec.json.encode(samples)))
        failed[key] = tuple(samples.failed)
        if timing := samples.timing():
            timings[key] = timing
    jobs = {key: entry for key, entry in jobs.items() if now - entry.updated < FORGOTTEN_SECONDS}
    return Summary(
        VERSION,
        tuple(sorted(included)[:LISTED]),
        Timings(
            {key: timing for key, timing in timings.items() if key in jobs},
            {key: cases for key, cases in failed.items() if cases and key in jobs},
        ),
        jobs,
    )


def _samples(entry: Entry | None) -> Samples:
    try:
        return msgspec.json.decode(entry.samples, type=Samples) if entry else Samples()
    except msgspec.DecodeError:
        return Samples()


def _key(history_key: str) -> str:
    return f"summaries/{slug(history_key)}.v{VERSION}.json.gz"
