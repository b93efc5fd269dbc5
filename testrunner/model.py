"""The frozen values that every part shares: jobs, plans, timings and the record of a run.

A *module* is a test file, named by its POSIX path from the project's root. A *case* is one test, named by
its pytest node id; the second of two equal ids ends in ` #2`.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Literal

from msgspec import Struct

from testrunner.errors import ExitCode
from testrunner.protocol.journal import Backend as Backend
from testrunner.protocol.journal import Outcome as Outcome

PLAN_VERSION = 1
RECORD_VERSION = 1
USUAL_WORLD_SIZE = 3

Framework = Literal["pytest", "script"]
Isolation = Literal["fork", "spawn", "case"]
Launch = Literal["env", "ranks", "mpiexec"]
InitMethod = Literal["env", "file"]
Platform = Literal["windows", "macos", "linux", "rocm"]


class Value(Struct, frozen=True, omit_defaults=True):
    """Base of immutable data that is stored without its defaults."""


class Settings(Value, frozen=True):
    """What the rules say about one job."""

    framework: Framework = "pytest"
    serial: bool = False
    group: str = ""
    isolation: Isolation = "fork"
    own_process: bool = False  # the project has asked for "fork", so it never shares its slot's process
    split: bool | None = None  # None: allowed if the project uses xdist's -n or pytest-split
    batch: str = ""
    timeout: float = 1800.0
    retries: int = 0
    cpus: int = 1
    gpus: int | float = 0  # below 1, a share of one device
    memory: int = 0  # the bytes that it needs, or 0 to go by its history
    env: dict[str, str] = {}
    args: tuple[str, ...] = ()
    cwd: str = ""
    tags: tuple[str, ...] = ()
    skip_on: tuple[Platform, ...] = ()
    inputs: tuple[str, ...] = ()
    always_run: bool = False
    setup: tuple[str, ...] = ()
    requires: tuple[str, ...] = ()
    coverage: bool = True
    drop_args: tuple[str, ...] = ()
    launch: Launch = "env"
    backend: Backend | None = None
    init_method: InitMethod = "env"
    world_size: int | None = None  # None: chosen from the machine that runs the job

    @property
    def distributed(self) -> bool:
        return self.backend is not None or self.launch != "env"

    @property
    def devices(self) -> int:
        """How many GPUs it sees."""
        return math.ceil(self.gpus)

    def width(self, cores: int) -> int:
        """How many of a machine's cores the job holds. A job with more ranks than cores holds all of them."""
        processes = (self.world_size or USUAL_WORLD_SIZE) if self.distributed else 1
        return cores if self.serial else min(cores, self.cpus * processes)


class Peaks(Value, frozen=True):
    """The most that a job has used at one time."""

    memory: int = 0  # bytes, less what it shares with its server
    gpu_memory: int = 0  # bytes, on any one device
    gpus: int | None = (
        None  # it used no device after the first so many that it saw. None where that could not be seen
    )

    def joined(self, other: "Peaks") -> "Peaks":
        """The larger of each."""
        gpus = max((count for count in (self.gpus, other.gpus) if count is not None), default=None)
        return Peaks(max(self.memory, other.memory), max(self.gpu_memory, other.gpu_memory), gpus)


def highest(all_peaks: Iterable[Peaks | None]) -> Peaks | None:
    measured = [peaks for peaks in all_peaks if peaks]
    return reduce(Peaks.joined, measured) if measured else None


class Seeds(Value, frozen=True):
    """What chance decides for a job."""

    hash: int  # PYTHONHASHSEED
    random: int  # for the global generators of `random`, NumPy and torch
    shuffle: int | None = None  # for the order of its cases
    is_fixed: bool = False  # every attempt gets the same `random`, as in a rerun
    plugin: int | None = None  # for pytest-randomly, in place of the session's seed

    def of_attempt(self, number: int) -> "Seeds":
        return Seeds(
            self.hash, self.random + (0 if self.is_fixed else number), self.shuffle, plugin=self.plugin
        )


