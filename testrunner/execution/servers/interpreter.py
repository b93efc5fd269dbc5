"""The runner's side of the warm servers that descend from one interpreter.

A server never changes. To import more it forks, and the fork becomes a further server. So an import that
proves unsafe costs only that fork, and a job can always go back to a server that has imported less.
"""

import os
import signal
import socket
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from testrunner.execution.attempt import launcher
from testrunner.execution.attempt.launcher import Process
from testrunner.protocol import messages
from testrunner.protocol.requests import (
    SLOT_VARIABLES,
    WHOLE_ENVIRONMENT,
    Boot,
    Extension,
    Loaded,
    Order,
    Preload,
)

_LONGEST_IMPORT = 300.0


@dataclass(frozen=True, eq=False)
class Server:
    interpreter: "Interpreter"
    requests: socket.socket
    labels: frozenset[str] = frozenset()  # the labels of all preload steps that it has taken
    reads: Mapping[str, str | None] = field(default_factory=dict)
    seconds: float = 0.0  # what its imports have taken, from the first server on
    idle: list[socket.socket] = field(default_factory=list)  # its keepers that are between jobs

    def clashing_variable(self, env: Mapping[str, str]) -> str:
        """Return a variable in `env` that the server's conftests read with another value, or ""."""
        copied = WHOLE_ENVIRONMENT in self.reads
        return next(
            (
                name
                for name, value in env.items()
                if (copied and name not in SLOT_VARIABLES) or self.reads.get(name, value) != value
            ),
            "",
        )


class Interpreter:
    def __init__(self, process: Process, requests: socket.socket, labels: Iterable[str] = ()) -> None:
        """`requests` leads to its first server, which has taken the steps in `labels`."""
        self.abandoned = False
        self.process = process
        self.servers = [Server(self, requests, frozenset(labels))]
        self._sockets = threading.Lock()

    @classmethod
    def start(cls, boot: Boot, cwd: Path, env: Mapping[str, str], log: str) -> "Interpreter":
        """Start the first server without waiting for it. Requests queue up in its socket meanwhile."""
        ours, theirs = socket.socketpair()
        with theirs:
            return cls(launcher.start(replace(boot, requests=theirs.fileno()), cwd, env, log), ours)

    def hand_over(self, server: Server, channel: socket.socket) -> bool:
        """Have the server fork, and the fork read its request from `channel`. False if the server is dead."""
        with self._sockets, suppress(OSError):
            return bool(socket.send_fds(server.requests, [b"."], [channel.fileno()]))
        return False

    def connect(self, server: Server) -> socket.socket:
        """Have the server fork, and return a socket to the fork. It reads EOF if the server is dead."""
        ours, theirs = socket.socketpair()
        with theirs:
            self.hand_over(server, theirs)
        return ours

    def fork(self, server: Server, order: Order) -> Process:
        with self._sockets:
            idle = server.idle.pop() if server.idle else None
        channel = idle or self.connect(server)

        def release(alive: bool) -> None:
            with self._sockets:
                if alive and server.requests.fileno() >= 0:
                    server.idle.append(channel)
                else:
                    channel.close()

        messages.send(channel, order)
        return Process(channel, release)

    def extend(
        self, server: Server, request: Extension, timeout: float
    ) -> tuple[Loaded, Server | None] | None:
        """Fork a server that imports more. Returns its reply and the new server, or None if `server` died.

        The new server is None if a step was unsafe.
        """
        channel, start = self.connect(server), time.monotonic()
        messages.send(channel, request)
        loaded = self._await(channel, timeout, request)
        if loaded is None or loaded.hazard:
            channel.close()
            return (loaded, None) if loaded else None
        labels = (Preload(request.kind, step).label for step in request.steps[: loaded.done])
        seconds = server.seconds + (time.monotonic() - start) * bool(request.steps)
        new = Server(self, channel, server.labels.union(labels), {**loaded.reads, **server.reads}, seconds)
        with self._sockets:
            self.servers.append(new)
        return loaded, new

    def _await(self, channel: socket.socket, timeout: float, request: Extension) -> Loaded | None:
        """Wait for the fork's reply. A crash or hang becomes a hazard, or None if no step had begun."""
        step, pid, since = 0, 0, time.monotonic()
        fate = "takes too long"
        while time.monotonic() - since < min(timeout, _LONGEST_IMPORT) and not self.abandoned:
            if launcher.readable([channel], 0.1):
                message = messages.receive(channel)
                if message is None:
                    fate = "ends the process"
                    break
                if isinstance(message, Loaded):
                    return message
                step, pid, since = message.step, message.pid, time.monotonic()
        if not pid:
            return None
        if fate != "ends the process":
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return Loaded(step, hazard=f"{Preload(request.kind, request.steps[step]).subject} {fate}")

    def interrupt(self) -> None:
        """Send SIGINT to every process below this interpreter's keeper, adopted orphans included."""
        import psutil

        self.process.poll()
        with suppress(psutil.Error):
            keeper = psutil.Process(self.process.pid).parent() if self.process.pid else None
            for process in keeper.children(recursive=True) if keeper else ():
                with suppress(psutil.Error):
                    process.send_signal(signal.SIGINT)

    def retire(self) -> None:
        """Let the servers exit. The jobs that they forked go on."""
        self.abandoned = True
        with self._sockets:
            for server in self.servers:
                server.requests.close()
                while server.idle:
                    server.idle.pop().close()

    def kill(self) -> None:
        self.abandoned = True
        self.process.kill()

    def close(self) -> None:
        self.kill()
        self.retire()
        self.process.close()
