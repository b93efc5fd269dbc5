"""Putting together the log that a report folder keeps of one process."""

from testrunner.protocol.clipping import clipped_file
from testrunner.protocol.requests import Files

_LIMIT = 1_000_000  # bytes of each part


def full_log(files: Files) -> str:
    """What the process printed, then what it left in other files if it crashed or was stopped."""
    others = {
        "Captured stdout of the unfinished case": files.captures[0],
        "Captured stderr of the unfinished case": files.captures[1],
        "Stacks": files.stacks,
        "Output of mpiexec": files.launcher_log,
    }
    parts = {title: clipped_file(path, limit=_LIMIT) for title, path in others.items()}
    rest = "".join(f"\n----- {title} -----\n{text}" for title, text in parts.items() if text)
    return clipped_file(files.log, limit=_LIMIT) + rest
