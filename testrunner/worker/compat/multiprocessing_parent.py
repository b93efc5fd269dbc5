"""The job's side of warm spawn: multiprocessing's own handle on a child, for one that comes from a warm process."""

import io
import os
import resource
import signal
import socket
import sys
import threading
from contextlib import ExitStack, suppress
from functools import lru_cache
from multiprocessing import connection, context, popen_fork, reduction, resource_tracker, spawn, util
from multiprocessing.process import BaseProcess
from types import BuiltinFunctionType, FunctionType
from typing import Any

from testrunner import system
from testrunner.protocol import messages, origins, spawn_requests
from testrunner.protocol.journal import Journal, Spawned
from testrunner.protocol.requests import Gone
from testrunner.protocol.spawn_requests import ChildSetup, SpawnRequest

# Like multiprocessing's own command, but it reads a file, so a warm child can restart with the same data.
_FRESH = (
    "import sys; from multiprocessing import resource_tracker, spawn; "
    "resource_tracker._resource_tracker._fd = {tracker}; sys.exit(spawn._main({payload}, {sentinel}))"
)
_LIMITS = range(16)  # every RLIMIT_ of Linux
_BRIEF_WAIT = 0.1  # seconds for the runner to name a server that is ready


def is_supported() -> bool:
    """Whether multiprocessing has the private names that a warm child needs. If not, each is really spawned."""
    tracker = getattr(resource_tracker, "_resource_tracker", None)
    needed = [(tracker, "_fd"), (spawn, "_main"), (BaseProcess, "_bootstrap"), (popen_fork.Popen, "_launch")]
    return all(hasattr(owner, name) for owner, name in needed)


class _Pickler(reduction.ForkingPickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.modules: dict[str, None] = {}

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, type | FunctionType | BuiltinFunctionType) and value.__module__ in sys.modules:
            self.modules[value.__module__] = None
        return NotImplemented


class WarmPopen(popen_fork.Popen):
    """A mixin for the spawn method's `Popen`. If a warm start fails, it spawns a fresh interpreter."""

    job: int  # the job's process id; its children are killed when it ends
    job_modules: list[str]
    scratch: str
    journal: str
    _fds: list[int]
    _keeper: socket.socket | None = None  # tells the exit code of a warm child

    def _launch(self, process_obj: Any) -> None:
        tracker = resource_tracker.getfd()
        assert tracker is not None
        data, needed = self._pickle(process_obj)
        with ExitStack() as ours:
            payload = system.memory_file()
            ours.callback(os.close, payload)
            with open(payload, "wb", closefd=False) as stream:
                stream.write(data.getbuffer())
                stream.seek(0)
            sentinel, alive = os.pipe()  # the child sees its parent's end as the end of this pipe
            ours.callback(os.close, sentinel)
            numbers = {"tracker": tracker, "payload": payload, "sentinel": sentinel}
            command = spawn.get_command_line()
            command[command.index("-c") + 1] = _FRESH.format(**numbers)
            passed = list({*self._fds, *numbers.values()})
            self._lock = threading.Lock()
            with suppress(Exception):  # the wait was too long, or the test has forbidden sockets
                self._start_warm(needed, passed, numbers, [os.fsdecode(word) for word in command])
            if self._keeper:
                self.sentinel = os.dup(self._keeper.fileno())
            else:
                self.sentinel, living = os.pipe()
                ours.callback(os.close, living)
                self.pid = util.spawnv_passfds(spawn.get_executable(), command, [*passed, living])  # type: ignore[arg-type]
        self.finalizer = util.Finalize(self, _close, (self._keeper, self.sentinel, alive))

    def _pickle(self, process: Any) -> tuple[io.BytesIO, list[str]]:
        preparation, data = spawn.get_preparation_data(process.name), io.BytesIO()
        pickler = _Pickler(data)
        context.set_spawning_popen(self)  # type: ignore[arg-type]
        try:
            reduction.dump(preparation, data)
            pickler.dump(process)
        finally:
            context.set_spawning_popen(None)
        main = ["__main__"] if "init_main_from_path" in preparation else []
        return data, list(dict.fromkeys([*main, *pickler.modules]))

    def _start_warm(
        self, needed: list[str], passed: list[int], named: dict[str, int], command: list[str]
    ) -> None:
        numbers = sorted({0, 1, 2, *passed})
        if len(numbers) >= spawn_requests.MOST_DESCRIPTORS or command[0] != sys.executable:
            return
        environment, cwd = spawn_requests.real_environment(), os.getcwd()
        files = _files(tuple(sys.modules))
        request = SpawnRequest(needed, files, self.job_modules, list(map(str, sys.path)), environment, cwd)
        setup = ChildSetup(
            needed=needed,
            environment=environment,
            cwd=cwd,
            traits=spawn_requests.traits(),
            umask=int(spawn_requests.status()["Umask"], 8),
            limits=[resource.getrlimit(kind) for kind in _LIMITS],
            numbers=numbers,
            command=command,
            **named,
        )
        with ExitStack() as stack:
            job = system.process_descriptor(self.job)
            stack.callback(os.close, job)
            channel = stack.enter_context(socket.socket(socket.AF_UNIX))
            # Python's own `start` returns at once. So wait for imports only if no other code could notice.
            channel.settimeout(_BRIEF_WAIT if _has_other_work() else None)
            with spawn_requests.address(self.scratch) as address:
                channel.connect(address)
            messages.send(channel, request)
            if not channel.recv(1):  # the runner has no server for this child
                return
            channel.settimeout(None)
            messages.send(channel, setup)
            socket.send_fds(channel, [b"."], [job, *numbers])
            if answer := messages.receive(channel):
                self.pid, self._keeper = answer.pid, channel.dup()
                Journal(self.journal).write(Spawned(self.pid))

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        if self._keeper is None:
            return super().poll(flag)
        if self.returncode is None and connection.wait([self.sentinel], 0 if flag == os.WNOHANG else None):
            with self._lock:
                if self.returncode is None:  # with no answer, the keeper was killed, and the child with it
                    self.returncode = (messages.receive(self._keeper) or Gone(-signal.SIGKILL)).status
        return self.returncode


def _has_other_work() -> bool:
    """Whether another thread goes on, or an event loop stands still, while this thread waits."""
    with suppress(KeyError, RuntimeError):
        return bool(sys.modules["asyncio"].get_running_loop())
    return threading.active_count() > 1


@lru_cache(maxsize=1)
def _files(modules: tuple[str, ...]) -> dict[str, str]:
    return {name: path for name in modules if not origins.is_standard(path := origins.file_of(name))}


def _close(keeper: socket.socket | None, *descriptors: int) -> None:
    if keeper:
        keeper.close()
    for descriptor in descriptors:
        os.close(descriptor)
