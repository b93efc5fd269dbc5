"""How much memory this process's machine and control groups can still give, and whether they have killed for it."""

import math
import os
import re
import time
from typing import NamedTuple

from testrunner import system

_NO_LIMIT = 2**60


class _Names(NamedTuple):
    limit: str
    usage: str
    cache: str  # the pattern of the entries in memory.stat that the kernel would give up
    kills: str


_VERSIONS = (
    _Names("memory.max", "memory.current", "(?:in)?active_file|slab_reclaimable", "memory.events"),
    _Names(
        "memory.limit_in_bytes", "memory.usage_in_bytes", "total_(?:in)?active_file", "memory.oom_control"
    ),
)


class HostMemory:
    _kills: int
    _killed_at: float

    def __init__(self) -> None:
        self._groups = [
            (folder, names)
            for folder in system.cgroup_folders("memory")
            for names in _VERSIONS
            if os.path.exists(f"{folder}/{names.limit}")
        ]
        limits = ((group, system.read_text(f"{group[0]}/{group[1].limit}").strip()) for group in self._groups)
        self._limits = {
            group: int(text) for group, text in limits if text.isdigit() and int(text) < _NO_LIMIT
        }
        self.forget_kills()

    def free(self) -> int:
        """Bytes, the cache of files included."""
        if not system.LINUX:
            import psutil

            return psutil.virtual_memory().available
        amounts = [_total(system.proc("meminfo"), "MemAvailable:") * 1024]
        for (folder, names), limit in self._limits.items():
            used = int(system.read_text(f"{folder}/{names.usage}") or 0)
            amounts.append(limit - used + _total(system.read_text(f"{folder}/memory.stat"), names.cache))
        return max(0, min(amounts))

    def has_just_killed(self) -> bool:
        """Whether the kernel has killed a process for lack of memory within the last second. Ask often."""
        if (count := self._count_kills()) != self._kills:
            self._kills, self._killed_at = count, time.monotonic()
        return time.monotonic() - self._killed_at < 1.0

    def forget_kills(self) -> None:
        self._kills, self._killed_at = self._count_kills(), -math.inf

    def _count_kills(self) -> int:
        """In our own group, or else anywhere."""
        paths = (f"{folder}/{names.kills}" for folder, names in reversed(self._groups))
        return _total(system.read_text(next(paths, "/proc/vmstat")), "oom_kill")


def _total(table: str, names: str) -> int:
    return sum(map(int, re.findall(rf"(?m)^(?:{names}) +(\d+)", table)))
