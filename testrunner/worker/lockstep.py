"""Keeping the ranks of a job on the same case.

Each rank appends to a file of its own: the digest of its cases, then a letter for each outcome. A rank goes on
only when all the files agree, since after a failure the group may be in the middle of a collective.
"""

import os

from testrunner.protocol.journal import Journal
from testrunner.protocol.requests import Files, Order
from testrunner.protocol.unmocked import real


class Lockstep:
    def __init__(self, order: Order) -> None:
        self._own = order.files.steps
        self._all = [Files(order.folder, rank).steps for rank in range(order.ranks)]
        self._offset = 0

    def agree_on(self, word: str) -> bool:
        """Write `word`, wait for as many bytes from every rank, and return whether all wrote the same."""
        data = word.encode()
        Journal.append(self._own, data)
        heard = {self._await(path, len(data)) for path in self._all}
        self._offset += len(data)
        return heard == {data}

    def _await(self, path: str, size: int) -> bytes:
        pause = 0.0002
        descriptor = real.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
        try:
            while True:
                real.lseek(descriptor, self._offset, os.SEEK_SET)
                data: bytes = real.read(descriptor, size)
                if len(data) == size:
                    return data
                real.sleep(pause)
                pause = min(pause * 1.5, 0.02)
        finally:
            real.close(descriptor)
