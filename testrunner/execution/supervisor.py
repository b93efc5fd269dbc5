"""Watching the processes of one attempt from outside: its ranks together, its timeouts, and its end."""

import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from testrunner.execution import launcher, verdicts
from testrunner.execution.journals import ProcessState, Verdict
from testrunner.execution.launcher import Process
from testrunner.execution.tasks import Finished, Progress, Running, Stop
from testrunner.execution.verdicts import Cause, Remains
from testrunner.model import CaseResult, Outcome
from testrunner.worker.journal import clipped_file
from testrunner.worker.protocol import STACKS_SIGNAL, Files

_POLL = 0.05
_SLOW = 30.0
_EXIT = 20.0  # from the end of the session to the end of the process
_TEARDOWN = 10.0  # after an interrupt
_FOLLOW_FAILURE = 1.0  # for the other ranks to finish a case that failed on one
_FOLLOW_SKIP = 10.0  # longer, since the others may just be slower to reach the same skip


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
        self._processes = processes
        self._timeout = timeout
        self._report = report
        self._stop = stop
        self._under_mpi = under_mpi
        self._failed = False
        self._collections = 0
        self._shown = ""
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
            for process in self._processes:
                process.kill()
            for process in self._processes:
                process.close()

    @property
    def stale(self) -> str:
        return next((state.stale for state in self.states if state.stale), "")

    @property
    def leftovers(self) -> tuple[str, ...]:
        return tuple(line for process in self._processes for line in process.leftovers)

    def conclude(self, module: str) -> list[CaseResult]:
        remains = [self._remains(state.files) for state in self.states]
        return verdicts.conclude(module, self.states, remains, self._cause, self._end, self._failed)

    def _remains(self, files: Files) -> Remains:
        log = clipped_file(files.log) + (clipped_file(launcher_log(files)) if self._under_mpi else "")
        return Remains(
            verdicts.trim_stacks(clipped_file(files.stacks)), "".join(map(clipped_file, files.captures)), log
        )

    def _follow(self) -> Cause:
        interrupted = diverged = None
        while True:
            running = [process for process in self._processes if process.poll() is None]
            now = time.monotonic()
            self._catch_up(now)
            unborn = any(process.status is not None and not process.pid for process in self._processes)
            if not running or unborn or (self.stale and len(self.states) > 1):
                return Cause.INTERRUPTED if interrupted else Cause.EXITED
            if self._stop.requested and interrupted is None and all(process.pid for process in running):
                interrupted = now
                self._interrupt()
            if interrupted and (self._stop.urgent or now - interrupted > _TEARDOWN):
                return Cause.INTERRUPTED
            if not interrupted:
                if any(self._overdue(state, now) for state in self.states):
                    return Cause.TIMED_OUT
                patience = self._patience()
                diverged = None if patience is None else diverged or now
                if patience is not None and diverged and now - diverged > patience:
                    return Cause.DIVERGED
            if self._under_mpi and all(state.status is not None for state in self.states):
                return Cause.INTERRUPTED if interrupted else Cause.EXITED
            launcher.readable(running, _POLL)

    def _catch_up(self, now: float) -> None:
        for rank, state in enumerate(self.states):
            state.read(now)
            if state.status is None:
                state.status = self._processes[0 if self._under_mpi else rank].status
        first = self.states[0]
        while all(len(state.collections) > self._collections for state in self.states):
            self._report(first.collections[self._collections])
            self._collections += 1
        while first.fixtures:
            self._report(first.fixtures.pop())
        results = []
        while all(state.ended for state in self.states):
            results.append(verdicts.combine([state.ended.popleft() for state in self.states]))
            self._failed |= results[-1].outcome.is_failure
        if results:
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
        return state.status is None and not state.ended and now - state.heard > limit

    def _patience(self) -> float | None:
        """How long the other ranks may go on, once one has left the common path."""
        if len(self.states) == 1:
            return None
        verdicts_so_far: list[Verdict] = [
            v for state in self.states for v in (state.troubled, *state.ended) if v
        ]
        if not self._collections:
            verdicts_so_far += [problem for state in self.states for problem in state.problems]
        gone = any(state.status is not None and not state.finished for state in self.states)
        left = any(state.finished for state in self.states) and any(state.current for state in self.states)
        if self._failed or gone or left or any(v.outcome.is_failure for v in verdicts_so_far):
            return _FOLLOW_FAILURE
        return _FOLLOW_SKIP if any(v.outcome is not Outcome.PASSED for v in verdicts_so_far) else None

    def _signal_ranks(self, number: int) -> list[ProcessState]:
        living = [state for state in self.states if state.pid and state.status is None]
        for state in living:
            with suppress(ProcessLookupError):
                os.kill(state.pid, number)
        return living

    def _interrupt(self) -> None:
        if self._under_mpi:
            self._signal_ranks(signal.SIGINT)
        for process in () if self._under_mpi else self._processes:
            process.signal(signal.SIGINT)

    def _dump_stacks(self) -> None:
        """The handler is in C and needs no GIL, so even a process stuck in native code answers."""
        asked = self._signal_ranks(STACKS_SIGNAL) if STACKS_SIGNAL else []
        sizes = None
        for _ in range(25):
            time.sleep(0.02)
            earlier, sizes = sizes, [len(clipped_file(state.files.stacks)) for state in asked]
            if all(sizes) and sizes == earlier:
                break


def launcher_log(files: Files) -> str:
    return os.path.join(files.folder, "launcher.log")
