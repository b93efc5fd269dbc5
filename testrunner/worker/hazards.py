"""Watching an import for whatever would make a fork differ from a fresh interpreter."""

import atexit
import os
import random
import shutil
import sys
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from typing import Any

from testrunner.worker import origins, system
from testrunner.worker.protocol import WHOLE_ENVIRONMENT

_HARMLESS_FILES = ("/dev/null", "/dev/urandom", "/dev/random")
_FORK_AWARE_THREADS = ("jemalloc_bg_thd",)


class Watch:
    """While it is entered, it notes the variables that imports read and the first hazard that they cause."""

    seeded_random = False  # some import called random.seed

    def __init__(self, varying: Collection[str] = (), *, argv_varies: bool = False) -> None:
        self.reads: dict[str, str | None] = {}
        self.culprits: set[str] = set()  # the modules that were being imported at a hazard
        self._hazard = ""
        self._varying = varying
        self._argv_varies = argv_varies
        self._active = False
        self._undo = ExitStack()
        self._folders: list[str] = []
        self._files = set(system.descriptors().values())
        self._memory = system.shared_memory()

    def __enter__(self) -> "Watch":
        self._active = True
        self._watch_environment()
        self._after(tempfile, "mkdtemp", self._made_folder)
        self._after(random, "seed", lambda _: setattr(Watch, "seeded_random", True))
        self._after(atexit, "register", lambda _: self._flag_direct_call("registers an exit hook"))
        self._after(os, "getpid", lambda _: self._flag_direct_call("asks for its process id"))
        if self._argv_varies:
            self._watch_argv()
        return self

    def __exit__(self, *_: object) -> None:
        self._active = False
        self._undo.close()

    def hazard(self) -> str:
        """What the imports so far did that rules out forking, as the end of a sentence."""
        return self._hazard or self._lasting_hazard()

    def discard(self) -> None:
        for folder in self._folders:
            shutil.rmtree(folder, ignore_errors=True)

    def _flag(self, hazard: str) -> None:
        self._hazard = self._hazard or hazard
        self.culprits.update(frame.f_globals.get("__name__", "") for frame in origins.importing())

    def _flag_direct_call(self, hazard: str) -> None:
        caller = sys._getframe(3)  # past this method, the observer and the wrapper
        if not origins.is_library(caller.f_code.co_filename):
            self._flag(hazard)

    def _made_folder(self, path: str) -> None:
        self._folders.append(path)
        self._flag("makes a temporary folder that jobs would share")

    def _replace(self, owner: object, name: str, value: object) -> None:
        original = getattr(owner, name)
        setattr(owner, name, value)
        self._undo.callback(lambda: getattr(owner, name) is value and setattr(owner, name, original))  # type: ignore[func-returns-value]

    def _after(self, owner: object, name: str, observe: Callable[[Any], None]) -> None:
        original = getattr(owner, name)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if self._active:  # a module may have kept the wrapper
                observe(result)
            return result

        self._replace(owner, name, wrapper)

    def _read(self, name: str, value: str | None) -> None:
        self.reads.setdefault(name, value)
        if name in self._varying or (name == WHOLE_ENVIRONMENT and self._varying):
            what = "the whole environment" if name == WHOLE_ENVIRONMENT else name
            self._flag(f"reads {what}, which differs between jobs")

    def _watch_environment(self) -> None:
        watch, plain = self, type(os.environ)

        class Watched(plain):  # type: ignore[misc,valid-type]
            def __getitem__(self, name: str) -> Any:
                value = None
                try:
                    value = plain.__getitem__(self, name)
                    return value
                finally:
                    if watch._active and isinstance(name, str):  # os.get_exec_path tries b"PATH" too
                        watch._read(name, value)

            def __iter__(self) -> Iterator[str]:
                if watch._active and origins.project_is_calling():
                    watch._read(WHOLE_ENVIRONMENT, None)
                return plain.__iter__(self)

        self._replace(os.environ, "__class__", Watched)

    def _watch_argv(self) -> None:
        watch = self

        class Watched(list[str]):
            pass

        def flagging(name: str) -> Callable[..., Any]:
            def method(*args: Any) -> Any:
                if watch._active and (origins.project_is_calling() or args[1:] == (slice(1, None),)):
                    watch._flag("reads sys.argv, which differs between jobs")
                return getattr(list, name)(*args)

            return method

        for name in ("__getitem__", "__iter__", "__contains__", "__len__"):
            setattr(Watched, name, flagging(name))
        self._replace(sys, "argv", Watched(sys.argv))

    def ignore(self, files: Collection[str]) -> None:
        """Take these open files as no import's doing."""
        self._files.update(files)

    def _lasting_hazard(self) -> str:
        if threading.active_count() > 1:
            return f"starts a thread ({threading.enumerate()[-1].name})"
        opened = set(system.descriptors().values()) - self._files - set(_HARMLESS_FILES)
        if any(path.startswith(("/dev/nvidia", "/dev/kfd")) for path in opened):
            return "initialises the GPU"
        if opened:
            return f"keeps {min(opened)} open"
        if system.has_children():
            return "starts a process"
        if system.shared_memory() - self._memory:
            return "maps memory that jobs would share"
        if threads := _native_threads():
            return f"starts a native thread ({threads[0]})"
        return ""


def _native_threads() -> list[str]:
    """Those that a fork would strand. OpenBLAS ends its own before each fork, so a trial fork decides."""

    def running() -> list[str]:
        return [name for name in system.other_threads() if name not in _FORK_AWARE_THREADS]

    if running():
        import warnings

        with warnings.catch_warnings(action="ignore"):
            child = os.fork()
        if not child:
            os._exit(0)
        os.waitpid(child, 0)
    return running()
