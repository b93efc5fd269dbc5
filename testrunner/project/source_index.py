"""The one place that reads Python files without importing them. What it finds is cached between runs.

A test module is parsed (`parsing.py`). The import graph needs every file of the repository, so those are only
searched with patterns (`scanning.py`), which is ten times faster.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from typing_extensions import override

from testrunner.files import read_cache, write_cache
from testrunner.model import Value
from testrunner.project.source import Source

if TYPE_CHECKING:
    from testrunner.project.file_tree import Tree
    from testrunner.project.scanning import References

_VERSION = 7
_REFERENCES = "imports-2.msgpack"  # the number is the version of `References` and of the patterns
_LARGEST_FILE = 16 * 2**20
_MOST_FILES = 50_000


# The time of the last change, the size, the facts, and whether those are complete or only the marks.
_Entry = tuple[int, int, Source, bool]


class _Stored(Value, frozen=True):
    version: int
    files: dict[str, _Entry]  # by path


class SourceIndex(Mapping[str, Source]):
    """Maps any path from the root to its `Source`, parsed on demand. Iterating gives those used so far."""

    def __init__(self, root: Path, cache: Path, known: Mapping[str, Source] | None = None) -> None:
        self._root = root
        self._cache = cache
        self._path = cache / "sources.json"
        self._stored: dict[str, _Entry] = {}
        self._known = dict(known or {})
        self._changed = False
        if stored := read_cache(self._path, _Stored):
            self._stored = stored.files if stored.version == _VERSION else {}

    @override
    def __getitem__(self, path: str) -> Source:
        if path not in self._known:
            self._known[path] = Source(cases=1)
            with suppress(OSError):  # the job will report it
                self._known[path] = self._read(path)
        return self._known[path]

    def marks(self, path: str) -> Source:
        """A `Source` that may have only its `port`, `ranked`, `ordered` and `links`, which are quick to find."""
        with suppress(OSError):
            return self._known.get(path) or self._read(path, only_marks=True)
        return Source(cases=1)

    def _read(self, path: str, *, only_marks: bool = False) -> Source:
        status = os.stat(file := os.path.join(self._root, path))
        if not path.endswith(".py") or status.st_size > _LARGEST_FILE:
            return Source(cases=1)
        stamp = (status.st_ctime_ns, status.st_size)
        known = self._stored.get(path)
        if not known or known[:2] != stamp or not (only_marks or known[3]):
            from testrunner.project import parsing

            with open(file, "rb") as stream:
                read = parsing.read_marks if only_marks else parsing.read
                self._stored[path] = known = (*stamp, read(stream.read()), not only_marks)
            self._changed = True
        return known[2]

    def references(self, tree: "Tree", further: Iterable[str] = ()) -> dict[str, "References"]:
        """Scan every Python file in the repository, plus `further`. Keys are paths from its top."""
        from testrunner.project.scanning import References, scan

        known = read_cache(self._cache / _REFERENCES, dict[str, References], msgspec.msgpack.decode) or {}
        files = {**{path: tree.fingerprint(path) for path in further}, **tree.sources}
        used = {value: known.get(value) or scan(tree.read(path)) for path, value in files.items()}
        if used.keys() - known.keys():
            write_cache(self._cache / _REFERENCES, used, msgspec.msgpack.encode)
        return {path: used[value] for path, value in files.items()}

    @override
    def __iter__(self) -> Iterator[str]:
        return iter(self._known)

    @override
    def __len__(self) -> int:
        return len(self._known)

    def save(self) -> None:
        if self._changed:
            newest = dict(list(self._stored.items())[-_MOST_FILES:])
            write_cache(self._path, _Stored(_VERSION, newest))
