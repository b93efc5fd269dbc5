"""The immutable record that history keeps of a run: ids, outcomes and durations, in columns."""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated

from msgspec import Meta

from testrunner.files import slug
from testrunner.history import packing
from testrunner.history.store import BadRecord, FolderStore, Store
from testrunner.model import Peaks, Value
from testrunner.protocol.journal import Outcome
from testrunner.record import JobResult, RunRecord

VERSION = 1
# A case's outcome is stored as its index here, so only append.
OUTCOMES = (
    Outcome.PASSED,
    Outcome.FAILED,
    Outcome.ERRORED,
    Outcome.SKIPPED,
    Outcome.XFAILED,
    Outcome.CRASHED,
    Outcome.TIMED_OUT,
    Outcome.NOT_RUN,
)
_CODES = {outcome: code for code, outcome in enumerate(OUTCOMES)}
END_OF_TIME_MS = 10**13 - 1
_PARALLEL_READS = 16
IMPORTED = "import-"  # starts the id of a run that `stats import` made from a file

Count = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Row = tuple[str, Outcome, float]  # a case's id, outcome and seconds


class StoredJob(Value, frozen=True):
    """One job of a run. It owns the next `cases` rows of the run's columns."""

    key: str  # Job.key
    module: str
    cases: Count
    seconds: Seconds  # in all its attempts
    variant: str = ""
    overhead: Seconds | None = None  # of one attempt, outside its cases; None after a crash or retry
    piece: bool = False  # other shards ran the rest of the module
    filtered: bool = False  # a selector or an argument may have dropped cases
    collected: Count = 0
    digest: str = ""
    deselected: tuple[str, ...] = ()  # JobResult.deselected
    setup: Seconds = 0.0  # Attempt.slot_setup
    peaks: Peaks | None = None


