"""Watching the processes of one attempt from outside: its ranks together, its timeouts, and its end."""

import linecache
import os
import re
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from testrunner.execution.attempt import blame, launcher, rendezvous, verdicts
from testrunner.execution.attempt.journals import ProcessState
from testrunner.execution.attempt.launcher import Process
from testrunner.execution.attempt.verdicts import Cause, Remains
from testrunner.execution.tasks import Finished, ForController, Progress, Remark, Running, Stop
from testrunner.protocol.clipping import clipped_file
from testrunner.protocol.journal import Outcome, ProcessResult, Stale
from testrunner.protocol.requests import STACKS_SIGNAL, Files
from testrunner.record import CaseResult

_POLL = 0.05
_SLOW = 30.0
_EXIT = 20.0  # from the end of the session to the end of the process
_TEARDOWN = 10.0  # after an interrupt
_FOLLOW_FAILURE = 1.0  # for the other ranks to finish a case that failed on one
_WIND_UP = 5.0  # for all ranks to exit, once a failure has been reported
_FOLLOW_SKIP = 10.0  # longer, since the others may just be slower to reach the same skip
_FRAME = re.compile(r'(?m)^  File "(.*)", line (\d+) in .*$')


class Supervisor:
    def __init__(
        self,
        processes: Sequence[Process],
        files: Sequence[Files],
        timeout: float,
        report: Callable[[Progress], None],
        stop: Stop,
        *,
        under_mpi: bool = False,
    ) -> None:
        """Under MPI the one process is mpiexec, and each rank's journal says how that rank ended."""
        self.began = time.monotonic()
        self.states = [ProcessState(each, self.began) for each in files]
        self.server_died = False  # before it could fork
        self.processes = processes
        self._timeout = timeout
        self._report = report
        self.stop = stop
        self._under_mpi = under_mpi
        self._failed = False
        self._collections = 0
        self._diverged: dict[float, float] = {}  # grace period -> when it began in the current case
        self._shown = ""
        self._port = 0
        self._slow_at = 0.0
        self._cause = Cause.EXITED
        self._end = 0.0

    def watch(self) -> None:
        """Return when no process is left."""
        try:
            self._cause = self._follow()
            self._end = time.monotonic()
            if self._cause in (Cause.TIMED_OUT, Cause.DIVERGED):
                self._dump_stacks()
        finally:
            if self._under_mpi:
                rendezvous.unlink_mpich_memory(state.pid for state in self.states if state.status is None)
            for process in self.processes:
                process.kill()
            for process in self.processes:
                process.close()

    @property
    def stale(self) -> Stale | None:
        return next((state.stale for state in self.states if state.stale), None)

    @property
    def must_restart(self) -> bool:
        return self.server_died or self.stale is not None

    @property
    def odd_exit(self) -> str:
        """Describe the exit of a process that was killed by a signal or failed before its work was done."""
        odd = (each.status for each in self.states if each.status and (each.status < 0 or not each.finished))
        return next(map(verdicts.describe_status, odd), "")

    @property
    def leftovers(self) -> tuple[str, ...]:
        return tuple(line for process in self.processes for line in process.leftovers)

    def conclude(self, module: str) -> list[CaseResult]:
        remains = [self._remains(state.files) for state in self.states]
        results = verdicts.conclude(module, self.states, remains, self._cause, self._end, self._failed)
        first = self.states[0]
        if first.collections and (odd := verdicts.collections_differ(module, self.states)):
            first.stopped = first.stopped or odd.reason  # a new group would only disagree again
        return results

    def _remains(self, files: Files) -> Remains:
        log = clipped_file(files.log) + (clipped_file(files.launcher_log) if self._under_mpi else "")
        stacks = verdicts.trim_stacks(clipped_file(files.stacks))
        if len(self.states) > 1:  # only the source line shows whether a rank was waiting for another
            stacks = _FRAME.sub(_with_source, stacks)
        return Remains(
            stacks, "".join(map(clipped_file, files.captures)), log, os.path.exists(files.captures[0])
        )

    def _follow(self) -> Cause:
        interrupted = None
        while True:
            running = [process for process in self.processes if process.poll() is None]
            now = time.monotonic()
            self._catch_up(now)
            never_forked = any(process.status is not None and not process.pid for process in self.processes)
            if not running or never_forked or (self.stale and len(self.states) > 1):
                return Cause.INTERRUPTED if interrupted else Cause.EXITED
            if self.stop.requested and interrupted is None and all(process.pid for process in running):
                interrupted = now
                self._interrupt()
            if interrupted and (self.stop.urgent or now - interrupted > _TEARDOWN):
                return Cause.INTERRUPTED
            if not interrupted:
                if any(self._overdue(state, now) for state in self.states):
                    return Cause.TIMED_OUT
                patience = self._grace_period()
                if patience and now - self._diverged.setdefault(patience, now) > patience:
                    return Cause.DIVERGED
            if self._under_mpi and all(state.status is not None for state in self.states):
                return Cause.INTERRUPTED if interrupted else Cause.EXITED
            launcher.readable(running, _POLL)

    def _catch_up(self, now: float) -> None:
        for rank, state in enumerate(self.states):
            state.read(now)
            if state.status is None:
                state.status = self.processes[0 if self._under_mpi else rank].status
        first = self.states[0]
        while all(len(state.collections) > self._collections for state in self.states):
            self._report(first.collections[self._collections])
            self._collections += 1
            self._diverged.clear()
        if first.reports:
            self._report(ForController(tuple(first.reports)))
            first.reports.clear()
        while first.fixtures:
            self._report(first.fixtures.popleft())
        if first.awaited_port and first.awaited_port != self._port:
            self._port = first.awaited_port
            self._report(
                Remark(f"{first.current or 'a job'} waits for port {self._port}, which another job has")
            )
        results = []
        while all(state.ended for state in self.states):
            views = [state.ended.popleft() for state in self.states]
            results.append(blame.combine(views))
            self._failed |= results[-1].outcome.is_failure or any(view.outcome.is_failure for view in views)
        if results:
            self._diverged.clear()
            self._report(Finished(tuple(results)))
        busy = next((state for state in self.states if state.current), None)
        if busy and busy.current != self._shown:
            self._shown, self._slow_at = busy.current, min(_SLOW, self._timeout / 2)
            self._report(Running(busy.current))
        elif busy and now - busy.heard > self._slow_at:
            self._slow_at *= 2
            self._report(Running(busy.current, slow_for=now - busy.heard))

    def _overdue(self, state: ProcessState, now: float) -> bool:
        limit = min(self._timeout, _EXIT) if state.finished else self._timeout
        return state.status is None and not (state.ended or state.awaited_port) and now - state.heard > limit

    def _grace_period(self) -> float | None:
        """Return the seconds that the other ranks get once one has failed, skipped or exited, else None."""
        if len(self.states) == 1:
            return None
        states, debugging = self.states, self._timeout == float("inf")
        views: list[ProcessResult] = [view for state in states for view in state.ended]
        if not debugging:  # else a rank in trouble is at the debugger's prompt
            views += [state.troubled for state in states if state.troubled]
        if not self._collections:
            views += [problem for state in states for problem in state.problems]
        outcomes = {view.outcome for view in views} - {Outcome.PASSED}
        gone = any(state.status is not None and not state.finished for state in states)
        left = any(state.finished for state in states) and any(state.current for state in states)
        if gone or left or outcomes - {Outcome.SKIPPED}:
            return _FOLLOW_FAILURE
        return _WIND_UP if self._failed else _FOLLOW_SKIP if outcomes else None

    def _signal_ranks(self, number: int) -> list[ProcessState]:
        living = [state for state in self.states if state.pid and state.status is None]
        for state in living:
            with suppress(ProcessLookupError):
                os.kill(state.pid, number)
        return living

    def _interrupt(self) -> None:
        if self._under_mpi:
            self._signal_ranks(signal.SIGINT)
        for process in () if self._under_mpi else self.processes:
            process.signal(signal.SIGINT)

    def _dump_stacks(self) -> None:
        """Have each process write its stacks. faulthandler needs no GIL, so this works in native code too."""
        for state in self.states if STACKS_SIGNAL else ():
            _seal(state.files.journal)
        asked = self._signal_ranks(STACKS_SIGNAL) if STACKS_SIGNAL else []
        sizes = None
        for _ in range(25):
            time.sleep(0.02)
            earlier, sizes = sizes, [len(clipped_file(state.files.stacks)) for state in asked]
            if all(sizes) and sizes == earlier:
                break


def _seal(journal: str) -> None:
    """Put a pipe that nobody reads in the journal's place, so that the process stops at its next entry.

    The signal for the stacks can interrupt the very call that hung. The process would then go on to cases
    whose results are never read, and which the next attempt runs again.
    """
    with suppress(OSError):
        os.mkfifo(f"{journal}.sealed")
        os.replace(f"{journal}.sealed", journal)


def _with_source(frame: re.Match[str]) -> str:
    return f"{frame[0]}\n    {linecache.getline(frame[1], int(frame[2])).strip()}".rstrip()
