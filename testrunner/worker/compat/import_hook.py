"""Hearing of each import before Python looks for the module. This file alone knows importlib's private names.

A finder on `sys.meta_path` cannot do this: it is also asked by code that only wonders whether a module exists.
"""

import builtins
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import ModuleType
from typing import Any, Protocol, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])
_bootstrap: Any = importlib._bootstrap
PLAIN_IMPORT = builtins.__import__


class Observer(Protocol):
    def supply(self, name: str) -> None:
        """The module is wanted, and its parent is imported. Putting it in `sys.modules` spares Python the search."""

    def loading(self, name: str) -> None:
        """Python is about to look for the module and run it."""

    def loaded(self, name: str) -> None:
        """The import that `loading` announced has ended, whether it worked or not."""


observer: Observer | None = None
scopes_profile = False  # a profile function that is set while a module runs applies to that module alone


def _as_part_of_importlib(function: _Function) -> _Function:
    """Give a function importlib's file name, so that tracebacks and a warning's `stacklevel` skip it."""
    function.__code__ = function.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    return function


def _pause_profile() -> Any:
    """Use it sparingly: from Python 3.12, each switch makes all code that runs afterwards be instrumented anew."""
    if profile := scopes_profile and sys.getprofile():
        sys.setprofile(None)
    return profile


def is_replaced() -> bool:
    """Whether a test has put its own `__import__` in place, as some do to make a dependency look absent."""
    return builtins.__import__ is not PLAIN_IMPORT and builtins.__import__.__module__ != __name__


def install() -> bool:
    """Install the hook, and return whether this Python calls it. If not, jobs do their own imports."""
    plain: Callable[..., Any] = getattr(_bootstrap, "_find_and_load", PLAIN_IMPORT)
    heard: list[str] = []

    @_as_part_of_importlib
    def find_and_load(name: str, *args: Any, **keywords: Any) -> Any:
        current = observer
        if current is None:
            heard[:] = [name]
            return plain(name, *args, **keywords)
        parent = name.rpartition(".")[0]
        if parent and parent not in sys.modules and name not in sys.modules:
            find_and_load(parent, *args, **keywords)
        profile = _pause_profile()
        try:
            current.supply(name)
            if name in sys.modules:
                return plain(name, *args, **keywords)
            current.loading(name)
            try:
                return plain(name, *args, **keywords)
            finally:
                _pause_profile()
                current.loaded(name)
        finally:
            if profile:
                sys.setprofile(profile)

    _bootstrap._find_and_load = find_and_load
    with suppress(ImportError):
        __import__("testrunner_no_such_module")
    return bool(heard)


@contextmanager
def watching_statements(
    imported: Callable[[str], None], sought: Callable[[str, bool], None]
) -> Iterator[None]:
    """Call `imported` for each `import` statement, even of a loaded module, which bypasses the hook.

    `sought` hears of each name given to `importlib.util.find_spec`, and whether it was found.
    """
    util: Any = importlib.util
    plain_find = util._find_spec

    def find(name: str, *args: Any) -> Any:
        spec = plain_find(name, *args)
        sought(name, spec is not None)
        return spec

    @_as_part_of_importlib
    def watched(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        module = PLAIN_IMPORT(name, globals, locals, fromlist, level)
        if builtins.__import__ is watched:
            if level:
                name = util.resolve_name(
                    "." * level + name, globals.get("__package__") or globals["__name__"]
                )
            imported(name)
            for item in fromlist or ():
                if f"{name}.{item}" in sys.modules:
                    imported(f"{name}.{item}")
        return module

    builtins.__import__, util._find_spec = watched, find
    try:
        yield
    finally:
        util._find_spec = plain_find
        if builtins.__import__ is watched:
            builtins.__import__ = PLAIN_IMPORT


@contextmanager
def packing_modules() -> Iterator[None]:
    """Make module objects ahead, so that they lie side by side in memory. `HiddenModules.pack` says why."""
    spare: list[ModuleType] = []

    def new_module(name: str) -> ModuleType:
        if not spare:
            spare.extend(ModuleType("") for _ in range(256))
        ModuleType.__init__(module := spare.pop(), name)
        return module

    plain, _bootstrap._new_module = getattr(_bootstrap, "_new_module", None), new_module
    try:
        yield
    finally:
        _bootstrap._new_module = plain


def add_missing_attribute_handler(package: ModuleType, handler: Callable[[str], bool]) -> None:
    """Give `handler` a chance to set an attribute that the package lacks. It returns whether it has."""
    namespace = vars(package)
    own = namespace.get("__getattr__")

    @_as_part_of_importlib
    def missing(name: str) -> Any:
        try:
            if own:
                return own(name)
            raise AttributeError(
                f"module {namespace.get('__name__')!r} has no attribute {name!r}", name=name, obj=package
            )
        except AttributeError:
            if not handler(name):
                raise
        return namespace[name]

    namespace["__getattr__"] = missing
