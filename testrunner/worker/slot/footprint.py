"""What a slot's set-up does outside its process, and what it leaves to be done at the end."""

import atexit
import os
import random
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

import pytest

from testrunner import system
from testrunner.protocol import origins
from testrunner.worker.server import fork_hazards, seeds

_STARTS = {"subprocess.Popen", "os.system", "os.posix_spawn", "os.fork"}
_LASTING = {"tempfile.mkdtemp", "tempfile.mkstemp", "socket.bind"}
_OUTSIDE = {*_STARTS, *_LASTING, "socket.connect", "sqlite3.connect", "os.rename", "os.remove", "os.mkdir"}


@dataclass
class Footprint:
    by_project: bool = False  # the project's code wrote a file, made a connection or started a program
    is_shared: bool = False  # a second set-up beside it may use the same file, address or program
    left_by_library: bool = False  # an installed plugin made a temporary file, or started a server
    empty_folders: list[str] = field(default_factory=list)  # temporary ones that installed plugins made
    last_calls: list[Callable[[], Any]] = field(default_factory=list)  # exit hooks and cleanups

    @contextmanager
    def keeping_calls_of(self, owner: object, name: str) -> Iterator[None]:
        """What the project's code registers through this function goes to `last_calls` in its place."""
        plain = getattr(owner, name)

        @wraps(plain)
        def register(function: Callable[..., object], *args: Any, **keywords: Any) -> Any:
            is_librarys = origins.is_library(sys._getframe(1).f_code.co_filename)
            if is_librarys or getattr(owner, name) is not register:  # a module may keep this function
                return plain(function, *args, **keywords)
            self.last_calls.append(partial(function, *args, **keywords))
            return function

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, name, register)
            yield


@contextmanager
def tracking() -> Iterator[Footprint]:
    footprint = Footprint()
    files, children = fork_hazards.open_files(), _children()
    started_by_library = False
    left: list[Any] = []  # the temporary paths and the bound sockets of libraries

    def hear(event: str, args: tuple[Any, ...]) -> None:
        nonlocal started_by_library
        is_writing = event == "open" and not isinstance(args[0], int) and args[2] & (os.O_WRONLY | os.O_RDWR)
        if (is_writing or event in _OUTSIDE) and not _is_routine(args):
            if _project_is_involved():
                footprint.by_project = True
            else:
                if event in _LASTING and not _is_pytest_calling():
                    left.append(args[0])
                started_by_library |= event in _STARTS
            footprint.is_shared |= not (is_writing and args[2] & os.O_APPEND) and not _is_pytest_calling()

    @wraps(random.seed)
    def seed(a: Any = None, version: int = 2, plain: Callable[..., None] = random.seed) -> None:
        seeds.random_is_seeded = a is not None
        plain(a, version)

    with pytest.MonkeyPatch.context() as patch, footprint.keeping_calls_of(atexit, "register"):
        patch.setattr(fork_hazards, "listener", hear)
        patch.setattr(random, "seed", seed)
        yield footprint
    has_new_child = bool(_children() - children)
    for each in left:
        if isinstance(each, str) and os.path.isdir(each) and not os.listdir(each):
            footprint.empty_folders.append(each)
        elif each.fileno() >= 0 if isinstance(each, socket.socket) else os.path.exists(each):
            footprint.left_by_library = True
    footprint.left_by_library |= started_by_library and has_new_child
    footprint.by_project |= has_new_child and not started_by_library  # multiprocessing raises no audit event
    footprint.is_shared |= has_new_child or bool(fork_hazards.open_files() - files)


def _children() -> set[int]:
    return set(system.children() if system.has_children() else ())


def _is_routine(args: tuple[Any, ...]) -> bool:
    """Whether the event is about cached bytecode, the null device or the runner's own work."""
    target = str(args[0]) if args and isinstance(args[0], str | os.PathLike) else ""
    caller = sys._getframe(3).f_code.co_filename
    return "__pycache__" in target or target == os.devnull or caller.startswith(origins.RUNNER)


def _project_is_involved() -> bool:
    return not all(origins.is_library(frame.f_code.co_filename) for frame in origins.stack())


def _is_pytest_calling() -> bool:
    paths = (frame.f_code.co_filename for frame in origins.stack())
    return origins.is_pytests(next((path for path in paths if not origins.is_standard(path)), ""))
