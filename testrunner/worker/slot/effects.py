"""What setting up a fixture reads and changes in its process, besides making its value.

A slot undoes these changes, and a job repeats them when it first requests the fixture. So the job imports its module,
and runs the cases that do not need the fixture, as it would alone.
"""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from testrunner.protocol import origins
from testrunner.worker.compat import import_hook
from testrunner.worker.observe.instruments import INSTRUMENT_VARIABLES
from testrunner.worker.server import seeds
from testrunner.worker.server.import_events import set_variable
from testrunner.worker.server.module_snapshots import ABSENT
from testrunner.worker.server.process_settings import FILTERS, SEED, SETTINGS, ChangedSetting, Setting
from testrunner.worker.slot.watched_objects import Edit, WatchedObjects

_FOLDER = Setting("the current folder", "os", lambda m: m.getcwd(), lambda m, path: m.chdir(path))
_SETTINGS = (_FOLDER, *(setting for setting in SETTINGS if setting not in (FILTERS, SEED)))
_VOLATILE = {"PYTEST_CURRENT_TEST", *INSTRUMENT_VARIABLES}


class _Change(Protocol):
    def apply(self) -> None: ...

    def reversed(self) -> "_Change": ...


class _ChangedVariable(NamedTuple):
    name: str
    old: str | None
    new: str | None

    def apply(self) -> None:
        set_variable(self.name, self.new)

    def reversed(self) -> "_ChangedVariable":
        return _ChangedVariable(self.name, self.new, self.old)


class Effects:
    def __init__(self) -> None:
        self.changes: list[_Change] = []
        self.variables: dict[str, str | None] = {}  # those that it read, with their values
        self.modules: list[str] = []  # the hidden ones: a job must not have imported them itself
        self.seeds: dict[str, Any] = {}
        self.warnings: list[warnings.WarningMessage] = []
        self.inputs = WatchedObjects()

    def difference(self) -> str:
        """Why the set-up would not do now what it did in the slot, or ""."""
        for name, value in self.variables.items():
            if os.environ.get(name) != value:
                return f"reads {name}, which has another value here"
        if imported := next((name for name in self.modules if name in sys.modules), ""):
            return f"sets a variable that {imported} reads, and the module imports that earlier"
        return "uses objects that the module has changed" if self.inputs.changed_input() else ""

    def apply(self) -> None:
        for change in self.changes:
            change.apply()

    def undo(self) -> None:
        for change in reversed(self.changes):
            change.reversed().apply()

    def hide_modules(self, names: Iterable[str]) -> None:
        for name in names:
            package, _, child = name.rpartition(".")
            self.changes.append(Edit(sys.modules, name, ABSENT, module := sys.modules[name]))
            if (parent := origins.namespace_of(sys.modules.get(package))).get(child) is module:
                self.changes.append(Edit(parent, child, ABSENT, module))


class EffectRecorder:
    """Records one set-up. What an import changes is left in place, as the module stays imported."""

    def __init__(self, roots: list[object], find: seeds.Find, usual_variables: dict[str, str]) -> None:
        """`roots` are the fixture's function and arguments. `usual_variables` are those that jobs start with."""
        self.effects = Effects()
        self.counts_imports = False  # what imports change is recorded too
        self._roots, self._find, self._usual = roots, find, usual_variables
        self._objects = WatchedObjects(roots)
        self._observer = import_hook.observer
        self._imports: list[set[str] | None] = []  # for the outermost one, the modules from before it
        self._read_unusual = False
        self._is_paused = False
        self._start()

    def _start(self) -> None:
        self._variables = _variables()
        self._settings = [setting.value() for setting in _SETTINGS]
        self._seeds = seeds.seeded_states(self._find)

    def _collect(self) -> None:
        changes, before, now = self.effects.changes, self._variables, _variables()
        changes += self._objects.take()
        for name in sorted((before.keys() | now.keys()) - _VOLATILE):
            if before.get(name) != now.get(name):
                changes.append(_ChangedVariable(name, before.get(name), now.get(name)))
        for setting, old in zip(_SETTINGS, self._settings, strict=True):
            if old is not None and (new := setting.value()) != old:
                changes.append(ChangedSetting(setting, old, new))
        states = seeds.seeded_states(self._find)
        self.effects.seeds |= {
            name: state for name, state in states.items() if state != self._seeds.get(name)
        }

    @contextmanager
    def recording(self) -> Iterator[None]:
        import_hook.observer = self
        try:
            with _watching_variables(self._read), warnings.catch_warnings(record=True) as warned:
                yield
        finally:
            import_hook.observer = self._observer
        self._collect()
        self.effects.warnings = warned
        self.effects.undo()
        self.effects.inputs = WatchedObjects(self._roots)
        self.effects.apply()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For another fixture, which this one requests as it runs."""
        self._collect()
        import_hook.observer, self._is_paused = self._observer, True
        try:
            yield
        finally:
            import_hook.observer, self._is_paused = self, False
            self._objects.take()
            self._start()

    def _read(self, name: str, value: str | None) -> None:
        if name not in _VOLATILE and not self._is_paused:
            self._read_unusual |= value != self._usual.get(name) and origins.project_is_importing()
            is_own = any(isinstance(c, _ChangedVariable) and c.name == name for c in self.effects.changes)
            if value == self._variables.get(name) and not is_own and not self._imports:
                self.effects.variables.setdefault(name, value)

    def supply(self, name: str) -> None:
        if self._observer and name not in sys.modules:
            self._enter_import()
            try:
                self._observer.supply(name)
            finally:
                if name in sys.modules or sys.exception():
                    self._leave_import()

    def loading(self, name: str) -> None:
        assert self._observer
        self._observer.loading(name)

    def loaded(self, name: str) -> None:
        assert self._observer
        self._leave_import()
        self._observer.loaded(name)

    def _enter_import(self) -> None:
        is_outermost = not (self._imports or self.counts_imports) and _is_for_the_project()
        if is_outermost:
            self._collect()
        self._imports.append(set(sys.modules) if is_outermost else None)

    def _leave_import(self) -> None:
        if not self._imports or (before := self._imports.pop()) is None:
            return
        self._objects.take()
        self._objects.add(self._roots)
        self._start()
        if self._read_unusual:  # a job that imports these as it collects would give them other values
            new = [
                name for name in sys.modules.keys() - before if not origins.is_library(origins.file_of(name))
            ]
            self.effects.modules += new
            self.effects.hide_modules(new)
        self._read_unusual = False


def _is_for_the_project() -> bool:
    """Whether the project's code makes the import, be it through mock or pytest."""
    paths = (frame.f_code.co_filename for frame in origins.stack())
    others = (path for path in paths if not origins.is_standard(path) and not origins.is_pytests(path))
    return not origins.is_library(next(others, "<none>"))


def _variables() -> dict[str, str]:
    """A copy that no watch takes for a read."""
    return {os.fsdecode(name): os.fsdecode(value) for name, value in os.environb.items()}


@contextmanager
def _watching_variables(on_read: Callable[[str, str | None], None]) -> Iterator[None]:
    plain: Any = type(os.environ)

    def read(environ: object, name: str) -> Any:
        value = None
        try:
            return (value := plain.__getitem__(environ, name))
        finally:
            on_read(name, value)

    os.environ.__class__ = type(plain.__name__, (plain,), {"__getitem__": read})
    try:
        yield
    finally:
        os.environ.__class__ = plain
