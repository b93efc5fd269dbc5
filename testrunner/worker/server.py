"""The warm server: a single thread that forks, on request, a job or a server that has imported more.

Each request is one socket. The server forks before reading from it, so it is never busy and never changes.
"""

import gc
import os
import random
import socket
import weakref
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from testrunner.worker import keeper, preload, protocol
from testrunner.worker.hazards import Watch
from testrunner.worker.inheritance import Inheritance
from testrunner.worker.instruments import Instruments
from testrunner.worker.protocol import Boot, Extension, Loaded, Order

if TYPE_CHECKING:
    import pytest


def serve(
    requests: socket.socket,
    loaded: Loaded,
    boot: Boot,
    instruments: Instruments,
    config: "pytest.Config | None",
) -> tuple[Order, Inheritance]:
    """Announce `loaded` and serve. Returns only in the process of a job."""
    inheritance = Inheritance()
    while True:
        if not loaded.hazard:
            settle()
            instruments.checkpoint()
        with suppress(ConnectionError):
            protocol.send(requests, vars(loaded))
        if loaded.hazard:
            os._exit(0)
        seeded = random.getstate() if Watch.seeded_random else None  # a fork reseeds `random`
        requests = fork_for_next(requests)
        request = _next_request(requests)
        while "order" in request and keeper.keep_one(requests, boot.scratch):
            request = _next_request(requests)  # a keeper serves job after job, which halves the forks
        if seeded:
            random.setstate(seeded)
        if "order" in request:
            return Order(**request["order"]), inheritance
        loaded = preload.extend(Extension(**request), config, inheritance, partial(_announce, requests))


def _next_request(requests: socket.socket) -> dict[str, Any]:
    while (request := protocol.receive(requests)) is not None:
        if request:  # an empty one asks to kill a job that has ended meanwhile
            return request
    os._exit(0)


def settle() -> None:
    gc.freeze()  # else each job's collections would touch, and so copy, every inherited page
    # Finalizers of the server's objects are not each job's to run: torch's take 40 ms to unregister operators.
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False


def _announce(requests: socket.socket, step: int) -> None:
    protocol.send(requests, {"step": step, "pid": os.getpid()})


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
