"""Letting the jobs of a run take turns at a fixed port, which under plain pytest each has to itself."""

import os
import socket
from contextlib import suppress
from typing import Any

from testrunner.protocol.journal import Journal, Waiting
from testrunner.protocol.unmocked import real

_MOST = 64  # ports that one process may lock; each lock takes a descriptor


def take_turns(scratch: str, journal: Journal) -> None:
    """From its first `bind` to a port until it ends, this process locks that port's byte in a shared file.

    The kernel refuses a wait that would deadlock, and the `bind` then goes ahead without the lock.
    """
    path, owner, plain = os.path.join(scratch, "ports"), real.getpid(), socket.socket.bind
    held: set[int] = set()

    def hold(port: int) -> None:
        descriptor = real.open(path, os.O_RDWR | os.O_CREAT, 0o600)  # closing it would drop every lock
        real.lseek(descriptor, port, os.SEEK_SET)
        try:
            real.lockf(descriptor, os.F_TLOCK, 1)
        except OSError:
            journal.write(Waiting(port))
            try:
                real.lockf(descriptor, os.F_LOCK, 1)
            finally:
                journal.write(Waiting(0))

    def bind(self: socket.socket, address: Any, /) -> None:
        __tracebackhide__ = True
        port = address[1] if isinstance(address, tuple) and len(address) > 1 else 0
        if (
            isinstance(port, int)
            and port
            and port not in held
            and len(held) < _MOST
            and real.getpid() == owner
        ):
            held.add(port)
            with suppress(OSError, OverflowError):
                hold(port)
        plain(self, address)

    socket.socket.bind = bind  # type: ignore[method-assign,assignment]
