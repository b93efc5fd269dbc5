"""Measuring the memory and GPUs that running attempts use, and making one give way when they run out.

An attempt that gives way is stopped, and reports nothing more. Its job then runs again with the machine to itself.
"""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from testrunner import system
from testrunner.execution.attempt.journals import ProcessState
from testrunner.execution.resources import nvidia, out_of_memory
from testrunner.execution.resources.host_memory import HostMemory
from testrunner.execution.resources.nvidia import Devices, DeviceState
from testrunner.execution.resources.process_tree import ProcessTree
from testrunner.execution.tasks import Finished, Progress, Slot, Stop, Task, Usage
from testrunner.model import CaseResult, Peaks
from testrunner.protocol.journal import ProcessResult

OUT_OF_MEMORY = "it ran out of memory beside other jobs"
ON_RESERVED_GPU = "it used a GPU that another job had reserved"
_INTERVAL = 0.1
_SETTLING = 3.0  # seconds after its import, from which a job's use so far is taken for its need
_FULL = 0.98  # of the memory for jobs. Beyond it the kernel would soon kill, and in Kubernetes all processes
_STEP = 32 * 2**20  # less growth is not reported, and no smaller attempt is stopped


class Meter:
    """One running attempt."""

    def __init__(
        self, task: Task, slot: Slot, report: Callable[[Progress], None], stop: Stop, host: HostMemory
    ) -> None:
        self.task, self.slot = task, slot
        self.stop = Stop(within=stop)
        self.states: Sequence[ProcessState] = ()  # of its present processes
        self.has_had_company = False
        self.gave_way = ""  # the reason
        self.peaks = Peaks()
        self.in_slot = 0  # bytes that its slot's own process holds
        self._report, self._host = report, host
        self._kills = host.kills()
        self._told: Usage | None = None
        self._collected_at = 0.0

    def report(self, news: Progress) -> None:
        """Pass news on, up to a failure that other jobs may have caused."""
        if isinstance(news, Finished) and not self.gave_way:
            results = []
            for result in news.results:
                if self.blames_others(result):
                    break
                results.append(self._explained(result))
            self._report(Finished(tuple(results)))
        elif not self.gave_way:
            self._report(news)

    def blames_others(self, result: CaseResult | ProcessResult) -> bool:
        """Give way if this failure is for lack of memory, and other jobs have been running."""
        if self.has_had_company and (out_of_memory.was_refused(result) or self._was_killed(result)):
            self.give_way(OUT_OF_MEMORY)
        return bool(self.gave_way)

    def give_way(self, reason: str, *, at_once: bool = False) -> None:
        self.gave_way = self.gave_way or reason
        self.stop.request(urgent=at_once)

    def _was_killed(self, result: CaseResult | ProcessResult) -> bool:
        return out_of_memory.was_killed(result) and self._host.kills() > self._kills

    def _explained(self, result: CaseResult) -> CaseResult:
        if self._was_killed(result):
            return replace(result, reason=f"{result.reason} (the system ran out of memory)")
        return result

    def note(self, now: Peaks) -> None:
        self.peaks = self.peaks.joined(now)
        if not self._collected_at and any(state.collections for state in self.states):
            self._collected_at = time.monotonic()
        usage, told = Usage(self.peaks, 0 < self._collected_at < time.monotonic() - _SETTLING), self._told
        if (
            told is None
            or (usage.is_settled, usage.peaks.gpus) != (told.is_settled, told.peaks.gpus)
            or max(self.peaks.memory - told.peaks.memory, self.peaks.gpu_memory - told.peaks.gpu_memory)
            > _STEP
        ):
            self._told = usage
            self._report(usage)

    def final_peaks(self) -> Peaks | None:
        """The kernel's own count adds the spikes between two looks, and the jobs that were too quick for one."""
        own = sum(state.finished.memory for state in self.states if state.finished)
        return (
            replace(self.peaks, memory=max(self.peaks.memory, own + self.in_slot)) if system.LINUX else None
        )


