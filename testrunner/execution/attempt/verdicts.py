"""Turning what processes wrote, and how they ended, into one verdict for each case. It does no I/O."""

import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from testrunner.errors import ExitCode
from testrunner.execution.attempt.blame import combine
from testrunner.execution.attempt.journals import ProcessState
from testrunner.protocol.journal import Outcome, ProcessResult
from testrunner.record import CaseResult

INTERRUPTED = "the run was interrupted"
_OUTER_FRAMES = re.compile(
    r'(?m)(?:^  File "(?:<string>|[^"\n]*[/\\](?:_pytest|pluggy|testrunner[/\\]worker)[/\\][^"\n]*)".*\n)++(?!  File)'
)

# From Python 3.14, a crash also shows the C stack. Beyond the innermost Python call, the Python stack says more.
_OUTER_C_FRAMES = re.compile(
    r"(?m)^  Binary file .* at _PyEval_EvalFrameDefault.*\n(?:  (?:Binary file|<truncated).*\n)*"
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
    capturing: bool = False  # pytest captured the output, so the log has little but pytest's own lines

    @property
    def printed(self) -> str:
        return self.captured if self.capturing else self.log


def trim_stacks(stacks: str) -> str:
    """Drop the frames of pytest and of the runner that lie outside the code under test."""
    return _OUTER_C_FRAMES.sub("", _OUTER_FRAMES.sub("", f"{stacks.rstrip()}\n")).rstrip()


def describe_status(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    names = {member.value: member.name for member in signal.Signals}
    return f"killed by {names.get(-status, f'signal {-status}')}"


def conclude(
    module: str,
    states: Sequence[ProcessState],
    remains: Sequence[Remains],
    cause: Cause,
    now: float,
    failed: bool,
) -> list[CaseResult]:
    """Return the verdicts not yet reported when an attempt ends. `failed` says whether a case has failed."""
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
    if not failed and (disagreement := collections_differ(module, states)):
        results.append(disagreement)
    return results


def collections_differ(module: str, states: Sequence[ProcessState]) -> CaseResult | None:
    runs = [[name for collected in state.collections for name in collected.run] for state in states]
    odd = next((rank for rank, run in enumerate(runs) if run != runs[0]), None)
    if odd is None:
        return None
    ours, theirs = set(runs[0]), set(runs[odd])
    lines = [f"only on rank {0 if name in ours else odd}: {name}" for name in sorted(ours ^ theirs)[:50]]
    what = "different cases from" if lines else "its cases in another order than"
    return CaseResult(module, Outcome.ERRORED, 0.0, f"rank {odd} collected {what} rank 0", "\n".join(lines))


def _problems(module: str, states: Sequence[ProcessState]) -> list[CaseResult]:
    by_rank = [{problem.id or module: problem for problem in reversed(state.problems)} for state in states]
    names = dict.fromkeys(name for problems in by_rank for name in problems)
    absent = ProcessResult("", Outcome.NOT_RUN, "it had no such problem")
    return [combine([problems.get(name, absent)._replace(id=name) for problems in by_rank]) for name in names]


def _stopped(name: str, left: Remains, reason: str) -> ProcessResult:
    reason = reason or "stopped because of another rank"
    return ProcessResult(name, Outcome.NOT_RUN, reason, left.stacks, left.printed)


def _in_case(case: str, state: ProcessState, left: Remains, cause: Cause, now: float) -> ProcessResult:
    if state.ended:
        return state.ended[0]._replace(output=state.ended[0].output or left.printed)
    earlier = state.troubled
    detail = "\n\n".join(filter(None, (earlier.detail if earlier else "", left.stacks)))
    output = "\n".join(filter(None, (earlier.output if earlier else "", left.printed)))
    seconds = now - state.heard
    ended_alone = state.status is not None and cause is not Cause.INTERRUPTED
    if ended_alone and not state.finished:
        reason = describe_status(state.status or 0)
        return ProcessResult(case, Outcome.CRASHED, reason, detail, output, seconds)
    if cause is Cause.TIMED_OUT and not (earlier and earlier.outcome.is_green):
        return ProcessResult(
            case, Outcome.TIMED_OUT, f"timed out after {seconds:.0f} s", detail, output, seconds
        )
    if earlier and (cause is not Cause.INTERRUPTED or earlier.outcome.is_failure):
        return earlier._replace(detail=detail, output=output, seconds=seconds)
    if ended_alone and not state.stopped:
        return ProcessResult(
            case, Outcome.ERRORED, "the session ended during this case", left.log, left.captured, seconds
        )
    return _stopped(case, left, INTERRUPTED if cause is Cause.INTERRUPTED else state.stopped)


def _outside_cases(
    module: str, state: ProcessState, left: Remains, cause: Cause, now: float, failed: bool
) -> ProcessResult | None:
    at_start = " while it was imported" if module else ""  # only a job has a module to import
    stage = " on its way out" if state.finished else " between cases" if state.collections else at_start
    output = "\n".join(filter(None, (left.captured, left.log)))
    status, finished = state.status, state.finished
    if status is None:
        reason = f"timed out after {now - state.heard:.0f} s{stage}"
        return (
            ProcessResult(module, Outcome.TIMED_OUT, reason, left.stacks, output)
            if cause is Cause.TIMED_OUT
            else None
        )
    if finished is None or (status != finished.status % 256 and status != 0):
        return ProcessResult(
            module, Outcome.CRASHED, f"{describe_status(status)}{stage}", left.stacks, output
        )
    is_red = finished.status not in (0, ExitCode.NO_TESTS)
    if failed and is_red and state.objected:
        reason = f"a pytest hook or plugin failed the session, with exit status {finished.status}"
    elif not failed and (is_red or not state.collections):
        reason = f"{describe_status(finished.status)}, though no case failed"
    else:
        return None
    stopped = "" if state.by_failures else state.stopped
    return ProcessResult(module, Outcome.ERRORED, stopped or reason, left.log, left.captured)
