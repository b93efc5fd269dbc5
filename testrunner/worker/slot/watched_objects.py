"""Noticing changes to the project's objects that some code can reach: by its globals, closures and arguments."""

import dis
import gc
import io
import os
import sys
import types
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from operator import is_
from types import (
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

from testrunner.protocol import origins
from testrunner.protocol.imports import lineage
from testrunner.worker.compat.function_calls import nested
from testrunner.worker.server.module_snapshots import ABSENT, assign, is_our_patch

_MOST_OBJECTS = 5000  # the nearest ones
_MOST_ITEMS = 10_000  # a larger container is data
_ATOMS = {str, bytes, int, float, bool, type(None)}
_LAZY_IMPORT = getattr(types, "LazyImportType", None)
_ALWAYS_CALLED = ("__init__", "__new__", "__call__", "__post_init__", "__enter__", "__exit__")


# A module's or class's entries, the names that have been followed, and whether it is a library's.
_Namespace = tuple[Any, set[str], bool]


class ChangedEntry(NamedTuple):
    """An entry of a dict or class that went from `old` to `new`. For a list or set, these are all its items."""

    holder: Any
    key: Any
    old: Any
    new: Any

    @property
    def added(self) -> list[Any]:
        """The items that are new in a list or set."""
        if len(self.new) >= len(self.old) and all(map(is_, self.old, self.new)):
            return list(self.new[len(self.old) :])
        known = set(map(id, self.old))
        return [item for item in self.new if id(item) not in known]

    @property
    def is_fitting(self) -> bool:
        """Whether the entry has the value that this edit replaces. The items of lists and sets are merged."""
        return (
            not isinstance(self.holder, dict | type)
            or _entries(self.holder).get(self.key, ABSENT) is self.old
        )

    def reversed(self) -> "ChangedEntry":
        return ChangedEntry(self.holder, self.key, self.new, self.old)

    def apply(self) -> None:
        holder = self.holder
        if type(holder) is CellType:
            holder.cell_contents = self.new[0] if self.new else None
            return
        if isinstance(holder, dict | type):
            assign(holder, self.key, self.new)
            return
        items = list(holder)
        if len(items) == len(self.old) and all(map(is_, items, self.old)):
            items = self.new
        else:  # keep what others have added
            removed = set(map(id, self.reversed().added))
            items = [*(item for item in items if id(item) not in removed), *self.added]
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(items)


class WatchedObjects:
    """Copies of dicts, lists, sets, classes and modules. Of a library, only what the code names is watched."""

    def __init__(self, roots: Iterable[object] = ()) -> None:
        self.holders: dict[int, Any] = {}
        self.attributes: set[int] = set()  # those holders whose entries are an object's attributes
        self._files: list[Any] = []
        self._gauges: dict[int, tuple[Callable[[], object], object]] = {}  # each with its first reading
        self._copies: dict[int, Any] = {}
        self._namespaces: dict[int, bool] = {}  # of modules and classes: whether each is a library's
        self._names: set[str] = set(_ALWAYS_CALLED)  # all that the code mentions
        self._subclasses = 0
        self.add(roots)

    def add(self, roots: Iterable[object]) -> None:
        waiting, seen = deque(roots), dict[int, object]()
        namespaces: list[_Namespace] = []
        while waiting and len(seen) < _MOST_OBJECTS:
            value = waiting.popleft()
            if type(value) not in _ATOMS and id(value) not in seen:
                seen[id(value)] = value
                waiting.extend(self._enter(value, namespaces))
            for entries, followed, is_library in () if waiting else namespaces:
                names = (entries.keys() & self._names) - followed
                followed.update(names)
                waiting.extend(entries[n] for n in names if not is_library or _is_setting(n, entries[n]))

    def _enter(self, value: Any, namespaces: list[_Namespace]) -> Iterable[object]:
        """Watch the value, and return what it leads to. Only its type is asked, since it may be a lazy proxy."""
        kind = type(value)
        if kind is FunctionType:
            cells = value.__closure__ or ()
            return *self._read(value.__code__, value.__globals__, cells), vars(value).get("__wrapped__")
        if kind is CellType:
            self._watch(value)
            return gc.get_referents(value)
        if kind is CodeType:
            return self._read(value, {}, ())
        if kind is GeneratorType and (frame := value.gi_frame):
            names = _names_after(frame.f_code, frame.f_lasti)
            return self._read(frame.f_code, frame.f_globals, _still_used(value, frame, names), only=names)
        if kind in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            self._files.append(value)
        if (gauge := _gauge(value)) and (value is not os or {"environ", "getenv"} & self._names):
            self._gauges.setdefault(id(value), (gauge, gauge()))
        if kind is MethodType:
            return value.__self__, value.__func__
        if kind is partial:
            return value.func, *value.args, *value.keywords.values()
        if kind in (classmethod, staticmethod, property):
            return [value.fget if kind is property else value.__func__]
        if issubclass(kind, ModuleType | type):
            is_class = issubclass(kind, type)
            holder = value if is_class else origins.namespace_of(value)
            is_library = _is_librarys(value) if is_class else origins.is_library(origins.file_in(value))
            self._namespaces[id(holder)] = is_library
            self._watch(holder)
            self.attributes.add(id(holder))
            if not any(value is each for each in (sys, warnings)) and not (is_library and is_class):
                namespaces.append((_entries(holder), set(), is_library))
            return value.__bases__ if is_class and not is_library else ()
        if issubclass(kind, dict | list | set | deque | tuple):
            items = list(dict.values(value) if issubclass(kind, dict) else value)
            if len(items) > _MOST_ITEMS or value is sys.modules:
                return ()
            if not issubclass(kind, tuple):
                self._watch(value)
            return items
        if kind is SimpleNamespace or _collects(kind) or not _is_librarys(kind):
            self.attributes.add(id(namespace := origins.namespace_of(value)))
            return namespace, kind
        return ()

    def _read(
        self,
        code: CodeType,
        namespace: dict[str, Any],
        variables: Iterable[object],
        only: set[str] | None = None,
    ) -> list[object]:
        if origins.is_library(code.co_filename):
            return []
        names = {name for inner in nested(code) for name in inner.co_names}
        texts = (each for inner in nested(code) for each in inner.co_consts if type(each) is str)
        # A text may name what to patch, as in mock.patch("shop.mail.send").
        dotted = {part for text in texts if len(text) < 200 and " " not in text for part in lineage(text)}
        if only is not None:
            names, dotted = names & only, dotted & only
        self._names.update(names, (name.rpartition(".")[2] for name in dotted))
        modules = [sys.modules.get(name) for name in (*names, *dotted, namespace.get("__name__", ""))]
        return [*variables, *modules, *(namespace[name] for name in names & namespace.keys())]

    def _watch(self, holder: Any) -> None:
        if id(holder) not in self.holders:
            self.holders[id(holder)], self._copies[id(holder)] = holder, _copy(holder)

    def flush_files(self) -> None:
        """What a file still buffers would be lost when a fork exits, or written again by each fork."""
        for file in self._files:
            with suppress(OSError, ValueError):
                file.flush()

    def take(self) -> list[ChangedEntry]:
        """Return what has changed since the last call."""
        edits = list(self.edits())
        self._copies.update({id(edit.holder): _copy(edit.holder) for edit in edits})
        self._subclasses = self._count_subclasses()
        self._gauges = {key: (gauge, gauge()) for key, (gauge, _) in self._gauges.items()}
        return edits

    def has_hidden_changes(self) -> bool:
        """Whether the code checks something, and reaches an object that has changed in a way that no edit shows."""
        checks = any(name in ("@pytest_ar", "fail") or name.endswith("Error") for name in self._names)
        return checks and any(gauge() != first for gauge, first in self._gauges.values())

    def _count_subclasses(self) -> int:
        classes = (each for each in self.holders.values() if issubclass(type(each), type))
        return (
            sum(len(type.__subclasses__(each)) for each in classes) if "__subclasses__" in self._names else 0
        )

    def differs(self) -> bool:
        """Whether the code could now read something other than at the last `take`."""
        return self._subclasses != self._count_subclasses() or any(
            id(edit.holder) not in self._namespaces
            or (edit.key in self._names and edit.holder is not vars(sys))
            for edit in self.edits()
        )

    def edits(self) -> Iterator[ChangedEntry]:
        """What has changed since the last `take`."""
        for key, holder in self.holders.items():
            old, new = self._copies[key], _copy(holder)
            if type(old) is list:
                if len(old) != len(new) or not all(map(is_, old, new)):
                    yield ChangedEntry(holder, None, old, new)
            elif len(old) != len(new) or not all(map(is_, old.values(), new.values())):
                edits = (ChangedEntry(holder, n, old.get(n, ABSENT), new.get(n, ABSENT)) for n in old | new)
                yield from (edit for edit in edits if edit.old is not edit.new and self._counts(edit))

    def _counts(self, edit: ChangedEntry) -> bool:
        """Not the work of the import system, nor a library that sets itself up at its first use."""
        is_library = self._namespaces.get(id(edit.holder))
        if is_library is None:
            return True
        is_import = type(edit.old) is _LAZY_IMPORT or (edit.old is ABSENT and type(edit.new) is ModuleType)
        is_first_use = (
            edit.old is ABSENT or edit.old is None or edit.old is False
        ) and edit.key not in self._names
        is_internal = str(edit.key).startswith("_") and not callable(edit.old)
        if is_import or is_our_patch(edit.old, edit.new) or (is_internal and str(edit.key).startswith("__")):
            return False
        return not (is_library and (is_first_use or is_internal))


@cache
def _names_after(code: CodeType, offset: int) -> set[str]:
    """The names and texts in the code after this offset."""
    rest = [step.argval for step in dis.get_instructions(code) if step.offset > offset]
    words = [word for each in rest for word in (each if type(each) is tuple else [each])]
    inner = (each for word in words if type(word) is CodeType for each in nested(word))
    return {word for word in words if type(word) is str}.union(*(each.co_names for each in inner))


def _gauge(value: Any) -> Callable[[], object] | None:
    """For standard objects whose state is out of sight: a function whose result follows that state."""
    if type(value) in (io.StringIO, io.BytesIO):
        return lambda: value.closed or value.getvalue()
    if type(value) is getattr(sys.modules.get("sqlite3"), "Connection", None):
        return partial(_rows_changed, value)
    if value is os:
        return lambda: {name: text for name, text in os.environb.items() if name != b"PYTEST_CURRENT_TEST"}
    return None


def _rows_changed(connection: Any) -> int:
    try:
        return int(connection.total_changes)
    except Exception:  # it is closed
        return -1


def _entries(holder: Any) -> Any:
    return type.__getattribute__(holder, "__dict__") if issubclass(type(holder), type) else holder


def _still_used(generator: object, frame: FrameType, names: set[str]) -> list[object]:
    """What a suspended generator holds, less the variables that are not among `names`."""
    variables = dict(frame.f_locals)
    held = [each for each in gc.get_referents(generator, frame) if type(each) not in (FunctionType, CodeType)]
    for name, value in variables.items():
        if name not in names:  # one reference is the variable's or its cell's. A `with` has one of its own
            places = (i for i, each in enumerate(held) if each is value or _is_cell_of(each, value))
            if (place := next(places, None)) is not None:
                del held[place]
    return [
        *(variables[name] for name in names & variables.keys()),
        *(each for each in held if each is not frame.f_globals and each is not frame.f_builtins),
    ]


def _is_cell_of(cell: object, value: object) -> bool:
    return type(cell) is CellType and any(each is value for each in gc.get_referents(cell))


def _copy(holder: Any) -> Any:
    if type(holder) is CellType:
        return gc.get_referents(holder)
    if issubclass(type(holder), dict):
        return dict(dict.items(holder))
    return _entries(holder).copy() if issubclass(type(holder), type) else list(holder)


def _is_setting(name: str, value: object) -> bool:
    """Whether users may be meant to change this member of a library's module."""
    return not name.startswith("_") and (
        type(value) in (dict, list, set, ModuleType) or issubclass(type(value), type)
    )


def _collects(kind: type) -> bool:
    """Whether objects of this standard class hold what a teardown may clean up or check."""
    mock = getattr(sys.modules.get("unittest.mock"), "NonCallableMock", ())
    return _entries(kind).get("__module__") in ("contextlib", "queue") or issubclass(kind, mock)


def _is_librarys(kind: type) -> bool:
    return origins.is_library(origins.file_of(str(_entries(kind).get("__module__"))))