class Monitor:
    def __init__(
        self, limit: int | None, devices: Devices, slots: Callable[[], Mapping[int, ProcessState]]
    ) -> None:
        """`limit` is that of --memory, and `slots` gives the process of each slot that has one."""
        self._limit, self._devices, self._slots = limit, devices, slots
        self._host, self._tree = HostMemory(), ProcessTree()
        self._meters: list[Meter] = []
        self._lock = threading.Lock()
        self._is_watching = False
        self._server = 0  # the bytes of the largest server
        # What all jobs together may use: that which is free, and that which they have now.
        self.memory = limit or self._host.free()
        self.gpu_memory = {name: state.free for name, state in devices.look().items()}

    @contextmanager
    def measuring(
        self, task: Task, slot: Slot, report: Callable[[Progress], None], stop: Stop
    ) -> Iterator[Meter]:
        meter = Meter(task, slot, report, stop, self._host)
        meter.peaks = Peaks(gpus=0 if self._devices.names else None)
        with self._lock:
            self._meters.append(meter)
            for each in self._meters if len(self._meters) > 1 else ():
                each.has_had_company = not each.task.alone
            if system.LINUX and not self._is_watching:
                self._is_watching = True
                threading.Thread(target=self._watch, daemon=True).start()
        try:
            yield meter
        finally:
            with self._lock:
                self._meters.remove(meter)

    def _watch(self) -> None:
        while True:
            time.sleep(_INTERVAL)
            with self._lock:
                if not (meters := self._meters.copy()):
                    self._is_watching = False
                    return
            with suppress(OSError):  # the run itself reports a lack of file descriptors
                self._look(meters)

    def _look(self, meters: list[Meter]) -> None:
        slots = {number: state for number, state in self._slots().items() if state.pid}
        jobs = {
            meter: [each for each in meter.states if each.pid and each.status is None] for meter in meters
        }
        # The slots come last and so win, for a job may run in its slot's own process.
        sizes = self._tree.own_memory([*(state for own in jobs.values() for state in own), *slots.values()])
        devices, used, on_gpus = self._devices.look(), {}, Counter[str]()
        for meter, own in jobs.items():
            slot = [slots[meter.slot.number]] if meter.slot.number in slots else []
            processes = {pid: size for state in (*own, *slot) for pid, size in sizes[state.pid].items()}
            meter.in_slot = sum(sum(sizes[state.pid].values()) for state in slot)
            used[meter] = sum(processes.values())
            self._server = max(self._server, min((state.inherited for state in (*own, *slot)), default=0))
            on_gpus.update(self._note(meter, used[meter], set(processes), devices))
        if self._limit:
            self.memory = max(0, self._limit - self._server - system.memory_of().anonymous)
        else:
            self.memory = self._host.free() + sum(sum(family.values()) for family in sizes.values())
        self.gpu_memory = {name: state.free + on_gpus[name] for name, state in devices.items()}
        going = {meter: size for meter, size in used.items() if not meter.gave_way}
        while len(going) > 1 and sum(going.values()) > _FULL * self.memory and max(going.values()) > _STEP:
            largest = max(going, key=going.__getitem__)
            largest.give_way(OUT_OF_MEMORY, at_once=True)
            del going[largest]

    def _note(
        self, meter: Meter, memory: int, pids: set[int], devices: Mapping[str, DeviceState]
    ) -> dict[str, int]:
        """Tell the meter what its processes use. Returns their bytes on each device that they use."""
        order = meter.slot.gpus or meter.slot.gpu_order or self._devices.names
        on_devices = {
            name: sum(state.processes[pid] for pid in pids & state.processes.keys())
            for name, state in devices.items()
            if not pids.isdisjoint(state.processes)
        }
        reserved = {name for each in self._meters if each.task.settings.gpus >= 1 for name in each.slot.gpus}
        if not meter.slot.gpus and not reserved.isdisjoint(on_devices):
            meter.give_way(ON_RESERVED_GPU, at_once=True)
        count = max((place for place, name in enumerate(order, 1) if name in on_devices), default=0)
        if not on_devices and any(map(nvidia.has_driver_open, pids if devices else ())):
            for name in devices.keys() & order[: len(meter.slot.gpus) or 1]:
                # Any of the processes that cannot be told apart may be ours, so charge their average.
                if hidden := [size for pid, size in devices[name].processes.items() if nvidia.is_hidden(pid)]:
                    on_devices[name], count = sum(hidden) // len(hidden), len(order)
        meter.note(Peaks(memory, max(on_devices.values(), default=0), count if devices else None))
        return on_devices
