"""Reading a process's journal as it grows, into the state of that process."""

from collections import deque
from dataclasses import dataclass, field
from typing import get_args

import msgspec

from testrunner.protocol.journal import (
    AnswerEntry,
    Began,
    Borrowed,
    Collected,
    Ended,
    Entry,
    Exited,
    FixtureCost,
    Objected,
    Outcome,
    Positionals,
    Problem,
    ProcessResult,
    Reports,
    SessionOver,
    Spawned,
    Stale,
    Started,
    Stopped,
    Survey,
    TorchSupport,
    Troubled,
    Waiting,
    WorkDone,
    WorkerReady,
)
from testrunner.protocol.requests import Files

_DECODERS = {kind.__name__.encode(): msgspec.json.Decoder(kind).decode for kind in get_args(Entry)}
_SIGNS_OF_PROGRESS = (Started, Ended, Collected, Waiting, WorkDone)
_DAMAGED = Problem(ProcessResult("", Outcome.ERRORED, "its results are damaged. Is the disk full?"))


@dataclass
class ProcessState:
    files: Files
    heard: float  # when it last gave a sign of progress
    pid: int = 0
    inherited: int = 0  # as in `Began`
    spawned: set[int] = field(default_factory=set)  # the monitor takes out those that have ended
    collections: list[Collected] = field(default_factory=list)
    current: str = ""
    troubled: ProcessResult | None = None
    # Results that wait here until the other ranks have ended the same case.
    ended: deque[ProcessResult] = field(default_factory=deque)
    problems: list[ProcessResult] = field(default_factory=list)
    fixtures: deque[FixtureCost] = field(default_factory=deque)
    awaited_port: int = 0
    borrowed: list[Borrowed] = field(default_factory=list)
    stale: Stale | None = None
    stopped: str = ""
    by_failures: bool = False
    objected: bool = False
    answer: AnswerEntry | None = None
    reports: list[Reports] = field(default_factory=list)
    workers: dict[int, WorkerReady] = field(default_factory=dict)  # by slot
    session: SessionOver | None = None
    finished: WorkDone | None = None
    status: int | None = None  # the exit status, unless the supervisor killed the process
    _offset: int = 0

    def read(self, now: float) -> None:
        try:
            with open(self.files.journal, "rb") as journal:
                journal.seek(self._offset)
                for line in journal:
                    if not line.endswith(b"\n"):
                        break
                    self._offset += len(line)
                    self.apply(_decode(line), now)
        except FileNotFoundError:
            pass

    def apply(self, entry: Entry, now: float) -> None:
        if isinstance(entry, _SIGNS_OF_PROGRESS):
            self.heard = now
        if self.stale and not isinstance(entry, WorkDone):
            return  # the process is only unwinding
        match entry:
            case Started(case):
                self.current, self.troubled = case, None
            case Ended(result):
                self.ended.append(result._replace(at=self.troubled.at) if self.troubled else result)
                self.current, self.troubled = "", None
            case Troubled(result):
                self.troubled = result
            case Began(pid, inherited):
                self.inherited, self.pid = inherited, pid
            case Spawned(pid):
                self.spawned.add(pid)
            case Collected():
                self.collections.append(entry)
            case Problem(result):
                self.problems.append(result)
            case FixtureCost():
                self.fixtures.append(entry)
            case Waiting(port):
                self.awaited_port = port
            case Stale():
                self.stale, self.current = entry, ""
            case Borrowed():
                self.borrowed.append(entry)
            case Stopped(reason, by_failures):
                self.stopped, self.by_failures = self.stopped or reason, by_failures
            case Objected():
                self.objected = True
            case Survey() | TorchSupport() | Positionals():
                self.answer = entry
            case Reports():
                self.reports.append(entry)
            case WorkerReady(slot):
                self.workers[slot] = entry
            case SessionOver():
                self.session = entry
            case WorkDone():
                self.finished = entry
            case Exited(status):
                self.status = status


def _decode(line: bytes) -> Entry:
    kind, _, fields = line.partition(b" ")
    try:
        entry: Entry = _DECODERS[kind](fields)
    except (KeyError, msgspec.DecodeError):  # a full disk cut a line short, and the next one joined it
        return _DAMAGED
    return entry
