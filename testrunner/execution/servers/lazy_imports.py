"""Remembering which libraries each module imports while it runs, so that servers can have them ready."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from testrunner.errors import RunnerError
from testrunner.files import read_cache, write_atomically
from testrunner.model import Value

_VERSION = 1
_MOST_MODULES = 20_000


class _Stored(Value, frozen=True):
    version: int
    modules: dict[str, dict[str, int]]  # test module -> library module -> how many modules that brings in
    unwanted: dict[str, dict[str, str]] = {}  # test module -> label of a step -> why a case needs it undone


class LazyImports:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._modules: dict[str, dict[str, int]] = {}
        self._unwanted: dict[str, dict[str, str]] = {}
        self._changed = False
        self._lock = threading.Lock()
        if (stored := read_cache(path, _Stored)) and stored.version == _VERSION:
            self._modules, self._unwanted = stored.modules, stored.unwanted

    def of(self, module: str) -> Mapping[str, int]:
        return self._modules.get(module, {})

    def learn(self, module: str, imports: Mapping[str, int]) -> None:
        with self._lock:
            if imports.keys() - self.of(module).keys():
                self._modules[module] = {**self._modules.pop(module, {}), **imports}
                self._changed = True

    def unwanted_by(self, module: str) -> Mapping[str, str]:
        return self._unwanted.get(module, {})

    def learn_unwanted(self, module: str, step: str, reason: str) -> None:
        """Later runs then need not get as far as that case to find out."""
        with self._lock:
            self._unwanted[module] = {**self.unwanted_by(module), step: reason}
            self._changed = True

    def save(self) -> None:
        if self._changed:
            newest = dict(list(self._modules.items())[-_MOST_MODULES:])
            with suppress(RunnerError):
                write_atomically(self._path, msgspec.json.encode(_Stored(_VERSION, newest, self._unwanted)))
