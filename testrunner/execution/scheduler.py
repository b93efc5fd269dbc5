"""Deciding which waiting task starts next, and where. It does no I/O."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import islice

from testrunner.execution.resources.room import Holder, Lack, Room
from testrunner.execution.tasks import Machine, Slot, Task
from testrunner.model import Peaks

_LOOKAHEAD = 1000
_COSTLY_SETUP = 1.0  # seconds
_TOLERANCE = 1.02  # how much later a run may end, to spare some slots their set-up


def rooms(machines: Mapping[str, Machine], running: Sequence[Holder]) -> list[Room]:
    """The machines with a free core. Those with the fewest GPUs come first, so that CPU work leaves the others free."""
    holders = defaultdict(list)
    for holder in running:
        holders[holder.slot.machine].append(holder)
    found = (Room(name, machine, holders[name]) for name, machine in machines.items())
    return sorted((room for room in found if room.lanes), key=lambda room: (room.free_gpus, -len(room.lanes)))


def slots_that_pay(jobs: Sequence[tuple[float, float]], cores: int) -> int:
    """The fewest slots with which these jobs end nearly as early as with one on every core.

    Each job is given as the seconds of the set-up that its slot does once, and its own seconds.
    """
    setup, work = min((setup for setup, _ in jobs), default=0.0), sum(own for _, own in jobs)
    if setup < _COSTLY_SETUP:
        return len(jobs) + cores
    shortest = setup + max(work / max(1, cores), *(own for _, own in jobs))
    return max(1, math.ceil(work / (shortest * _TOLERANCE - setup)))


def place(
    waiting: Sequence[Task],
    running: Sequence[Holder],
    machines: Mapping[str, Machine],
    need: Callable[[Task], Peaks],
    held_back: Callable[[Task], bool] = lambda _: False,
) -> tuple[int, Slot] | None:
    """Return the index of the first waiting task that fits, and the slot that it gets.

    A task that needs many cores, much memory or whole GPUs is not starved: later tasks pass it only if they
    should end before the running ones do. None passes one that must run alone.
    """
    if not (free := rooms(machines, running)):
        return None
    busy_groups = {holder.task.settings.group for holder in running} - {""}
    horizon = max((holder.remaining for holder in running), default=0.0)
    most_gpus = max(len(machine.gpus) for machine in machines.values())
    awaited: set[Lack] = set()
    for index, task in enumerate(islice(waiting, _LOOKAHEAD)):
        is_long = task.job.estimate >= horizon
        if (
            (is_long and Lack.HOST in awaited)
            or task.settings.gpus > most_gpus
            or task.settings.group in busy_groups
            or held_back(task)
        ):
            continue
        needed = need(task)
        if is_long and Lack.GPUS in awaited and (task.settings.gpus or needed.gpus != 0):
            continue
        lacks = set()
        for room in free:
            if isinstance(found := room.slot_for(task, needed), Slot):
                return index, found
            lacks.add(found)
        if task.alone and len(machines) == 1:
            break
        awaited |= {Lack.HOST} & lacks or lacks
    return None
