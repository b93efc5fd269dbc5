"""Joining each rank's result for a case into one verdict that names the rank at fault. It does no I/O."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from testrunner.protocol.journal import Outcome, ProcessResult
from testrunner.record import CaseResult, RankReport

# How gloo, NCCL, torch's stores and MPI tell a rank that another one has gone or never came.
_LOST_PEER = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Timed out waiting \d+ms for|DistNetworkError|DistStoreError"
    r"|remote process exited|NCCL communicator was aborted|MPI_ERR_PROC_\w+|gloo.*(Read error|Broken pipe)"
)
_WAITS = re.compile(
    r"torch[/\\]distributed[/\\]"
    r"|\b(barrier|(all_?)?(reduce|gather|scatter)\w*|all_?to_?all\w*|bcast|broadcast\w*|recv|wait\w*)\(",
    re.IGNORECASE,
)
_INNERMOST = re.compile(r"most recent call first\):(\n  File .*(?:\n    .*)?)?")
_STRICT_XPASS = "[XPASS(strict)]"


def combine(views: Sequence[ProcessResult]) -> CaseResult:
    """The verdict on a case, from that of each rank."""
    result = _last_try(views)
    if properties := views[0].properties:
        result = replace(result, properties=properties)
    for view in views:
        if view.earlier:
            return replace(result, earlier=tuple(_last_try([each]) for each in view.earlier))
    return result


def _last_try(views: Sequence[ProcessResult]) -> CaseResult:
    first = views[0]
    seconds, line = max(view.seconds for view in views), max(view.line for view in views)
    if len(views) == 1:
        return CaseResult(first.id, first.outcome, seconds, first.reason, first.detail, first.output, line)
    if agreed := _green_result(views):
        return CaseResult(agreed.id, agreed.outcome, seconds, agreed.reason, line=line)
    order = sorted(range(len(views)), key=lambda rank: (_blame_order(views[rank]), views[rank].at))
    rank, culprit = order[0], views[order[0]]
    alike = len({(_blame_order(view), _comparable_reason(view)) for view in views}) == 1
    outcome, reason = culprit.outcome, f"{'every rank' if alike else f'rank {rank}'}: {culprit.reason}"
    if outcome.is_green:
        did = f"rank {rank} {outcome.value} while others did not"
        outcome, reason = Outcome.FAILED, f"{did}: {culprit.reason}" if culprit.reason else did
    ranks = tuple(
        RankReport(r, views[r].outcome, views[r].detail or views[r].reason, views[r].output) for r in order
    )
    return CaseResult(culprit.id, outcome, seconds, reason, culprit.detail, culprit.output, line, ranks=ranks)


def _green_result(views: Sequence[ProcessResult]) -> ProcessResult | None:
    """Return the result for all ranks if the case is green, else None. One xfail makes the case xfailed."""
    expected = next((view for view in views if view.outcome is Outcome.XFAILED), None)
    if expected and all(not view.outcome.is_failure or _STRICT_XPASS in view.reason for view in views):
        return expected
    same = views[0].outcome.is_green and all(view.outcome is views[0].outcome for view in views)
    return views[0] if same else None


def _comparable_reason(view: ProcessResult) -> str:
    return "" if view.outcome is Outcome.TIMED_OUT else view.reason  # the seconds may differ


def _blame_order(view: ProcessResult) -> int:
    """Score a result: the lowest is blamed. Time alone misleads, as a lost connection may be logged first."""
    match view.outcome:
        case Outcome.CRASHED:  # backends abort when they lose a peer
            return 2 if "SIGABRT" in view.reason else 0
        case Outcome.FAILED | Outcome.ERRORED:
            return 5 if _LOST_PEER.search(view.reason) else 1
        case Outcome.SKIPPED | Outcome.XFAILED:
            return 3
        case Outcome.TIMED_OUT | Outcome.NOT_RUN:
            return (4 if view.outcome is Outcome.TIMED_OUT else 6) if _is_busy(view.detail) else 7
    return 8


def _is_busy(stacks: str) -> bool:
    """Whether the main thread (the last stack) was in the code under test, not waiting for another rank."""
    frame = "".join(_INNERMOST.findall(stacks)[-1:])
    return bool(frame) and not _WAITS.search(frame)