class Piece(Value, frozen=True):
    """Part of a module that a plan spreads over shards. Exactly one piece of a module is its `rest`."""

    index: int  # from 1
    count: int
    cases: tuple[str, ...]  # the cases or whole classes that it runs; for the rest, those that it leaves out
    rest: bool = False


class Job(Value, frozen=True):
    """What gets scheduled: a module, or a piece of one, in one variant."""

    module: str
    variant: str = ""
    settings: Settings = Settings()
    batched: tuple[str, ...] = ()  # further modules that share its process
    unlisted: tuple[str, ...] = ()  # its modules that a rule adds and pytest would not discover
    select: tuple[str, ...] = ()  # node ids to keep, each with all below it; none keeps everything
    deselect: tuple[str, ...] = ()
    rerun: tuple[str, ...] = ()  # under --lf, the ids that failed; it keeps only those
    piece: Piece | None = None
    splittable: bool = False  # its cases may run in separate processes
    whole_classes: bool = False  # split only between classes; the cases outside classes stay together
    estimate: float = 0.0  # seconds, start-up included
    peaks: Peaks | None = None  # in its recent runs
    seeds: Seeds | None = None  # drawn when it is about to run
    after: str = ""  # from --run-after: the places of further cases to run
    repeat: int = 0  # its number among the copies that --repeat or `diagnose` runs
    skip: str = ""  # why the machine that got it cannot run it
    broken: bool = False  # `skip` is a fault of the machine, so the job fails instead of skipping

    @property
    def can_be_cut(self) -> bool:
        """Whether its cases could run apart, if the project allowed it. The cells of a notebook cannot."""
        return self.settings.framework == "pytest" and not self.settings.batch and self.module.endswith(".py")

    @property
    def splits_between_cores(self) -> bool:
        """Whether it may be split between cores. Not if it needs more than cores, such as GPUs or ranks."""
        rules = self.settings
        return self.splittable and not (rules.serial or rules.group or rules.gpus or rules.distributed)

    @property
    def splits_between_shards(self) -> bool:
        return self.splittable and not (self.select or self.deselect)

    @property
    def modules(self) -> tuple[str, ...]:
        return (self.module, *self.batched)

    @property
    def key(self) -> str:
        """The job's name in history, such as `tests/test_a.py@gloo`. The pieces of a module share it."""
        name = f"batch:{self.settings.batch}" if self.settings.batch else self.module
        return f"{name}@{self.variant}" if self.variant else name

    @property
    def id(self) -> str:
        name = f"{self.key} ({self.piece.index}/{self.piece.count})" if self.piece else self.key
        return f"{name} (run {self.repeat})" if self.repeat else name


class Omission(Value, frozen=True):
    """A module or job that planning left out."""

    name: str
    step: Literal["select", "slice", "exclude", "platform", "backend", "impact", "unchanged", "shard"]
    reason: str


class Selection(Value, frozen=True):
    """The jobs that survived planning so far, in discovery order."""

    jobs: tuple[Job, ...]
    omissions: tuple[Omission, ...] = ()
    reasons: dict[str, str] = {}  # job key -> why a change selected it
    notes: tuple[str, ...] = ()  # sentences to show before the run


class Links(Value, frozen=True):
    """What one module's marks say about the cases of other modules."""

    offers: frozenset[str] = frozenset()  # the names that its `dependency` marks give to its cases
    needs: frozenset[str] = frozenset()  # the names and node ids on which its cases depend
    takes_part: bool = False  # it has a `dependency` mark, so other modules can depend on it
    offers_any: bool = False  # a `dependency` name is computed, so it could be any name
    needs_any: bool = False
    neighbours: frozenset[str] = frozenset()  # the cases that its `order` marks name
    groups: frozenset[str] = frozenset()  # from `xdist_group`


