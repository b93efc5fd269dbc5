"""Finding out what has been assigned in a module, in its classes and in its registries since a given moment."""

import inspect
import sys
import types
from collections.abc import Iterator
from types import FunctionType, ModuleType, WrapperDescriptorType
from typing import Any, NamedTuple

from testrunner.protocol import origins

ABSENT: Any = object()
_SCALARS = (bool, int, float, str, type(None))
# pytest and the standard library assign these in every run, and other checks cover those that matter.
_VOLATILE_MODULES = {"warnings", "pdb", "mimetypes", "tempfile", "__main__"}
_VOLATILE_NAMES = {
    *("stdin", "stdout", "stderr", "argv", "path", "meta_path", "path_hooks", "modules"),
    *("excepthook", "unraisablehook", "last_type", "last_value", "last_traceback", "last_exc"),
}


class Change(NamedTuple):
    """An entry of a module, class or dict that went from `old` to `new`. For a list or set, an added item."""

    holder: Any
    key: Any
    old: Any
    new: Any
    names: tuple[str, ...]  # the names that lead to it from the module, such as ("Class", "method")

    @property
    def is_usual(self) -> bool:
        """Whether this is routine: an entry in a class or registry, a library's wrapper, or a counter."""
        is_in_module = self.names == (self.key,)
        is_addition = not is_in_module and (self.old is ABSENT or self.new is ABSENT)  # or its undoing
        is_count = len(self.names) > 1 and type(self.old) is type(self.new) is int and self.new > self.old
        return is_addition or is_count or _is_from_a_library(self.old) or _is_from_a_library(self.new)

    @property
    def is_lazy_binding(self) -> bool:
        """Whether this is only Python 3.15 binding a `lazy import` at first use, which is harmless."""
        lazy = getattr(types, "LazyImportType", None)
        return any(
            type(one) is lazy and (issubclass(type(other), ModuleType) or origins.is_library(_file_of(other)))
            for one, other in ((self.old, self.new), (self.new, self.old))
        )

    def apply(self) -> None:
        self._put(self.new)

    def undo(self) -> None:
        self._put(self.old)

    def _put(self, value: Any) -> None:
        holder = self.holder
        if isinstance(holder, dict | type):
            assign(holder, self.key, value)
        elif type(holder) is set:
            holder.discard(self.new) if value is ABSENT else holder.add(value)
        elif value is ABSENT:
            holder[:] = [item for item in holder if item is not self.new]
        elif not any(item is value for item in holder):
            holder.append(value)


def assign(holder: Any, key: Any, value: Any) -> None:
    """Set an entry of a dict or class, or delete it if `value` is `ABSENT`."""
    if not isinstance(holder, type):
        holder.pop(key, None) if value is ABSENT else holder.__setitem__(key, value)
    elif value is not ABSENT:
        _native_metaclass(holder).__setattr__(holder, key, value)
    elif key in vars(holder):
        _native_metaclass(holder).__delattr__(holder, key)


def _native_metaclass(cls: type) -> Any:
    """Return the nearest metaclass with a C `__setattr__`. One in Python might forbid the assignment."""
    return next(
        m for m in inspect.getmro(type(cls)) if type(vars(m).get("__setattr__")) is WrapperDescriptorType
    )


def is_watched(name: str) -> bool:
    """Whether to check this module for patches. Private modules hold caches, and others do not patch them."""
    return name not in _VOLATILE_MODULES and "._" not in f".{name}"


