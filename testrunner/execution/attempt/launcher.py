"""Starting an interpreter or a command, and ending it with all that it started."""

import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from typing_extensions import override

import testrunner
from testrunner import system
from testrunner.protocol import messages
from testrunner.protocol.requests import Boot, Forked, Gone, Kill, Relaunch

# The checkout need not be installed, and the project's folder must not shadow what the worker imports.
_BOOTSTRAP = (
    "import sys; sys.path[:] = [sys.argv.pop(1), *filter(None, sys.path)]; import testrunner; del sys.path[0]; "
    "from testrunner.worker.main import main; main()"
)


_RELAUNCH_SECONDS = 2.0


class Process:
    """A running job, seen through its keeper."""

    def __init__(self, control: socket.socket, release: Callable[[bool], None]) -> None:
        """`close` calls `release` to reuse or clean up the keeper, with whether the keeper is alive."""
        self.pid = 0  # stays 0 if the server died before it could fork
        self.status: int | None = None
        self.leftovers: list[str] = []
        self._control = control
        self._release = release
        self._kept = True

    def fileno(self) -> int:
        return self._control.fileno()

    def poll(self) -> int | None:
        while self.status is None and readable([self], 0):
            self._listen()
        return self.status

    def _listen(self) -> None:
        match messages.receive(self._control):
            case Forked(pid):
                self.pid = pid
            case Gone(status, leftovers):
                self.status, self.leftovers = status, leftovers
            case _:  # the keeper was killed, and the job with it
                self.signal(signal.SIGKILL)
                self._kept, self.status = False, -signal.SIGKILL

    def signal(self, number: int) -> None:
        if self.pid:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)

    def kill(self) -> None:
        """Ask the keeper to kill the job, without waiting. `close` waits."""
        if self.status is None:
            with suppress(OSError):
                messages.send(self._control, Kill())

    def close(self) -> None:
        self.kill()
        while self.status is None:
            self._listen()
        self._release(self._kept)


class UnkeptProcess(Process):
    """On Windows there is no keeper, so the descendants are looked up when the job is killed."""

    def __init__(self, child: "subprocess.Popen[bytes]") -> None:
        self.pid, self.status, self.leftovers = child.pid, None, []
        self._child = child

    @override
    def poll(self) -> int | None:
        self.status = self._child.poll()
        return self.status

    @override
    def signal(self, number: int) -> None:
        """Do nothing, because the Windows console has already sent Ctrl-C to every process."""

    @override
    def kill(self) -> None:
        import psutil

        if self.poll() is None:
            with suppress(psutil.Error):
                parent = psutil.Process(self.pid)
                for process in [*parent.children(recursive=True), parent]:
                    with suppress(psutil.Error):
                        process.kill()

    @override
    def close(self) -> None:
        self.kill()
        self.status = self._child.wait()


def readable(channels: Sequence[Process | socket.socket], seconds: float) -> bool:
    """Wait up to `seconds` for one of the channels to have data. Returns whether one has."""
    if not system.POSIX:
        time.sleep(seconds)
        return False
    poller = select.poll()
    for channel in channels:
        poller.register(channel, select.POLLIN)
    return bool(poller.poll(seconds * 1000))


def python_command(boot: Boot) -> list[str]:
    descriptor, path = tempfile.mkstemp(".json", "boot-", boot.scratch)
    with open(descriptor, "wb") as stream:
        stream.write(messages.encode(boot))
    return [sys.executable, "-c", _BOOTSTRAP, str(Path(testrunner.__file__).parent.parent), path]


def relaunch(channel: socket.socket, request: Relaunch, log: str) -> Process:
    """As `start`, but by a kept server's fork, which `channel` leads to. Raises OSError if that is dead."""
    with ExitStack() as stack:
        files = [] if request.boot.interactive else [open(os.devnull), open(log, "ab")]  # noqa: SIM115
        streams = [stack.enter_context(each).fileno() for each in files]
        ours, theirs = socket.socketpair()
        stack.enter_context(theirs)
        messages.send(channel, request)
        descriptors = [
            *([*streams, streams[1]] if streams else range(3)),
            theirs.fileno(),
            request.boot.requests,
        ]
        socket.send_fds(channel, [b"."], descriptors)
        if not (readable([channel], _RELAUNCH_SECONDS) and messages.receive(channel)):
            ours.close()
            raise ConnectionError("the kept server does not answer")
    return Process(ours, lambda _: ours.close())


def start(boot: Boot, cwd: Path, env: Mapping[str, str], log: str) -> Process:
    """Start a process under a keeper. Unless it is interactive, it writes to `log` and has no input."""
    with ExitStack() as stack:
        output = None if boot.interactive else stack.enter_context(open(log, "ab"))
        stdin = None if boot.interactive else subprocess.DEVNULL
        if not system.POSIX:
            command = boot.command or python_command(boot)
            child = subprocess.Popen(command, cwd=cwd, env=env, stdin=stdin, stdout=output, stderr=output)
            return UnkeptProcess(child)
        ours, theirs = socket.socketpair()
        stack.enter_context(theirs)
        keeper = subprocess.Popen(
            python_command(replace(boot, control=theirs.fileno())),
            cwd=cwd,
            env=env,
            stdin=stdin,
            stdout=output,
            stderr=output,
            pass_fds=[descriptor for descriptor in (theirs.fileno(), boot.requests) if descriptor >= 0],
            start_new_session=True,
        )

    def release(_: bool) -> None:
        ours.close()
        keeper.wait()

    return Process(ours, release)
