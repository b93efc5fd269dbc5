"""Ending the processes of slots, and what the run's summary and its controller must then be told."""

import shutil
from collections import defaultdict
from pathlib import Path

from testrunner.execution.attempt.verdicts import describe_status
from testrunner.execution.slots.process import SlotProcess
from testrunner.execution.tasks import Stop
from testrunner.model import Job
from testrunner.protocol.clipping import clipped_file
from testrunner.protocol.controller_inbox import AttemptOver, CaseOver, Message
from testrunner.protocol.journal import Outcome
from testrunner.protocol.slot_requests import FAILS, QUICK
from testrunner.record import CaseResult


class SlotEndings:
    def __init__(self, observes: bool) -> None:
        """`observes` says whether the slots leave coverage data or traces."""
        self.problems: dict[str, str] = {}  # each with its traceback or log
        self.outputs: list[Message] = []  # for the controller
        self.refused: dict[str, str] = {}  # as in `SlotState`
        self.unshared = ""  # why there were no slots
        self._observes = observes
        self.shared: dict[str, set[str]] = defaultdict(set)  # the modules that shared a process, by reason
        self._notes: dict[str, None] = {}

    def close(self, slot: SlotProcess, stop: Stop, is_quiet: bool) -> None:
        """With `is_quiet`, how it ends is no news, since its job will run into the same."""
        state, journal, was_alive = slot.state, slot.journal, slot.is_alive
        has_work = state.is_exclusive or self._observes or is_quiet
        slot.close(stop if has_work else Stop().request(urgent=True))
        if self._observes:
            _charge_traces(slot)
        if is_quiet or not has_work:
            return
        number = int(slot.order.env["TESTRUNNER_SLOT"])
        self.outputs += [AttemptOver(number, each.data) for each in journal.reports]
        for problem in journal.problems:
            self.problems[f"The teardown of {problem.id} failed: {problem.reason}"] = problem.detail
            case = f"gw{number}::teardown of {problem.id}"
            self.outputs.append(CaseOver(case, Outcome.ERRORED, reason=problem.reason, detail=problem.detail))
        for command in slot.process.leftovers:
            self._notes[f"The session's set-up left a process, which was ended: {command}"] = None
        status = journal.finished.status if journal.finished and not journal.status else journal.status
        if status != 0 and not (stop.requested or journal.stale):
            how = "timed out" if status is None else describe_status(status)
            if was_alive and slot.is_in_order:
                files = slot.order.files
                self.problems[f"The end of pytest's session failed: it {how}."] = clipped_file(
                    files.log
                ) + clipped_file(files.stacks)
            elif state.fixtures and not journal.finished:
                self._notes["A slot's process was killed, so its session fixtures were not torn down."] = None

    def crashed_when_shared(self, job: Job) -> None:
        note = (
            f"{job.module} crashed or timed out in a process that it shared. Its verdict is from a run alone."
        )
        self._notes[note] = None

    def passed_alone(self, failure: CaseResult) -> None:
        note = f"{failure.id} passed alone, after it had failed twice on shared session fixtures: {failure.reason}"
        self._notes[note] = None

    @property
    def notes(self) -> list[str]:
        notes = list(self._notes)
        if self.unshared:
            notes.append(f"Each module started a session of its own, because {self.unshared}.")
        for name, reason in self.refused.items():
            if reason not in (FAILS, QUICK):
                notes.append(f"Each module set up the session fixture {name} by itself, because it {reason}.")
        return notes


def _charge_traces(slot: SlotProcess) -> None:
    """Each job that the slot has served depends on all that the slot and its children have done."""
    own = Path(slot.order.artifacts)
    for folder in map(Path, slot.artifacts):
        folder.mkdir(exist_ok=True)
        for path in (*own.glob("*.started"), *own.glob("*.trace")):
            shutil.copyfile(path, folder / path.name)
