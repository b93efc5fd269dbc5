"""Telling from a failure's text whether memory ran out, on the host or on a GPU."""

import re

from testrunner.model import CaseResult
from testrunner.protocol.journal import ProcessResult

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
_KILLED = re.compile(
    r"SIGKILL|signal:? (?:9|Killed)|(?<![\w.])(?:-9|137)\b|terminated abruptly|BrokenProcessPool"
)


def was_refused(result: CaseResult | ProcessResult) -> bool:
    """Whether the case failed because it asked for memory and got none."""
    return result.outcome.is_failure and any(
        _RAISED.search(f"{part.detail}\n{result.reason}") or _ABORTED.search(part.output)
        for part in (result, *getattr(result, "ranks", ()))
    )


def was_killed(result: CaseResult | ProcessResult) -> bool:
    """Whether the case failed because its process, or a child, got SIGKILL. That may have another cause."""
    return result.outcome.is_failure and bool(_KILLED.search(f"{result.reason}\n{result.detail}"))