class Source(Value, frozen=True):
    """What a Python file's text shows without importing it. It depends on the file's content alone."""

    cases: int = 0  # a guess
    lines: int = 0
    is_empty: bool = False  # importing it does nothing
    first_imports: tuple[str, ...] = ()  # the imports at its very top, as `module` or `module:name`
    imports: tuple[str, ...] = ()  # the modules that its top level imports unconditionally
    reaches: tuple[str, ...] = ()  # dotted names that it uses on imported packages, as `xml.dom`
    port: int = 0  # a fixed port on which its ranks connect, or 0
    ranked: bool = False  # it mentions the `distributed` marker
    ordered: bool = False  # it mentions a mark that orders cases
    links: Links | None = None
    uses_dynamo: bool = False  # its cases make torch import its compiler
    spawns: bool = False  # it starts children with multiprocessing's spawn method
    databases: tuple[str, ...] = ()  # the Django databases that its cases name, or `__all__`
    uses_process_tree: bool = False  # it asks for a process's parent, children or group


class Hardware(Value, frozen=True):
    gpus: tuple[str, ...] = ()  # as CUDA_VISIBLE_DEVICES names them
    unavailable: dict[str, str] = {}  # a backend, "mpiexec" or "torch" -> why it cannot be used
    may_grow: bool = False  # machines with more GPUs may still join


class Timing(Value, frozen=True):
    """The expected cost of one job."""

    seconds: float  # the whole job, `overhead` included
    overhead: float = 0.0  # start-up, import and exit: what each further piece pays again
    cases: dict[str, float] = {}  # case id -> seconds, in the file's order where that is known
    partial: bool = False  # only filtered or unfinished runs timed it, so it may hold more cases
    whole: bool = False  # its case ids change between runs, so it cannot be split between shards
    setup: float = 0.0  # what its slot does once for all its jobs. It is no part of `seconds`
    peaks: Peaks | None = None


class Timings(Value, frozen=True):
    jobs: dict[str, Timing] = {}  # by job key
    failed: dict[str, tuple[str, ...]] = {}  # job key -> cases that failed when they last ran


class Evidence(Value, frozen=True):
    """What change selection reads beyond the checkout. Shards pin it, so that they agree."""

    merge_base: str = ""
    traces: bytes = b""


class Plan(Value, frozen=True):
    version: int
    id: str  # digest of which job is in which shard: equal for all shards that agree
    shards: tuple[tuple[Job, ...], ...]
    omissions: tuple[Omission, ...] = ()
    reasons: dict[str, str] = {}  # job key -> why a change selected it
    notes: tuple[str, ...] = ()
    basis: str = ""  # what the estimates came from, in words
    commit: str = ""
    history_key: str = ""


class RankReport(Value, frozen=True):
    """One rank's part in a case that did not pass."""

    rank: int
    outcome: Outcome
    detail: str = ""
    output: str = ""


class CaseResult(Value, frozen=True):
    """The verdict on one case. For a fault of the whole module, such as a failed import, `id` is its path."""

    id: str
    outcome: Outcome
    seconds: float = 0.0
    reason: str = ""  # one line
    detail: str = ""  # traceback or stacks
    output: str = ""  # captured output: head and tail
    line: int = 0  # where the case is defined, from 1
    attempt: int = 0  # index into the job's attempts
    ranks: tuple[RankReport, ...] = ()  # the first real failure first
    earlier: "tuple[CaseResult, ...]" = ()  # the tries before this one
    quarantined: bool = False
    properties: tuple[tuple[str, str], ...] = ()  # from pytest's `record_property`
    seeds: Seeds | None = None  # for a failure: those of its process
    after: str = ""  # for a failure: the places of the cases that ran before it in its process, as in "1-4,7"
    runs: int = 1  # under --repeat, how often it ran. The result is then that of its first failure, if any
    failures: int = 0  # under --repeat, how many of those runs failed

    @property
    def flaky(self) -> bool:
        return self.outcome is Outcome.PASSED and bool(self.earlier)

    @property
    def blocks(self) -> bool:
        """Whether it keeps the run from being green."""
        return not self.outcome.is_green and not (self.quarantined and self.outcome.is_failure)


Purpose = Literal["first", "help", "resume", "retry", "ranked"]


