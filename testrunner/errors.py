"""The errors that users see, and the exit codes."""

import errno
from enum import IntEnum

_FREE_SPACE = "Free some space, or point TMPDIR or --report-dir elsewhere."
_SHORTAGES = {
    errno.EMFILE: "Raise `ulimit -n`, or lower -j.",
    errno.ENFILE: "Close other programs, or lower -j.",
    errno.ENOSPC: _FREE_SPACE,
    errno.EDQUOT: _FREE_SPACE,
    errno.EFBIG: "Raise `ulimit -f`.",
    errno.ENOMEM: "Free some memory, or lower -j.",
    errno.EAGAIN: "Raise `ulimit -u`, or lower -j.",
}


class ExitCode(IntEnum):
    PASSED = 0
    FAILED = 1
    USAGE = 2
    INFRASTRUCTURE = 3
    NO_TESTS = 5
    INTERRUPTED = 130
    TERMINATED = 143


class RunnerError(Exception):
    """A problem whose message names the cause and the fix. The command line catches it once."""

    exit_code = ExitCode.INFRASTRUCTURE


class StartAnew(Exception):
    """A run that `watch` has started ahead of the save cannot go on, and has shown nothing."""

    exit_code = 75


class UsageError(RunnerError):
    """A mistake in the arguments, the configuration or a file that the user handed us."""

    exit_code = ExitCode.USAGE


def shortage(error: BaseException) -> RunnerError | None:
    """An error with advice if the machine ran out of disk, memory, files or processes. Otherwise None."""
    cause: BaseException | None = error
    while cause and not (isinstance(cause, OSError) and cause.errno in _SHORTAGES):
        cause = cause.__cause__
    if not isinstance(cause, OSError) or cause.errno is None:
        return None
    place = f" at {cause.filename}" if cause.filename else ""
    return RunnerError(f"{cause.strerror}{place}. {_SHORTAGES[cause.errno]}")


def missing_extra(feature: str, extra: str, package: str) -> UsageError:
    return UsageError(f"{feature} needs the '{extra}' extra. Install it with: pip install {package}")


def suggestion(name: str, known: list[str]) -> str:
    """A "Did you mean ...?" sentence with the known names closest to `name`, or "" if none is close."""
    import difflib

    near = difflib.get_close_matches(name, known, n=3, cutoff=0.6)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


class UnknownOption(UsageError):
    """Neither we nor pytest know it. Only its name is repeated, since its value may be a secret."""

    def __init__(self, flag: str) -> None:
        super().__init__(
            f"unrecognized arguments: {flag}. Neither testrunner nor this project's pytest knows it."
        )
        self.flag = flag
