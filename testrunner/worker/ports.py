"""Letting the jobs of a run take turns at a fixed port, which under plain pytest each has to itself."""

import os
import socket
from contextlib import suppress
from typing import Any

from testrunner.protocol.journal import Journal, Waiting
from testrunner.protocol.unmocked import real

_MOST = 64  # ports that one process may lock; each lock takes a descriptor


class Turns:
    """From its first `bind` to a port until it ends, a process locks that port's byte in a shared file.

    The kernel refuses a wait that would deadlock, and the `bind` then goes ahead without the lock.
    """

    def __init__(self, scratch: str) -> None:
        self._path = os.path.join(scratch, "ports")
        self._owner = 0
        self._held: set[int] = set()  # a job need not wait for those that its slot holds

    def take(self, journal: Journal) -> None:
        """From now on, this process takes turns."""
        is_first, plain = not self._owner, socket.socket.bind
        self._owner, self._journal = real.getpid(), journal

        def bind(sock: socket.socket, address: Any, /) -> None:
            __tracebackhide__ = True
            port = address[1] if isinstance(address, tuple) and len(address) > 1 else 0
            is_new = isinstance(port, int) and port and port not in self._held
            if is_new and len(self._held) < _MOST and real.getpid() == self._owner:
                self._held.add(port)
                with suppress(OSError, OverflowError):
                    self._hold(port)
            plain(sock, address)

        if is_first:
            socket.socket.bind = bind  # type: ignore[method-assign,assignment]

    def _hold(self, port: int) -> None:
        descriptor = real.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)  # closing it would drop every lock
        real.lseek(descriptor, port, os.SEEK_SET)
        try:
            real.lockf(descriptor, os.F_TLOCK, 1)
        except OSError:
            self._journal.write(Waiting(port))
            try:
                real.lockf(descriptor, os.F_LOCK, 1)
            finally:
                self._journal.write(Waiting(0))