class Attempt(Value, frozen=True):
    """One execution of a job. A `help` attempt takes over part of a running module; `ranked` runs ranks."""

    start: float  # seconds since the run began
    seconds: float
    purpose: Purpose = "first"
    lane: int = 0  # the first of the cores that it held
    cores: int = 1
    worker: str = ""  # the cluster worker
    forked: bool = True
    note: str = ""  # why it could not use the warm server
    ending: str = ""  # how the process ended, when not cleanly
    shared_setup: float = 0.0  # seconds in session- and package-scoped fixtures
    leftovers: tuple[str, ...] = ()  # processes that outlived it and were ended
    logs: tuple[str, ...] = ()  # relative to the report folder; one for each rank
    slot_setup: float = 0.0  # seconds that its slot had spent on the session's start and fixtures
    peaks: Peaks | None = None  # None where it was not measured
    gave_way: bool = False  # it clashed with other jobs, as `ending` says, so a further attempt ran alone


class JobResult(Value, frozen=True):
    job: Job
    cases: tuple[CaseResult, ...]  # in the file's order
    attempts: tuple[Attempt, ...] = ()
    collected: int = 0  # cases in the whole module after -k, -m and selectors, those of other pieces included
    digest: str = ""  # of those cases' ids, whatever their order
    ordered: bool = False  # ordering marks, or a loop of the project's own, keep its cases in one process
    deselected: tuple[str, ...] = ()  # the test functions of which pytest's options or hooks dropped a case

    @property
    def peaks(self) -> Peaks | None:
        return highest(attempt.peaks for attempt in self.attempts)

    @property
    def was_split(self) -> bool:
        helped = any(attempt.purpose == "help" for attempt in self.attempts) and any(
            self.attempts[case.attempt].purpose == "help" for case in self.cases
        )
        return helped or (self.job.piece is not None and not self.ordered)

    @property
    def passed(self) -> bool:
        return all(case.outcome.is_green for case in self.cases)


class Warned(Value, frozen=True):
    """A warning that pytest recorded."""

    text: str
    place: str
    count: int


class RerunCommand(Value, frozen=True):
    """The shell text around a case's name in the command that runs it again."""

    program: str = "testrunner"
    arguments: str = ""
    taken_flags: tuple[
        str, ...
    ] = ()  # those of ours that the project defines too, so that they need a prefix
    folder: str = "."  # where the run was started, from the project's root


class RunRecord(Value, frozen=True):
    """All that is known about one run: `run.json` in its report folder."""

    version: int
    id: str  # sorts by start time
    started: float  # Unix time
    seconds: float
    results: tuple[JobResult, ...]
    plan: str = ""
    shard: tuple[int, int] = (1, 1)
    cores: int = 1
    omissions: tuple[Omission, ...] = ()
    notes: tuple[str, ...] = ()
    commit: str = ""
    branch: str = ""
    clean: bool = False  # the checkout had no uncommitted change
    history_key: str = ""
    filtered: bool = False  # -k, -m, --lf or passed-through arguments may have dropped cases
    instrumented: bool = False  # coverage, tracing or a debugger slowed it
    has_coverage: bool = False  # its report folder holds coverage data
    signal: int = 0  # the signal that interrupted it
    problems: tuple[str, ...] = ()  # faults of the whole run, such as coverage under its threshold
    may_be_empty: bool = False  # having no cases is expected, because of sharding, selection or the platform
    warnings: tuple[Warned, ...] = ()  # the most frequent first
    rerun_command: RerunCommand = RerunCommand()

    def cases(self) -> Iterator[tuple[Job, CaseResult]]:
        for result in self.results:
            for case in result.cases:
                yield result.job, case

    def counts(self) -> Counter[Outcome]:
        return Counter(case.outcome for _, case in self.cases())

    @property
    def exit_code(self) -> ExitCode:
        if self.signal:
            return ExitCode(128 + self.signal)
        if self.problems or any(case.blocks for _, case in self.cases()):
            return ExitCode.FAILED
        return ExitCode.PASSED if self.may_be_empty or self._matched() else ExitCode.NO_TESTS

    def _matched(self) -> bool:
        """Whether the selection held a case. As in pytest, a module that skips itself at import has none."""
        if any(
            case.outcome is not Outcome.SKIPPED or case.id not in job.modules for job, case in self.cases()
        ):
            return True
        # The cases of a job that this machine cannot run are unknown, so a filter may have matched none.
        filtered = any(result.deselected for result in self.results)
        return not filtered and any(result.job.skip for result in self.results)
