"""What a daemon keeps between commands. Each command's fork inherits it, and sends its changes back."""

import marshal
import os
import socket
from contextlib import suppress
from typing import NamedTuple

from testrunner import system

_MOST_ITEMS = 6


class Item(NamedTuple):
    facts: bytes
    descriptors: tuple[int, ...]  # closing them ends the server


class Shelf:
    def __init__(self, idle: float) -> None:
        self.idle = idle  # seconds without a command after which the daemon ends
        self.items: dict[str, Item] = {}  # the least recently changed first
        self.hash_seed = int.from_bytes(os.urandom(3)) + 1  # all processes of a run need the same
        self.changes, self._outbox = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._turn = system.memory_file()  # its size counts the items that have been sent
        self._heard = 0

    def take_turn(self) -> bool:
        """Whether this fork may change the items: no other is at it, and none has since this one was made."""
        try:
            os.lockf(self._turn, os.F_TLOCK, 0)
        except OSError:
            return False
        return not self.is_outdated()

    def is_being_changed(self) -> bool:
        try:
            os.lockf(self._turn, os.F_TEST, 0)
        except OSError:
            return True
        return False

    def is_outdated(self) -> bool:
        """Whether another fork has changed the items since this one was made."""
        return os.fstat(self._turn).st_size != self._heard

    def put(self, key: str, item: Item) -> None:
        facts = system.memory_file()  # they are too large for a message
        with open(facts, "wb") as stream:
            stream.write(item.facts)
            stream.flush()
            self._send(key, [facts, *item.descriptors])

    def remove(self, key: str) -> None:
        if key in self.items:
            self._send(key, [])

    def set_idle(self, seconds: float) -> None:
        with suppress(OSError):
            self._outbox.send(marshal.dumps(seconds))

    def _send(self, key: str, descriptors: list[int]) -> None:
        os.ftruncate(self._turn, os.fstat(self._turn).st_size + 1)
        socket.send_fds(self._outbox, [marshal.dumps(key)], descriptors)

    def receive(self) -> None:
        """In the daemon: take over one change."""
        data, descriptors, _, _ = socket.recv_fds(self.changes, 1024, 8, socket.MSG_CMSG_CLOEXEC)
        if isinstance(key := marshal.loads(data), float):
            self.idle = key
            return
        self._heard += 1
        self._drop(key)
        if descriptors:
            with open(descriptors[0], "rb") as facts:
                facts.seek(0)
                self.items[key] = Item(facts.read(), tuple(descriptors[1:]))
        if len(self.items) > _MOST_ITEMS:
            self._drop(next(iter(self.items)))

    def _drop(self, key: str) -> None:
        for descriptor in self.items.pop(key, Item(b"", ())).descriptors:
            os.close(descriptor)
