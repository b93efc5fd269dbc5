"""What a warm server does for a child that a test starts through multiprocessing's spawn method.

Such a server has imported libraries and nothing else. Its fork becomes the child's keeper, and forks the child.
"""

import fcntl
import gc
import os
import resource
import select
import signal
import socket
import sys
from dataclasses import replace
from typing import NoReturn

from testrunner import system
from testrunner.protocol import messages, spawn_requests
from testrunner.protocol.requests import JOB_VARIABLES, SLOT_VARIABLES, Extension, Forked, Gone, Loaded
from testrunner.protocol.spawn_requests import ChildSetup
from testrunner.worker import keeper
from testrunner.worker.compat import multiprocessing_child, torch_store
from testrunner.worker.job_process import exit_quickly
from testrunner.worker.server import seeds
from testrunner.worker.server.preload import Extending, Preloaded

_TRAITS = spawn_requests.traits()


def extend(channel: socket.socket, request: Extension, preloaded: Preloaded) -> Loaded:
    """Import under the variables and in the folder of the child that is waiting."""
    _adopt(request.environment, request.cwd, preloaded)
    preloaded.modules.excused.update(JOB_VARIABLES, SLOT_VARIABLES)
    loaded = Extending(request, preloaded, channel).run()
    preloaded.native_variables |= spawn_requests.real_environment().items() - os.environ.items()
    sys.stdout.flush()
    system.libc().fflush(None)
    return replace(loaded, reads={name: request.environment.get(name) for name in loaded.reads})


def run(caller: socket.socket, setup: ChildSetup, preloaded: Preloaded) -> NoReturn:
    if setup.traits != _TRAITS:
        os._exit(0)  # the caller then spawns for real
    _fork_child(caller, setup)
    _adopt(setup.environment, setup.cwd, preloaded)
    inherited, hidden = len(sys.modules), preloaded.modules
    seeds.reseed(hidden.find)
    torch_store.install(hidden.find)
    gc.enable()
    if sys.stdout.isatty():
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    hidden.on_stale = lambda *_: _start_over(setup)

    def import_needed() -> None:
        for name in setup.needed:
            __import__(name)
        hidden.on_stale = lambda *_: None  # from here on the child does things that must not happen twice

    exit_quickly(multiprocessing_child.run(setup, import_needed), inherited, hidden)


def _adopt(environment: dict[str, str], cwd: str, preloaded: Preloaded) -> None:
    os.environ.clear()
    system.libc().clearenv()
    os.environ.update(environment)
    for name, value in preloaded.native_variables.items():
        os.putenv(name, value)
    os.chdir(cwd)


def _fork_child(caller: socket.socket, setup: ChildSetup) -> None:
    """Fork, and return only in the child. After an early error, the caller spawns a fresh interpreter."""
    job, *descriptors = socket.recv_fds(caller, 1, spawn_requests.MOST_DESCRIPTORS)[1]
    for kind, limit in enumerate(setup.limits):
        resource.setrlimit(kind, limit)
    os.umask(setup.umask)
    os.setsid()
    system.adopt_orphans()
    parent = os.getpid()
    if child := os.fork():
        for descriptor in descriptors:
            os.close(descriptor)
        _keep(child, caller, job)
    system.die_with(parent)
    caller.close()
    os.close(job)
    clear = [fcntl.fcntl(each, fcntl.F_DUPFD, max(setup.numbers) + 1) for each in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(clear, setup.numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)


def _keep(child: int, caller: socket.socket, job: int) -> NoReturn:
    """Tell the caller how the child ends. What the child started may go on, but no longer than the job."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    messages.send(caller, Forked(child))
    statuses: dict[int, int] = {}
    with keeper.woken_by_children() as wake:
        while True:
            anyone_left = keeper.reap(statuses)
            if child in statuses and caller.fileno() >= 0:
                messages.send(caller, Gone(statuses[child]))
                caller.close()
            if not anyone_left or job in select.select([job, wake], [], [])[0]:
                break
            os.read(wake, 4096)
    if anyone_left:
        keeper.kill_all(child, statuses)
    os._exit(0)


def _start_over(setup: ChildSetup) -> NoReturn:
    os.lseek(setup.payload, 0, os.SEEK_SET)
    os.chdir(setup.cwd)
    os.execve(setup.command[0], setup.command, setup.environment)