class StoredRun(Value, frozen=True):
    """`ids`, `outcomes` and `seconds` have one row for each case, job after job."""

    version: int
    id: str
    started: Annotated[float, Meta(ge=0, lt=END_OF_TIME_MS // 1000)]  # Unix time
    history_key: str
    jobs: tuple[StoredJob, ...]
    ids: tuple[str, ...]
    outcomes: bytes  # one byte each: an index into OUTCOMES
    seconds: bytes  # little-endian float32, without session fixtures, which count as overhead
    flaky: tuple[Count, ...] = ()  # the rows that failed and then passed on a retry
    commit: str = ""
    branch: str = ""
    clean: bool = False
    instrumented: bool = False  # coverage or tracing slowed it, or another tool measured it

    def __post_init__(self) -> None:
        rows = sum(job.cases for job in self.jobs)
        if not rows == len(self.ids) == len(self.outcomes) == len(self.seconds) / 4:
            raise ValueError("its columns differ in length")
        if self.outcomes.translate(None, bytes(range(len(OUTCOMES)))) or max(self.flaky, default=-1) >= rows:
            raise ValueError("it holds an unknown outcome or row")

    @property
    def imported(self) -> bool:
        return self.id.startswith(IMPORTED)

    def by_job(self) -> Iterator[tuple[StoredJob, list[Row]]]:
        seconds = struct.unpack(f"<{len(self.ids)}f", self.seconds)
        rows = zip(self.ids, (OUTCOMES[code] for code in self.outcomes), seconds, strict=True)
        for job in self.jobs:
            yield job, [next(rows) for _ in range(job.cases)]


def columns(rows: Sequence[Row]) -> tuple[tuple[str, ...], bytes, bytes]:
    """The `ids`, `outcomes` and `seconds` of a StoredRun."""
    return (
        tuple(row[0] for row in rows),
        bytes(_CODES[row[1]] for row in rows),
        struct.pack(f"<{len(rows)}f", *(row[2] for row in rows)),
    )


def condense(record: RunRecord) -> StoredRun:
    jobs, rows = [], []
    for result in record.results:
        own = _rows(result)
        job, seconds = result.job, sum(attempt.seconds for attempt in result.attempts)
        ran_cleanly = bool(result.attempts) and not any(
            attempt.ending or attempt.purpose in ("resume", "retry") for attempt in result.attempts
        )
        outside = max(0.0, seconds - sum(row[2] for row in own))
        rows += own
        jobs.append(
            StoredJob(
                key=job.key,
                module=job.module,
                cases=len(own),
                seconds=round(seconds, 4),
                variant=job.variant,
                overhead=round(outside / len(result.attempts), 4) if ran_cleanly else None,
                piece=job.piece is not None,
                filtered=record.filtered or bool(job.select or job.deselect),
                deselected=() if record.filtered else result.deselected,
                collected=result.collected,
                digest=result.digest,
                setup=max((attempt.slot_setup for attempt in result.attempts), default=0.0),
                peaks=result.peaks,
            )
        )
    return StoredRun(
        VERSION,
        record.id,
        record.started,
        record.history_key,
        tuple(jobs),
        *columns(rows),
        flaky=tuple(
            row for row, (_, case) in enumerate(record.cases()) if case.flaky or 0 < case.failures < case.runs
        ),
        commit=record.commit,
        branch=record.branch,
        clean=record.clean,
        instrumented=record.instrumented,
    )


def _rows(result: JobResult) -> list[Row]:
    """A row for each case. Session fixture time is subtracted from the case that happened to set them up."""
    setup_left = {index: attempt.shared_setup for index, attempt in enumerate(result.attempts)}
    rows = []
    for case in result.cases:
        setup = setup_left.pop(case.attempt) if 0 < setup_left.get(case.attempt, 0) <= case.seconds else 0.0
        rows.append((case.id, case.outcome, case.seconds - setup))
    return rows


def folder_of(history_key: str) -> str:
    return f"runs/{slug(history_key)}/"


def key_of(run: StoredRun) -> str:
    """The run's key in a store. Later runs get smaller keys, so a listing starts with the newest."""
    countdown = END_OF_TIME_MS - int(run.started * 1000)
    return f"{folder_of(run.history_key)}{countdown:013d}-{slug(run.id)}.json.gz"


def is_imported(key: str) -> bool:
    return key.rpartition("/")[2].partition("-")[2].startswith(IMPORTED)


def write_run(store: Store, run: StoredRun) -> int:
    """Store the run, and return its size in bytes."""
    data = packing.pack(run)
    store.put(key_of(run), data)
    return len(data)


def read_runs(
    store: Store, history_key: str, limit: int | None, skipped: Callable[[str], object] = lambda why: None
) -> Iterator[StoredRun]:
    """Read runs, newest first. `skipped` is called with a message for each record that cannot be used.

    Real runs fill `limit` before imported ones, because files that were just downloaded all look new.
    """
    keys = store.list(folder_of(history_key), limit)
    if len(keys) == limit and any(map(is_imported, keys)):
        keys = sorted(sorted(store.list(folder_of(history_key)), key=is_imported)[:limit])
    return fetch(store, keys, skipped)


def history_keys(store: Store) -> list[str]:
    newest = [key for folder in store.folders("runs/") for key in store.list(folder, 1)]
    return sorted(run.history_key for run in fetch(store, newest, lambda why: None))


def fetch(store: Store, keys: Sequence[str], skipped: Callable[[str], object]) -> Iterator[StoredRun]:
    def load(key: str) -> StoredRun | None:
        try:
            return packing.load(store, key, StoredRun, VERSION)
        except BadRecord as error:
            skipped(f"Skipped a stored run: {error}")
            return None

    if isinstance(store, FolderStore) or len(keys) < 2:
        return filter(None, map(load, keys))
    return filter(None, _load_batches(load, keys))


def _load_batches(load: Callable[[str], StoredRun | None], keys: Sequence[str]) -> Iterable[StoredRun | None]:
    """Load the keys in order, one batch of parallel requests at a time, which bounds the memory."""
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_PARALLEL_READS) as pool:
        for start in range(0, len(keys), _PARALLEL_READS):
            yield from pool.map(load, keys[start : start + _PARALLEL_READS])
