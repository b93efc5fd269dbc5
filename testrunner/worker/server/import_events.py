"""What an import read or changed outside its module. A replay checks each read and repeats each change."""

import atexit
import dis
import os
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import CodeType
from typing import Any, NamedTuple, Protocol

from testrunner.protocol import origins
from testrunner.protocol.file_search import file_holds
from testrunner.worker.compat.function_calls import nested
from testrunner.worker.observe.instruments import INSTRUMENT_VARIABLES
from testrunner.worker.server.module_snapshots import Change, Snapshot


class Differs(Exception):
    """The import would not do now what it did in the server. The message completes "it was preloaded, but"."""


class MayDiffer(Differs):
    """The difference seldom shows, so the job starts again only to confirm a failure."""


class Place(NamedTuple):
    """Where an import statement or a warning is."""

    filename: str
    line: int
    module: str


@dataclass
class Replay:
    """The circumstances of one import of hidden modules."""

    statement: Place
    importer: Place | str  # that statement, or the name of the hidden module that imports this one
    excused: set[str]  # variables that the runner or the libraries set, and no native code reads as it loads
    suspect: Callable[[str], bool]  # whether anything may have changed the module of this name
    findable: Callable[[str], bool]  # whether a new folder or finder has a top-level module of this name
    was_imported: Callable[[str], bool]  # whether the module of this name was there before this import
    undo: list[Callable[[], None]]
    is_rehearsal: bool  # a server is importing something else on top, and will undo all of it
    alone: str = ""  # the module being replayed, if it is not a part of the import that first loaded it
    checked: set[int] = field(default_factory=set)  # costly events that several modules share
    changes: dict[Snapshot, list[Change]] = field(default_factory=dict)  # cached until the next patch
    last: dict[object, Callable[[], None]] = field(default_factory=dict)  # one call for each key, at the end


class Event(Protocol):
    def replay(self, now: Replay) -> None: ...


def in_a_case() -> bool:
    return "PYTEST_CURRENT_TEST" in os.environ


def set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


class ReadVariable(NamedTuple):
    name: str
    value: str | None

    def replay(self, now: Replay) -> None:
        if self.name in INSTRUMENT_VARIABLES:  # a job has these changed only for its children's sake
            return
        if os.environ.get(self.name) != self.value:
            raise Differs(f"it reads {self.name}, which has changed")


class SetVariable(NamedTuple):
    name: str
    value: str | None

    def replay(self, now: Replay) -> None:
        now.undo.append(partial(set_variable, self.name, os.environ.get(self.name)))
        set_variable(self.name, self.value)


class ReadEnvironment(NamedTuple):
    """Python code went through all variables, or native code was loaded from `binaries`."""

    variables: dict[str, str]
    binaries: list[str] | None = None

    def replay(self, now: Replay) -> None:
        if id(self.variables) in now.checked:
            return
        now.checked.add(id(self.variables))
        for name in sorted({name for name, _ in self.variables.items() ^ dict(os.environ).items()}):
            if name not in now.excused and not name.startswith("PYTEST_") and self._may_read(name):
                raise Differs(f"it may read {name}, which has changed")

    def _may_read(self, name: str) -> bool:
        """Whether the variable may have been read. Native code counts if its binary contains the name."""
        return self.binaries is None or any(file_holds(path, name) for path in self.binaries)


class UsedFile(NamedTuple):
    """A file that was read or written, or a folder that was listed or made."""

    path: str
    listed: bool
    state: object

    @classmethod
    def now(cls, path: str, listed: bool) -> "UsedFile":
        try:
            if listed:
                return cls(
                    path, True, {name for name in os.listdir(path) if not name.startswith((".", "__"))}
                )
            status = os.stat(path)
        except OSError:
            return cls(path, listed, None)
        return cls(path, False, os.path.isdir(path) or (status.st_ino, status.st_size, status.st_ctime_ns))

    def replay(self, now: Replay | None = None) -> None:
        if self != self.now(self.path, self.listed):
            raise Differs(f"it uses {self.path}, which has changed")


class SoughtModule(NamedTuple):
    """The import of an optional dependency failed, or the code asked whether a module is there."""

    name: str
    was_there: bool | None  # None if that made no difference
    searched: bool = False

    def replay(self, now: Replay) -> None:
        if self.was_there == (self.name not in sys.modules) or (self.searched and now.findable(self.name)):
            raise Differs(f"it looks for {self.name}, and would find something else now")


class User(NamedTuple):
    """A module that imported another."""

    name: str
    codes: tuple[CodeType, ...]  # its top level, and the bodies of its classes
    patches: list[Change]  # the changes that it may have made, which a replay may already have applied

    def may_have_made(self, change: Change) -> bool:
        return any(own.key == change.key and own.new is change.new for own in self.patches)

    def uses_at_import(self, change: Change) -> bool:
        return all(any(_reads(code, name) for code in self.codes) for name in change.names)


