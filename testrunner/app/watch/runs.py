"""Starting the runs of `watch`: in forks of its own daemon or, where there is none, as new processes."""

import os
import subprocess
import sys
from collections.abc import Sequence

from testrunner import system
from testrunner.execution.daemon import client

Run = client.Call | subprocess.Popen[bytes]


class Runs:
    def __init__(self) -> None:
        """Call `close` when done."""
        self._name = f"watch-{os.getpid()}-{os.urandom(4).hex()}"

    def start(self, arguments: Sequence[str], *, reads_keys: bool) -> Run:
        with open(os.devnull, "rb") as nothing:
            stdin = 0 if reads_keys else nothing.fileno()
            if system.CAN_FORK_WARM:
                call = client.call(self._name, arguments, (stdin, 1, 2))
                if not call and client.start(self._name, float("inf"), is_for_us=True):
                    call = client.call(self._name, arguments, (stdin, 1, 2), is_new=True)
                if call:
                    return call
            command = [sys.executable, *sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1], *arguments]
            return subprocess.Popen(
                command, stdin=stdin, start_new_session=True
            )  # Ctrl-C reaches it through us

    def close(self) -> None:
        if system.CAN_FORK_WARM:
            client.end(self._name)
