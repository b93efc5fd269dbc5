"""What the tracer notes of a process's dealings with files, variables and other programs."""

import os
from os import fsdecode, lstat
from os.path import basename, isdir, join
from time import monotonic
from types import FrameType
from urllib.parse import unquote, urlsplit

from testrunner.protocol.machine_variables import describes_the_machine
from testrunner.protocol.observations import LISTED, LOOKED, PYPROJECT, READ, STARTED, VARIABLE, Observations
from testrunner.worker.observe.child_programs import Child
from testrunner.worker.observe.file_owners import LIBRARY, LOOSE, PROJECT, PYTEST, RUNNER, FileOwners

# These start programs for their caller. `platform` and `ctypes.util` start them only to query the system.
_STARTERS = ("subprocess.", "os.", "asyncio.", "pty.")
# These call `os.stat` only to learn whether there is such a file.
_PRESENCE = (".exists", ".isfile", ".isdir", ".is_file", ".is_dir", ".resolve", ".samefile", ".which")
_MOST_OPENS = 100_000


class Accesses:
    def __init__(self, owners: FileOwners, seen: Observations) -> None:
        self.is_job = (
            False  # in a server, an access counts only for the jobs that need the files on the stack
        )
        self.outside: set[str] = set()  # what was read beyond the repository
        self._own: set[str | None] = set()  # what it has written from the start is no input from then on
        self._owners, self._seen = owners, seen

    def opened(self, frame: FrameType, target: object, mode: object, flags: int) -> None:
        if flags & (os.O_WRONLY | os.O_RDWR):
            self.writes(frame, target)
        if flags & os.O_TRUNC and self.is_job:
            self._own.add(self._path(target))
        if not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            self.reads(frame, target)
        path = self._path(target)
        if path and not path.endswith(".py") and len(self._seen.opens) < _MOST_OPENS:
            self._seen.opens.add((path, monotonic()))

    def reads(self, frame: FrameType, target: object) -> None:
        if (
            self._path(target) is None
            and isinstance(target, str | os.PathLike)
            and len(self.outside) < _MOST_OPENS
        ):
            self.outside.add(fsdecode(target))
        self._access(frame, READ, target)

    def connects(self, frame: FrameType, database: object) -> None:
        is_address = isinstance(database, str) and database.startswith("file:")
        target = unquote(urlsplit(str(database)).path) if is_address else database
        if (path := self._path(target)) and self._is_absent(path):
            self.writes(frame, target)  # connecting makes the file
        self.reads(frame, target)

    def lists(self, frame: FrameType, target: object) -> None:
        self._access(frame, LISTED, "." if target is None else target)

    def looks(self, frame: FrameType, target: object = None, *_: object) -> None:
        self._access(frame, LOOKED, target)

    def stats(self, frame: FrameType, target: object = None, *_: object) -> None:
        """A tool that keeps a cache, such as mypy, takes a module's time and size for its content."""
        is_source = (self._path(target) or "").endswith(".py")
        if is_source and not any(name.endswith(_PRESENCE) for name in self._owners.standard_functions(frame)):
            self._access(frame, READ, target)
        self.looks(frame, target)

    def writes(self, frame: FrameType, target: object, *_: object) -> None:
        if path := self._path(target):
            self._seen.written.add((path, self._is_absent(path)))

    def _is_absent(self, path: str) -> bool:
        try:
            return not lstat(join(self._owners.top, path))
        except OSError:
            return True

    def reads_variable(self, frame: FrameType, name: str) -> None:
        owner = self._owners.source(frame.f_code.co_filename)[0]
        if owner in (PROJECT, LOOSE) or (owner == LIBRARY and not describes_the_machine(name)):
            self._note(frame, VARIABLE, name)

    def starts(self, frame: FrameType, args: object, env: object = None, cwd: object = None) -> None:
        owner, between = self._owners.caller(frame), self._owners.standard_functions(frame)
        by_project = owner in (PROJECT, LOOSE) and all(name.startswith(_STARTERS) for name in between)
        child, inside = Child(args, env, cwd), self._owners.inside
        if not (self.is_job or by_project) or child.only_asks_the_version:
            return
        is_python = child.is_python()
        if is_python and self.is_job and child.loads_the_hook():
            return
        given = {path: own for path in child.paths if (own := inside(path))}
        is_ours = os.sep in child.program and inside(join(child.cwd, child.program))
        may_read_anything = is_ours or any(map(isdir, given)) or (by_project and inside(child.cwd))
        if is_python or child.may_start_python() or may_read_anything:
            self._note(frame, STARTED, basename(child.program))
        for own in filter(None, [*given.values(), inside(join(child.cwd, PYPROJECT))]):
            self._note(frame, READ, own)

    def _path(self, target: object) -> str | None:
        return (
            self._owners.inside(fsdecode(target)) if isinstance(target, str | bytes | os.PathLike) else None
        )

    def _access(self, frame: FrameType, how: str, target: object) -> None:
        path = self._path(target)
        if path is None or path in self._own or (how, path, ()) in self._seen.accesses:
            return
        is_data = how == READ and not path.endswith((".py", ".pyc"))
        # What pytest takes from pyproject.toml counts for all jobs anyway.
        if (not is_data or basename(path) == PYPROJECT) and self._owners.caller(frame) in (PYTEST, RUNNER):
            return
        between = self._owners.standard_functions(frame)
        if not is_data and _imports(between):
            return
        if any(function.startswith("linecache.") for function in between):
            if "inspect.getsourcelines" not in between:
                return  # a warning or a traceback shows a line
            how = READ  # once it has the lines, linecache only checks the file's time
        self._note(frame, how, path)

    def _note(self, frame: FrameType, how: str, path: str) -> None:
        users = () if self.is_job else tuple({*self._owners.project_files(frame)})
        self._seen.accesses.add((how, path, users))


def _imports(functions: set[str]) -> bool:
    """Whether the import system, or a search for installed packages, made the call."""
    return any(
        name.startswith(("importlib._bootstrap", "_frozen_importlib", "importlib.metadata"))
        for name in functions
    )
