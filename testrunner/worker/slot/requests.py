"""A slot's end of its connection to the runner. As with a server, each request is a socket of its own."""

import gc
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress

from testrunner import system
from testrunner.protocol import messages
from testrunner.protocol.requests import Forked, Gone, Order
from testrunner.protocol.slot_requests import SOCKET, Prepare, SlotState
from testrunner.worker import keeper
from testrunner.worker.server import serve


class Requests:
    def __init__(self, folder: str, scratch: str) -> None:
        self.has_twin = False
        self._scratch = scratch
        self._requests = self._channel = socket.socket(socket.AF_UNIX)
        with system.short_address(folder, SOCKET) as address:
            self._requests.connect(address)
        self._keepers: list[int] = []
        self._twin: tuple[int, int] | None = None  # its process id, and the pipe that it waits on
        self._is_twin = False

    @property
    def descriptors(self) -> set[int]:
        return {self._requests.fileno(), self._channel.fileno()}

    def answer(self, state: SlotState) -> None:
        if not self._is_twin:
            messages.send(self._channel, state)

    def next(self, before_forks: Callable[[], None]) -> Order | Prepare | None:
        """Return a `Prepare` in the slot, an `Order` in the fork for that job, or None when the slot is to end."""
        _flush()
        before_forks()
        gc.freeze()
        while channel := serve.next_channel(self._requests):
            request = messages.receive(channel)
            if isinstance(request, Prepare):
                self._channel = channel
                return request
            if request and not (pid := os.fork()):
                self._requests.close()
                self._channel.close()
                while keeper.keep_one(channel, self._scratch):
                    request = serve.next_request(channel)
                assert isinstance(request, Order)
                return request
            channel.close()
            self._keepers += [pid] if request else []
        if self._is_twin:
            os._exit(0)
        for pid in self._keepers:  # a teardown that waits for any child must not meet one of these
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)
        return None

    def fork_twin(self) -> bool:
        """Fork a copy that waits for `keep_twin`. If it is kept, it returns True, and goes on serving."""
        _flush()
        wait, go = os.pipe()
        if pid := os.fork():
            os.close(wait)
            self._twin = pid, go
            return False
        os.close(go)
        self._channel.close()
        os.setsid()  # Ctrl-C is for the process that runs the jobs
        if not os.read(wait, 1):
            os._exit(0)
        os.close(wait)
        self._is_twin, self._keepers = True, []
        return True

    def keep_twin(self, is_kept: bool) -> None:
        if self._twin and is_kept:
            self.has_twin = bool(os.write(self._twin[1], b"."))
        elif self._twin:
            (pid, go), self._twin = self._twin, None
            os.close(go)
            os.kill(pid, signal.SIGKILL)
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)

    def next_order(self) -> Order | None:
        """For a slot that runs its jobs in its own process. It answers as a keeper would."""
        order: Order | None = messages.receive(self._channel)
        if order:
            messages.send(self._channel, Forked(os.getpid()))
        return order

    def end_order(self) -> None:
        _flush()
        messages.send(self._channel, Gone(0))


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
