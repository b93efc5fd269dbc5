"""The frozen values that every part shares: jobs, plans and timings. Their results are in `record.py`.

A *module* is a test file, named by its POSIX path from the project's root. A *case* is one test, named by
its pytest node id; the second of two equal ids ends in ` #2`.
"""

import math
from collections.abc import Iterable
from functools import reduce
from typing import Literal

from msgspec import Struct

from testrunner.protocol.journal import Backend

PLAN_VERSION = 1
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
    # How many of the devices that it saw it needed: 2 if it used the second and no later one. None if unknown.
    gpus: int | None = None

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
