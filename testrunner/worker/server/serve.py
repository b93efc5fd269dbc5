"""The warm server: a single thread that forks, on request, a job or a server that has imported more.

Each request is one socket. The server forks before reading from it, so it is never busy and never changes.
"""

import gc
import os
import socket
import weakref
from contextlib import suppress
from typing import Any

from testrunner.protocol import messages
from testrunner.protocol.requests import Boot, Extension, Loaded, Order
from testrunner.worker import keeper
from testrunner.worker.observe.instruments import Instruments
from testrunner.worker.server import seeds
from testrunner.worker.server.preload import Extending, Preloaded


def serve(
    requests: socket.socket, loaded: Loaded, boot: Boot, instruments: Instruments, preloaded: Preloaded
) -> Order:
    """Announce `loaded` and serve. Returns only in the process of a job."""
    while True:
        with preloaded.modules.shown():
            instruments.checkpoint()
        settle()
        with suppress(ConnectionError):
            messages.send(requests, vars(loaded))
        seeded = seeds.seeded_state()  # Python reseeds `random` in each fork
        requests = fork_for_next(requests)
        request = _next_request(requests)
        while "order" in request and keeper.keep_one(requests, boot.scratch):
            request = _next_request(requests)  # a keeper serves job after job, which halves the forks
        if seeded:
            seeds.restore(seeded)
        if "order" in request:
            return Order(**request["order"])
        extension = Extension(**request)
        if extension.kind == "pytest":
            from testrunner.worker.plugin import session

            session.start_and_serve(requests, extension, boot, instruments, preloaded)
        loaded = Extending(extension, preloaded, requests).run()


def _next_request(requests: socket.socket) -> dict[str, Any]:
    while (request := messages.receive(requests)) is not None:
        if request:  # an empty one asks to kill a job that has ended meanwhile
            return request
    os._exit(0)


def settle() -> None:
    gc.freeze()  # else each job's collections would touch, and so copy, every inherited page
    # Each job would take 40 ms to unregister torch's operators on its way out.
    for finalizer, info in list(weakref.finalize._registry.items()):  # type: ignore[attr-defined]
        if str(getattr(info.func, "__module__", "")).startswith("torch."):
            finalizer.atexit = False


def fork_for_next(requests: socket.socket) -> socket.socket:
    """Returns only in a child, with the socket of the request that it is for."""
    while True:
        try:
            descriptors = socket.recv_fds(requests, 1, 1)[1]
        except ConnectionError:
            descriptors = []
        if not descriptors:
            os._exit(0)
        os.set_inheritable(descriptors[0], False)
        if os.fork() == 0:
            requests.close()
            return socket.socket(fileno=descriptors[0])
        os.close(descriptors[0])
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
