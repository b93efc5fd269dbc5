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

from testrunner.worker import keeper, protocol, punctual, server, spawn_protocol, system
from testrunner.worker.preloading import seeds
from testrunner.worker.preloading.steps import Extending, Preloaded
from testrunner.worker.process import exit_quickly
from testrunner.worker.protocol import Extension
from testrunner.worker.spawn_protocol import Birth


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
        self.variables |= spawn_protocol.real_environment().items() - os.environ.items()
        sys.stdout.flush()
        system.libc().fflush(None)
        protocol.send(channel, vars(loaded))


def main() -> NoReturn:
    gc.disable()
    channel = socket.socket(fileno=int(sys.argv[1]))
    channel.set_inheritable(False)
    sys.path += [folder for folder in sys.argv[2:] if folder not in sys.path]
    traits, imports = spawn_protocol.traits(), _Imports()
    while True:
        server.settle()
        channel = server.fork_for_next(channel)
        request = protocol.receive(channel) or os._exit(0)
        if "birth" in request:
            birth = Birth(**request["birth"])
            if birth.traits != traits:
                os._exit(0)
            _fork_child(channel, birth, imports)
            _run_child(birth, imports)
        imports.extend(channel, request)


def _fork_child(caller: socket.socket, birth: Birth, imports: _Imports) -> None:
    """Returns only in the child. Until the caller hears its id, an error here only makes it spawn for real."""
    job, *descriptors = socket.recv_fds(caller, 1, spawn_protocol.MOST_DESCRIPTORS)[1]
    for kind, limit in enumerate(birth.limits):
        resource.setrlimit(kind, limit)
    os.umask(birth.umask)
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
    clear = [fcntl.fcntl(each, fcntl.F_DUPFD, max(birth.numbers) + 1) for each in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(clear, birth.numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    imports.adopt(birth.environment, birth.cwd)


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


def _run_child(birth: Birth, imports: _Imports) -> NoReturn:
    """The steps of `multiprocessing.spawn._main`, with a chance to start over once the modules are imported."""
    inherited = len(sys.modules)
    hidden = imports.preloaded.modules
    seeds.reseed(hidden.find)
    punctual.install(hidden.find)
    gc.enable()
    if sys.stdout.isatty():
        sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    hidden.on_stale = lambda *_: _start_over(birth)
    hidden.excused.update(protocol.JOB_VARIABLES)
    resource_tracker._resource_tracker._fd = birth.tracker  # type: ignore[attr-defined]
    current: Any = process.current_process()
    current._inheriting = True
    status = 1
    try:
        with open(birth.payload, "rb") as payload:
            spawn.prepare(pickle.load(payload))
            for name in birth.needed:
                __import__(name)
            hidden.on_stale = lambda *_: None  # from here on the child does things that must not happen twice
            target = pickle.load(payload)
        del current._inheriting
        status = target._bootstrap(birth.sentinel)
    except Exception:
        sys.excepthook(*sys.exc_info())
    exit_quickly(status, inherited, hidden)


def _start_over(birth: Birth) -> NoReturn:
    os.lseek(birth.payload, 0, os.SEEK_SET)
    os.chdir(birth.cwd)
    os.execve(birth.command[0], birth.command, birth.environment)
