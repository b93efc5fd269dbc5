"""Noting, in a job, the libraries that its server should have had ready."""

from testrunner.worker import origins
from testrunner.worker.preloading.hidden import HiddenModules


class LateImports:
    def __init__(self, hidden: HiddenModules) -> None:
        self.supply, self.loaded = hidden.supply, hidden.loaded
        self._counts: dict[str, int] = {}
        self._current = ""

    def loading(self, name: str) -> None:
        importer = next(origins.importing(), None)
        if importer is None or not origins.is_library(importer.f_code.co_filename):
            self._current = name
        self._counts[self._current] = self._counts.get(self._current, 0) + 1

    def libraries(self) -> dict[str, int]:
        """Each library module that other code imported, with how many modules that brought in."""
        paths = {name: origins.file_of(name) for name in list(self._counts)}
        return {
            n: self._counts[n]
            for n, path in paths.items()
            if path != "<unknown>" and origins.is_library(path)
        }
