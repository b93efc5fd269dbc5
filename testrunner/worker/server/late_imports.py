"""Noting, in a job, the libraries that a server should have ready for it, beyond those that its source names."""

import sys

from testrunner.protocol import origins
from testrunner.worker.server.hidden_modules import HiddenModules
from testrunner.worker.server.import_events import in_a_case


class LateImports:
    def __init__(self, hidden: HiddenModules) -> None:
        self._hidden = hidden
        self.loaded = hidden.loaded
        self._counts: dict[str, int] = {}
        self._current = ""

    def forget(self) -> None:
        """What a slot has imported is no job's need."""
        self._counts.clear()

    def supply(self, name: str) -> None:
        before = len(sys.modules)
        self._hidden.supply(name)
        if len(sys.modules) > before and in_a_case():
            self._count(name, len(sys.modules) - before)

    def loading(self, name: str) -> None:
        self._count(name, 1)

    def _count(self, name: str, modules: int) -> None:
        importer = next(origins.importing(), None)
        if importer is None or not origins.is_library(importer.f_code.co_filename):
            self._current = name
        self._counts[self._current] = self._counts.get(self._current, 0) + modules

    def libraries(self) -> dict[str, int]:
        """Each library module that other code imported, with how many modules that brought in."""
        paths = {name: origins.file_of(name) for name in list(self._counts)}
        return {
            n: self._counts[n]
            for n, path in paths.items()
            if path != "<unknown>" and origins.is_library(path) and not path.startswith(origins.RUNNER)
        }
