"""The daemon: a runner that has done its imports, and forks for each command. It never runs one itself.

So no command sees anything of another, but for the library servers on the shelf.
"""

import gc
import marshal
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NoReturn

from testrunner import system
from testrunner.execution.daemon import client
from testrunner.execution.daemon.shelf import Shelf
from testrunner.execution.servers.kept import KeptServers
from testrunner.project import stamps
from testrunner.protocol import origins

_TICK = 1.0


class Visit:
    """One command in a daemon's fork."""

    def __init__(self, shelf: Shelf, caller: int) -> None:
        self.kept = KeptServers(shelf)
        self.shelf = shelf
        self.caller = caller  # its process id
        self.wants_servers = False
        self.afterwards = ExitStack()  # what the caller need not wait for


Command = Callable[[list[str], Visit], int]


def serve(listener: socket.socket, path: str, idle: float, parent: int, command: Command) -> None:
    """Serve until idle or outdated, until the socket's file is gone, or until `parent` has ended, if it is not 0."""
    shelf, forks, ours = Shelf(idle), set[int](), os.stat(path).st_ino
    code = {path: stamps.stamp(path) for path in map(origins.file_in, list(sys.modules.values()))}
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    gc.freeze()

    def is_reachable() -> bool:
        with suppress(OSError):
            return os.stat(path).st_ino == ours
        return False

    last_busy = time.monotonic()
    try:
        while is_reachable() and parent in (0, os.getppid()) and time.monotonic() - last_busy < shelf.idle:
            ready = select.select([listener, shelf.changes], [], [], min(_TICK, shelf.idle))[0]
            if shelf.changes in ready:
                shelf.receive()
            elif ready:
                if not stamps.hold(code):
                    return
                with listener.accept()[0] as connection:
                    if system.peer_of(connection)[1] == os.geteuid():
                        forks.add(os.fork() or _take_on(connection, listener, shelf, command))
            last_busy = time.monotonic() if forks else last_busy
            forks = {pid for pid in forks if not os.waitpid(pid, os.WNOHANG)[0]}
    finally:
        if is_reachable():
            client.remove_socket(path)


def _take_on(connection: socket.socket, listener: socket.socket, shelf: Shelf, command: Command) -> NoReturn:
    try:
        listener.close()
        shelf.changes.close()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        connection.send(b"%d" % os.getpid())
        request, streams, _, _ = socket.recv_fds(connection, client.MOST_BYTES, 3)
        if request == client.END:
            os.kill(os.getppid(), signal.SIGTERM)
        elif request:
            _carry_out(connection, request, streams, Visit(shelf, system.peer_of(connection)[0]), command)
    finally:
        os._exit(0)


def _carry_out(
    connection: socket.socket, request: bytes, streams: list[int], visit: Visit, command: Command
) -> None:
    arguments, sys.argv, sys.path[:], environment, cwd = marshal.loads(request)
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    is_over = threading.Event()
    threading.Thread(target=_follow_caller, args=(connection, is_over), daemon=True).start()
    with visit.afterwards:
        try:
            code = command(arguments, visit)
        except SystemExit as ending:
            code = int(ending.code or 0)
        is_over.set()
        has_turn = visit.wants_servers and visit.shelf.take_turn()
        sys.stdout.flush()
        for number in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), number)
        with suppress(OSError):
            connection.send(b"%d" % code)
    os.chdir("/")
    if has_turn:
        visit.kept.restock()


def _follow_caller(connection: socket.socket, is_over: threading.Event) -> None:
    with suppress(OSError):
        connection.recv(1)
    if not is_over.is_set():
        os.kill(os.getpid(), signal.SIGTERM)
