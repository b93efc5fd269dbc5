"""The contract between the dispatcher and whatever runs its tasks, on this machine or on others."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from testrunner.model import Backend, CaseResult, Hardware, Job, Purpose, Settings, Value


class Task(Value, frozen=True):
    """The request for one attempt. Resuming, retrying and helping are all just further tasks."""

    job: Job
    settings: Settings  # the job's own, or those that its marked cases ask for
    number: int = 0  # among the job's attempts
    purpose: Purpose = "first"
    only: dict[str, int] | None = None  # the cases to run, with their places among the job's
    expected: int = 0  # how many cases the job has
    helps: int | None = None  # the attempt whose unstarted cases it takes over
    cut: int = 0  # the first of those
    marked: bool = False
    list_only: bool = False  # collect, and run nothing


class Machine(Value, frozen=True):
    cores: int
    gpus: tuple[str, ...] = ()


class Slot(Value, frozen=True):
    """The part of a machine that a task holds."""

    machine: str
    lanes: tuple[int, ...]
    gpus: tuple[str, ...] = ()


class Collected(Value, frozen=True, tag="collected", tag_field="kind"):
    digest: str
    total: int
    cases: tuple[str, ...] | None  # the job's cases; only its first attempt lists them
    run: tuple[str, ...]  # those that this attempt will run
    first: int  # the place of run[0] in the claim that helpers share
    divisible: bool
    seconds: float  # what starting and importing took
    ranked: dict[str, tuple[Backend, int]]  # marked cases, with their backend and world size
    ordered: bool = False  # its cases must stay in one process
    dependent: bool = False  # its cases need the earlier ones to have run in the same process
    deselected: tuple[str, ...] = ()  # the test functions of which pytest's options or hooks dropped a case


class Running(Value, frozen=True, tag=True, tag_field="kind"):
    case: str
    slow_for: float = 0.0


class Finished(Value, frozen=True, tag=True, tag_field="kind"):
    results: tuple[CaseResult, ...]


class FixtureCost(Value, frozen=True, tag="fixture", tag_field="kind"):
    """A fixture that is wider than one case is being set up, or has been."""

    scope: str
    seconds: float | None = None  # None until it is done


class Remark(Value, frozen=True, tag=True, tag_field="kind"):
    """Something for the user to see."""

    text: str
    verbose: bool = True  # only under -v


Progress = Collected | Running | Finished | FixtureCost | Remark


class Ending(Value, frozen=True):
    """How an attempt ended. Its verdicts have all gone out as progress."""

    forked: bool = False
    note: str = ""
    ending: str = ""
    stopped: str = ""  # why the job's remaining cases must not run
    by_failures: bool = False  # that is pytest's -x or --maxfail
    lost: bool = False  # its machine went away, through no fault of the job
    redo: bool = False  # and took the coverage or traces of its green cases with it
    waited: float = 0.0  # seconds before its process could start
    leftovers: tuple[str, ...] = ()
    logs: tuple[str, ...] = ()  # the text of each process's log


@dataclass
class Stop:
    """How urgently running tasks must end. Signal handlers set it, and supervisors poll it."""

    requested: bool = False  # interrupt them, and allow their teardown a moment
    urgent: bool = False  # kill them


class Executor(Protocol):
    @property
    def hardware(self) -> Hardware:
        """The backends and GPUs that a job can get. Finding out may take seconds."""

    def machines(self) -> Mapping[str, Machine]:
        """The machines that take tasks right now. It is asked at every turn, so it must be quick."""

    def prepare(self, jobs: Sequence[Job]) -> None:
        """Learn which jobs are coming."""

    def would_wait(self, task: Task) -> bool:
        """Whether the task would only sit and wait for a warm server."""

    def stranded(self, task: Task) -> None:
        """Hear, at every turn, that nothing runs and no machine has the task's GPUs. Raises once that is final."""

    def run(self, task: Task, slot: Slot, report: Callable[[Progress], None], stop: Stop) -> Ending:
        """Run one attempt to its end. Several threads call this at once."""
