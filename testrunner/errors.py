"""The errors that users see, and the exit codes."""

from enum import IntEnum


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


class UsageError(RunnerError):
    """A mistake in the arguments, the configuration or a file that the user handed us."""

    exit_code = ExitCode.USAGE


def missing_extra(feature: str, extra: str, package: str) -> UsageError:
    return UsageError(f"{feature} needs the '{extra}' extra. Install it with: pip install {package}")


def suggestion(name: str, known: list[str]) -> str:
    """A sentence that offers the known names nearest to a wrong one, or nothing when none is near."""
    import difflib

    near = difflib.get_close_matches(name, known, n=3, cutoff=0.6)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
