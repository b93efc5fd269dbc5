"""The secrets that a test process knows: those that it started with, and those that its code sets.

A conftest may load a `.env` file, of which the runner knows nothing. Each such secret is passed on at the
moment it is set, so that the runner can mask it even if the process crashes right afterwards.
"""

import json
import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import wraps
from os import fsdecode
from types import FrameType
from typing import Any

from testrunner.protocol import secret_values
from testrunner.protocol.journal import Journal

_encode = json.JSONEncoder().encode
_variables: dict[str, str] = {}  # those that hold a secret
_path = ""  # where new ones are announced


def start(scratch: str, root: str) -> None:
    """Call once in each new interpreter. Its forks inherit the watch, so a job's start pays nothing."""
    report_to(scratch, root, os.environ)
    kind: Any = type(os.environ)
    plain_setitem = kind.__setitem__

    @wraps(plain_setitem)
    def setitem(self: object, name: str | bytes, value: str | bytes) -> None:
        plain_setitem(self, name, value)
        # pytest sets this one three times for each case, to an id that may hold a made-up URL.
        if (variable := fsdecode(name)) != "PYTEST_CURRENT_TEST":
            _notice(variable, fsdecode(value))

    kind.__setitem__ = setitem  # `update` and `setdefault` go through it too


def report_to(scratch: str, root: str, environment: Mapping[str, str]) -> None:
    """Begin a run, whose runner knows the secrets in `environment` and in the project's `.env`."""
    global _path
    _path, known = (
        os.path.join(scratch, secret_values.ANNOUNCED),
        {**secret_values.in_dotenv(root), **environment},
    )
    _variables.clear()
    _variables.update((name, value) for name, value in known.items() if secret_values.held_by(name, value))


def hear_options(arguments: list[str]) -> None:
    """Report the secrets in pytest's `addopts`, which the runner does not read itself."""
    for name, value in secret_values.options(arguments):
        _notice(name, value)


def _notice(name: str, value: str) -> None:
    if (
        _variables.get(name) == value
        or not secret_values.held_by(name, value)
        or _is_literal_in_caller(value)
    ):
        return
    _variables[name] = value
    with suppress(OSError):  # setting a variable must not fail because of us
        Journal.append(_path, f"\n{_encode([name, value])}\n".encode())


def _is_literal_in_caller(value: str) -> bool:
    """Whether the value is a literal in a calling function, as in `monkeypatch.setenv("API_KEY", "testing")`.

    Masking such a value would hide nothing, and would blank out the word in every traceback.
    """
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "<module>":
        if any(type(constant) is str and constant == value for constant in frame.f_code.co_consts):
            return True
        frame = frame.f_back
    return False


def hide_in_ids(ids: Iterable[str]) -> list[str]:
    """Replace secrets in the ids with placeholders, so that no report, digest or history holds them."""
    return secret_values.hide_in_ids(ids, secret_values.find(_variables, sys.argv[1:]))


def respell(ids: list[str], names: list[str]) -> set[str]:
    """Return the selected ids as they are spelled in `names`, the cases that this process collected.

    An id with a placeholder may come from a run that had other variables. Where no case has that id, it
    selects each case that it could stand for, so that `--lf` runs too much and never too little.
    """
    selected = set(hide_in_ids(ids))
    lost = filter(secret_values.has_placeholder, selected.difference(names))
    return selected | {name for case in lost for name in names if secret_values.may_be_same(case, name)}
