"""The warm server: a single thread that forks a job, a test's spawned child, or a server that has imported more.

Each request is one socket. The server forks before reading from it, so it is never busy and never changes.
"""

import gc
import os
import socket
from contextlib import suppress
from typing import Any

from testrunner.protocol import messages
from testrunner.protocol.requests import AskInputs, Boot, Extension, Kill, Loaded, Order, Relaunch
from testrunner.protocol.spawn_requests import ChildSetup
from testrunner.worker import keeper
from testrunner.worker.compat import interpreter_exit
from testrunner.worker.observe.instruments import Instruments
from testrunner.worker.server import kept, seeds
from testrunner.worker.server.preload import Extending, Preloaded


def serve(
    requests: socket.socket,
    loaded: Loaded,
    boot: Boot,
    instruments: Instruments,
    preloaded: Preloaded,
    *,
    is_paused: bool = False,
) -> tuple[Order | Extension, socket.socket, Boot]:
    """Announce `loaded` and serve. Returns in the process of a job, with its request and the present boot.

    If it `is_paused` within pytest's start, it also returns in a fork that is to go on with that.
    """
    while True:
        with preloaded.modules.shown():
            instruments.checkpoint()
        gc.freeze()  # else each job's collections would touch, and so copy, every inherited page
        interpreter_exit.skip_torch_finalizers()
        messages.send(requests, loaded)
        seeded = seeds.seeded_state()  # Python reseeds `random` in each fork
        requests = _fork_for_next(requests)
        request = next_request(requests)
        while isinstance(request, Order) and keeper.keep_one(requests, boot.scratch):
            request = next_request(requests)  # a keeper serves job after job, which halves the forks
        if seeded:
            seeds.restore(seeded)
        if isinstance(request, Order) or (
            is_paused and isinstance(request, Extension) and request.kind == "pytest"
        ):
            return request, requests, boot
        if isinstance(request, AskInputs):
            messages.send(requests, kept.inputs(preloaded))
            os._exit(0)
        if isinstance(request, Relaunch):
            requests, boot = kept.relaunch(requests, request, instruments, preloaded), request.boot
        elif boot.serves == "children":
            from testrunner.worker.server import spawned_child

            if isinstance(request, ChildSetup):
                spawned_child.run(requests, request, preloaded)
            loaded = spawned_child.extend(requests, request, preloaded)
        elif request.kind in ("plugins", "pytest"):
            from testrunner.worker.plugin import session

            session.start_and_serve(requests, request, boot, instruments, preloaded)
        else:
            if (
                preloaded.conftests and request.steps
            ) or request.is_kept:  # several jobs are coming, and each slot would need this
                import testrunner.worker.slot.session  # noqa: F401

                preloaded.modules.hide()
            loaded = Extending(request, preloaded, requests).run()


def next_request(requests: socket.socket) -> Any:
    while (request := messages.receive(requests)) is not None:
        if not isinstance(request, Kill):  # a `Kill` here was for a job that has already ended
            return request
    os._exit(0)


def next_channel(requests: socket.socket) -> socket.socket | None:
    """The socket of the next request, or None when the runner has let go."""
    with suppress(ConnectionError):
        for descriptor in socket.recv_fds(requests, 1, 1)[1]:
            os.set_inheritable(descriptor, False)
            return socket.socket(fileno=descriptor)
    return None


def _fork_for_next(requests: socket.socket) -> socket.socket:
    """Returns only in a child, with the socket of the request that it is for."""
    while channel := next_channel(requests):
        if os.fork() == 0:
            requests.close()
            return channel
        channel.close()
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    os._exit(0)
