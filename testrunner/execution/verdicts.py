"""Turning what processes wrote, and how they ended, into one verdict for each case. Pure."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from msgspec.structs import replace

from testrunner.execution.journals import ProcessState, Verdict
from testrunner.model import CaseResult, Outcome, RankReport

INTERRUPTED = "the run was interrupted"
_NO_TESTS = 5
_OUTER_FRAMES = re.compile(
    r'(?m)(?:^  File "(?:<string>|[^"\n]*[/\\](?:_pytest|pluggy|testrunner[/\\]worker)[/\\][^"\n]*)".*\n)++(?!  File)'
)


class Cause(Enum):
    """Why the supervisor stopped watching."""

    EXITED = auto()
    TIMED_OUT = auto()
    DIVERGED = auto()  # one rank went wrong, and the others did not follow in time
    INTERRUPTED = auto()


@dataclass(frozen=True)
class Remains:
    """What a process left in its files."""

    stacks: str = ""
    captured: str = ""
    log: str = ""


def trim_stacks(stacks: str) -> str:
    """Drop the frames of pytest and of the runner that lie outside the code under test."""
    return _OUTER_FRAMES.sub("", f"{stacks.rstrip()}\n").rstrip()


def describe_status(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    names = {member.value: member.name for member in signal.Signals}
    return f"killed by {names.get(-status, f'signal {-status}')}"


def combine(views: Sequence[Verdict]) -> CaseResult:
    """The verdict on a case, from that of each rank."""
    first = views[0]
    seconds = max(view.seconds for view in views)
    if len(views) == 1 or (first.outcome.is_green and all(view.outcome is first.outcome for view in views)):
        return CaseResult(
            first.id, first.outcome, seconds, first.reason, first.detail, first.output, first.line
        )
    order = sorted(range(len(views)), key=lambda rank: _blame(views[rank]))
    rank, culprit = order[0], views[order[0]]
    outcome, reason = culprit.outcome, f"rank {rank}: {culprit.reason}"
    if outcome.is_green:
        outcome, reason = (
            Outcome.FAILED,
            f"rank {rank} {outcome.value} while others did not: {culprit.reason}",
        )
    ranks = tuple(
        RankReport(r, views[r].outcome, views[r].detail or views[r].reason, views[r].output) for r in order
    )
    line = max(view.line for view in views)
    return CaseResult(culprit.id, outcome, seconds, reason, culprit.detail, culprit.output, line, ranks=ranks)


def _blame(view: Verdict) -> tuple[int, float]:
    """A crash comes before the errors that it causes elsewhere, and an earlier failure before a later one."""
    if view.outcome is Outcome.CRASHED:
        return 0, 0.0
    if view.outcome is Outcome.TIMED_OUT:
        innermost = next((line for line in reversed(view.detail.split("\n\n")) if "File " in line), "")
        return 2, float("distributed" in "".join(innermost.splitlines()[1:2]))
    if view.outcome in (Outcome.PASSED, Outcome.NOT_RUN):
        return 3, float(view.outcome is Outcome.PASSED)
    return 1, view.at


def conclude(
    module: str,
    states: Sequence[ProcessState],
    remains: Sequence[Remains],
    cause: Cause,
    now: float,
    failed: bool,
) -> list[CaseResult]:
    """The verdicts still owed when an attempt is over. `failed` says whether one of its cases has failed."""
    pairs = list(zip(states, remains, strict=True))
    results = _problems(module, states)
    failed = failed or any(result.outcome.is_failure for result in results)
    case = next(
        (
            state.ended[0].id if state.ended else state.current
            for state in states
            if state.ended or state.current
        ),
        "",
    )
    if case:
        return [*results, combine([_in_case(case, state, left, cause, now) for state, left in pairs])]
    if cause is Cause.INTERRUPTED:
        return results
    faults = [_outside_cases(module, state, left, cause, now, failed) for state, left in pairs]
    if any(faults):
        bystanders = [_stopped(module, left, "") for left in remains]
        return [*results, combine([fault or other for fault, other in zip(faults, bystanders, strict=True)])]
    runs = [[collected.run for collected in state.collections] for state in states]
    if not failed and (odd := next((rank for rank, run in enumerate(runs) if run != runs[0]), 0)):
        ours, theirs = ({name for run in runs[rank] for name in run} for rank in (0, odd))
        detail = "\n".join(
            f"only on rank {0 if name in ours else odd}: {name}" for name in sorted(ours ^ theirs)[:50]
        )
        what = "different cases from" if detail else "its cases in another order than"
        results.append(
            CaseResult(module, Outcome.ERRORED, reason=f"rank {odd} collected {what} rank 0", detail=detail)
        )
    return results


def _problems(module: str, states: Sequence[ProcessState]) -> list[CaseResult]:
    by_rank = [{problem.id or module: problem for problem in reversed(state.problems)} for state in states]
    names = dict.fromkeys(name for problems in by_rank for name in problems)
    absent = Verdict("", Outcome.NOT_RUN, "it had no such problem")
    return [combine([replace(problems.get(name, absent), id=name) for problems in by_rank]) for name in names]


def _stopped(name: str, left: Remains, reason: str) -> Verdict:
    reason = reason or "stopped because of another rank"
    return Verdict(name, Outcome.NOT_RUN, reason, left.stacks, left.captured or left.log)


def _in_case(case: str, state: ProcessState, left: Remains, cause: Cause, now: float) -> Verdict:
    if state.ended:
        return replace(state.ended[0], output=state.ended[0].output or left.log)
    earlier = state.troubled
    detail = "\n\n".join(filter(None, (earlier.detail if earlier else "", left.stacks)))
    output = "\n".join(filter(None, (earlier.output if earlier else "", left.captured))) or left.log
    seconds = now - state.heard
    ended_alone = state.status is not None and cause is not Cause.INTERRUPTED
    if ended_alone and not state.finished:
        return Verdict(case, Outcome.CRASHED, describe_status(state.status or 0), detail, output, seconds)
    if cause is Cause.TIMED_OUT and not (earlier and earlier.outcome.is_green):
        return Verdict(case, Outcome.TIMED_OUT, f"timed out after {seconds:.0f} s", detail, output, seconds)
    if earlier and (cause is not Cause.INTERRUPTED or earlier.outcome.is_failure):
        return replace(earlier, detail=detail, output=output, seconds=seconds)
    if ended_alone and not state.stopped:
        return Verdict(
            case, Outcome.ERRORED, "the session ended during this case", left.log, left.captured, seconds
        )
    return _stopped(case, left, INTERRUPTED if cause is Cause.INTERRUPTED else state.stopped)


def _outside_cases(
    module: str, state: ProcessState, left: Remains, cause: Cause, now: float, failed: bool
) -> Verdict | None:
    stage = (
        "on its way out"
        if state.finished
        else "between cases"
        if state.collections
        else "while it was imported"
    )
    output = "\n".join(filter(None, (left.captured, left.log)))
    status, finished = state.status, state.finished
    if status is None:
        reason = f"timed out after {now - state.heard:.0f} s {stage}"
        return (
            Verdict(module, Outcome.TIMED_OUT, reason, left.stacks, output)
            if cause is Cause.TIMED_OUT
            else None
        )
    if finished is None or (status != finished.status % 256 and status != 0):
        return Verdict(module, Outcome.CRASHED, f"{describe_status(status)} {stage}", left.stacks, output)
    if not failed and (finished.status not in (0, _NO_TESTS) or not state.collections):
        reason = state.stopped or f"{describe_status(finished.status)}, though no case failed"
        return Verdict(module, Outcome.ERRORED, reason, left.log, left.captured)
    return None
