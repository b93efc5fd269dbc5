"""The one owner of a run's state: it starts tasks, hears from them, and tells the reporters.

Every message from a task is masked on arrival, so no ledger, log or reporter ever holds a secret.
"""

import itertools
import math
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from testrunner import events
from testrunner.errors import RunnerError, shortage
from testrunner.execution import scheduler, scratch
from testrunner.execution.attempt.verdicts import INTERRUPTED
from testrunner.execution.controller import Controller
from testrunner.execution.ledger import Admit, Ledger
from testrunner.execution.relay import Relay
from testrunner.execution.resources.forecast import Forecast
from testrunner.execution.resources.room import Holder, Room
from testrunner.execution.split_estimate import SplitEstimate
from testrunner.execution.tasks import (
    Ending,
    Executor,
    Finished,
    ForController,
    Progress,
    Remark,
    Running,
    Slot,
    Stop,
    Task,
    Usage,
)
from testrunner.files import slug
from testrunner.masking import Masker
from testrunner.model import Job, Peaks, Timings
from testrunner.protocol.journal import Collected, FixtureCost
from testrunner.record import Attempt, CaseResult, JobResult

_TICK = 0.1
_SPARE_DESCRIPTORS = 10  # running git needs eight at once


@dataclass(frozen=True)
class Policy:
    most_failures: int | None  # no further job starts after this many
    quarantined: Callable[[str], bool]
    admit: Admit
    timings: Timings
    masker: Masker
    report_dir: Path
    scratch: Path  # where this machine's processes write their results
    more: Callable[[JobResult], Sequence[Job]] | None = None  # gives further jobs for each result


@dataclass(eq=False)
class _Run:
    """An attempt in progress."""

    task: Task
    slot: Slot
    ledger: Ledger
    estimate: SplitEstimate
    helps: "_Run | None" = None
    peaks: Peaks = field(default_factory=Peaks)  # so far


