"""What the dispatcher tells reporters while a run goes on, always from one thread."""

from collections.abc import Callable

from testrunner.model import Job, Value
from testrunner.record import Attempt, CaseResult, JobResult, Purpose


class RunStarted(Value, frozen=True):
    jobs: tuple[Job, ...]
    cores: int


class AttemptStarted(Value, frozen=True):
    job: Job
    attempt: int  # a job can have several running at once
    purpose: Purpose


class CaseStarted(Value, frozen=True):
    """Sent when the supervisor sees a case running. A quick case may finish without this event."""

    job: Job
    attempt: int
    case: str


class CaseSlow(Value, frozen=True):
    job: Job
    case: str
    seconds: float


class CaseFinished(Value, frozen=True):
    job: Job
    result: CaseResult
    will_retry: bool = False  # a further CaseFinished gives the verdict


class AttemptFinished(Value, frozen=True):
    job: Job
    attempt: int
    summary: Attempt


class JobFinished(Value, frozen=True):
    """Sent once for each job, also for one that never started. Cases that did not run appear only here."""

    result: JobResult


class Notice(Value, frozen=True):
    text: str
    verbose: bool = False  # show only under -v


Event = (
    RunStarted
    | AttemptStarted
    | CaseStarted
    | CaseSlow
    | CaseFinished
    | AttemptFinished
    | JobFinished
    | Notice
)
Listener = Callable[[Event], None]