class Snapshot:
    def __init__(self, name: str, *, whole: bool = False) -> None:
        """With `whole`, private names count too, but the module's classes and containers are not copied."""
        self.name = name
        self.module = sys.modules[name]
        self._whole = whole
        self._standard = name.partition(".")[0] in sys.stdlib_module_names
        self._namespace = namespace = origins.namespace_of(self.module)
        self._copies: list[tuple[Any, Any, Any, str]] = [(namespace, namespace, namespace.copy(), "")]
        for key, value in () if whole else self._copies[0][2].items():
            kind = type(value)
            if type(key) is not str or key.startswith("_"):
                continue
            if issubclass(kind, type) and _can_be_patched(value):
                entries = type.__getattribute__(value, "__dict__")
                self._copies.append((value, entries, entries.copy(), key))
            elif kind in (dict, list, set) and not self._standard:
                self._copies.append((value, value, value.copy(), key))

    def changes(self) -> Iterator[Change]:
        for holder, live, copy, name in self._copies:
            if _equal(live, copy):
                continue
            if type(live) in (list, set):
                known = set(map(id, copy))
                yield from (
                    Change(holder, "", ABSENT, item, (name,)) for item in live if id(item) not in known
                )
                continue
            named = holder is self._namespace or isinstance(holder, type)
            assigned = [key for key, value in live.items() if copy.get(key, ABSENT) is not value]
            for key in [*assigned, *(key for key in copy if key not in live)]:
                names = (name, key) if isinstance(holder, type) else (name or key,)
                change = Change(holder, key, copy.get(key, ABSENT), live.get(key, ABSENT), names)
                if not named or self._matters(change):
                    yield change

    def private_change(self) -> str:
        """The name of a private setting that has another value, as after a call to a `set_mode` function."""
        changed = (key for live, copy, key in self._changed_settings())
        return "" if self._standard else next(changed, "")

    def accept_private_changes(self) -> None:
        for live, copy, key in list(self._changed_settings()):
            if key[0] == "_" and key in live:
                copy[key] = live[key]

    def _changed_settings(self) -> Iterator[tuple[Any, Any, str]]:
        """Yield the changed scalars of the module and its classes, except a class's integers (counters).

        Neither is a private flag that was None, such as `_is_installed`, which is worked out at its first use.
        """
        for holder, live, copy, _ in self._copies:
            is_class = isinstance(holder, type)
            if (is_class or holder is self._namespace) and not _equal(live, copy):
                for key, old in copy.items():
                    is_setting = (
                        type(old) in _SCALARS and key[:2] != "__" and not (is_class and type(old) is int)
                    )
                    is_first_answer = old is None and key[:1] == "_" and type(live.get(key)) is bool
                    if is_setting and not is_first_answer and not _equal([live.get(key)], [old]):
                        yield live, copy, key

    def _matters(self, change: Change) -> bool:
        key = str(change.key)
        is_special_method = key.startswith("__") and isinstance(change.holder, type) and callable(change.new)
        if key.startswith("__" if self._whole else "_") and not is_special_method:
            return False
        if _is_submodule(change):
            return False  # it is hidden and revealed in its own right
        if _is_from_a_library(change.new) and _code_of(change.old) is _code_of(change.new) is not None:
            return False  # mpmath, for one, defines its methods again for each new context
        if self._standard and (change.old is None or key in _VOLATILE_NAMES):
            return False
        if change.old is ABSENT and "__getattr__" in self._namespace and not self._whole:
            return change.holder is not self._namespace  # a lazy module keeps what it has looked up
        return not is_our_patch(change.old, change.new)


def is_our_patch(old: object, new: object) -> bool:
    """Whether the runner itself has wrapped a function, or has taken its wrappers off."""
    while _is_ours(old) and old is not new:
        old = getattr(old, "__wrapped__", ABSENT)
    return old is new or _is_ours(new)


def _is_submodule(change: Change) -> bool:
    """Whether the change adds a module to the package's namespace, or takes one out."""
    values = [value for value in (change.old, change.new) if value is not ABSENT]
    return len(values) == 1 and issubclass(type(values[0]), ModuleType)


def _code_of(value: object) -> object:
    return value.__code__ if type(value) is FunctionType else None


def _is_ours(value: object) -> bool:
    return type(value) is FunctionType and value.__code__.co_filename.startswith(origins.RUNNER)


def _file_of(value: object) -> str:
    """Where a function, property or class was defined."""
    value = value.fget if type(value) is property else value
    if type(value) is FunctionType:
        return value.__code__.co_filename
    return origins.file_of(str(vars(value).get("__module__"))) if issubclass(type(value), type) else ""


def _is_from_a_library(value: object) -> bool:
    return origins.is_library(path := _file_of(value)) and not origins.is_standard(path)


def _can_be_patched(cls: type) -> bool:
    immutable = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
    return not type.__getattribute__(cls, "__flags__") & immutable


def _equal(live: Any, copy: Any) -> bool:
    """Compare without raising. It is quick if nothing changed, as items are compared by identity first."""
    try:
        return bool(live == copy)
    except Exception:  # such as the comparison of two arrays
        return False