class Dispatcher:
    def __init__(
        self,
        jobs: Sequence[Job],
        executor: Executor,
        controller: Controller,
        relay: Relay,
        policy: Policy,
        listener: events.Listener,
        stop: Stop,
        began: float,
    ) -> None:
        """`began` is the time at which the run began, on the monotonic clock."""
        self.cores = 0
        self.error: Exception | None = None  # what ended the run early, other than a failure or a signal
        self.borrowed: set[str] = set()  # the submodules that jobs used without importing them
        self._jobs = jobs
        self._executor = executor
        self._controller, self._relay = controller, relay
        self._policy = policy
        self._failures = 0
        self._tell = listener
        self._stop = stop
        self._ledgers: dict[str, Ledger] = {}  # of the unfinished jobs
        self._waiting: list[Task] = []
        self._waiting_work = 0.0
        self._add(jobs)
        timed = ((job, policy.timings.jobs.get(job.key)) for job in jobs)
        # By job id: the seconds of the set-up that it needs in its slot, and its own.
        self._setups = {job.id: (each.setup, job.estimate) for job, each in timed if each and each.setup}
        self._most_slots = 1
        self._running: list[_Run] = []
        self._results: dict[str, JobResult] = {}
        self._inbox: queue.SimpleQueue[tuple[_Run, Progress | Ending]] = queue.SimpleQueue()
        self._halted = ""
        self._is_over = self._has_measured = False
        self._said: set[str] = set()
        self._began = began

    def run(self) -> tuple[JobResult, ...]:
        """Run the jobs and return a result for each, even if a failure or a signal stops the run.

        If the policy has `more`, the results go there instead.
        """
        try:
            machines = self._executor.machines().values()
            self.cores = sum(machine.cores for machine in machines)
            self._forecast = Forecast(self._jobs, machines)
            self._controller.slots = self.cores
            self._most_slots = scheduler.slots_that_pay(list(self._setups.values()), self.cores)
            self._tell(events.RunStarted(tuple(self._jobs), self.cores))
            with _spare_descriptors():
                while self._running or (self._waiting and not self._stop.requested):
                    self._turn()
        except BaseException:
            self._stop.request(urgent=True)
            raise
        self._is_over = True
        for ledger in list(self._ledgers.values()):
            self._close(ledger)
        self._relay.flush()
        return tuple(self._results[job.id] for job in self._jobs if job.id in self._results)

    def _add(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            ledger = self._ledgers[job.id] = Ledger(job, self._policy.quarantined)
            if not job.skip:
                self._waiting.append(ledger.issue())
                self._waiting_work += job.estimate

    def _turn(self) -> None:
        try:
            self._relay.flush()
            if reason := self._controller.stop_reason():
                self._halt(self._policy.masker.value(f"a pytest plugin stopped the run: {reason}"))
            while not self._stop.requested and self._start_next():
                pass
        except (RunnerError, OSError) as error:
            self._fail(error)
        try:
            message = self._inbox.get(timeout=_TICK)
            while True:
                run, news = message
                if isinstance(news, ForController | Collected):
                    self._relay.hear(run.task, run.slot, news)
                if not isinstance(
                    news, ForController
                ):  # the project's own plugins get its reports as they are
                    self._hear(run, self._policy.masker.value(news))
                message = self._inbox.get_nowait()
        except queue.Empty:
            pass

    def _fail(self, error: Exception) -> None:
        self.error = self.error or shortage(error) or error
        self._stop.request()

    def _start_next(self) -> bool:
        now, machines = time.monotonic(), self._executor.machines()
        running = [self._as_holder(run, now) for run in self._running]
        if not (rooms := scheduler.rooms(machines, running)):
            return False
        work = self._waiting_work + sum(holder.remaining for holder in running)
        cores = sum(machine.cores for machine in machines.values())
        self.cores, need = max(self.cores, cores), self._forecast.need
        is_draining = any(task.alone for task in self._waiting[:1])
        if not is_draining and self._start_helper(
            max(rooms, key=lambda room: len(room.lanes)), work / cores, now
        ):
            return True
        # If a task is already waiting for a server's imports, prefer tasks that can start at once.
        one_waits = any(self._executor.would_wait(run.task) for run in self._running)
        is_full = sum(run.task.job.id in self._setups for run in self._running) >= self._most_slots

        def lacks_slot(task: Task) -> bool:
            return is_full and task.job.id in self._setups

        def would_wait(task: Task) -> bool:
            return lacks_slot(task) or self._executor.would_wait(task)

        placed = scheduler.place(self._waiting, running, machines, need, would_wait) if one_waits else None
        if placed := placed or scheduler.place(self._waiting, running, machines, need, lacks_slot):
            task = self._waiting.pop(placed[0])
            self._waiting_work -= task.job.estimate if task.number == 0 else 0.0
            self._start(task, placed[1])
        elif not self._running and machines and self._waiting:
            self._executor.stranded(self._waiting[0])
        elif (
            self._waiting
            and self._has_measured
            and all(room.lacks_memory(need(self._waiting[0])) for room in rooms)
        ):
            self._say_once("Some cores stay idle, since no more jobs fit in memory. See --memory")
        return placed is not None

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._tell(events.Notice(text))

    def _as_holder(self, run: _Run, now: float) -> Holder:
        need = self._forecast.need(run.task)
        if run.peaks.memory > need.memory:  # it has outgrown its rule
            need = replace(need, memory=run.peaks.memory)
        return Holder(run.task, run.slot, run.estimate.remaining(now), need)

    def _start_helper(self, room: Room, fair_share: float, now: float) -> bool:
        for run in sorted(self._running, key=lambda run: -run.estimate.remaining(now)):
            if (cut := run.estimate.cut(fair_share, now)) is None:
                continue
            if isinstance(slot := room.slot_for(run.task, self._forecast.need(run.task)), Slot):
                task = run.ledger.issue("help", helps=run.task.number, cut=cut)
                run.estimate.helper = task.number
                self._start(task, slot, helps=run)
                return True
        return False

    def _start(self, task: Task, slot: Slot, helps: _Run | None = None) -> None:
        taken = {run.slot.number for run in self._running}
        if not task.restarts:  # else it has just given up this number, and goes back to that slot's fixtures
            slot = replace(slot, number=next(number for number in itertools.count() if number not in taken))
        timing = self._policy.timings.jobs.get(task.job.key)
        estimate = SplitEstimate(task, timing.cases if timing else {}, time.monotonic())
        run = _Run(task, slot, self._ledgers[task.job.id], estimate, helps)

        def report(news: Progress) -> None:
            # Check for a full disk here and not in the main thread: an attempt frees its space as it ends.
            if isinstance(news, Finished) and (error := scratch.cause_of(news.results, self._policy.scratch)):
                self._fail(error)
            self._inbox.put((run, news))

        def attempt() -> None:
            ending = Ending()
            try:
                ending = self._executor.run(task, self._controller.equip(slot), report, self._stop)
            except Exception as error:
                self._fail(error)
            finally:
                self._inbox.put((run, ending))

        self._running.append(run)
        threading.Thread(target=attempt).start()
        self._tell(events.AttemptStarted(task.job, task.number, task.purpose))

    def _hear(self, run: _Run, news: Progress | Ending) -> None:
        job, now = run.task.job, time.monotonic()
        match news:
            case Finished(results):
                run.estimate.finished(len(results), sum(result.seconds for result in results), now)
                for result in results:
                    if kept := run.ledger.record(run.task, result):
                        self._announce(job, *kept)
            case Running(case, slow_for):
                self._tell(
                    events.CaseSlow(job, case, slow_for)
                    if slow_for
                    else events.CaseStarted(job, run.task.number, case)
                )
            case Collected():
                run.ledger.collected(run.task, news)
                run.estimate.collected(news, now)
                self._release(run, news)
            case FixtureCost():
                run.estimate.fixture(news)
            case Usage():
                run.peaks = news.peaks
                self._forecast.hear(job, news)
            case Remark(text, verbose):
                self._tell(events.Notice(text, verbose))
            case Ending():
                self._release(run, None)
                self._end(run, news, now)

    def _release(self, run: _Run, taken: Collected | None) -> None:
        if run.helps:
            run.helps.estimate.helped(taken)
            run.helps = None

    def _announce(self, job: Job, result: CaseResult, will_retry: bool = False) -> None:
        self._tell(events.CaseFinished(job, result, will_retry))
        if not will_retry:
            self._relay.case_over(job, result)
            self._failures += result.blocks
            if result.blocks and self._failures >= (self._policy.most_failures or math.inf):
                self._halt("an earlier failure stopped the run (see --keep-going)")

    def _halt(self, reason: str) -> None:
        """Start no further job. Those that have begun go on to their end."""
        self._halted = self._halted or reason
        self._waiting = [task for task in self._waiting if task.number > 0]
        self._waiting_work = 0.0

    def _end(self, run: _Run, ending: Ending, now: float) -> None:
        task, ledger = run.task, run.ledger
        self._running.remove(run)
        self.borrowed.update(ending.borrowed)
        if not self._stop.requested and (again := ledger.restart(task, ending)):
            self._start(again, run.slot)
            return
        attempt = Attempt(
            start=round(run.estimate.began + ending.waited - self._began, 4),
            seconds=round(now - run.estimate.began - ending.waited, 4),
            purpose=task.purpose,
            lane=run.slot.lanes[0],
            cores=len(run.slot.lanes),
            worker=run.slot.machine,
            forked=ending.forked,
            note=ending.note,
            ending=ending.ending,
            shared_setup=round(run.estimate.shared_setup, 4),
            slot_setup=round(ending.slot_setup, 4),
            leftovers=ending.leftovers,
            logs=self._save_logs(task, ending.logs),
            peaks=ending.peaks,
            gave_way=bool(ending.gave_way),
        )
        if ending.peaks:
            self._forecast.learn(task.job, ending.peaks)
            self._has_measured = True
        if ending.gave_way:
            self._say_once(f"{task.job.id} {ending.gave_way}, and will run again alone")
        ledger.ended(task, ending, attempt)
        self._tell(events.AttemptFinished(task.job, task.number, attempt))
        if ledger.active or self._stop.requested:
            return
        tasks, settled = ledger.next_round(self._policy.admit)
        for result in settled:
            self._announce(task.job, result)
        self._waiting[:0] = tasks
        if not tasks:
            self._close(ledger)

    def _save_logs(self, task: Task, logs: Sequence[str]) -> tuple[str, ...]:
        ranks = [f".rank{rank}" for rank in range(len(logs))] if len(logs) > 1 else [""] * len(logs)
        names = tuple(f"logs/{slug(task.job.id)}.{task.number}{rank}.log" for rank in ranks)
        try:
            for name, text in zip(names, logs, strict=True):
                (self._policy.report_dir / name).write_text(text, "utf-8")
        except OSError as error:
            error.filename = str(self._policy.report_dir / name)
            self._fail(shortage(error) or RunnerError(f"cannot write {error.filename}: {error.strerror}."))
        return names

    def _close(self, ledger: Ledger) -> None:
        reason = INTERRUPTED if self._stop.requested else self._halted
        if self.error:
            reason = self._policy.masker.value(f"the run ended early: {self.error}")
        result = ledger.close(reason)
        del self._ledgers[ledger.job.id]
        self._relay.job_over(result)
        self._tell(events.JobFinished(result))
        if not self._policy.more:
            self._results[ledger.job.id] = result
        elif (further := self._policy.more(result)) and not (
            self._halted or self._is_over or self._stop.requested
        ):
            self._add(further)


@contextmanager
def _spare_descriptors() -> Iterator[None]:
    """Hold a few file descriptors during the run, so that some are free afterwards to write the reports."""
    with ExitStack() as held:
        for _ in range(_SPARE_DESCRIPTORS):
            held.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        yield
