"""Noticing when the project calls `gc.collect` or `gc.get_objects`, which miss a server's frozen objects.

Unfreezing makes each call a hundred times slower, so a job restarts unfrozen only after a case has failed.
"""

import gc
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from testrunner.protocol import origins
from testrunner.protocol.requests import FREEZING
from testrunner.worker.server.hidden_modules import HiddenModules


def watch(modules: HiddenModules) -> None:
    for name in ("collect", "get_objects"):
        setattr(gc, name, _watched(getattr(gc, name), modules))
    gc.get_referrers = _unfreezing(gc.get_referrers, modules)


def _unfreezing(function: Callable[..., Any], modules: HiddenModules) -> Callable[..., Any]:
    """Hypothesis warns, or fails, if it finds nothing that holds its generator."""

    @wraps(function)
    def wrapper(*objects: Any) -> Any:
        holders = [each for each in function(*objects) if each is not objects]
        if holders or not modules.is_frozen:
            return holders
        gc.unfreeze()
        modules.is_frozen = False
        return [each for each in function(*objects) if each is not objects]

    return wrapper


def _watched(function: Callable[..., Any], modules: HiddenModules) -> Callable[..., Any]:
    @wraps(function)
    def wrapper(*args: Any, **keywords: Any) -> Any:
        if modules.is_frozen and not origins.is_library(sys._getframe(1).f_code.co_filename):
            modules.doubt = modules.doubt or (
                FREEZING,
                "a case failed after it had asked the garbage collector",
            )
        return function(*args, **keywords)

    return wrapper
