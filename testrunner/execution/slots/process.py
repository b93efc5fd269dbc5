"""One slot's process, as the runner sees it: starting it, preparing fixtures, starting jobs from it and ending it."""

import signal
import socket
import time
from collections.abc import Callable
from dataclasses import replace

from typing_extensions import override

from testrunner import system
from testrunner.execution.attempt import launcher
from testrunner.execution.attempt.launcher import Process
from testrunner.execution.host import Host
from testrunner.execution.recipes import Recipe
from testrunner.execution.servers.interpreter import Server
from testrunner.execution.servers.pool import Fork
from testrunner.execution.tasks import Stop
from testrunner.model import Settings
from testrunner.protocol import messages
from testrunner.protocol.requests import Order
from testrunner.protocol.slot_requests import SOCKET, Prepare, SlotState

_POLL = 0.05
_SLOW = 10.0
_LARGE = 200 * 2**20  # bytes
_TEARDOWN = 10.0  # once the run is being stopped


class SlotProcess:
    def __init__(self, host: Host, order: Order, settings: Settings, recipe: Recipe, fork: Fork) -> None:
        """Call `await_start`, and `close` when done."""
        self.order, self.recipe, self.fork = order, recipe, fork
        self.state = SlotState()
        self.is_in_order = True  # it has answered each request
        self.jobs_inside = 0  # those that have run in its own process
        self.artifacts: set[str] = set()  # the folders of the jobs that it has served
        self._host, self._timeout = host, settings.timeout
        self._channel = socket.socket(socket.AF_UNIX)  # at first it listens. Later, the latest request's
        with system.short_address(order.folder, SOCKET) as address:
            self._channel.bind(address)
        self._channel.listen()
        self._server: Server | None = None
        self.supervisor = host.start(order, settings, recipe, fork)
        self.process, self.journal = self.supervisor.processes[0], self.supervisor.states[0]

    @property
    def is_alive(self) -> bool:
        return self.process.poll() is None

    @property
    def is_in_the_way(self) -> bool:
        """Whether it holds something that other jobs may be waiting for."""
        return (
            self.state.is_exclusive
            or system.memory_of(self.journal.pid).resident - self.journal.inherited > _LARGE
        )

    def await_start(self, on_slow: Callable[[float], None], stop: Stop) -> bool:
        if not self._wait(self._channel, on_slow, stop):
            return False
        with self._channel as listener:
            self._channel = listener.accept()[0]
        self._server = Server(self.fork.server.interpreter, self._channel.dup())
        return self._await_state(on_slow, stop)

    def prepare(self, request: Prepare, on_slow: Callable[[float], None], stop: Stop) -> bool:
        """Returns False if the slot has crashed, timed out or been interrupted."""
        assert self._server
        self._dismiss_keepers()  # they are copies of the slot as it was
        self._channel.close()
        self._channel = self._server.interpreter.connect(self._server)
        messages.send(self._channel, request)
        return self._await_state(on_slow, stop)

    def start_job(self, order: Order, *, inside: bool) -> Process:
        """Fork the job, or run it `inside` the slot's own process."""
        assert self._server
        self.artifacts.add(order.artifacts)
        if not inside:
            return self._server.interpreter.fork(self._server, order)
        self.jobs_inside += 1
        messages.send(self._channel, order)
        return _Inside(self._channel, self.process)

    def close(self, stop: Stop) -> None:
        """Let the slot tear its fixtures down and end."""
        self._dismiss_keepers()
        self._channel.close()
        if self._server:
            self._server.requests.close()
        start, stopped_at = time.monotonic(), None
        while self.is_alive and not stop.urgent:
            now = time.monotonic()
            stopped_at = stopped_at or (now if stop.requested else None)
            if now - start > self._timeout or (stopped_at and now - stopped_at > _TEARDOWN):
                break
            launcher.readable([self.process], _POLL)
        self.journal.status = self.process.status
        self.journal.read(time.monotonic())
        self.process.close()

    def _dismiss_keepers(self) -> None:
        while self._server and self._server.idle:
            self._server.idle.pop().close()

    def _await_state(self, on_slow: Callable[[float], None], stop: Stop) -> bool:
        state = messages.receive(self._channel) if self._wait(self._channel, on_slow, stop) else None
        self.state = state or replace(self.state, is_exclusive=True)
        self.is_in_order = state is not None
        self.journal.read(time.monotonic())
        return self.is_in_order

    def _wait(self, channel: socket.socket, on_slow: Callable[[float], None], stop: Stop) -> bool:
        self.journal.heard, slow = time.monotonic(), _SLOW
        while not launcher.readable([channel], 0):
            self.journal.read(now := time.monotonic())
            waited = 0.0 if self.journal.awaited_port else now - self.journal.heard
            if not self.is_alive:
                return False
            if (stop.requested and self.process.pid) or waited > self._timeout:
                self.process.signal(signal.SIGINT)
                return False
            if waited > slow:
                slow *= 2
                on_slow(waited)
            launcher.readable([channel, self.process], _POLL)
        return True


class _Inside(Process):
    """A job that runs in its slot's process. If it ends in any other way than in good order, so does the slot."""

    def __init__(self, channel: socket.socket, slot: Process) -> None:
        super().__init__(channel, lambda _: None)
        self._slot = slot

    @override
    def poll(self) -> int | None:
        if super().poll() is None and self._slot.poll() is not None:  # a child may keep the socket open
            self.status = self._slot.status
        return self.status

    @override
    def close(self) -> None:
        if self.status is None:
            self.status = -signal.SIGKILL

    @override
    def kill(self) -> None:
        if self.status is None:
            self._slot.kill()
