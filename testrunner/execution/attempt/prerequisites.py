"""A rule's `requires` programs and `setup` commands, which come before its jobs."""

import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Hashable, Mapping
from pathlib import Path

from testrunner import system
from testrunner.execution.attempt import launcher, rendezvous
from testrunner.execution.attempt.verdicts import INTERRUPTED, describe_status
from testrunner.execution.tasks import Stop
from testrunner.model import Settings
from testrunner.protocol.clipping import clipped_file
from testrunner.protocol.journal import Outcome
from testrunner.protocol.requests import Boot
from testrunner.record import CaseResult


class Prerequisites:
    """Runs each set of setup commands once. In a group they run again if another set has run since.

    The reason is that the variants of a group may build into the same place.
    """

    def __init__(self, root: Path, scratch: Path, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._root = root
        self._scratch = scratch
        self._last: dict[Hashable, tuple[Hashable, CaseResult | None]] = {}
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)

    def check(self, settings: Settings, folder: str, stop: Stop) -> CaseResult | None:
        """Check `requires` and run `setup`. Returns None, or a failure whose id the caller fills in."""
        env = {**self._environ, **settings.env}
        for program in settings.requires:
            if not rendezvous.find_program(program, env.get("PATH", "")):
                return CaseResult("", Outcome.ERRORED, reason=f"it requires {program}, which is not on PATH")
        if not settings.setup:
            return None
        work = (settings.setup, settings.cwd, tuple(sorted(settings.env.items())))
        place = settings.group or work
        with self._locks[settings.cwd]:
            if self._last.get(place, (None,))[0] != work:
                self._last[place] = work, self._run(settings, env, folder, stop)
            return self._last[place][1]

    def _run(self, settings: Settings, env: Mapping[str, str], folder: str, stop: Stop) -> CaseResult | None:
        log = os.path.join(folder, "setup.log")
        # Our interpreter's folder comes first, so that `python` in a command is the one that runs the tests.
        path = os.pathsep.join([os.path.dirname(sys.executable), env.get("PATH", "")])
        shell = ["/bin/sh", "-c"] if system.POSIX else ["cmd", "/c"]
        for command in settings.setup:
            boot = Boot(str(self._root), str(self._scratch), command=[*shell, command])
            process = launcher.start(boot, self._root / settings.cwd, {**env, "PATH": path}, log)
            deadline = time.monotonic() + settings.timeout
            while process.poll() is None and time.monotonic() < deadline and not stop.requested:
                launcher.readable([process], 0.1)
            status = process.status
            process.close()
            if status is None and stop.requested:
                return CaseResult("", Outcome.NOT_RUN, reason=INTERRUPTED)
            if status != 0:
                fate = "timed out" if status is None else describe_status(status)
                return CaseResult(
                    "", Outcome.ERRORED, reason=f"setup {fate}: {command}", detail=clipped_file(log)
                )
        return None
