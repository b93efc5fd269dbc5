"""A small process that removes a temporary file or folder if ours is killed before it can."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

# `read` returns when the pipe closes, which happens however the runner ends. The second try is for a folder
# that a test left without write permission, and for job processes that keep writing for a moment.
_SCRIPT = 'read -r _; rm -rf -- "$1" || { sleep 1; chmod -R u+rwx -- "$1"; rm -rf -- "$1"; }'


class Janitor:
    """A shell that removes a path when the runner dies. A shell starts quickly. Does nothing on Windows."""

    def __init__(self, path: Path) -> None:
        """`path` is an empty folder, or a file that is about to be made."""
        try:
            self._process = _start(path) if os.name == "posix" else None
        except OSError:
            with suppress(OSError):
                path.rmdir()
            raise

    def dismiss(self) -> None:
        """Stop the shell without removing anything."""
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
