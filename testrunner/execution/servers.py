"""The runner's side of a warm server, which grows as a chain of forks.

The first server has only started pytest. Each further one is a fork that has imported more, so an import
that proves unsafe costs only that fork, and jobs keep starting from the last one while the next is made.
"""

import os
import signal
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from testrunner.execution import launcher
from testrunner.execution.launcher import Process
from testrunner.worker import protocol
from testrunner.worker.protocol import WHOLE_ENVIRONMENT, Boot, Extension, Loaded, Order, package_of

_MOST_HAZARDS = 30
_STRIKES = 3  # hazards in one package that show the fault to lie in the package itself
_LONGEST_IMPORT = 300.0


@dataclass(frozen=True)
class Server:
    requests: socket.socket
    reads: Mapping[str, str | None]
    idle: list[socket.socket] = field(default_factory=list)  # its keepers that are between jobs

    def connect(self) -> socket.socket:
        """The socket to a new fork. If the server is dead, that socket is at its end."""
        ours, theirs = socket.socketpair()
        with theirs, suppress(OSError):
            socket.send_fds(self.requests, [b"."], [theirs.fileno()])
        return ours

    def close(self) -> None:
        self.requests.close()
        while self.idle:
            self.idle.pop().close()

    def clash(self, env: Mapping[str, str]) -> str:
        """A variable of a job that the server's imports saw with another value, if there is one."""
        copied = WHOLE_ENVIRONMENT in self.reads
        return next(
            (name for name, value in env.items() if copied or self.reads.get(name, value) != value), ""
        )


class Chain:
    def __init__(
        self, boot: Boot, cwd: Path, env: Mapping[str, str], log: str, remark: Callable[[str], None]
    ) -> None:
        """Starts the first server without waiting for it."""
        self.problem = ""  # why it has no server
        self.abandoned = False
        self._remark = remark
        self._requests, theirs = socket.socketpair()
        with theirs:
            self._process = launcher.start(replace(boot, requests=theirs.fileno()), cwd, env, log)
        self._base: Server | None = None
        self._tip: Server | None = None
        self._starting = threading.Lock()
        self._growing = threading.Lock()
        self._sending = threading.Lock()

    def ready(self, timeout: float) -> bool:
        """Wait for the first server."""
        with self._starting:
            if self._base is None and not self.problem:
                loaded = self._await(self._requests, timeout, []) or Loaded(
                    hazard="the warm server ended as it started"
                )
                self.problem = loaded.hazard
                if not loaded.hazard:
                    self._base = self._tip = Server(self._requests, loaded.reads)
        return self._base is not None

    def clash(self, env: Mapping[str, str], *, cold: bool) -> str:
        server = self._base if cold else self._tip
        return server.clash(env) if server else ""

    def fork(self, order: Order, *, cold: bool) -> Process:
        """`cold` asks for the first server, whose forks are where a fresh interpreter would be."""
        with self._sending:
            server = self._base if cold else self._tip
            assert server is not None
            channel = server.idle.pop() if server.idle else server.connect()

        def release(alive: bool) -> None:
            with self._sending:
                if alive and server.requests.fileno() >= 0:
                    server.idle.append(channel)
                else:
                    channel.close()

        _send(channel, {"order": vars(order)})
        return Process(channel, release)

    def extend(self, request: Extension, timeout: float) -> None:
        """Import the steps that are safe, and leave out the others."""
        steps, left_out = request.steps, set[str]()
        with self._growing:
            while steps and self._tip and len(left_out) < _MOST_HAZARDS and not self.abandoned:
                with self._sending:
                    channel = self._tip.connect()
                _send(channel, vars(replace(request, steps=steps)))
                loaded = self._await(channel, timeout, steps)
                if loaded is None:
                    channel.close()
                    return
                if loaded.hazard:
                    channel.close()
                    left_out.add(steps[loaded.done])
                    strikes = Counter(map(package_of, left_out))
                    rest = [*loaded.instead, *steps[loaded.done + 1 :]]
                    hopeful = [s for s in rest if s not in left_out and strikes[package_of(s)] < _STRIKES]
                    steps = [*steps[: loaded.done], *hopeful]
                    if not loaded.expected and not self.abandoned:
                        self._remark(f"not preloaded: {loaded.hazard}")
                    continue
                with self._sending:
                    retired, self._tip = self._tip, Server(channel, {**loaded.reads, **self._tip.reads})
                    if retired is not self._base:
                        retired.close()
                steps = steps[loaded.done :]

    def _await(self, channel: socket.socket, timeout: float, steps: list[str]) -> Loaded | None:
        """None if the server ended before any step could be to blame."""
        step, pid, since = 0, 0, time.monotonic()
        fate = "takes too long"
        while time.monotonic() - since < min(timeout, _LONGEST_IMPORT) and not self.abandoned:
            if launcher.readable([channel], 0.1):
                message = protocol.receive(channel)
                if message is None:
                    if not pid:
                        return None
                    fate, pid = "ends the process", 0
                    break
                if "step" not in message:
                    return Loaded(**message)
                step, pid, since = message["step"], message["pid"], time.monotonic()
        if pid:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        if not steps:
            self._process.kill()
        return Loaded(step, hazard=f"{steps[step].partition(':')[0] if steps else 'starting pytest'} {fate}")

    def retire(self) -> None:
        """Let the servers exit. The jobs that they forked go on."""
        self.abandoned = True
        with self._starting, self._growing, self._sending:
            self._requests.close()
            for server in filter(None, (self._base, self._tip)):
                server.close()

    def kill(self) -> None:
        self.abandoned = True
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self.retire()
        self._process.close()


def _send(channel: socket.socket, request: dict[str, object]) -> None:
    with suppress(OSError):  # reading from the channel will show that it has ended
        protocol.send(channel, request)
