"""Putting warm spawn in place in a job, at no cost until the job first spawns a child."""

import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from testrunner.protocol.requests import Boot, Order

_POPEN = "multiprocessing.popen_spawn_posix"


def install(order: Order, boot: Boot, find: Callable[[str], Any]) -> None:
    """`find` gives a preloaded module."""
    hook = _Hook(
        [os.path.join(boot.root, module) for module in order.modules], boot.scratch, order.files.journal
    )
    if module := find(_POPEN):
        hook.patch(module)
    else:
        sys.meta_path.insert(0, hook)


class _Hook:
    """A finder that waits for the module with which multiprocessing starts a fresh interpreter."""

    def __init__(self, modules: list[str], scratch: str, journal: str) -> None:
        self._attributes = {
            "job": os.getpid(),
            "job_modules": modules,
            "scratch": scratch,
            "journal": journal,
        }

    def find_spec(self, name: str, path: Any, *_: object) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _POPEN else None
        if spec:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                self.patch(module)

            loader.exec_module = execute_and_patch
        return spec

    def patch(self, module: ModuleType) -> None:
        from testrunner.worker.compat.multiprocessing_parent import WarmPopen, is_supported

        if is_supported():
            vars(module)["Popen"] = type("Popen", (WarmPopen, module.Popen), self._attributes)
