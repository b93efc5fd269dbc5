"""Reading a process's journal as it grows, into the state of that process."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import msgspec

from testrunner.execution.tasks import Collected, FixtureCost
from testrunner.model import Outcome
from testrunner.protocol.requests import Files


class Line(msgspec.Struct, frozen=True, tag_field="kind", tag=str.lower):
    pass


class Began(Line, frozen=True):
    pid: int


class Started(Line, frozen=True):
    id: str


class ProcessResult(Line, frozen=True):
    id: str
    outcome: Outcome
    reason: str = ""
    detail: str = ""
    output: str = ""
    seconds: float = 0.0
    line: int = 0
    at: float = 0.0  # when it went wrong, on the machine's monotonic clock
    earlier: "tuple[ProcessResult, ...]" = ()  # the tries that a plugin discarded


class Troubled(ProcessResult, frozen=True):
    """The running case has failed or been skipped, and its teardown is still to come."""


class Ended(ProcessResult, frozen=True):
    pass


class Problem(ProcessResult, frozen=True):
    """An error or a skip outside every case."""


class Waiting(Line, frozen=True):
    port: int  # which another job holds; 0 when the wait is over


class Borrowed(Line, frozen=True):
    """The module has used a submodule that it does not import."""

    submodule: str
    lender: str


class Stale(Line, frozen=True):
    """The job must start again from a server that has not taken this step."""

    step: str
    reason: str


class Stopped(Line, frozen=True):
    reason: str
    by_failures: bool = False


class Answer(Line, frozen=True):
    """What a survey or a probe found."""

    value: dict[str, Any]


class Finished(Line, frozen=True):
    status: int
    imports: dict[str, int]


class Exited(Line, frozen=True):
    status: int


_decode = msgspec.json.Decoder(
    Began
    | Collected
    | Started
    | Troubled
    | Ended
    | Problem
    | FixtureCost
    | Waiting
    | Borrowed
    | Stale
    | Stopped
    | Answer
    | Finished
    | Exited
).decode


@dataclass
class ProcessState:
    files: Files
    heard: float  # when it last gave a sign of progress
    pid: int = 0
    collections: list[Collected] = field(default_factory=list)
    current: str = ""
    troubled: Troubled | None = None
    ended: deque[Ended] = field(default_factory=deque)  # waiting for the other ranks to end the same case
    problems: list[Problem] = field(default_factory=list)
    fixtures: deque[FixtureCost] = field(default_factory=deque)
    awaited_port: int = 0
    borrowed: list[Borrowed] = field(default_factory=list)
    stale: Stale | None = None
    stopped: str = ""
    by_failures: bool = False
    answer: dict[str, Any] | None = None
    finished: Finished | None = None
    status: int | None = None  # how it ended, if it did so by itself
    _offset: int = 0

    def read(self, now: float) -> None:
        try:
            with open(self.files.journal, "rb") as journal:
                journal.seek(self._offset)
                for line in journal:
                    if not line.endswith(b"\n"):
                        break
                    self._offset += len(line)
                    self._apply(line, now)
        except FileNotFoundError:
            pass

    def _apply(self, text: bytes, now: float) -> None:
        try:
            line = _decode(text)
        except msgspec.DecodeError:  # a full disk cut the line before it short
            line = Problem("", Outcome.ERRORED, "its results are damaged. Is the disk full?")
        if isinstance(line, Started | Ended | Collected | Waiting | Finished):
            self.heard = now
        if self.stale and not isinstance(line, Finished):
            return  # the process is only unwinding
        match line:
            case Started():
                self.current, self.troubled = line.id, None
            case Ended():
                self.ended.append(
                    msgspec.structs.replace(line, at=self.troubled.at) if self.troubled else line
                )
                self.current, self.troubled = "", None
            case Troubled():
                self.troubled = line
            case Began():
                self.pid = line.pid
            case Collected():
                self.collections.append(line)
            case Problem():
                self.problems.append(line)
            case FixtureCost():
                self.fixtures.append(line)
            case Waiting():
                self.awaited_port = line.port
            case Stale():
                self.stale, self.current = line, ""
            case Borrowed():
                self.borrowed.append(line)
            case Stopped():
                self.stopped = self.stopped or line.reason
                self.by_failures = line.by_failures
            case Answer():
                self.answer = line.value
            case Finished():
                self.finished = line
            case Exited():
                self.status = line.status
