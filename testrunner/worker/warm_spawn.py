"""Putting warm spawn in place in a job, at no cost until the job first spawns a child."""

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from testrunner.protocol.requests import Boot, Order
from testrunner.worker.after_import import after_import

_POPEN = "multiprocessing.popen_spawn_posix"  # with which multiprocessing starts a fresh interpreter


def install(order: Order, boot: Boot, find: Callable[[str], Any]) -> None:
    """`find` gives a preloaded module."""
    attributes = {
        "job": os.getpid(),
        "job_modules": [os.path.join(boot.root, module) for module in order.modules],
        "scratch": boot.scratch,
        "journal": order.files.journal,
    }

    def patch(module: ModuleType) -> None:
        from testrunner.worker.compat.multiprocessing_parent import WarmPopen, is_supported

        if is_supported():
            vars(module)["Popen"] = type("Popen", (WarmPopen, module.Popen), attributes)

    after_import(_POPEN, find, patch)
