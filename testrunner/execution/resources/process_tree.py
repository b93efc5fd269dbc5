"""Finding the processes below those of each job, and the memory that is their own. Linux only."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from testrunner import system
from testrunner.execution.attempt.journals import ProcessState

_COUNTED_LOOKS = {2 * 4**power for power in range(10)}
_FEW_FAULTS = 4096  # each copies at most one page, so these hide 16 MB


@dataclass
class _Process:
    parent: int  # when it was first seen, so that it stays with its job as an orphan
    session: int
    shared: int | None = None  # bytes that it had in common with other processes when it was first measured
    copied: int = 0  # bytes that it has inherited and then written to
    looks: int = 0
    faults: int = 0  # its page faults when `copied` was last counted


class ProcessTree:
    def __init__(self) -> None:
        self._known: dict[int, _Process] = {}

    def own_memory(self, states: Sequence[ProcessState]) -> dict[int, dict[int, int]]:
        """By each state's process id: the bytes of that process and of each that it has started."""
        spawned = {state.pid: set[int]() for state in states}
        for state in states:
            spawned[state.pid] |= state.spawned.copy()
        families = self._families({*spawned, *(pid for pids in spawned.values() for pid in pids)})
        sizes = {}
        for state in states:
            state.spawned -= spawned[state.pid] - self._known.keys()
            others = [
                *families[state.pid],
                *(pid for child in spawned[state.pid] for pid in (child, *families[child])),
            ]
            own = self._of_fork(state.pid, state.inherited)
            sizes[state.pid] = {state.pid: own} | {pid: self._unshared(pid) for pid in others}
        return sizes

    def _families(self, roots: Collection[int]) -> dict[int, list[int]]:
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

    def _of_fork(self, pid: int, inherited: int) -> int:
        """What it has added, and the pages that it has copied. Counting those is slow, so it gets ever rarer."""
        process, before = self._known.get(pid) or _Process(0, 0), system.memory_of(pid).resident
        process.looks += 1
        is_due = before and inherited and process.looks in _COUNTED_LOOKS
        if is_due and (faults := _faults(pid)) - process.faults > _FEW_FAULTS:
            process.faults, private = faults, _private(pid)
            added = max(inherited, before, system.memory_of(pid).resident) - inherited  # it may be changing
            process.copied = max(process.copied, min(inherited, private - added))
        return max(0, before - inherited) + process.copied if before else 0

    def _unshared(self, pid: int) -> int:
        """Without the pages that a fork shares with its parent.

        Counting those is slow, so it is done once, and only for a process that is there for a second look.
        """
        process = self._known.get(pid) or _Process(0, 0)
        process.looks += 1
        if process.looks == 1:
            return 0
        anonymous = system.memory_of(pid).anonymous
        if process.shared is None:
            process.shared = max(0, anonymous - _private(pid))
        process.shared = min(process.shared, anonymous)  # it has started another program
        return anonymous - process.shared


def _private(pid: int) -> int:
    found = re.search(r"Private_Dirty: +(\d+)", system.proc(f"{pid}/smaps_rollup"))
    return int(found[1]) * 1024 if found else 0


def _read(pid: int) -> _Process:
    _, parent, _, session, *_ = system.stat_of(pid)
    return _Process(int(parent), int(session))


def _faults(pid: int) -> int:
    return int(system.stat_of(pid)[7])
