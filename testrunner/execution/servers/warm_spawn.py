"""The runner's side of warm spawn: finding, or making, the warm process for each child that a job asks for.

All jobs share these processes. One serves a child only if it has imported nothing that the child would not,
and saw the same value in every variable that it read.
"""

import os
import signal
import socket
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from testrunner import system
from testrunner.execution.attempt import launcher
from testrunner.execution.servers import child_imports
from testrunner.model import Source
from testrunner.protocol import messages, origins, spawn_requests
from testrunner.protocol.requests import JOB_VARIABLES, Boot, Extension, Loaded
from testrunner.protocol.spawn_requests import SpawnRequest

# Read where Python cannot watch, so each set of values needs an interpreter of its own.
_READ_AT_START = (
    *(
        "OMP_",
        "GOMP_",
        "KMP_",
        "MKL_",
        "OPENBLAS_",
        "ONEDNN_",
        "DNNL_",
        "NPY_",
        "ATEN_",
        "TORCH_",
        "PYTORCH_",
    ),
    *(
        "CUDA_",
        "HIP_",
        "TF_",
        "XLA_",
        "GLOG_",
        "LD_",
        "PYTHON",
        "LANG",
        "LC_",
        "TZ",
        "MALLOC_",
        "GLIBC_",
        "COV",
    ),
)
_VARYING = [name for name in (*JOB_VARIABLES, "PYTEST_CURRENT_TEST") if not name.startswith(_READ_AT_START)]
_MOST_SERVERS = 24
_MOST_HAZARDS = 30
_LONGEST_IMPORT = 120.0

_Start = tuple[tuple[tuple[str, str], ...], tuple[str, ...]]  # those variables, and the library folders


@dataclass(frozen=True)
class _Server:
    requests: socket.socket
    start: _Start
    steps: frozenset[str] = frozenset()
    reads: Mapping[str, str | None] = field(default_factory=dict)

    def suits(self, start: _Start, steps: list[str], environment: Mapping[str, str]) -> bool:
        same_reads = all(environment.get(name) == value for name, value in self.reads.items())
        return start == self.start and self.steps.issubset(steps) and same_reads


class Spawner:
    def __init__(self, root: Path, scratch: Path, sources: Mapping[str, Source]) -> None:
        """Nothing starts until a job asks. Call `close` when done."""
        self._root, self._scratch, self._sources = root, scratch, sources
        self._servers: list[_Server] = []  # the least recently used first
        self._interpreters: list[launcher.Process] = []
        self._unsafe: dict[str, list[str]] = {}  # a module that is left out -> those to try in its place
        self._closed = False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        if system.CAN_FORK_WARM:
            self._listener = socket.socket(socket.AF_UNIX)
            with spawn_requests.address(str(scratch)) as address:
                self._listener.bind(address)
            self._listener.listen(socket.SOMAXCONN)
            self._thread.start()

    def _serve(self) -> None:
        try:
            while True:
                with self._listener.accept()[0] as caller:
                    self._answer(caller)
        except OSError:
            pass  # it was shut down
        finally:
            self._listener.close()  # whoever asks later spawns for real

    def _answer(self, caller: socket.socket) -> None:
        with suppress(OSError):
            if (message := messages.receive(caller)) and (
                server := self._server_for(SpawnRequest(**message))
            ):
                self._hand_over(server, caller)

    def _hand_over(self, server: _Server, channel: socket.socket) -> None:
        self._servers.remove(server)  # for good, if it has died
        try:
            socket.send_fds(server.requests, [b"."], [channel.fileno()])
        except OSError:
            server.requests.close()
            raise
        self._servers.append(server)

    def _server_for(self, request: SpawnRequest) -> _Server | None:
        wanted = child_imports.libraries(request, self._sources)
        variables = sorted(item for item in request.environment.items() if item[0].startswith(_READ_AT_START))
        folders = [folder for folder in request.path if origins.is_library(folder + os.sep)]
        start = (tuple(variables), tuple(folders))
        while (steps := self._safe(wanted)) and len(self._unsafe) < _MOST_HAZARDS and not self._closed:
            suitable = (server for server in self._servers if server.suits(start, steps, request.environment))
            server = max(suitable, key=lambda server: len(server.steps), default=None)
            if server and len(server.steps) == len(steps):
                return server
            server = server or self._start_interpreter(start, request)
            self._extend(server, [step for step in steps if step not in server.steps], request)
            while len(self._servers) > _MOST_SERVERS:
                self._servers.pop(0).requests.close()
        return None

    def _safe(self, wanted: list[str]) -> list[str]:
        pending, seen = wanted[::-1], dict[str, None]()
        while pending:
            if (step := pending.pop()) not in seen:
                seen[step] = None
                pending += reversed(self._unsafe.get(step, []))
        packages = tuple(f"{step}." for step in self._unsafe)
        return [step for step in seen if not f"{step}.".startswith(packages)]

    def _start_interpreter(self, start: _Start, request: SpawnRequest) -> _Server:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [*launcher.entry_command("server.spawned_child"), str(theirs.fileno()), *start[1]]
            boot = Boot(str(self._root), str(self._scratch), command=command, requests=theirs.fileno())
            log = str(self._scratch / "spawn.log")
            self._interpreters.append(launcher.start(boot, self._root, request.environment, log))
        self._servers.append(_Server(ours, start))
        return self._servers[-1]

    def _extend(self, server: _Server, steps: list[str], request: SpawnRequest) -> None:
        """Add a server with at least the first of the steps, or find one of them unsafe."""
        extension = Extension("spawned", steps, varying=_VARYING)
        ours, theirs = socket.socketpair()
        with ours:
            with theirs:
                self._hand_over(server, theirs)
            messages.send(
                ours, {"extension": vars(extension), "environment": request.environment, "cwd": request.cwd}
            )
            loaded = _await(ours)
            if loaded.hazard:
                self._unsafe[steps[loaded.done]] = loaded.instead
                return
            reads = {**server.reads, **{name: request.environment.get(name) for name in loaded.reads}}
            self._servers.append(
                _Server(ours.dup(), server.start, server.steps.union(steps[: loaded.done]), reads)
            )

    def interrupt(self) -> None:
        """Give the children the SIGINT that they would have got in their job's process group."""
        self._closed = True
        for interpreter in list(self._interpreters):
            import psutil

            interpreter.poll()
            with suppress(psutil.Error):
                keeper = psutil.Process(interpreter.pid).parent() if interpreter.pid else None
                for process in keeper.children(recursive=True) if keeper else ():
                    with suppress(psutil.Error):
                        process.send_signal(signal.SIGINT)

    def close(self) -> None:
        if not system.CAN_FORK_WARM:
            return
        self._closed = True
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        for interpreter in list(self._interpreters):
            interpreter.kill()
        self._thread.join()
        for server in self._servers:
            server.requests.close()
        for interpreter in self._interpreters:
            interpreter.close()


def _await(channel: socket.socket) -> Loaded:
    """The answer to an extension. A step that ends or stalls the process is unsafe like any other."""
    step = {"step": 0, "pid": 0}
    while answered := launcher.readable([channel], _LONGEST_IMPORT):
        if (message := messages.receive(channel)) is None:
            break
        if "step" not in message:
            return Loaded(**message)
        step = message
    if not answered and step["pid"]:
        os.kill(step["pid"], signal.SIGKILL)
    return Loaded(step["step"], hazard="does not come back")
