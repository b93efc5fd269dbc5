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
from testrunner.execution.tasks import Finished, Progress, Remark, Slot, Stop, Task, Usage
from testrunner.model import Peaks
from testrunner.protocol.journal import Outcome, ProcessResult
from testrunner.record import CaseResult

OUT_OF_MEMORY = "ran out of memory beside other jobs"
ON_RESERVED_GPU = "used a GPU that another job had reserved"
_INTERVAL = 0.1
# This many seconds after its imports and its last growth, what a job has used so far is taken for its need.
_SETTLING = 3.0
_FIRST_SERVER = 2**29  # bytes that are set aside while the first jobs wait for its imports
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
        self.in_slot = 0  # the most bytes that its slot's own process has held
        self.failure: CaseResult | None = None  # the one for which it gave way
        self.processes: dict[int, int] = {}  # their bytes at the last look
        self._report, self._host = report, host
        self._is_cut = False  # what it reports from now on may be a consequence of the shortage
        self._was_hit = False  # one of its processes went away just as the kernel killed one
        self._told = Usage(Peaks(), is_settled=False)
        self._steady_since = time.monotonic()

    def report(self, news: Progress) -> None:
        """Pass news on, up to the first result that other jobs may have caused."""
        if isinstance(news, Finished) and not self._is_cut:
            results = []
            for result in news.results:
                if self.blames_others(result):
                    self.failure = self._explained(result) if result.outcome.is_failure else None
                    break
                results.append(self._explained(result))
            self._report(Finished(tuple(results)))
        elif not self._is_cut:
            self._report(news)

    def blames_others(self, result: CaseResult | ProcessResult) -> bool:
        """Give way if this failure is for lack of memory, and other jobs have been running."""
        if self.has_had_company and (out_of_memory.was_refused(result) or self._was_killed(result)):
            self.give_way(OUT_OF_MEMORY)
        # What it had finished before the monitor stopped it still counts.
        self._is_cut |= bool(self.gave_way) and result.outcome is Outcome.NOT_RUN
        return self._is_cut

    def give_way(self, reason: str) -> None:
        self.gave_way, self._is_cut = self.gave_way or reason, True
        self.stop.request()

    def make_room(self, reason: str) -> None:
        self.gave_way = self.gave_way or reason
        self.stop.request(urgent=True)

    def see(self, processes: dict[int, int]) -> None:
        """A pool may wait for ever for a worker that has been killed, so do not wait for a failure."""
        done = {state.pid for state in self.states if state.finished}
        lost = [pid for pid, size in self.processes.items() if size > _STEP and not processes.get(pid)]
        self.processes = processes
        if not done.issuperset(lost) and not self._was_hit and self._host.has_just_killed():
            self._was_hit = True
            if not self.has_had_company:
                self._report(
                    Remark(f"the system ran out of memory, and killed a process of {self.task.job.id}", False)
                )
            elif {state.pid for state in self.states}.isdisjoint(lost):
                self.give_way(OUT_OF_MEMORY)

    def _was_killed(self, result: CaseResult | ProcessResult) -> bool:
        return out_of_memory.was_killed(result) and (self._was_hit or self._host.has_just_killed())

    def _explained(self, result: CaseResult) -> CaseResult:
        if self._was_killed(result) or (self._was_hit and result.outcome is Outcome.TIMED_OUT):
            return replace(result, reason=f"{result.reason} (the system ran out of memory)")
        return result

    def note(self, now: Peaks) -> None:
        peaks = self.peaks = self.peaks.joined(now)
        told, moment = self._told, time.monotonic()
        has_grown = max(peaks.memory - told.peaks.memory, peaks.gpu_memory - told.peaks.gpu_memory) > _STEP
        if has_grown or not any(state.collections for state in self.states):
            self._steady_since = moment
        usage = Usage(peaks, moment - self._steady_since > _SETTLING)
        if has_grown or (usage.is_settled, peaks.gpus) != (told.is_settled, told.peaks.gpus):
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
        self.memory = max(0, (limit or self._host.free()) - _FIRST_SERVER * system.LINUX)
        self._has_begun = False  # some job has had a process, so its server is there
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
                self._host.forget_kills()
                threading.Thread(target=self._watch, daemon=True).start()
        try:
            yield meter
        finally:
            with self._lock:
                self._meters.remove(meter)
                self._has_begun = True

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
        free_before = self._host.free()
        # The slots come last and so win, for a job may run in its slot's own process.
        sizes = self._tree.own_memory([*(state for own in jobs.values() for state in own), *slots.values()])
        devices, used, on_gpus = self._devices.look(), {}, Counter[str]()
        for meter, own in jobs.items():
            slot = [slots[meter.slot.number]] if meter.slot.number in slots else []
            processes = {pid: size for state in (*own, *slot) for pid, size in sizes[state.pid].items()}
            if own:  # until the job has said which process it is, its fork passes for a child of the slot
                meter.in_slot = max(meter.in_slot, sum(sum(sizes[state.pid].values()) for state in slot))
            used[meter] = sum(processes.values())
            meter.see(processes)
            self._server = max(self._server, min((state.inherited for state in (*own, *slot)), default=0))
            on_gpus.update(self._note(meter, used[meter], set(processes), devices))
        self._host.has_just_killed()  # notes the time of a kill
        if self._limit:
            memory = max(0, self._limit - self._server - system.memory_of().anonymous)
        else:
            # What a job takes or frees during this look must not count both as its own and as free.
            memory = min(free_before, self._host.free()) + sum(sum(each.values()) for each in sizes.values())
        self._has_begun |= any(jobs.values())
        self.memory = memory if self._has_begun else min(memory, self.memory)
        self.gpu_memory = {name: state.free + on_gpus[name] for name, state in devices.items()}
        going = {meter: size for meter, size in used.items() if not meter.gave_way}
        while len(going) > 1 and sum(going.values()) > _FULL * memory and max(going.values()) > _STEP:
            largest = max(going, key=going.__getitem__)
            largest.make_room(OUT_OF_MEMORY)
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
            meter.make_room(ON_RESERVED_GPU)
        count = max((place for place, name in enumerate(order, 1) if name in on_devices), default=0)
        if not on_devices and any(map(nvidia.has_driver_open, pids if devices else ())):
            for name in devices.keys() & order[: len(meter.slot.gpus) or 1]:
                # Any of the processes that cannot be told apart may be ours, so charge their average.
                if hidden := [size for pid, size in devices[name].processes.items() if nvidia.is_hidden(pid)]:
                    on_devices[name], count = sum(hidden) // len(hidden), len(order)
        meter.note(Peaks(memory, max(on_devices.values(), default=0), count if devices else None))
        return on_devices
