"""What the runner sends to test processes, and the files through which they answer."""

import os
import signal
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

from testrunner.protocol.case_filters import CaseFilter
from testrunner.protocol.messages import message
from testrunner.protocol.slot_requests import SlotPlan

# Asks a job for the stacks of its threads. Tests have uses for SIGUSR1 and SIGUSR2, but hardly for this one.
STACKS_SIGNAL: int = (
    getattr(signal, "SIGRTMAX", 0) - 3 if hasattr(signal, "SIGRTMAX") else getattr(signal, "SIGINFO", 0)
)
THREADS = "OMP_NUM_THREADS"  # also the label that a job reports as stale when it must do without ours
FREEZING = "gc.freeze"  # the label that a job reports as stale when it needs `gc.unfreeze`
GENERATOR = "generator of "  # begins the names of the properties that `Order.notes_generators` asks for
WHOLE_ENVIRONMENT = "*"  # among a server's reads: the project took a copy of every variable
# What may differ between two jobs of one server.
GPU_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
JOB_VARIABLES = (
    *("BACKEND", "WORLD_SIZE", "INIT_METHOD", "TEMP_DIR", "TEST_REPORT_SOURCE_OVERRIDE", "MASTER_ADDR"),
    *("MASTER_PORT", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", *GPU_VARIABLES),
)
SLOT_VARIABLES = (
    "TESTRUNNER_SLOT",
    "PYTEST_XDIST_WORKER",
    "PYTEST_XDIST_WORKER_COUNT",
    "PYTEST_XDIST_TESTRUNUID",
)
T = TypeVar("T")
MPI_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK")


@dataclass(frozen=True)
class Files:
    """The files of one process of an attempt."""

    folder: str
    rank: int = 0

    def _path(self, name: str) -> str:
        return f"{self.folder}{os.sep}{self.rank}.{name}"

    @property
    def journal(self) -> str:
        return self._path("journal")

    @property
    def log(self) -> str:
        return self._path("log")

    @property
    def stacks(self) -> str:
        return self._path("stacks")

    @property
    def captures(self) -> tuple[str, str]:
        """Where pytest's capture goes, so that the output of a case survives its crash."""
        return self._path("stdout"), self._path("stderr")

    @property
    def launcher_log(self) -> str:
        """What mpiexec printed."""
        return f"{self.folder}{os.sep}launcher.log"

    @property
    def inbox(self) -> str:
        """Where the controller reads what the runner tells it."""
        return self._path("inbox")

    @property
    def slot_notes(self) -> str:
        """What a job leaves for the runner to tell its slot."""
        return self._path("slot-notes")

    @property
    def torn_down(self) -> str:
        """It exists in a slot's folder once a job has torn down the slot's fixtures."""
        return self._path("torn-down")

    @property
    def steps(self) -> str:
        return self._path("steps")


@message
class Order:
    """One process's work. A forked and a spawned process take the same order."""

    kind: Literal["pytest", "script", "slot", "controller", "survey", "probe", "positionals"]
    folder: str
    modules: list[str] = field(default_factory=list)
    cases: list[CaseFilter] = field(default_factory=list)
    args: list[str] = field(default_factory=list)  # for a script, or for pytest where no server parsed them
    keyword: str = ""  # -k and -m for a script; pytest has them among its arguments
    marker: str = ""
    env: dict[str, str] = field(default_factory=dict)
    targets: list[str] = field(default_factory=list)  # what the survey walked
    survey_errors: dict[str, str] = field(default_factory=dict)  # for `modules` that are folders
    first_imports: list[str] = field(default_factory=list)  # the module starts by importing these
    own_modules: list[str] = field(default_factory=list)  # its own name, and the empty packages above it
    dotted_names: list[str] = field(default_factory=list)  # submodules that it may use without an import
    temp_name: str = ""  # the name of its `tmp_path` folder; short, because socket paths are limited
    worker_input: str = ""  # as in the journal's `WorkerReady`. Empty where there is no controller
    session_env: dict[str, str] = field(
        default_factory=dict
    )  # variables that the controller's hooks have set
    as_worker: bool = False  # for a survey alone: the project's hooks should take it for a worker
    slots: int = 0  # for the controller: how many jobs may run at once. 0 leaves it to pytest's options
    junit: str = ""  # for the controller: the file that --junit-xml names
    rank: int = 0
    ranks: int = 1
    marked: bool = False  # the ranks are there for cases with the `distributed` marker
    seed: int | None = None  # for the global random generators that the project leaves unseeded
    plugin_seed: int | None = None  # as in `Seeds`
    notes_generators: bool = False  # each case gets a property with the state of each generator at its start
    thaw: bool = False  # the garbage collector must see what the server has imported
    thread_limit: Literal["user's", "ours", "withdrawn"] = "user's"  # whose `THREADS` variable it has
    warm_spawn: bool = False  # children that tests spawn through multiprocessing may come from a warm process
    artifacts: str = ""  # the folder for its coverage data and traces
    slot: SlotPlan = field(default_factory=SlotPlan)

    @property
    def files(self) -> Files:
        return Files(self.folder, self.rank)

    def case_filter(self, kind: type[T]) -> T | None:
        return next((each for each in self.cases if isinstance(each, kind)), None)


@message
class Boot:
    """How a new interpreter starts: it carries out `order`, becomes `command`, or else is a warm server."""

    root: str
    scratch: str  # removed by the survivors when the runner is killed
    order: Order | None = None
    command: list[str] | None = None
    serves: Literal["pytest", "script", "children"] = "script"  # what a server's forks will run
    path: list[str] = field(default_factory=list)  # further folders for `sys.path`
    control: int = -1  # the socket to its keeper
    requests: int = -1  # the socket on which a server is asked to fork
    hidden_env: list[str] = field(default_factory=list)  # variables meant only for the interpreter's start
    under_mpi: bool = False
    interactive: bool = False
    instruments: list[str] = field(default_factory=list)
    artifacts: str = ""


PreloadKind = Literal["plugins", "pytest", "conftest", "project", "libraries", "spawned"]


class Preload(NamedTuple):
    """One thing that a server can do ahead of its jobs.

    For "pytest" and "conftest", the name is the folder whose conftests to load. Otherwise it is `module` or
    `module:name`. "spawned" is like "libraries", but for children started through multiprocessing.
    "plugins" is the start of pytest as far as it needs none of the project's code. Its name is empty.
    """

    kind: PreloadKind
    name: str
    home: str = ""  # a folder that will be on `sys.path` because the job's module is there

    @property
    def label(self) -> str:
        return f"{self.kind} {self.name}"

    @property
    def dotted_name(self) -> str:
        """As in `Order.first_imports`."""
        return self.name.replace(":", ".")

    @property
    def subject(self) -> str:
        """The name for this step in messages to the user."""
        return "a conftest or plugin" if self.kind in ("pytest", "conftest") else self.name.partition(":")[0]


@message
class Extension:
    """A request for a further server that has also taken `steps`, which are names as in `Preload`."""

    kind: PreloadKind
    steps: list[str]
    home: str = ""
    doubtful: list[str] = field(default_factory=list)  # steps that may be refused, so it answers before them
    questions: list[str] = field(default_factory=list)  # imports whose state `Loaded` should report
    varying: list[str] = field(default_factory=list)  # variables that differ between the jobs it will serve
    assume: dict[str, str] = field(default_factory=dict)  # variables that pytest's hooks will set
    before_pytest: bool = False  # pytest will start later, and must be the one to import its plugins
    is_kept: bool = False  # the server will outlive this run, so it notes all that it consults
    changes: dict[str, str | None] = field(default_factory=dict)  # with `is_kept`, as in `Relaunch`
    args: list[str] = field(default_factory=list)  # for pytest
    environment: dict[str, str] = field(default_factory=dict)  # for "spawned": the child's variables
    cwd: str = ""


@message
class Relaunch:
    """To a kept server: fork, and be what a new interpreter with this `boot` would be.

    The descriptors follow: the three standard streams, and those for the boot's `control` and `requests`.
    """

    boot: Boot
    cwd: str
    changes: dict[str, str | None]  # the variables that differ from the server's


@message
class AskInputs:
    """To a server that is to be kept. It answers with `Inputs`."""


@message
class Inputs:
    """What the imports of a server have depended on."""

    files: list[str]
    looked_for: list[str]
    variables: list[str]  # perhaps with WHOLE_ENVIRONMENT
    binaries: list[str]  # which may read any variable whose name they contain
    path: list[str]  # `sys.path`


@message
class Loaded:
    """A server's answer when it is ready, or cannot be."""

    done: int = 0  # how many of the steps it has completed
    reads: dict[str, str | None] = field(default_factory=dict)  # the variables that its conftests saw
    imported: list[str] = field(default_factory=list)  # the `questions` that are already imported
    libraries: list[str] = field(default_factory=list)  # the packages in `questions` that are libraries
    conftests: list[str] = field(default_factory=list)  # the folders whose conftest it has loaded
    early_hook: str = ""  # the project's code that runs in each job before its module is imported
    hazard: str = ""  # why the next step makes it unsafe to fork; the server has then ended
    stale: str = ""  # the label of an earlier step that must not be preloaded before this one
    instead: list[str] = field(default_factory=list)  # the libraries that the step imported
    expected: bool = False  # the hazard is routine, so the user is not told of it


@message
class StepStarted:
    """A server names each step before it takes it, since the step may crash or hang."""

    step: int
    pid: int


@message
class Forked:
    """From a keeper: its job has started."""

    pid: int


@message
class Gone:
    """From a keeper: its job has ended, and so has all that the job started."""

    status: int
    leftovers: list[str] = field(default_factory=list)  # the commands of processes that it had to end


@message
class Kill:
    """To a keeper: kill the job and all that it started."""


def as_argument(target: str, cwd: str) -> str:
    """Make a path relative if it has a `[`, which pytest would take for the start of parameters.

    A target that is no absolute path is a package name, under --pyargs.
    """
    return os.path.relpath(target, cwd) if os.path.isabs(target) and "[" in target else target


def slot_variables(slot: int, slots: int, run_uid: str) -> dict[str, str]:
    return dict(zip(SLOT_VARIABLES, (str(slot), f"gw{slot}", str(slots), run_uid), strict=True))
