"""Noticing which environment variables are asked for by name. A copy of the whole environment does not count."""

import os
import re
from collections.abc import Callable
from functools import wraps
from sys import _getframe
from types import FrameType
from typing import Any

from testrunner.protocol import origins
from testrunner.worker.compat.function_calls import nested

# The functions between a caller and `os.environ[name]`, where the caller has given the name.
_GO_BETWEENS = {
    *("get", "getenv", "getenvb", "__contains__", "setdefault", "pop", "expandvars", "repl"),
    *("__getitem__", "read", "keys"),  # the runner's other watches
}
_PREFIX = re.compile(r"(?:[A-Z]+\d?_){1,3}|(?:[a-z]+\d?_){1,3}")  # it is stored, so no token may fit


def watch(on_read: Callable[[FrameType, str], None]) -> None:
    """`on_read` gets the frame that asked, and the name or a glob, as in `impact/traces/states.py`."""
    kind: Any = type(os.environ)
    plain_getitem, plain_keys, plain_iter = kind.__getitem__, kind.keys, kind.__iter__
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

    @wraps(plain_iter)
    def iterate(environ: object) -> Any:
        frame = next(
            each
            for each in origins.stack()
            if not origins.is_standard(each.f_code.co_filename) or not each.f_back
        )
        for prefix in _prefixes(frame):
            on_read(frame, f"_{prefix}*")
        return plain_iter(environ)

    kind.__getitem__, kind.keys, kind.__iter__ = getitem, keys, iterate


def _prefixes(frame: FrameType) -> set[str]:
    """The strings like "APP_" that code has at hand as it goes through all variables."""
    codes = list(nested(frame.f_code))
    named = (frame.f_globals.get(name) for code in codes for name in code.co_names)
    values = (*(each for code in codes for each in code.co_consts), *frame.f_locals.values(), *named)
    texts = (text for value in values for text in (value[:20] if type(value) is tuple else [value]))
    return {text.upper() for text in texts if type(text) is str and _PREFIX.fullmatch(text)}


def _caller() -> FrameType:
    frame = _getframe(2)
    while frame.f_back and (
        frame.f_code.co_name in _GO_BETWEENS and origins.is_standard(frame.f_code.co_filename)
    ):
        frame = frame.f_back
    return frame
