"""Finding, or making, the server for each child that a test starts through multiprocessing's spawn method.

All jobs share these servers. One serves a child only if it has imported no package that the child would not,
and saw the same value in every variable that it read.
"""

import getpass
import os
import socket
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from testrunner import system
from testrunner.execution.scratch import Scratch
from testrunner.execution.servers import library_imports
from testrunner.execution.servers.interpreter import Interpreter, Server
from testrunner.execution.servers.pool import ServerPool
from testrunner.project.source import Source
from testrunner.protocol import messages, spawn_requests
from testrunner.protocol.machine_variables import READ_AT_START
from testrunner.protocol.requests import JOB_VARIABLES, SLOT_VARIABLES, Boot, Extension, Preload
from testrunner.protocol.spawn_requests import SpawnRequest

_VARYING = [
    name
    for name in (*JOB_VARIABLES, *SLOT_VARIABLES, "PYTEST_CURRENT_TEST")
    if not name.startswith(READ_AT_START)
]
_MOST_SERVERS = 40
_MOST_HAZARDS = 30
_LONGEST_IMPORT = 120.0

_Start = tuple[tuple[tuple[str, str], ...], tuple[str, ...]]  # those variables, and the library folders


class WarmSpawn:
    def __init__(self, root: Path, scratch: Scratch, pool: ServerPool) -> None:
        """No interpreter starts until a job asks. Call `close` when done."""
        self.sources: Mapping[str, Source] = {}  # the run in progress sets it
        self._lock = threading.Lock()
        self._root, self._scratch, self._pool = root, scratch, pool
        self._open: dict[_Start, Interpreter] = {}  # the least recently used first
        self._started: list[Interpreter] = []
        self._unsafe: dict[str, list[str]] = {}  # a module that is left out -> those to try in its place
        self._foreseeing: list[threading.Thread] = []
        self._deaths = 0
        self._closed = not system.CAN_FORK_WARM
        self._thread = threading.Thread(target=self._serve, daemon=True)
        if system.CAN_FORK_WARM:
            self._listener = socket.socket(socket.AF_UNIX)
            with spawn_requests.address(str(scratch.path)) as address:
                self._listener.bind(address)
            self._listener.listen(socket.SOMAXCONN)
            self._thread.start()

    def _serve(self) -> None:
        """Hand each caller to a server until shutdown. A caller that gets none spawns a fresh child."""
        with self._listener, suppress(OSError):
            while True:
                with self._listener.accept()[0] as caller, suppress(OSError):
                    request = messages.receive(caller)
                    with self._lock:
                        server = self._server_for(request, request.files.get) if request else None
                        if not server:
                            continue
                        caller.sendall(b".")  # this fails if the caller has stopped waiting
                        if not server.interpreter.hand_over(server, caller):
                            self._died(server.interpreter)

    def foresee(self, libraries: Sequence[str], environment: dict[str, str], cwd: Path) -> None:
        """Begin the server for a job's children now, beside the job's own imports."""
        # torch reads this variable, and sets it in the job for the children to inherit.
        with suppress(OSError, KeyError):
            usual = os.path.join(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
            environment = {"TORCHINDUCTOR_CACHE_DIR": usual} | environment
        request = SpawnRequest(list(libraries), {}, [], sys.path, environment, str(cwd))

        def prepare() -> None:
            with self._lock, suppress(OSError):
                self._server_for(request, library_imports.installed_file)

        self._foreseeing.append(threading.Thread(target=prepare, daemon=True))
        self._foreseeing[-1].start()

    def _server_for(self, request: SpawnRequest, file_of: Callable[[str], str | None]) -> Server | None:
        imports = library_imports.follow(request.needed, file_of, self.sources)
        environment = request.environment
        # A warm child has another parent and process group than a real one, which code like `getppid` sees.
        if any(self.sources[path].uses_process_tree for path in (*request.callers, *imports.project_files)):
            return None
        while (
            (steps := self._safe(imports.libraries))
            and len(self._unsafe) + self._deaths < _MOST_HAZARDS
            and not self._closed
        ):
            interpreter = self._interpreter_for(request)
            labels = {Preload("spawned", step).label: step for step in steps}
            suitable = (
                server
                for server in interpreter.servers
                if {label.partition(".")[0] for label in server.labels} <= labels.keys()
                and all(environment.get(k) == v for k, v in server.reads.items())
            )
            server = max(suitable, key=lambda server: len(server.labels & labels.keys()))
            if not (lacking := [step for label, step in labels.items() if label not in server.labels]):
                return server
            extension = Extension(
                "spawned",
                lacking,
                doubtful=sorted(imports.doubtful),
                varying=_VARYING,
                environment=environment,
                cwd=request.cwd,
            )
            match interpreter.extend(server, extension, _LONGEST_IMPORT):
                case None:
                    self._died(interpreter)
                case (loaded, None):
                    self._unsafe[lacking[loaded.done]] = loaded.instead
        return None

    def _safe(self, wanted: list[str]) -> list[str]:
        pending, seen = wanted[::-1], dict[str, None]()
        while pending:
            if (step := pending.pop()) not in seen:
                seen[step] = None
                pending += reversed(self._unsafe.get(step, []))
        packages = tuple(f"{step}." for step in self._unsafe)
        return [step for step in seen if not f"{step}.".startswith(packages)]

    def _interpreter_for(self, request: SpawnRequest) -> Interpreter:
        variables = sorted(item for item in request.environment.items() if item[0].startswith(READ_AT_START))
        folders = [folder for folder in request.path if folder.endswith("-packages")]
        start = (tuple(variables), tuple(folders))
        while sum(len(each.servers) for each in self._open.values()) > _MOST_SERVERS:
            self._open.pop(next(iter(self._open))).retire()
        if not (interpreter := self._open.pop(start, None)):
            boot = Boot(str(self._root), str(self._scratch.path), serves="children", path=folders)
            self._started.append(
                interpreter := self._pool.start_interpreter(boot, self._root, request.environment)
            )
        self._open[start] = interpreter
        return interpreter

    def _died(self, interpreter: Interpreter) -> None:
        self._deaths += 1
        self._open = {start: other for start, other in self._open.items() if other is not interpreter}
        interpreter.retire()

    def interrupt(self) -> None:
        """Give the children the SIGINT that they would have got in their job's process group."""
        self._closed = True
        for interpreter in list(self._started):
            interpreter.interrupt()

    def close(self) -> None:
        self._closed = True
        if system.CAN_FORK_WARM:
            with suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)
            self._thread.join()
        for thread in self._foreseeing:
            for interpreter in list(self._started):
                interpreter.kill()
            thread.join()
