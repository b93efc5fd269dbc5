"""The record of a run: each case's verdict, each job's attempts, and the exit code that follows from them."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal

from testrunner.errors import ExitCode
from testrunner.model import Job, Omission, Peaks, Seeds, Value, highest
from testrunner.protocol.journal import Outcome

RECORD_VERSION = 1


class RankReport(Value, frozen=True):
    """One rank's part in a case that did not pass."""

    rank: int
    outcome: Outcome
    detail: str = ""
    output: str = ""


class CaseResult(Value, frozen=True):
    """The verdict on one case. For a fault of the whole module, such as a failed import, `id` is its path."""

    id: str
    outcome: Outcome
    seconds: float = 0.0
    reason: str = ""  # one line
    detail: str = ""  # traceback or stacks
    output: str = ""  # captured output: head and tail
    line: int = 0  # where the case is defined, from 1
    attempt: int = 0  # index into the job's attempts
    ranks: tuple[RankReport, ...] = ()  # the first real failure first
    earlier: "tuple[CaseResult, ...]" = ()  # the tries before this one
    quarantined: bool = False
    properties: tuple[tuple[str, str], ...] = ()  # from pytest's `record_property`
    seeds: Seeds | None = None  # for a failure: those of its process
    after: str = ""  # for a failure: the places of the cases that ran before it in its process, as in "1-4,7"
    runs: int = 1  # under --repeat, how often it ran. The result is then that of its first failure, if any
    failures: int = 0  # under --repeat, how many of those runs failed

    @property
    def flaky(self) -> bool:
        return self.outcome is Outcome.PASSED and bool(self.earlier)

    @property
    def blocks(self) -> bool:
        """Whether it keeps the run from being green."""
        return not self.outcome.is_green and not (self.quarantined and self.outcome.is_failure)


Purpose = Literal["first", "help", "resume", "retry", "ranked"]


class Attempt(Value, frozen=True):
    """One execution of a job. A `help` attempt takes over part of a running module; `ranked` runs ranks."""

    start: float  # seconds since the run began
    seconds: float
    purpose: Purpose = "first"
    lane: int = 0  # the first of the cores that it held
    cores: int = 1
    worker: str = ""  # the cluster worker
    forked: bool = True
    note: str = ""  # why it could not use the warm server
    ending: str = ""  # how the process ended, when not cleanly
    shared_setup: float = 0.0  # seconds in session- and package-scoped fixtures
    leftovers: tuple[str, ...] = ()  # processes that outlived it and were ended
    logs: tuple[str, ...] = ()  # relative to the report folder; one for each rank
    slot_setup: float = 0.0  # seconds that its slot had spent on the session's start and fixtures
    peaks: Peaks | None = None  # None where it was not measured
    gave_way: bool = False  # it clashed with other jobs, as `ending` says, so a further attempt ran alone


class JobResult(Value, frozen=True):
    job: Job
    cases: tuple[CaseResult, ...]  # in the file's order
    attempts: tuple[Attempt, ...] = ()
    collected: int = 0  # cases in the whole module after -k, -m and selectors, those of other pieces included
    digest: str = ""  # of those cases' ids, whatever their order
    ordered: bool = False  # ordering marks, or a loop of the project's own, keep its cases in one process
    deselected: tuple[str, ...] = ()  # the test functions of which pytest's options or hooks dropped a case

    @property
    def peaks(self) -> Peaks | None:
        return highest(attempt.peaks for attempt in self.attempts)

    @property
    def was_split(self) -> bool:
        helped = any(attempt.purpose == "help" for attempt in self.attempts) and any(
            self.attempts[case.attempt].purpose == "help" for case in self.cases
        )
        return helped or (self.job.piece is not None and not self.ordered)

    @property
    def passed(self) -> bool:
        return all(case.outcome.is_green for case in self.cases)


class Warned(Value, frozen=True):
    """A warning that pytest recorded."""

    text: str
    place: str
    count: int


class RerunCommand(Value, frozen=True):
    """The shell text around a case's name in the command that runs it again."""

    program: str = "testrunner"
    arguments: str = ""
    taken_flags: tuple[str, ...] = ()  # our flags that the project defines too, which need a prefix
    folder: str = "."  # where the run was started, from the project's root


class RunRecord(Value, frozen=True):
    """All that is known about one run: `run.json` in its report folder."""

    version: int
    id: str  # sorts by start time
    started: float  # Unix time
    seconds: float
    results: tuple[JobResult, ...]
    plan: str = ""
    shard: tuple[int, int] = (1, 1)
    cores: int = 1
    omissions: tuple[Omission, ...] = ()
    notes: tuple[str, ...] = ()
    commit: str = ""
    branch: str = ""
    clean: bool = False  # the checkout had no uncommitted change
    history_key: str = ""
    filtered: bool = False  # -k, -m, --lf or passed-through arguments may have dropped cases
    instrumented: bool = False  # coverage, tracing or a debugger slowed it
    has_coverage: bool = False  # its report folder holds coverage data
    signal: int = 0  # the signal that interrupted it
    problems: tuple[str, ...] = ()  # faults of the whole run, such as coverage under its threshold
    may_be_empty: bool = False  # having no cases is expected, because of sharding, selection or the platform
    warnings: tuple[Warned, ...] = ()  # the most frequent first
    rerun_command: RerunCommand = RerunCommand()

    def cases(self) -> Iterator[tuple[Job, CaseResult]]:
        for result in self.results:
            for case in result.cases:
                yield result.job, case

    def counts(self) -> Counter[Outcome]:
        return Counter(case.outcome for _, case in self.cases())

    @property
    def exit_code(self) -> ExitCode:
        if self.signal:
            return ExitCode(128 + self.signal)
        if self.problems or any(case.blocks for _, case in self.cases()):
            return ExitCode.FAILED
        return ExitCode.PASSED if self.may_be_empty or self._matched() else ExitCode.NO_TESTS

    def _matched(self) -> bool:
        """Whether the selection held a case. As in pytest, a module that skips itself at import has none."""
        if any(
            case.outcome is not Outcome.SKIPPED or case.id not in job.modules for job, case in self.cases()
        ):
            return True
        # The cases of a job that this machine cannot run are unknown, so a filter may have matched none.
        filtered = any(result.deselected for result in self.results)
        return not filtered and any(result.job.skip for result in self.results)
