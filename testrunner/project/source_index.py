"""The facts about each test file, read on demand and cached between runs."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from testrunner.errors import RunnerError
from testrunner.files import read_cache, write_atomically
from testrunner.model import Source, Value

_VERSION = 4
_LARGEST_FILE = 16 * 2**20
_MOST_FILES = 50_000


class _Stored(Value, frozen=True):
    version: int
    files: dict[str, tuple[int, int, Source]]  # path -> time of the last change, size and facts


class SourceIndex(Mapping[str, Source]):
    """Answers for any path from the root; iterating gives those asked for so far."""

    def __init__(self, root: Path, cache: Path, known: Mapping[str, Source] | None = None) -> None:
        self._root = root
        self._path = cache / "sources.json"
        self._stored: dict[str, tuple[int, int, Source]] = {}
        self._known = dict(known or {})
        self._changed = False
        if stored := read_cache(self._path, _Stored):
            self._stored = stored.files if stored.version == _VERSION else {}

    def __getitem__(self, path: str) -> Source:
        if path not in self._known:
            self._known[path] = Source(cases=1)
            with suppress(OSError):  # the job will report it
                self._known[path] = self._read(path)
        return self._known[path]

    def _read(self, path: str) -> Source:
        status = os.stat(self._root / path)
        if not path.endswith(".py") or status.st_size > _LARGEST_FILE:
            return Source(cases=1)
        stamp = (status.st_ctime_ns, status.st_size)
        if self._stored.get(path, ())[:2] != stamp:
            from testrunner.project import parsing

            self._stored[path] = (*stamp, parsing.read((self._root / path).read_bytes()))
            self._changed = True
        return self._stored[path][2]

    def __iter__(self) -> Iterator[str]:
        return iter(self._known)

    def __len__(self) -> int:
        return len(self._known)

    def save(self) -> None:
        if self._changed:
            newest = dict(list(self._stored.items())[-_MOST_FILES:])
            with suppress(RunnerError):
                write_atomically(self._path, msgspec.json.encode(_Stored(_VERSION, newest)))
