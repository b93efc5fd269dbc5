"""Which of the project's files an import may load.

`ImportResolver` is for selection, which must miss none, so it takes every folder to be on `sys.path`.
`PytestImports` is for preloading, where a wrong answer only costs time, so it looks at the likely folders alone.
"""

import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

from testrunner.project.source import Source
from testrunner.protocol.imports import lineage, package_of

INIT = "__init__.py"
_MOST_FILES_FOLLOWED = 30  # project files read to find library imports; jobs report the rest


def dotted(path: str) -> str:
    """Return the file's longest possible module name: `src/pkg/__init__.py` gives `src.pkg`."""
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def stem(path: str) -> str:
    return dotted(path).rpartition(".")[2]


def folders_above(path: str) -> list[str]:
    """Return the folders from the top down: `a/b/c.py` gives `["", "a/", "a/b/"]`."""
    return ["", *(path[: index + 1] for index, letter in enumerate(path) if letter == "/")]


class ImportResolver:
    def __init__(self, paths: Iterable[str], libraries: Iterable[str] = ()) -> None:
        """`libraries` are top-level names that are known to come from elsewhere."""
        self.paths, foreign = set(paths), {*sys.stdlib_module_names, *libraries}
        self._by_name: dict[str, list[str]] = {}
        self._by_full_name: dict[str, list[str]] = {}
        self._found: dict[str, tuple[str, ...]] = {}
        self.tops: set[str] = set()  # the names that can be imported at the top level
        for path in sorted(self.paths):
            self._by_full_name.setdefault(dotted(path), []).append(path)
            steps = dotted(path).split(".")
            for start, folder in enumerate(folders_above(path)[: len(steps)]):
                # `import types` in a package never means its own types.py.
                if steps[start] not in foreign or folder + INIT not in self.paths:
                    self._by_name.setdefault(".".join(steps[start:]), []).append(path)
                    if folder + INIT not in self.paths or start == len(steps) - 1:
                        self.tops.add(steps[start])

    def exactly(self, name: str, importer: str) -> list[str]:
        """The files that may be the module `name`."""
        if name.startswith("."):
            return self._by_full_name.get(_absolute(name, importer), [])
        return self._by_name.get(name, [])

    def holding(self, name: str, importer: str) -> tuple[str, ...]:
        """Return the files that may be `name` or any prefix of it: `a.b.c`, `a.b` or `a`."""
        key = "." + _absolute(name, importer) if name.startswith(".") else name
        if key not in self._found:
            index, rest = (self._by_full_name, key[1:]) if key.startswith(".") else (self._by_name, key)
            found: list[str] = []
            while rest:
                found += index.get(rest, ())
                rest = rest.rpartition(".")[0]
            self._found[key] = tuple(found)
        return self._found[key]

    def starting(self, prefix: str, importer: str) -> list[str]:
        """The files whose module name may start with `prefix`."""
        relative = prefix.startswith(".")
        index, start = (
            (self._by_full_name, _absolute(prefix, importer)) if relative else (self._by_name, prefix)
        )
        return [path for name, paths in index.items() if name.startswith(start) for path in paths]

    def packages_above(self, path: str) -> list[str]:
        return [
            init for folder in folders_above(path) if (init := folder + INIT) in self.paths and init != path
        ]


def _absolute(name: str, importer: str) -> str:
    """Resolve a relative import in the file `importer`: `.c` in `a/b.py` gives `a.c`."""
    return absolute(name, ["", *importer.split("/")[:-1]]).strip(".")


def absolute(step: str, package: Sequence[str]) -> str:
    """Make an import absolute: `.b:c` in `["a"]` gives `a.b:c`. Empty if it leads out of `package`."""
    level = len(step) - len(rest := step.lstrip("."))
    if not level or level > len(package):
        return "" if level else step
    above = ".".join(package[: len(package) - level + 1])
    return f"{above}{'' if rest.startswith(':') else '.'}{rest}"


class PytestImports:
    """Finds imports as pytest would. Paths are relative to the root, and folders end in a slash."""

    def __init__(self, root: Path, sources: Mapping[str, Source]) -> None:
        self._sources = sources
        self._followed: set[str] = set()
        self._is_file = cache(lambda path: os.path.isfile(os.path.join(root, path)))
        self._exists = cache(lambda path: os.path.exists(os.path.join(root, path)))
        self._libraries_below = cache(self._follow)

    def conftests(self, module: str) -> list[str]:
        return [path for folder in folders_above(module) if self._is_file(path := f"{folder}conftest.py")]

    def home(self, path: str) -> str:
        """The folder that pytest puts on `sys.path` for this file: the nearest that is no package."""
        for folder in reversed(folders_above(path)):
            if not (folder[:-1].rpartition("/")[2].isidentifier() and self._is_file(folder + INIT)):
                return folder
        return ""

    def holds(self, folder: str, name: str) -> bool:
        return self._is_file(f"{folder}{name}.py") or self._exists(f"{folder}{name}")

    def libraries(self, paths: Iterable[str]) -> tuple[str, ...]:
        """What these files import from outside the project, also by way of the project's own files."""
        found: list[str] = []
        for path in paths:
            for step, files in self._imports(path):
                found += [each for file in files for each in self._libraries_below(file)] if files else [step]
        return tuple(dict.fromkeys(found))

    def _follow(self, start: str) -> tuple[str, ...]:
        found: dict[str, None] = {}
        pending, seen = deque([start]), {start}
        while pending:
            path = pending.popleft()
            if path in self._followed or len(self._followed) < _MOST_FILES_FOLLOWED:
                self._followed.add(path)
                for step, files in self._imports(path):
                    found.update({} if files else {step: None})
                    pending += [file for file in files if file not in seen]
                    seen.update(files)
        return tuple(found)

    def _imports(self, path: str) -> Iterator[tuple[str, list[str]]]:
        """Each import of the file, with the project's files that it may stand for."""
        home = self.home(path)
        for written in self._sources[path].imports:
            if step := absolute(written, path.removeprefix(home).split("/")[:-1]):
                bases = [base for base in (home, "", "src/") if self.holds(base, package_of(step))][:1]
                stems = (base + name.replace(".", "/") for base in bases for name in lineage(step))
                files = (file for stem in stems for file in (f"{stem}.py", f"{stem}/{INIT}"))
                yield step, list(filter(self._is_file, files))
