"""The names that libraries may look for in the objects that they are given, as in `hasattr(value, "keys")`."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from testrunner.impact.libraries import SELF_CONTAINED

_PROBE = re.compile(rb"""attr\(\s*[^\s,]+,\s*["'](\w+)["']""")
# A framework calls its hooks in many ways, but nearly always defines or quotes their names somewhere.
_HOOKS = (re.compile(rb"def (\w+)"), re.compile(rb'"([a-z]\w+)"'), re.compile(rb"'([a-z]\w+)'"))
_OF_BUILTINS = ("keys", "items", "read", "readline", "write", "flush", "close", "fileno", "throw", "send")


def looked_for(files: Iterable[tuple[str, str]]) -> set[str]:
    """`files` are those of the libraries, each after its top-level package."""
    names: set[bytes] = set()
    for package, path in files:
        with suppress(OSError):
            text = Path(path).read_bytes() if path.endswith(".py") else b""
            names.update(
                *(pattern.findall(text) for pattern in ([_PROBE] if package in SELF_CONTAINED else _HOOKS))
            )
    return {*_OF_BUILTINS, *(name.decode() for name in names)}
