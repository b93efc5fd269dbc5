"""The contract between the dispatcher and whatever runs its tasks, on this machine or on others."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from testrunner import system
from testrunner.model import Hardware, Job, Peaks, Settings, Value
from testrunner.protocol.journal import Collected, FixtureCost, Reports
from testrunner.record import CaseResult, Purpose


class Task(Value, frozen=True):
    """The request for one attempt. Resuming, retrying and helping are all just further tasks."""

    job: Job
    settings: Settings  # the job's own, or those that its marked cases ask for
    number: int = 0  # among the job's attempts
    purpose: Purpose = "first"
    only: dict[str, int] | None = None  # the cases to run, with their places among the job's
    expected: int = 0  # how many cases the job has
    helps: int | None = None  # the attempt whose unstarted cases it takes over
    cut: int = 0  # the index of the first case that it takes over
    marked: bool = False
    list_only: bool = False  # collect, and run nothing
    avoid: dict[str, str] = {}  # the steps that its server must not have taken, each with the reason
    restarts: int = 0  # how often this attempt had to start again
    alone: bool = False  # it gets a machine to itself, because an earlier attempt had to give way

    @property
    def offers_cases(self) -> bool:
        """Whether a helper may take over its unstarted cases."""
        return system.POSIX and self.job.splittable and self.purpose in ("first", "help")


class Machine(Value, frozen=True):
    cores: int
    gpus: tuple[str, ...] = ()
    memory: int | None = None  # the bytes that all jobs together may use
    gpu_memory: dict[str, int] = {}  # the same for each GPU, if they can be measured


class Slot(Value, frozen=True):
    """The part of a machine that a task holds."""

    machine: str
    lanes: tuple[int, ...]
    gpus: tuple[str, ...] = ()  # those that its rule asks for. It sees no others
    gpu_order: tuple[str, ...] = ()  # without such a rule: all of the machine's, as it numbers them
    number: int = 0  # the lowest that no other running task of the run has, on any machine
    variables: dict[str, str] = {}  # those that tell its processes this number
    worker_input: str = ""  # as in `Order`


class Running(Value, frozen=True):
    case: str
    slow_for: float = 0.0


class Finished(Value, frozen=True):
    results: tuple[CaseResult, ...]


class ForController(Value, frozen=True):
    reports: tuple[Reports, ...]


class Remark(Value, frozen=True):
    """Something for the user to see."""

    text: str
    verbose: bool = True  # only under -v


class Usage(Value, frozen=True):
    peaks: Peaks
    is_settled: bool  # it has run for long enough that these are likely to be all it needs


Progress = Collected | Running | Finished | FixtureCost | ForController | Remark | Usage


class Ending(Value, frozen=True):
    """How an attempt ended. Its verdicts have all gone out as progress."""

    forked: bool = False
    note: str = ""
    ending: str = ""
    stopped: str = ""  # why the job's remaining cases must not run
    by_failures: bool = False  # the reason in `stopped` is pytest's -x or --maxfail
    must_restart: bool = False  # its server died, or had imported something that the job needs imported anew
    avoid: dict[str, str] = {}  # the step to avoid on the restart, as in `Task.avoid`
    lost: bool = False  # its machine went away, through no fault of the job
    gave_way: str = ""  # why it was stopped for the sake of other jobs, or through their fault
    failure: CaseResult | None = (
        None  # the one for which it gave way. It counts only if the case never runs again
    )
    peaks: Peaks | None = None
    redo: bool = False  # its coverage or traces were lost too, so its green cases must run again
    waited: float = 0.0  # seconds before its process could start
    slot_setup: float = 0.0  # as in `Attempt`
    leftovers: tuple[str, ...] = ()
    borrowed: tuple[str, ...] = ()  # the submodules that it used without importing them
    logs: tuple[str, ...] = ()  # the text of each process's log


class Stop:
    """How urgently running tasks must end. Signal handlers set it, and supervisors poll it."""

    def __init__(self, *, within: "Stop | None" = None) -> None:
        """`within` is the whole run's, if this one is for a single attempt."""
        self._within = within
        self._requested = self._urgent = False

    def request(self, *, urgent: bool = False) -> "Stop":
        self._urgent |= urgent
        self._requested = True
        return self

    @property
    def requested(self) -> bool:
        """Interrupt them, and allow their teardown a moment."""
        return self._requested or bool(self._within and self._within.requested)

    @property
    def urgent(self) -> bool:
        """Kill them."""
        return self._urgent or bool(self._within and self._within.urgent)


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
        """Called each turn while no machine has the task's GPUs. Raises when none can be expected."""

    def run(self, task: Task, slot: Slot, report: Callable[[Progress], None], stop: Stop) -> Ending:
        """Run one attempt to its end. Several threads call this at once."""
