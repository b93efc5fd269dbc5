"""What the runner sends to test processes, and the files through which they answer."""

import json
import os
import signal
import socket
from dataclasses import dataclass, field
from typing import Any, Literal

# Asks a job for the stacks of its threads. Tests have uses for SIGUSR1 and SIGUSR2, but hardly for this one.
STACKS_SIGNAL: int = (
    getattr(signal, "SIGRTMAX", 0) - 3 if hasattr(signal, "SIGRTMAX") else getattr(signal, "SIGINFO", 0)
)
WHOLE_ENVIRONMENT = "*"  # among a server's reads: the project took a copy of every variable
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
    def steps(self) -> str:
        return self._path("steps")

    @property
    def temp(self) -> str:
        return self._path("tmp")


@dataclass(frozen=True)
class Order:
    """One process's work. A forked and a spawned process take the same order."""

    kind: Literal["pytest", "script", "survey", "probe"]
    folder: str
    modules: list[str] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)  # what the survey walked
    conftests: list[str] = field(default_factory=list)  # folders to enter besides those of the modules
    borrowed: list[str] = field(default_factory=list)  # to import once the modules are collected
    args: list[str] = field(default_factory=list)  # for a script, or for pytest where no server parsed them
    env: dict[str, str] = field(default_factory=dict)
    keyword: str = ""  # -k and -m for a script; pytest has them among its arguments
    marker: str = ""
    select: list[list[str]] = field(default_factory=list)  # a case must lie under some id of each list
    deselect: list[str] = field(default_factory=list)
    piece: list[str] | None = None
    rest: bool = False
    only: dict[str, int] | None = None  # the cases to run, with their places in the earlier collection
    expected: int = 0  # the size of that collection
    limit: int | None = None  # run at most this many
    claim: str = ""  # where it offers its unstarted cases to a helper
    helps: str = ""  # the claim to take cases from
    cut: int = 0  # the first of them to take
    rank: int = 0
    ranks: int = 1
    marked: bool = False  # the ranks are there for cases with the `distributed` marker
    warm_spawn: bool = False  # children that tests spawn through multiprocessing may come from a warm process
    artifacts: str = ""

    @property
    def files(self) -> Files:
        return Files(self.folder, self.rank)


@dataclass(frozen=True)
class Boot:
    """How a new interpreter starts: it carries out `order`, becomes `command`, or else is a warm server."""

    root: str
    scratch: str  # removed by the survivors when the runner is killed
    order: dict[str, Any] | None = None
    command: list[str] | None = None
    pytest_args: list[str] | None = None  # a server with these forks after pytest has loaded the conftests
    control: int = -1  # the socket to its keeper
    requests: int = -1  # the socket on which a server is asked to fork
    hidden_env: list[str] = field(default_factory=list)  # variables meant only for the interpreter's start
    under_mpi: bool = False
    interactive: bool = False
    instruments: list[str] = field(default_factory=list)
    artifacts: str = ""


@dataclass(frozen=True)
class Extension:
    """A request for a further server that has also imported `steps`: each `module` or `module:name,name`."""

    steps: list[str]
    varying: list[str]  # variables that differ between the jobs it will serve
    assume: dict[str, str]  # variables that pytest's hooks set before any module is imported
    libraries_only: bool
    before_pytest: bool  # pytest will start in each job, and must be the one to import its plugins
    lazy: bool  # the steps would have run inside cases


@dataclass(frozen=True)
class Loaded:
    """A server's answer when it is ready, or cannot be."""

    done: int = 0  # how many of the steps are behind it
    reads: dict[str, str | None] = field(default_factory=dict)  # the variables that its imports saw
    hazard: str = ""  # why the next step makes it unsafe to fork; the server has then ended
    instead: list[str] = field(default_factory=list)  # what that step imported and may be safe alone
    expected: bool = False  # the hazard is no news to the user


def package_of(step: str) -> str:
    return step.partition(":")[0].partition(".")[0]


def as_argument(target: str, cwd: str) -> str:
    """pytest takes a bracket in a path for parameters, so it must not see one in the folders above the project.

    A target that is no absolute path is a package name, under --pyargs.
    """
    return os.path.relpath(target, cwd) if os.path.isabs(target) and "[" in target else target


def send(channel: socket.socket, message: dict[str, Any]) -> None:
    channel.sendall(json.dumps(message).encode() + b"\n")


def receive(channel: socket.socket) -> dict[str, Any] | None:
    """The next message, or None when the peer is gone. Reads nothing past it."""
    data = b""
    try:
        while not data.endswith(b"\n"):
            ahead = channel.recv(1 << 16, socket.MSG_PEEK)
            if not ahead:
                return None
            data += channel.recv(ahead.find(b"\n") + 1 or len(ahead))
    except ConnectionError:
        return None
    message: dict[str, Any] = json.loads(data)
    return message
