"""Telling from a failure's text whether memory ran out, on the host or on a GPU."""

import re

from testrunner.protocol.journal import ProcessResult
from testrunner.record import CaseResult, RankReport

_MESSAGES = (
    r"(?i:out of memory|can(?:not|'t) allocate memory|failed to allocate)|DefaultCPUAllocator|std::bad_alloc"
    r"|_STATUS_ALLOC_FAILED|RESOURCE_EXHAUSTED|cudaErrorMemoryAllocation"
)
# The line of an exception, as Python or pytest prints it. Source lines and assertions may quote such words too.
_RAISED = re.compile(
    rf"(?m)^(?:E +)?(?:[\w.]*MemoryError\b|(?!AssertionError)[\w.]*(?:Error|Exception)\w*: .*(?:{_MESSAGES}))"
)
_ABORTED = re.compile(
    rf"(?m)^(?:terminate called .*| +what\(\): .*)(?:{_MESSAGES})|^memory allocation of \d+ bytes"
)
_ERROR_LINES = re.compile(r"(?m)(?:^E(?: .*)?$\n?)+")  # in a traceback of pytest
_KILLED = re.compile(
    r"SIGKILL|signal:? (?:9|Killed)|(?<![\w.])(?:-9|137)\b|terminated abruptly|BrokenProcessPool"
)


def was_refused(result: CaseResult | ProcessResult) -> bool:
    """Whether the case's first failure was that it asked for memory and got none."""
    return result.outcome.is_failure and bool(
        _RAISED.search(_first_error(result)) or _ABORTED.search(_first_to_fail(result).output)
    )


def was_killed(result: CaseResult | ProcessResult) -> bool:
    """Whether its first failure was that its process, or a child, got SIGKILL. That may have another cause."""
    return result.outcome.is_failure and bool(_KILLED.search(_first_error(result)))


def _first_to_fail(result: CaseResult | ProcessResult) -> CaseResult | ProcessResult | RankReport:
    return result.ranks[0] if isinstance(result, CaseResult) and result.ranks else result


def _first_error(result: CaseResult | ProcessResult) -> str:
    """Later errors, as of a teardown or a further subtest, must not excuse the first."""
    found = _ERROR_LINES.search(_first_to_fail(result).detail)
    return found[0] if found else re.sub(r"^rank \d+: ", "", result.reason)
