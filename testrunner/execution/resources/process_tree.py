"""Finding the processes below those of each job, and the memory that is their own. Linux only."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from testrunner import system


@dataclass
class _Process:
    parent: int  # when it was first seen, so that it stays with its job as an orphan
    session: int
    shared: int | None = None  # bytes that it had in common with other processes when it was first measured


class ProcessTree:
    def __init__(self) -> None:
        self._known: dict[int, _Process] = {}

    def families(self, roots: Collection[int]) -> dict[int, list[int]]:
        """Each root's descendants. A process below several roots belongs to the nearest."""
        self._known = {pid: self._known.get(pid) or _read(pid) for pid in system.processes()}
        below = defaultdict(list)
        for pid, process in self._known.items():
            if pid not in roots:
                below[process.session if process.session in roots else process.parent].append(pid)
        families = {}
        for root in roots:
            families[root] = family = below.pop(root, [])
            for pid in family:
                family += below.pop(pid, ())
        return families

    def own_memory(self, pid: int) -> int:
        """Without the pages that a fork shares with its parent. Counting those is slow, so it is done once."""
        process, anonymous = self._known.get(pid) or _Process(0, 0), system.memory_of(pid).anonymous
        if process.shared is None:
            private = re.search(r"Private_Dirty: +(\d+)", system.proc(f"{pid}/smaps_rollup"))
            process.shared = max(0, anonymous - int(private[1]) * 1024) if private else 0
        process.shared = min(process.shared, anonymous)  # it has started another program
        return anonymous - process.shared


def _read(pid: int) -> _Process:
    _, parent, _, session, *_ = system.proc(f"{pid}/stat").rpartition(")")[2].split() or ["0"] * 4
    return _Process(int(parent), int(session))
