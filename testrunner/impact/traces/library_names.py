"""The names that libraries look for in the objects that they are given, as in `hasattr(value, "keys")`."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_PROBE = re.compile(rb"""attr\(\s*[^\s,]+,\s*["'](\w+)["']""")
_OF_BUILTINS = ("keys", "items", "read", "readline", "write", "flush", "close", "fileno", "throw", "send")


def looked_for(files: Iterable[str]) -> set[str]:
    names: set[bytes] = set()
    for path in files:
        with suppress(OSError):
            names.update(_PROBE.findall(Path(path).read_bytes()) if path.endswith(".py") else ())
    return {*_OF_BUILTINS, *(name.decode() for name in names)}
