"""Noticing which environment variables are asked for by name. A copy of the whole environment does not count."""

import os
from collections.abc import Callable
from functools import wraps
from sys import _getframe
from types import FrameType
from typing import Any

from testrunner.protocol import origins

# The functions between a caller and `os.environ[name]`, where the caller has given the name.
_GO_BETWEENS = {
    *("get", "getenv", "getenvb", "__contains__", "setdefault", "pop", "expandvars", "repl"),
    *("__getitem__", "read", "keys"),  # the runner's other watches
}


def watch(on_read: Callable[[FrameType, str], None]) -> None:
    """`on_read` gets the frame that asked, and the name."""
    kind: Any = type(os.environ)
    plain_getitem, plain_keys = kind.__getitem__, kind.keys
    copying = (0, 0)  # the frame and instruction that last took all keys, as `dict(os.environ)` does

    @wraps(plain_keys)
    def keys(environ: object) -> Any:
        nonlocal copying
        frame = _caller()
        copying = id(frame), frame.f_lasti
        return plain_keys(environ)

    @wraps(plain_getitem)
    def getitem(environ: object, name: Any) -> Any:
        frame = _caller()
        if isinstance(name, str | bytes) and (id(frame), frame.f_lasti) != copying:
            on_read(frame, os.fsdecode(name))
        return plain_getitem(environ, name)

    kind.__getitem__, kind.keys = getitem, keys


def _caller() -> FrameType:
    frame = _getframe(2)
    while frame.f_back and (
        frame.f_code.co_name in _GO_BETWEENS and origins.is_standard(frame.f_code.co_filename)
    ):
        frame = frame.f_back
    return frame
