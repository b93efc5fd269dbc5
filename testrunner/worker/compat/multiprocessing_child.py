"""The steps of `multiprocessing.spawn._main`, for a child that a warm server forks.

`multiprocessing_parent.py` checks the names that are used here, before it asks for a warm child.
"""

import pickle
import sys
from collections.abc import Callable
from multiprocessing import process, resource_tracker, spawn
from typing import Any

from testrunner.protocol.spawn_requests import ChildSetup


def run(setup: ChildSetup, before_unpickling: Callable[[], None]) -> int:
    """Unpickle the `Process` object, run it, and return the child's exit status."""
    resource_tracker._resource_tracker._fd = setup.tracker  # type: ignore[attr-defined]
    current: Any = process.current_process()
    current._inheriting = True
    try:
        with open(setup.payload, "rb") as payload:
            spawn.prepare(pickle.load(payload))
            before_unpickling()
            target = pickle.load(payload)
        del current._inheriting
        return int(target._bootstrap(setup.sentinel))
    except Exception:
        sys.excepthook(*sys.exc_info())
        return 1
