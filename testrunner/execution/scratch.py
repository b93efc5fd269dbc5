"""Running out of room: noticing a full temporary folder, and holding descriptors back for the reports."""

import errno
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from testrunner.errors import RunnerError
from testrunner.model import CaseResult, Outcome

_ENOUGH = 2**16  # bytes; a process that found no room may have freed a little as it ended
_SPARE_DESCRIPTORS = 10  # asking git takes eight


@contextmanager
def spare_descriptors() -> Iterator[None]:
    """If the jobs use up all the others, those that this frees at the end are enough to write the reports."""
    with ExitStack() as held:
        for _ in range(_SPARE_DESCRIPTORS):
            held.callback(os.close, os.open(os.devnull, os.O_RDONLY))
        yield


def cause_of(results: Sequence[CaseResult], scratch: Path) -> RunnerError | None:
    """The error of a full folder, if that may be why a process died or left damaged results.

    A process that cannot write there cannot say so either.
    """
    broke_down = any(result.outcome in (Outcome.CRASHED, Outcome.ERRORED) for result in results)
    return lack_of_room(scratch) if broke_down else None


def lack_of_room(scratch: Path) -> RunnerError | None:
    """Only a write can tell: the count of free blocks knows nothing of quotas or of a lack of inodes."""
    try:
        with tempfile.TemporaryFile(dir=scratch) as probe:
            probe.write(bytes(_ENOUGH))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return RunnerError(
                f"the temporary folder {scratch.parent} is full: {error.strerror}. "
                "Free some space, or point TMPDIR elsewhere."
            )
    return None
