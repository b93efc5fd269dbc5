"""A small process that removes a temporary file or folder if ours is killed before it can."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

# `read` returns when the pipe closes, which the kernel sees to however we end. A test may have left a folder
# without write permission, and the processes of jobs may write for a moment longer.
_SCRIPT = 'read -r _; rm -rf -- "$1" || { sleep 1; chmod -R u+rwx -- "$1"; rm -rf -- "$1"; }'


class Janitor:
    """It is a shell, because that starts in a millisecond. Windows has none."""

    def __init__(self, path: Path) -> None:
        """`path` is an empty folder, or a file that is about to be made."""
        try:
            self._process = _start(path) if os.name == "posix" else None
        except OSError:
            with suppress(OSError):
                path.rmdir()
            raise

    def dismiss(self) -> None:
        """End it, without removing anything."""
        if self._process:
            with self._process:
                self._process.kill()


def _start(path: Path) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        ["/bin/sh", "-c", _SCRIPT, "testrunner-janitor", path.absolute()],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,  # a signal to our process group must not end it
    )
