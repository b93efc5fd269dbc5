"""Noticing when the project asks the garbage collector, which does not see the objects that a server has frozen.

Thawing them makes each such call a hundred times slower. So a job does that only after a case has failed without.
"""

import gc
import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from testrunner.protocol import origins

was_asked = False


def watch() -> None:
    for name in ("collect", "get_objects"):
        setattr(gc, name, _watched(getattr(gc, name)))


def _watched(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def wrapper(*args: Any, **keywords: Any) -> Any:
        global was_asked
        was_asked |= not origins.is_library(sys._getframe(1).f_code.co_filename)
        return function(*args, **keywords)

    return wrapper
