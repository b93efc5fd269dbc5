"""The entries that a test process appends to its journal, and the writing of them.

A line is the name of the entry's type and its fields in JSON, as in `Started ["test_a.py::test_one"]`.
`execution/attempt/journals.py` reads them.
"""

import json
import os
from enum import StrEnum
from typing import Literal, NamedTuple

from testrunner.protocol.unmocked import real

Backend = Literal["gloo", "nccl", "mpi", "test"]


class Outcome(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    ERRORED = "errored"
    SKIPPED = "skipped"
    XFAILED = "xfailed"
    CRASHED = "crashed"
    TIMED_OUT = "timed out"
    NOT_RUN = "not run"

    @property
    def is_failure(self) -> bool:
        return self in (Outcome.FAILED, Outcome.ERRORED, Outcome.CRASHED, Outcome.TIMED_OUT)

    @property
    def is_green(self) -> bool:
        return self in (Outcome.PASSED, Outcome.SKIPPED, Outcome.XFAILED)

    @property
    def has_usable_duration(self) -> bool:
        return self in (Outcome.PASSED, Outcome.XFAILED)


class ProcessResult(NamedTuple):
    """What one process knows of a case. The runner joins those of all ranks into the case's verdict."""

    id: str
    outcome: Outcome
    reason: str = ""
    detail: str = ""
    output: str = ""
    seconds: float = 0.0
    line: int = 0
    at: float = 0.0  # when it went wrong, on the machine's monotonic clock
    properties: tuple[tuple[str, str], ...] = ()  # from `record_property`
    earlier: "tuple[ProcessResult, ...]" = ()  # the tries that a plugin discarded


class Began(NamedTuple):
    pid: int
    inherited: int = 0  # the bytes of memory that it shares with the process from which it was forked


class Spawned(NamedTuple):
    """A child that has come from a warm server, and so is no descendant of the job's process."""

    pid: int


class Collected(NamedTuple):
    digest: str
    total: int
    cases: tuple[str, ...] | None  # the job's cases; only its first attempt lists them
    run: tuple[str, ...]  # those that this attempt will run
    first: int = 0  # the place of run[0] in the claim that helpers share
    divisible: bool = False  # a helper may take over some of them
    seconds: float = 0.0  # what starting and importing took
    ranked: dict[str, tuple[Backend, int]] = {}  # marked cases, with their backend and world size
    ordered: bool = False  # its cases must stay in one process
    dependent: bool = False  # its cases need the earlier ones to have run in the same process
    deselected: tuple[str, ...] = ()  # the test functions of which pytest's options or hooks dropped a case
    groups: tuple[str, ...] = ()  # the names in its `xdist_group` marks
    places: str = ""  # of `run` among all of the module's cases, written as in `places.py`


class Started(NamedTuple):
    case: str


class Troubled(NamedTuple):
    """The running case has failed or been skipped, and its teardown is still to come."""

    result: ProcessResult


class Ended(NamedTuple):
    result: ProcessResult


class Problem(NamedTuple):
    """An error or a skip outside every case."""

    result: ProcessResult


class FixtureCost(NamedTuple):
    """A fixture that is wider than one case is being set up, or has been."""

    scope: str
    seconds: float | None = None  # None until it is done


class Waiting(NamedTuple):
    port: int  # the port that this process waits for while another job holds it; 0 when the wait is over


class Borrowed(NamedTuple):
    """The module has used a submodule that it does not import, and that the test module `lender` does."""

    submodule: str
    lender: str


class Stale(NamedTuple):
    """The job must start again from a server that has not taken this step."""

    step: str
    reason: str


class Stopped(NamedTuple):
    reason: str
    by_failures: bool = False  # pytest's -x or --maxfail


class Objected(NamedTuple):
    """Cases have failed, but they are not what has decided the session's exit status."""


class Survey(NamedTuple):
    """What pytest reports about the project without importing its test modules."""

    modules: tuple[str, ...]  # in discovery order
    folders: tuple[str, ...]  # those in which pytest looked for them
    errors: dict[str, str]  # folder -> pytest's error text, for each folder whose conftest fails
    rootdir: str  # pytest's own, which a configuration file in a subfolder can move
    targets: tuple[str, ...]  # where pytest's walk starts
    positionals: tuple[str, ...]  # the arguments that named them, if any
    packages: dict[str, str]  # the targets that --pyargs took for module names, with their paths
    linking_marks: tuple[str, ...]  # the marks that name other cases, and that some plugin acts on
    xdist_workers: bool  # pytest's options hold xdist's -n
    xdist_dist: str
    xdist_count: int  # the number after -n, or 0 if there is none or it is `auto`
    misnamed: str  # a path whose name does not read as UTF-8 here, in escapes
    assume: dict[str, str]  # variables that hooks set before collection
    set_variables: dict[str, str]  # those too, and all that pytest's start has set before them
    pytest_cov: bool  # pytest's options ask for coverage
    imports: dict[str, int]  # as in WorkDone: what pytest itself imports late, in every job
    knows_xdist: bool  # the project's conftests or plugins tell xdist's workers from its controller
    port: int  # a fixed one that the project's hooks listen on once the session has started
    maxfail: int
    last_failed: tuple[str, ...]  # from pytest's cache
    only_failures: bool  # pytest's `--lfnf none`
    header: tuple[str, ...]  # the lines that the project and its plugins add to pytest's header
    repeat_args: tuple[str, ...]  # the arguments that repeat a plugin's random choices
    project_files: tuple[str, ...]  # the modules beside the libraries that pytest's start has imported
    is_idle: bool  # the session's start has run no hook of the project that could have an effect
    junit: str  # the JUnit file that pytest itself will write
    configures_workers: bool  # some plugin has something to tell each worker
    reads_passes: bool  # some option or plugin needs more of the passed cases than their number
    project_options: tuple[str, ...]  # the flags that the project's own conftests and plugins define


class Positionals(NamedTuple):
    """The arguments that pytest's parser does not take for an option or for its value."""

    arguments: tuple[str, ...]


class Reports(NamedTuple):
    """pytest's own reports and warnings for a case, on their way to the controller.

    With an empty `case`, it holds what the session leaves at its end. `worker/plugin/forwarding.py` makes `data`.
    """

    case: str
    data: str


class WorkerReady(NamedTuple):
    """From the controller: the `repr` of the `workerinput` for the jobs of a slot."""

    slot: int
    worker_input: str
    variables: dict[str, str]  # those that xdist's hooks have set for them


class SessionOver(NamedTuple):
    """From the controller."""

    objection: int  # the exit status that a hook or plugin has set in place of pytest's own, or -1
    summary_start: int  # where pytest's summary begins in the log
    warnings: tuple[tuple[str, str, int], ...]  # the text and place of each, and how often it was given


class TorchSupport(NamedTuple):
    gpus: int
    unavailable: dict[str, str]  # a backend or "torch" -> why


class WorkDone(NamedTuple):
    """Only the interpreter's exit is left."""

    status: int
    imports: dict[str, int]  # the libraries that it imported itself, with how many modules each brought in
    memory: int = 0  # the most bytes that it has had beyond those in `Began`


class Exited(NamedTuple):
    """Written by the parent of an MPI rank, because mpiexec does not say how each rank ended."""

    status: int


CaseEntry = Collected | Started | Troubled | Ended | Problem | FixtureCost | Reports
AnswerEntry = Survey | TorchSupport | Positionals
ControllerEntry = WorkerReady | SessionOver
ProcessEntry = Began | Spawned | Waiting | Borrowed | Stale | Stopped | Objected | WorkDone | Exited
Entry = CaseEntry | AnswerEntry | ControllerEntry | ProcessEntry


class Journal:
    """Keeps working while tests mock `os`, `time` or `json`, close descriptors or change directory."""

    _flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
    _encode = staticmethod(json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode)

    def __init__(self, path: str) -> None:
        self._path = path
        self._pid = real.getpid()

    def write(self, *entries: tuple[object, ...]) -> None:
        """Append entries, which are named tuples."""
        if real.getpid() == self._pid:  # a test's own fork may run on through pytest
            lines = "".join(f"{type(entry).__name__} {self._encode(entry)}\n" for entry in entries)
            self.append(self._path, lines.encode("utf-8", "replace"))

    @classmethod
    def append(cls, path: str, data: bytes) -> None:
        descriptor = real.open(path, cls._flags, 0o600)
        try:
            while data:
                data = data[real.write(descriptor, data) :]
        finally:
            real.close(descriptor)
