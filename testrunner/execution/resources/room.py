"""What the running tasks leave of one machine, and whether a further task fits in. It does no I/O."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from testrunner.execution.resources.gpu_variables import named_gpus
from testrunner.execution.tasks import Machine, Slot, Task
from testrunner.model import Peaks

_USABLE = 0.92  # of memory, since a job's peak differs a little from run to run
_WHOLE = 1.000001  # ten shares of 0.1 fill one device


@dataclass(frozen=True)
class Holder:
    """A running task."""

    task: Task
    slot: Slot
    remaining: float  # expected seconds
    need: Peaks

    @property
    def devices(self) -> Sequence[str]:
        """Those that it has reserved, or may use."""
        return self.slot.gpus or self.slot.gpu_order[: self.need.gpus]


class Lack(Enum):
    """Why a task does not fit."""

    HOST = auto()  # cores or memory
    GPUS = auto()  # others are using them
    RESERVED = auto()  # it has no rule for GPUs, and might use one that another task has reserved


class Room:
    def __init__(self, name: str, machine: Machine, holders: Sequence[Holder]) -> None:
        self.name, self.machine = name, machine
        taken = {lane for holder in holders for lane in holder.slot.lanes}
        self.lanes = tuple(lane for lane in range(machine.cores) if lane not in taken)
        self._is_idle = not holders
        self._memory = sum(holder.need.memory for holder in holders)
        # By device:
        self._shares = dict.fromkeys(machine.gpus, 0.0)  # what rules have given away
        self._reserved: set[str] = set()  # wholly, for one task
        self._touched: set[str] = set()  # some task may be using it
        self._users, self._bytes = Counter[str](), Counter[str]()
        for holder in holders:
            share = min(1, holder.task.settings.gpus)
            self._touched.update(holder.devices)
            self._reserved.update(holder.devices if share == 1 else ())
            for device in _expected_on(holder.devices, holder.task, holder.need):
                self._shares[device] = self._shares.get(device, 0.0) + share
                self._users[device] += 1
                self._bytes[device] += self._claim(device, holder.task, holder.need)

    @property
    def free_gpus(self) -> int:
        return len(self.machine.gpus) - len(self._reserved)

    def lacks_memory(self, need: Peaks) -> bool:
        return self.machine.memory is not None and self._memory + need.memory > _USABLE * self.machine.memory

    def slot_for(self, task: Task, need: Peaks) -> Slot | Lack:
        """A task always fits an idle machine, however much memory it needs."""
        machine, wanted = self.machine, task.settings.gpus
        lanes = self.lanes[: machine.cores if task.alone else task.settings.width(machine.cores)]
        devices = self._reserve(task, need) if wanted else self._order(task, need, lanes[0] if lanes else 0)
        if isinstance(devices, Lack):
            return devices
        is_short = self.lacks_memory(need) or len(lanes) < task.settings.width(machine.cores)
        if not self._is_idle and (task.alone or is_short):
            return Lack.HOST
        return Slot(self.name, lanes, gpus=devices) if wanted else Slot(self.name, lanes, gpu_order=devices)

    def _reserve(self, task: Task, need: Peaks) -> tuple[str, ...] | Lack:
        share, count = task.settings.gpus, task.settings.devices
        if share >= 1:
            free = [device for device in self.machine.gpus if device not in self._touched]
        else:  # the fullest first, so that whole devices stay free
            free = [
                device
                for device in sorted(self.machine.gpus, key=lambda device: -self._shares[device])
                if self._shares[device] + share <= _WHOLE and self._fits(device, task, need)
            ]
        return tuple(free[:count]) if len(free) >= count else Lack.GPUS

    def _order(self, task: Task, need: Peaks, lane: int) -> tuple[str, ...] | Lack:
        """All devices, for a task without a rule. The first, which frameworks use by default, is the emptiest."""
        gpus, lack = self.machine.gpus, Lack.RESERVED
        firsts = gpus[:1]
        if self.machine.gpu_memory and named_gpus(task.settings.env) is None:
            # Among equals a lane keeps to one device, so that its slot can be kept too.
            home = gpus[lane % len(gpus)] if need.gpus != 0 else gpus[0]
            usable = sorted(gpus, key=lambda each: (self._users[each] * (need.gpus != 0), each != home))
            firsts = tuple(sorted(usable, key=self._reserved.__contains__))
        for first in firsts:
            rest = (device for device in gpus if device != first)
            order = (
                first,
                *sorted(rest, key=lambda each: need.gpus not in (0, 1) and each in self._reserved),
            )
            if self._reserved.isdisjoint(devices := order[: need.gpus]):
                if all(self._fits(device, task, need) for device in _expected_on(devices, task, need)):
                    return order
                lack = Lack.GPUS
        return lack if gpus else ()

    def _claim(self, device: str, task: Task, need: Peaks) -> int:
        share = min(1, task.settings.gpus) * _USABLE * self.machine.gpu_memory.get(device, 0)
        return int(share) or need.gpu_memory

    def _fits(self, device: str, task: Task, need: Peaks) -> bool:
        size = self.machine.gpu_memory.get(device)
        total = self._bytes[device] + self._claim(device, task, need)
        return size is None or not self._users[device] or total <= _USABLE * size * _WHOLE


def _expected_on(devices: Sequence[str], task: Task, need: Peaks) -> Sequence[str]:
    """A task that might use any device is expected to put its memory on the first."""
    return devices[:1] if need.gpus is None and not task.settings.gpus else devices
