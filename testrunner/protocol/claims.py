"""Sharing one module between processes, so that each case runs in exactly one of them.

A claim is a small locked file: the range of cases that its owner has not started. The owner takes from its
front and a helper cuts off its end, but only a helper that collected the same cases in the same order.
"""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager

from testrunner.protocol.unmocked import real

_LAYOUT = struct.Struct("16sqq")


class Claim:
    def __init__(self, path: str, digest: str) -> None:
        self._path = path
        self.digest = digest

    @contextmanager
    def _range(self) -> Iterator[list[int]]:
        descriptor = real.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            real.lockf(descriptor, os.F_LOCK, 0)
            data = real.pread(descriptor, _LAYOUT.size, 0)
            digest, *bounds = _LAYOUT.unpack(data) if data else (self.digest.encode(), 0, 0)
            yield bounds if digest == self.digest.encode() else [0, 0]
            real.pwrite(descriptor, _LAYOUT.pack(digest, *bounds), 0)
        finally:
            real.close(descriptor)

    def offer(self, cases: range, kept: int = 1) -> None:
        """Offer `cases` to helpers, except the first `kept`, which the owner runs itself."""
        with self._range() as bounds:
            bounds[:] = cases.start + kept, cases.stop

    @classmethod
    def existing(cls, path: str) -> "Claim":
        """Open a claim with the digest in its file, for a cluster agent, which collects no cases itself."""
        with open(path, "rb") as stream:
            return cls(path, _LAYOUT.unpack(stream.read())[0].decode())

    def take_next(self, count: int) -> bool:
        with self._range() as bounds:
            available = bounds[0] < bounds[1]
            bounds[0] += count * available
        return available

    def cut(self, start: int) -> range:
        """Take over the unstarted cases from `start` on."""
        with self._range() as bounds:
            taken = range(max(start, bounds[0]), bounds[1])
            if taken:
                bounds[1] = taken.start
        return taken
