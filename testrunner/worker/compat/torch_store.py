"""Avoiding the pause that torch makes when a rank connects to rank 0's store before the store listens.

The pause averages half a second. Fresh interpreters hide it, but for forked ranks it is most of a job.
"""

import functools
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from testrunner.protocol.unmocked import real

_LONGEST_WAIT = 0.5


def install(find: Callable[[str], Any]) -> None:
    """Make ranks wait for the store before they connect, if torch is preloaded. `find` looks up a module."""
    module = find("torch.distributed.rendezvous")
    if create := getattr(module, "_create_c10d_store", None):

        @functools.wraps(create)
        def create_when_listening(*args: Any, **kwargs: Any) -> Any:
            match args:
                case ("127.0.0.1" | "localhost", int(port), int(rank), *_) if rank and 0 < port < 2**16:
                    _await_listener(port)
            return create(*args, **kwargs)

        module._create_c10d_store = create_when_listening


def _await_listener(port: int) -> None:
    """Poll until a bind to the port fails, which means that the store is listening.

    On Linux, sockets with SO_REUSEADDR share a port until one listens, so this never blocks the store.
    """
    deadline = real.clock() + _LONGEST_WAIT
    with suppress(Exception):  # the port is in use, or the test forbids sockets
        while real.clock() < deadline:
            with socket.socket() as trial:
                trial.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                trial.bind(("127.0.0.1", port))
            real.sleep(0.002)
