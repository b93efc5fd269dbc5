"""Telling whether a file, or the caller on the stack, belongs to the project, a library, pytest or us."""

import os
import sys
from collections.abc import Iterator
from functools import lru_cache
from os import getcwd, lstat, readlink  # bound now: tests mock `os`, and the tracer wraps `lstat`
from os.path import dirname, isabs, join, normpath, sep, split
from stat import S_ISLNK
from types import FrameType

from testrunner.protocol import origins

PROJECT, STANDARD, PYTEST, RUNNER, LIBRARY, LOOSE = (
    "project",
    "standard",
    "pytest",
    "runner",
    "library",
    "loose",
)

_WORKER = tuple(origins.RUNNER + name for name in (f"worker{sep}", f"protocol{sep}", "system.py"))
_WRAPPERS = (f"{sep}child_programs.py", f"{sep}observed_calls.py")
_INSTALLED = {"site-packages", "dist-packages"}
_PYTEST = {"_pytest", "pluggy", "coverage"}
_NOT_INPUTS = {".git", ".testrunner", "__pycache__", ".pytest_cache", ".hypothesis", *_INSTALLED}
_BYTECODE = f"{sep}__pycache__{sep}"
_MAX_LINKS = 40


class FileOwners:
    def __init__(self, root: str) -> None:
        self.top = origins.repository_top(root)
        self._environment = os.path.realpath(sys.prefix) + sep
        self._folders: dict[str, str] = {}
        self._recent = lru_cache(4096)(self._locate)
        self._sources: dict[str, tuple[str, str]] = {}

    def inside(self, path: str) -> str | None:
        """The path from the repository's top, with links to folders resolved; None for any other file."""
        if path.endswith(".pyc") and _BYTECODE in path:
            return None
        return self._recent(path if isabs(path) else join(getcwd(), path))

    def _locate(self, path: str) -> str | None:
        folder, name = split(normpath(path))
        real = join(self._real(folder), name)
        if real == self.top:
            return "."
        if not real.startswith(self.top + sep):
            return None
        if real.startswith(self._environment) and not (self.top + sep).startswith(self._environment):
            return None
        steps = real[len(self.top) + 1 :].split(sep)
        return "/".join(steps) if _NOT_INPUTS.isdisjoint(steps) else None

    def is_editable(self, filename: str) -> bool:
        """Whether this module is someone's working copy outside the repository."""
        return (
            isabs(filename) and self.source(filename)[0] == LOOSE and not filename.startswith(origins.RUNNER)
        )

    def source(self, filename: str) -> tuple[str, str]:
        """Who owns the code of this file, and for the project's own code its path."""
        if filename not in self._sources:
            self._sources[filename] = self._classify(filename)
        return self._sources[filename]

    def caller(self, frame: FrameType | None) -> str:
        """The owner of the nearest frame outside the standard library, and outside our wrappers of it."""
        while frame:
            filename = frame.f_code.co_filename
            if (owner := self.source(filename)[0]) != STANDARD and not filename.endswith(_WRAPPERS):
                return owner
            frame = frame.f_back
        return STANDARD

    def standard_functions(self, frame: FrameType | None) -> set[str]:
        """Return the standard library's functions on the stack, from `frame` up to the first other caller."""
        between: set[str] = set()
        while frame and self.source((code := frame.f_code).co_filename)[0] == STANDARD:
            between.add(f"{frame.f_globals.get('__name__')}.{code.co_name}")
            frame = frame.f_back
        return between

    def project_files(self, frame: FrameType | None) -> Iterator[str]:
        """The project's files on the stack, nearest first."""
        while frame:
            if path := self.source(frame.f_code.co_filename)[1]:
                yield path
            frame = frame.f_back

    def _classify(self, filename: str) -> tuple[str, str]:
        if filename.startswith("<"):
            return (STANDARD if filename.startswith("<frozen") else LOOSE), ""
        if filename.startswith(_WORKER):
            # The worker is project code too where this project tests itself.
            return RUNNER, self.inside(filename) or ""
        steps = filename.split(sep)
        if not _INSTALLED.isdisjoint(steps):
            return (LIBRARY if _PYTEST.isdisjoint(steps) else PYTEST), ""
        if filename.startswith(origins.STANDARD_LIBRARY):
            return STANDARD, ""
        path = self.inside(self._real(join(getcwd(), filename)))
        return (PROJECT, path) if path else (LOOSE, "")

    def _real(self, path: str, links: int = _MAX_LINKS) -> str:
        """Like `os.path.realpath`, but without calling `os.lstat`, which is wrapped and perhaps mocked."""
        if path not in self._folders:
            parent, name = split(path)
            real = normpath(join(self._real(parent, links), name)) if name else path
            try:
                if links and S_ISLNK(lstat(real).st_mode):
                    real = self._real(normpath(join(dirname(real), readlink(real))), links - 1)
            except (OSError, ValueError):
                return real
            self._folders[path] = real
        return self._folders[path]