def mentions(code: CodeType, key: object) -> bool:
    """Whether the code, or any function in it, has `key` as a name or as a whole constant."""
    return any(key in inner.co_names or key in inner.co_consts for inner in nested(code))


def _reads(code: CodeType, name: str) -> bool:
    """Whether the code loads or imports `name`. Defining something of that name does not count."""
    steps = dis.get_instructions(code) if name in code.co_names else ()
    return any(step.argval == name and step.opname.startswith(("LOAD", "IMPORT")) for step in steps)


class UsedModule(NamedTuple):
    name: str
    snapshot: Snapshot
    users: list[User]  # the importers of `name` in the package that was being loaded
    is_repeat: bool = False  # an earlier importer in `users` has the same event

    def replay(self, now: Replay) -> None:
        if not now.suspect(name := self.name):
            return
        if sys.modules.get(name) is not self.snapshot.module:
            raise Differs(f"it uses {name}, which has been replaced")
        if is_first := self.snapshot not in now.changes:
            now.changes[self.snapshot] = list(self.snapshot.changes())
        for change in now.changes[self.snapshot]:
            users = [
                u for u in self.users if (u.name == now.alone if now.alone else not now.was_imported(u.name))
            ]
            if self._may_matter(change, users):
                raise Differs(f"it uses {name}, in which {'.'.join(change.names)} has changed")
        if is_first and not in_a_case() and (key := self.snapshot.private_change()):
            raise Differs(f"it uses {name}, in which {key} has changed")

    def _may_matter(self, change: Change, users: list[User]) -> bool:
        users = [user for user in users if not user.may_have_made(change)]
        if change.is_lazy_binding or (self.users and not users):
            return False
        if change.is_usual:
            return any(user.uses_at_import(change) for user in users)
        # Everybody imports the standard library, so a patch there counts only for those who name it.
        is_standard = self.name.partition(".")[0] in sys.stdlib_module_names
        return not is_standard or any(mentions(user.codes[0], change.key) for user in users)


class ClosedCycle(NamedTuple):
    """The import reached a module that was still loading. A cycle entered elsewhere runs in another order."""

    name: str

    def replay(self, now: Replay) -> None:
        if self.name not in sys.modules:
            raise Differs(f"it is in an import cycle, which began at {self.name}")


class Patched(NamedTuple):
    change: Change

    def replay(self, now: Replay) -> None:
        self.change.apply()
        now.changes.clear()
        now.undo.append(self.change.undo)


class CalledAtexit(NamedTuple):
    """A call of `register` or `unregister`, which the server has put off, since it could not undo it."""

    function: str
    args: tuple[Any, ...]
    keywords: dict[str, Any]

    def replay(self, now: Replay) -> None:
        if not now.is_rehearsal:
            getattr(atexit, self.function)(*self.args, **self.keywords)


class RegisteredAtFork(NamedTuple):
    """A deferred `os.register_at_fork`. On replay its callbacks run once, for the forks they missed."""

    callbacks: dict[str, Callable[[], object]]

    def replay(self, now: Replay) -> None:
        if not now.is_rehearsal:
            now.last[id(self.callbacks)] = self._catch_up

    def _catch_up(self) -> None:
        for moment in ("before", "after_in_child"):
            if callback := self.callbacks.get(moment):
                callback()
        os.register_at_fork(**self.callbacks)


class MadeLogger(NamedTuple):
    logger: Any

    def replay(self, now: Replay) -> None:
        self.logger.disabled = False  # `dictConfig` may have disabled it before the job's import


class UsedStreams(NamedTuple):
    """The module's top level names a standard stream, and may have kept it."""

    stdout: object
    stderr: object

    def replay(self, now: Replay) -> None:
        # A hook imports the module while pytest's capture is off.
        if sys.stdout is sys.__stdout__ is not self.stdout:
            raise MayDiffer("it may keep a stream of pytest's capture, and a case has failed")
        if sys.stdout is not self.stdout or sys.stderr is not self.stderr:
            raise Differs("it may keep a standard stream, which has been replaced")


class SetLogLevel(NamedTuple):
    logger: Any
    level: int

    def replay(self, now: Replay) -> None:
        now.undo.append(partial(self.logger.setLevel, self.logger.level))
        self.logger.level = self.level  # `setLevel` goes through all loggers, and torch calls it 80 times
        now.last[SetLogLevel] = partial(self.logger.setLevel, self.level)


class GaveWarning(NamedTuple):
    message: Warning | str
    category: type[Warning]
    place: Place | None  # None: the warning blames whoever imports the module
    is_far: bool = False  # with no `place`: it blames the job's own import statement instead

    def replay(self, now: Replay) -> None:
        place = self.place or (now.statement if self.is_far else now.importer)
        if isinstance(place, str):
            place = Place(origins.file_of(place), 1, place)
        try:
            warnings.warn_explicit(self.message, self.category, *place)
        except Warning:
            raise Differs(f"it gives a {self.category.__name__}, which is an error here") from None
