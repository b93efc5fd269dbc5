"""What the runner and a cluster worker hand each other. Dask carries each as msgpack bytes."""

from testrunner.execution.recipes import Invocation
from testrunner.execution.tasks import Ending, Machine, Slot, Task
from testrunner.model import Job, Value
from testrunner.project.source import Source

# One topic for all runs: a scheduler keeps the last events of every topic for as long as it lives.
TOPIC = "testrunner"


class Environment(Value, frozen=True):
    """The runner's checkout and environment, which a worker's must equal."""

    root: str
    prefix: str  # the root's path within its repository
    commit: str
    token: str  # also written to a file; a worker that reads the same value shares the runner's folder
    files: dict[bytes, str]  # path from the root -> git's id for the content
    outputs: tuple[bytes, ...]  # paths that the runner writes, which no worker needs
    packages: dict[str, str]
    variables: dict[str, str]  # digests of the environment variables that change what pytest runs


class Invitation(Value, frozen=True):
    original: Environment
    env: dict[str, bytes]
    invocation: Invocation
    sources: dict[str, Source]
    lazy_imports: dict[str, dict[str, int]]  # the runner remembers them, since workers come and go
    modules: tuple[str, ...]  # the selected modules of all shards
    jobs: tuple[Job, ...]


class Welcome(Value, frozen=True):
    agent: str
    machine: Machine  # with the memory that was free when it joined


class Assignment(Value, frozen=True):
    tag: str  # marks the attempt's events
    task: Task
    slot: Slot
    handover: "Handover | None" = None
    common_imports: tuple[str, ...] = ()  # heavy libraries that several modules have imported lazily


class Handover(Value, frozen=True):
    """Unstarted cases, cut from an attempt on one worker for a helper on another."""

    digest: str = ""
    start: int = 0
    stop: int = 0


class Delivery(Value, frozen=True):
    ending: Ending
    seconds: float = 0.0
    artifacts: dict[str, bytes] = {}  # the coverage data and traces in the job's folder, by file name
    lazy_imports: dict[str, int] = {}
