"""Deciding which waiting task starts next, and on which cores and GPUs. It does no I/O."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from testrunner.execution.tasks import Machine, Slot, Task

_LOOKAHEAD = 1000
_COSTLY_SETUP = 1.0  # seconds
_TOLERANCE = 1.02  # how much later a run may end, to spare some slots their set-up


@dataclass(frozen=True)
class Holder:
    """A running task."""

    task: Task
    slot: Slot
    remaining: float  # expected seconds


def free_parts(machines: Mapping[str, Machine], running: Iterable[Holder]) -> dict[str, Slot]:
    slots = [holder.slot for holder in running]
    lanes = {(slot.machine, lane) for slot in slots for lane in slot.lanes}
    gpus = {(slot.machine, gpu) for slot in slots for gpu in slot.gpus}
    return {
        name: Slot(
            name,
            tuple(lane for lane in range(machine.cores) if (name, lane) not in lanes),
            tuple(gpu for gpu in machine.gpus if (name, gpu) not in gpus),
        )
        for name, machine in machines.items()
    }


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
    held_back: Callable[[Task], bool] = lambda _: False,
) -> tuple[int, Slot] | None:
    """Return the index of the first waiting task that fits, and the slot that it gets.

    A task that needs many cores or GPUs is not starved: later tasks pass it only if they should end
    before the running ones do.
    """
    free = free_parts(machines, running)
    if not any(slot.lanes for slot in free.values()):
        return None
    busy_groups = {holder.task.settings.group for holder in running} - {""}
    horizon = max((holder.remaining for holder in running), default=0.0)
    most_gpus = max(len(machine.gpus) for machine in machines.values())
    cores_reserved = gpus_reserved = False
    for index, task in enumerate(islice(waiting, _LOOKAHEAD)):
        gpus = task.settings.gpus
        reserved = cores_reserved or (gpus_reserved and gpus > 0)
        if (
            gpus > most_gpus
            or task.settings.group in busy_groups
            or (reserved and task.job.estimate >= horizon)
            or held_back(task)
        ):
            continue
        # The fewest GPUs first, so that CPU work leaves the GPU machines free; then the emptiest.
        for slot in sorted(free.values(), key=lambda slot: (len(slot.gpus), -len(slot.lanes))):
            cores = task.settings.width(machines[slot.machine].cores)
            if cores <= len(slot.lanes) and gpus <= len(slot.gpus):
                return index, Slot(slot.machine, slot.lanes[:cores], slot.gpus[:gpus])
        if any(gpus <= len(slot.gpus) for slot in free.values()):
            cores_reserved = True
        else:
            gpus_reserved = True
    return None
