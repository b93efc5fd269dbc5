"""The start of every interpreter that the runner launches: a spawned job, a command or a warm server."""

import atexit
import gc
import os
import signal
import socket
import sys
from dataclasses import replace
from typing import TYPE_CHECKING, NoReturn

from testrunner import system
from testrunner.protocol import file_search, messages
from testrunner.protocol.journal import Exited, Journal, WorkDone
from testrunner.protocol.requests import MPI_RANK_VARIABLES, Boot, Loaded, Order
from testrunner.worker import keeper, secret_watch
from testrunner.worker.observe.instruments import Instruments

if TYPE_CHECKING:
    from testrunner.worker.job_process import JobProcess

_FORKED = "forked"  # a last argument, which tells an interpreter that its parent is already in place


def main() -> NoReturn:
    with open(sys.argv[1], "rb") as stream:
        boot: Boot = messages.decode(stream.read())
    requests = socket.socket(fileno=boot.requests) if boot.requests >= 0 else None
    if sys.argv[-1] == _FORKED:
        sys.argv.pop()
    elif boot.control >= 0:
        keeper.fork_kept(socket.socket(fileno=boot.control), boot.scratch, requests)
        _exec_where_forks_are_unsafe()
    elif boot.under_mpi and boot.order:
        _fork_watched(_as_mpi_rank(boot.order))
        _exec_where_forks_are_unsafe()
    # A runner started in the background of a shell passes on an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if boot.command:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execvp(boot.command[0], boot.command)
    secret_watch.start(boot.scratch, boot.root)
    file_search.scratch = boot.scratch
    for name in boot.hidden_env:
        os.environ.pop(name, None)
    if requests:
        requests.set_inheritable(False)
        _serve(requests, boot)
    assert boot.order
    order = _as_mpi_rank(boot.order) if boot.under_mpi else boot.order
    instruments = Instruments(boot)
    atexit.register(instruments.finish)  # the first hook runs last

    from testrunner.worker.job_process import JobProcess

    _carry_out(JobProcess(order, boot, instruments, None))


def _exec_where_forks_are_unsafe() -> None:
    """macOS's system libraries can crash in a fork that has not called exec, so start this interpreter anew."""
    if not system.CAN_FORK_WARM:
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:], _FORKED])


def _serve(requests: socket.socket, boot: Boot) -> NoReturn:
    gc.disable()  # imports make little garbage, and collecting takes a fifth of their time
    instruments = Instruments(boot)

    from testrunner.worker.job_process import JobProcess
    from testrunner.worker.server import serve
    from testrunner.worker.server.preload import Preloaded

    if boot.serves == "pytest":
        import testrunner.worker.plugin.session
    elif boot.serves == "children":
        import testrunner.worker.server.spawned_child  # noqa: F401
    sys.path += [folder for folder in boot.path if folder not in sys.path]
    preloaded = Preloaded()
    order, _, boot = serve.serve(requests, Loaded(), boot, instruments, preloaded)
    assert isinstance(order, Order)
    _carry_out(JobProcess(order, boot, instruments, preloaded))


def _carry_out(job: "JobProcess") -> NoReturn:
    if job.order.kind == "script":
        from testrunner.worker import script

        job.end(script.run(job))
    if job.order.kind == "probe":
        from testrunner.worker import probe

        job.end(probe.run(job))

    from testrunner.worker.plugin import session

    job.end(session.run(job))


def _as_mpi_rank(order: Order) -> Order:
    rank = next((os.environ[name] for name in MPI_RANK_VARIABLES if name in os.environ), "0")
    return replace(order, rank=int(rank), env={**order.env, "RANK": rank, "LOCAL_RANK": rank})


def _fork_watched(order: Order) -> None:
    """Return in a child, whose parent tells the runner how this rank of mpiexec ended."""
    parent = os.getpid()
    if child := os.fork():
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        Journal(order.files.journal).write(Exited(status))
        with open(order.files.journal, "rb") as journal:
            orderly = status in (0, 5) and any(
                line.startswith(WorkDone.__name__.encode()) for line in journal
            )
        while not orderly:  # exiting would make mpiexec kill the other ranks before their stacks are read
            signal.pause()
        os._exit(0)
    system.die_with(parent)
