"""Seeing which of the checkout's data files anything opens, native code and other programs included.

Linux's inotify does not say who has opened a file. So an opening that no tracer has seen is charged to each job
for which some process was at work at that time.
"""

import os
import struct
import threading
from bisect import bisect, bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from posixpath import dirname, join
from time import monotonic
from typing import NamedTuple

from testrunner import system

_CLOSED, _OPENED, _OVERFLOW, _IS_FOLDER = 0x10, 0x20, 0x4000, 0x40000000
_EVENT = struct.Struct("iIII")  # the watch, the kind of event, a cookie, and the length of the name
_TICK = 0.02


class Opening(NamedTuple):
    path: str
    earliest: float
    latest: float


class OpenWatch:
    def __init__(self, top: Path, files: Iterable[str]) -> None:
        """Watch the folders of these files until `close`."""
        self.is_complete = False
        self._openings = Counter[Opening]()
        self._folders: dict[int, str] = {}
        self._is_over = threading.Event()
        self._thread = threading.Thread(target=self._listen, daemon=True)
        libc = system.libc() if system.LINUX else None
        self._descriptor = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if libc else -1
        if libc and self._descriptor >= 0:
            # Equal events in a row are merged, so closings are asked for too.
            for folder in {dirname(path) for path in files if not path.endswith(".py")}:
                watch = libc.inotify_add_watch(self._descriptor, bytes(top / folder), _OPENED | _CLOSED)
                self._folders[watch] = folder
            self.is_complete = -1 not in self._folders  # the system has a limit on watches
            self._thread.start()

    def _listen(self) -> None:
        since, is_over = monotonic(), False
        while not is_over:
            is_over, looked = self._is_over.is_set(), monotonic()
            paths, now = list(self._drain()), monotonic()
            self._openings.update(Opening(path, since, now) for path in paths)
            since = looked
            self._is_over.wait(_TICK)

    def _drain(self) -> Iterable[str]:
        while data := _read(self._descriptor):
            offset = 0
            while offset < len(data):
                watch, kind, _, length = _EVENT.unpack_from(data, offset)
                offset += _EVENT.size + length
                self.is_complete &= not kind & _OVERFLOW
                name = data[offset - length : offset].rstrip(b"\0")
                if kind & (_OPENED | _IS_FOLDER) == _OPENED and not name.endswith(b".py"):
                    yield join(self._folders[watch], os.fsdecode(name))

    def close(self) -> None:
        self._is_over.set()
        if self._thread.is_alive():
            self._thread.join()
            threading.Thread(target=os.close, args=[self._descriptor], daemon=True).start()  # it takes 20 ms

    def unexplained(self, traced: Iterable[tuple[str, float]]) -> list[Opening]:
        """The openings beyond those that tracers saw, which are given as path and time."""
        times = defaultdict(list)
        for path, time in sorted(traced):
            times[path].append(time)
        return [
            each
            for each, count in self._openings.items()
            if count > bisect(times[each.path], each.latest) - bisect_left(times[each.path], each.earliest)
        ]


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, 2**16)
    except BlockingIOError:
        return b""


def opened_during(periods: Collection[tuple[float, float]], openings: Iterable[Opening]) -> set[str]:
    return {
        each.path
        for each in openings
        if any(start <= each.latest and each.earliest <= end for start, end in periods)
    }
