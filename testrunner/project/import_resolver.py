"""Which files a module name may stand for. Nobody knows `sys.path`, so every folder may be on it."""

import sys
from collections.abc import Iterable
from posixpath import dirname

INIT = "__init__.py"


def dotted(path: str) -> str:
    """The longest name that the file can have."""
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def stem(path: str) -> str:
    return dotted(path).rpartition(".")[2]


def folders_above(path: str) -> list[str]:
    """From the top, `""`, down to the file's own folder. Each but the top ends in a slash."""
    return ["", *(path[: index + 1] for index, letter in enumerate(path) if letter == "/")]


class ImportResolver:
    def __init__(self, paths: Iterable[str]) -> None:
        self.paths = set(paths)
        self._by_name: dict[str, list[str]] = {}
        self._by_full_name: dict[str, list[str]] = {}
        self._found: dict[str, tuple[str, ...]] = {}
        self.tops: set[str] = set()  # the first words of all names
        for path in sorted(self.paths):
            self._by_full_name.setdefault(dotted(path), []).append(path)
            steps = dotted(path).split(".")
            for start, folder in enumerate(folders_above(path)[: len(steps)]):
                # `import types` in a package never means its own types.py.
                if steps[start] not in sys.stdlib_module_names or folder + INIT not in self.paths:
                    self._by_name.setdefault(".".join(steps[start:]), []).append(path)
                    if folder + INIT not in self.paths or start == len(steps) - 1:
                        self.tops.add(steps[start])

    def exactly(self, name: str, importer: str) -> list[str]:
        """The files that may be the module `name`."""
        if name.startswith("."):
            return self._by_full_name.get(_absolute(name, importer), [])
        return self._by_name.get(name, [])

    def holding(self, name: str, importer: str) -> tuple[str, ...]:
        """The files that may be the module `name` or, where it ends in attributes, its longest start."""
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
    rest, folder = name.lstrip("."), importer
    for _ in range(len(name) - len(rest)):
        folder = dirname(folder)
    return ".".join(filter(None, [folder.replace("/", "."), rest]))
