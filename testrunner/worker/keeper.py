"""The small parent of each job, which sees to it that nothing the job started outlives it.

On Linux it adopts every orphan below it, so leaving the session or the process group hides nothing.
It also watches the socket to the runner: when that closes, for whatever reason, the job ends.
"""

import os
import select
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from testrunner import system
from testrunner.protocol import messages
from testrunner.protocol.requests import Forked, Gone

# These exit by themselves once their clients are gone, after releasing shared memory.
_CLEANERS = ("multiprocessing.resource_tracker", "resource_tracker import", "torch_shm_manager")
# So does the server of Python's default start method since 3.14. Its workers have the same command line,
# so one that is still there after the wait is a leftover.
_FORKSERVER = "multiprocessing.forkserver"
_SETTLE_SECONDS = 0.2
_CLEANER_SECONDS = 3.0


def fork_kept(control: socket.socket, scratch: str, requests: socket.socket | None = None) -> None:
    """Fork, and return only in the child.

    With `requests` the child is a server, and the jobs that it has forked go on when it dies.
    """
    if keep_one(control, scratch, requests):
        os._exit(0)


def keep_one(control: socket.socket, scratch: str, requests: socket.socket | None = None) -> bool:
    """Fork. Returns False in the child at once, and True in the keeper when nothing of the child is left."""
    system.adopt_orphans()
    keeper = os.getpid()
    child = os.fork()
    if not child:
        control.close()
        os.setsid()
        system.die_with(keeper)
        return False
    if requests:
        requests.close()
    try:
        with woken_by_children() as wake:
            _keep(child, control, wake, scratch, server=requests is not None)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    return True


@contextmanager
def woken_by_children() -> Iterator[int]:
    """Yield a descriptor that becomes readable when a child ends. The signal settings are restored after."""
    wake, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    earlier_wakeup = signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    earlier_handler = signal.signal(signal.SIGCHLD, lambda *_: None)
    yield wake
    signal.signal(signal.SIGCHLD, earlier_handler or signal.SIG_DFL)
    signal.set_wakeup_fd(earlier_wakeup)
    os.close(wake)
    os.close(wakeup)


def _keep(child: int, control: socket.socket, wake: int, scratch: str, server: bool) -> None:
    messages.send(control, Forked(child))
    statuses: dict[int, int] = {}
    asked = False
    while not asked:
        reap(statuses)
        if child in statuses and not server:
            break
        ready = select.select([control.fileno(), wake], [], [])[0]
        asked = control.fileno() in ready
        if wake in ready:
            os.read(wake, 4096)
    abandoned = asked and messages.receive(control) is None
    leftovers = [] if asked else _await_stragglers(wake, statuses)
    kill_all(child, statuses)
    messages.send(control, Gone(statuses[child], leftovers))
    if abandoned:
        import shutil

        shutil.rmtree(scratch, ignore_errors=True)


def reap(statuses: dict[int, int]) -> bool:
    """Collect the children that have ended. Returns whether any is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    except ChildProcessError:
        return False
    return True


def _await_stragglers(wake: int, statuses: dict[int, int]) -> list[str]:
    """Give leftover processes a moment to exit. Kill those that do not, and return their command lines."""
    start = time.monotonic()
    leftovers: list[str] = []
    while reap(statuses):
        waited = time.monotonic() - start
        if waited > _SETTLE_SECONDS:
            commands = {pid: system.command_line(pid) for pid in system.children()}
            awaited = _CLEANERS if waited > _CLEANER_SECONDS else (*_CLEANERS, _FORKSERVER)
            others = {pid: line for pid, line in commands.items() if not any(c in line for c in awaited)}
            for pid, line in others.items():
                # The "..." lets the runner mask a secret that the truncation has cut in half.
                leftovers += [line if len(line) <= 200 else f"{line[:200]}..."] if line else []
                with suppress(ProcessLookupError, PermissionError):
                    os.kill(pid, signal.SIGKILL)
            if waited > _CLEANER_SECONDS:
                break
        if select.select([wake], [], [], 0.05)[0]:
            os.read(wake, 4096)
    return leftovers[:20]


def kill_all(child: int, statuses: dict[int, int]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child, signal.SIGKILL)
    deadline = time.monotonic() + 10  # a process stuck in a driver cannot be killed
    while reap(statuses) and time.monotonic() < deadline:
        for pid in {*system.children(), *({child} - statuses.keys())}:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.002)
    statuses.setdefault(child, -signal.SIGKILL)
