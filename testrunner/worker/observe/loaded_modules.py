"""What the tracer learns from `sys.modules`. A server looks at each module once, so that its forks need not."""

import sys
from abc import ABCMeta
from collections.abc import Callable, Container, Iterable
from io import FileIO
from os.path import dirname, relpath, sep
from sys import _getframe
from types import FrameType, ModuleType
from typing import Any

from testrunner.protocol.observations import READ, Observations
from testrunner.worker.observe.file_owners import FileOwners


class LoadedModules:
    def __init__(
        self,
        owners: FileOwners,
        seen: Observations,
        loaded: Container[str],
        on_use: Callable[[FrameType, str], None],
    ) -> None:
        """`loaded` are the project's files that were seen to run. `on_use` hears of a watched module's use."""
        self._owners, self._seen, self._loaded = owners, seen, loaded
        self._counted: set[str] = set()
        self._unwatched: list[tuple[ModuleType, str]] = []
        self._bases: set[str] = set()  # the packages that the plain classes derive from
        self._unread: dict[str, list[str]] = {}  # library -> its files not yet searched for `__subclasses__`
        self._editable: set[str] = set()  # the folders of the packages that are working copies
        self._watched: dict[int, str] = {}

        def get(module: ModuleType, name: str) -> object:
            # Ignore other dunder attributes, which a loop over `sys.modules` may read.
            if name == "__spec__" or not name.startswith("__"):
                object.__setattr__(module, "__class__", ModuleType)
                if path := self._watched.pop(id(module), None):
                    self._unwatched.append((module, path))
                    on_use(_getframe(1), path)
            return ModuleType if name == "__class__" else ModuleType.__getattribute__(module, name)

        self._spy = type("module", (ModuleType,), {"__getattribute__": get, "__slots__": ()})

    def update(self, read_outside: Iterable[str]) -> None:
        """`read_outside` are the files that were read beyond the repository. Those of editable packages count."""
        for name in sys.modules.keys() - self._counted:
            self._counted.add(name)
            module = sys.modules.get(name)
            # `vars` or `getattr` could make a lazy module load.
            namespace = object.__getattribute__(module, "__dict__") if _is_module(module) else {}
            if module is not None and type(filename := namespace.get("__file__")) is str:
                self._count(name, module, namespace, filename)
        for path in read_outside if self._editable else ():
            if path.startswith(tuple(self._editable)) and not path.endswith(".pyc"):
                self._note_outside(path)
        for package in self._bases:
            if any(map(_mentions_subclasses, self._unread.pop(package, ()))):
                self._seen.seekers.add(package)

    def watch(self) -> None:
        """Report the next use of each module. A repeated import has no audit event, but reads `__spec__`."""
        modules, self._unwatched = self._unwatched, []
        for module, path in modules:
            if type(module) is ModuleType:
                self._watched[id(module)] = path
                module.__class__ = self._spy
            elif type(module) is not self._spy:
                self._seen.used.add(path)

    def _count(self, name: str, module: ModuleType, namespace: dict[str, Any], filename: str) -> None:
        if not (path := self._owners.source(filename)[1]):
            self._seen.foreign.add(package := name.partition(".")[0])
            self._unread.setdefault(package, []).append(filename)
            self._seen.library_files.add((package, filename))
            if self._owners.is_editable(filename):
                self._note_outside(filename)
                self._editable.update([dirname(filename) + sep] if "__path__" in namespace else ())
        elif path not in self._loaded:
            self._seen.unrun.add(path)
        else:
            self._unwatched.append((module, path))
            if (link := self._owners.inside(filename)) and link != path:
                self._seen.accesses.add((READ, link, (path,)))
            for key, value in [*namespace.items()]:
                if _is_plain(value, name, key):
                    self._bases |= (libraries := _packages(value.__mro__))
                    self._seen.plain.add((path, key, tuple(libraries)))
                    for base in value.__mro__:
                        self._seen.inherited.update(
                            vars(base) if str(base.__module__).startswith("torch.") else ()
                        )

    def _note_outside(self, path: str) -> None:
        self._seen.accesses.add((READ, relpath(path, self._owners.top).replace(sep, "/"), ()))


def _packages(classes: Iterable[type]) -> set[str]:
    """Return the classes' packages, except the standard library and torch, which do not track subclasses."""
    return {str(each.__module__).partition(".")[0] for each in classes} - sys.stdlib_module_names - {"torch"}


def _mentions_subclasses(filename: str) -> bool:
    try:
        with FileIO(filename) as stream:
            return b"__subclasses__" in stream.readall()
    except OSError:
        return True


def _is_module(value: object) -> bool:
    return issubclass(type(value), ModuleType)


def _is_plain(value: Any, module: str, name: str) -> bool:
    """Whether `value` is the class `module.name`, with no custom metaclass or library `__init_subclass__`."""
    if type(value) is not type and type(value) is not ABCMeta:
        return False
    hooked = (base for base in value.__mro__ if "__init_subclass__" in vars(base))
    return (vars(value).get("__module__"), value.__qualname__) == (module, name) and not _packages(hooked)
