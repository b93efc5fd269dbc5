"""Remembering which libraries each module imports while it runs, so that servers can have them ready."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from testrunner.errors import RunnerError
from testrunner.files import write_atomically
from testrunner.model import Value

_VERSION = 1
_MOST_MODULES = 20_000


class _Stored(Value, frozen=True):
    version: int
    modules: dict[str, dict[str, int]]  # test module -> library module -> how many modules that brings in


class LazyImports:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._modules: dict[str, dict[str, int]] = {}
        self._changed = False
        self._lock = threading.Lock()
        with suppress(OSError, msgspec.DecodeError):  # only a cache
            stored = msgspec.json.decode(path.read_bytes(), type=_Stored)
            self._modules = stored.modules if stored.version == _VERSION else {}

    def of(self, module: str) -> Mapping[str, int]:
        return self._modules.get(module, {})

    def learn(self, module: str, imports: Mapping[str, int]) -> None:
        with self._lock:
            if imports.keys() - self.of(module).keys():
                self._modules[module] = {**self._modules.pop(module, {}), **imports}
                self._changed = True

    def save(self) -> None:
        if self._changed:
            newest = dict(list(self._modules.items())[-_MOST_MODULES:])
            with suppress(RunnerError):
                write_atomically(self._path, msgspec.json.encode(_Stored(_VERSION, newest)))
