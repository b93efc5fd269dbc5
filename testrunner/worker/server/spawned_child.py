"""The warm process behind spawned children: an interpreter that has imported libraries and nothing else.

As with the servers of jobs, each request gets a fork, which becomes a child's keeper or a warmer server.
"""

import fcntl
import gc
import os
import pickle
import resource
import select
import signal
import socket
import sys
from multiprocessing import process, resource_tracker, spawn
from typing import Any, NoReturn

from testrunner import system
from testrunner.protocol import messages, requests, spawn_requests
from testrunner.protocol.requests import Extension
from testrunner.protocol.spawn_requests import ChildSetup
from testrunner.worker import keeper
from testrunner.worker.compat import torch_store
from testrunner.worker.job_process import exit_quickly
from testrunner.worker.server import seeds, serve
from testrunner.worker.server.preload import Extending, Preloaded


class _Imports:
    """What this server has imported."""

    def __init__(self) -> None:
        self.preloaded = Preloaded()
        self.variables: dict[str, str] = {}  # that native code has set, behind `os.environ`

    def adopt(self, environment: dict[str, str], cwd: str) -> None:
        os.environ.clear()
        system.libc().clearenv()
        os.environ.update(environment)
        for name, value in self.variables.items():
            os.putenv(name, value)
        os.chdir(cwd)

    def extend(self, channel: socket.socket, request: dict[str, Any]) -> None:
        self.adopt(request["environment"], request["cwd"])
        loaded = Extending(Extension(**request["extension"]), self.preloaded, channel).run()
        self.variables |= spawn_requests.real_environment().items() - os.environ.items()
        sys.stdout.flush()
        system.libc().fflush(None)
        messages.send(channel, vars(loaded))


def main() -> NoReturn:
    gc.disable()
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.set_inheritable(False)
    sys.path += [folder for folder in sys.argv[2:] if folder not in sys.path]
    traits, imports = spawn_requests.traits(), _Imports()
    while True:
        serve.settle()
        channel = serve.fork_for_next(channel)
        request = messages.receive(channel) or os._exit(0)
        if "setup" in request:
            setup = ChildSetup(**request["setup"])
            if setup.traits != traits:
                os._exit(0)
            _fork_child(channel, setup, imports)
            _run_child(setup, imports)
        imports.extend(channel, request)


def _fork_child(caller: socket.socket, setup: ChildSetup, imports: _Imports) -> None:
    """Returns only in the child. Until the caller hears its id, an error here only makes it spawn for real."""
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
    imports.adopt(setup.environment, setup.cwd)


def _keep(child: int, caller: socket.socket, job: int) -> NoReturn:
    """Tell the caller how the child ends. What the child started may go on, but no longer than the job."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    keeper.tell(caller, pid=child)
    statuses: dict[int, int] = {}
    with keeper.woken_by_children() as wake:
        while True:
            anyone_left = keeper.reap(statuses)
            if child in statuses and caller.fileno() >= 0:
                keeper.tell(caller, status=statuses[child])
                caller.close()
            if not anyone_left or job in select.select([job, wake], [], [])[0]:
                break
            os.read(wake, 4096)
    if anyone_left:
        keeper.kill_all(child, statuses)
    os._exit(0)


def _run_child(setup: ChildSetup, imports: _Imports) -> NoReturn:
    """The steps of `multiprocessing.spawn._main`, with a chance to start over once the modules are imported."""
    inherited = len(sys.modules)
    hidden = imports.preloaded.modules
    seeds.reseed(hidden.find)
    torch_store.install(hidden.find)
    gc.enable()
    if sys.stdout.isatty():
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    hidden.on_stale = lambda *_: _start_over(setup)
    hidden.excused.update(requests.JOB_VARIABLES)
    resource_tracker._resource_tracker._fd = setup.tracker  # type: ignore[attr-defined]
    current: Any = process.current_process()
    current._inheriting = True
    status = 1
    try:
        with open(setup.payload, "rb") as payload:
            spawn.prepare(pickle.load(payload))
            for name in setup.needed:
                __import__(name)
            hidden.on_stale = lambda *_: None  # from here on the child does things that must not happen twice
            target = pickle.load(payload)
        del current._inheriting
        status = target._bootstrap(setup.sentinel)
    except Exception:
        sys.excepthook(*sys.exc_info())
    exit_quickly(status, inherited, hidden)


def _start_over(setup: ChildSetup) -> NoReturn:
    os.lseek(setup.payload, 0, os.SEEK_SET)
    os.chdir(setup.cwd)
    os.execve(setup.command[0], setup.command, setup.environment)
