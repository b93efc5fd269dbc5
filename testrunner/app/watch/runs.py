"""Starting the runs of `watch`: in forks of its own daemon or, where there is none, as new processes."""

import os
import subprocess
import threading
from collections.abc import Sequence
from contextlib import suppress

from testrunner import system
from testrunner.errors import StartAnew
from testrunner.execution.daemon import client

Run = client.Call | subprocess.Popen[bytes]


class Runs:
    def __init__(self) -> None:
        """Call `close` when done."""
        self._name = f"watch-{os.getpid()}-{os.urandom(4).hex()}"
        self.early: client.Call | None = None  # the run that has been started ahead of the next save
        self._early_arguments: Sequence[str] = ()
        self._go = -1  # the other end of its standard input

    def start(self, arguments: Sequence[str], *, reads_keys: bool = False) -> Run:
        """A run that was started early may end with `StartAnew`. Then call this again."""
        if self.early and arguments == self._early_arguments:
            with suppress(BrokenPipeError):
                os.write(self._go, b".")
            return self._take_early()
        self.drop_early()
        with open(os.devnull, "rb") as nothing:
            stdin = 0 if reads_keys else nothing.fileno()
            if call := self._call(arguments, stdin):
                return call
            command = [*system.own_program(), *arguments]
            # It has a session of its own, so that Ctrl-C reaches it once, through us.
            return subprocess.Popen(command, stdin=stdin, start_new_session=True)

    def _call(self, arguments: Sequence[str], stdin: int) -> client.Call | None:
        if not system.CAN_FORK_WARM:
            return None
        call = client.call(self._name, arguments, (stdin, 1, 2))
        if not call and client.start(self._name, float("inf"), is_for_us=True):
            return client.call(self._name, arguments, (stdin, 1, 2), is_new=True)
        return call

    def start_early(self, arguments: Sequence[str]) -> None:
        self.drop_early()
        theirs, self._go = os.pipe()
        self._early_arguments = arguments
        self.early = self._call(["--calling-watch-waits", *arguments], theirs)
        os.close(theirs)
        if not self.early:
            os.close(self._go)

    def conclude_early(self) -> None:
        """Call this if the early run has ended by itself. It does so when there are newer servers."""
        if self._take_early().wait() == StartAnew.exit_code:
            self.start_early(self._early_arguments)

    def drop_early(self) -> None:
        if self.early:
            threading.Thread(target=self._take_early().wait, daemon=True).start()

    def _take_early(self) -> client.Call:
        assert self.early
        early, self.early = self.early, None
        os.close(self._go)
        return early

    def close(self) -> None:
        self.drop_early()
        if system.CAN_FORK_WARM:
            client.end(self._name)
