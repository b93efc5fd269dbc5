"""Letting a project that asks the garbage collector see the objects that a server has frozen."""

import gc
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from testrunner.worker import origins


def thaw_on_request() -> None:
    """pytest and libraries call these too. Thawing for them would make every job copy the server's memory."""
    for name in ("collect", "get_objects"):
        setattr(gc, name, _thawing(getattr(gc, name)))


def _thawing(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def wrapper(*args: Any, **keywords: Any) -> Any:
        if not origins.is_library(sys._getframe(1).f_code.co_filename):
            gc.unfreeze()
        return function(*args, **keywords)

    return wrapper
