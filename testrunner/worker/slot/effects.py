"""What setting up a fixture reads and changes in its process, besides making its value.

A slot undoes these changes, and a job repeats them when it first requests the fixture. So the job imports its module,
and runs the cases that do not need the fixture, as it would alone.
"""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from testrunner.worker.observe.instruments import INSTRUMENT_VARIABLES
from testrunner.worker.server import seeds
from testrunner.worker.server.import_events import set_variable
from testrunner.worker.server.preload import Preloaded
from testrunner.worker.server.process_settings import FILTERS, SEED, SETTINGS, ChangedSetting, Setting
from testrunner.worker.slot.fixture_imports import FixtureImports, Imported
from testrunner.worker.slot.watched_objects import ChangedEntry, WatchedObjects

_FOLDER = Setting(
    "the current folder", "os", lambda m: m.getcwd(), lambda m, path: m.chdir(path), is_read=True
)


def _levels(logging: Any) -> dict[str, int]:
    loggers = logging.root.manager.loggerDict.items()
    return {name: each.level for name, each in loggers if getattr(each, "level", 0)}


def _put_levels(logging: Any, levels: dict[str, int]) -> None:
    for name in _levels(logging) | levels:
        logging.getLogger(name).setLevel(levels.get(name, logging.NOTSET))


def _of_torch(getter: str, setter: str) -> Setting:
    return Setting("", "torch", lambda m: getattr(m, getter)(), lambda m, value: getattr(m, setter)(value))


_SETTINGS = (
    Setting("", "logging", _levels, _put_levels),
    Setting("", "logging", lambda m: m.root.level, lambda m, level: m.root.setLevel(level)),
    Setting(
        "the decimal precision",
        "decimal",
        lambda m: m.getcontext().prec,
        lambda m, digits: setattr(m.getcontext(), "prec", digits),
        is_read=True,
    ),
    _of_torch("is_grad_enabled", "set_grad_enabled"),
    _of_torch("are_deterministic_algorithms_enabled", "use_deterministic_algorithms"),
    _FOLDER,
    *(setting for setting in SETTINGS if setting not in (FILTERS, SEED)),
)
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
        self.changes: list[_Change | Imported] = []
        self.variables: dict[str, str | None] = {}  # those that it read, with their values
        self.settings: list[tuple[Setting, object]] = []  # those that it may have read
        self.seeds: dict[str, Any] = {}
        self.warnings: list[warnings.WarningMessage] = []
        self.outcome = WatchedObjects()  # all that it can reach, as it left it

    def repeat(self) -> str:
        """Apply the changes. Returns why the set-up would not have done here what it did in the slot, or ""."""
        for name, value in self.variables.items():
            if os.environ.get(name) != value:
                return f"reads {name}, which has another value here"
        for setting, earlier in self.settings:
            if setting.value() not in (earlier, None):
                return f"may depend on {setting.name}, which has changed"
        is_alike = True
        for change in self.changes:
            is_alike &= not isinstance(change, ChangedEntry) or change.is_fitting
            change.apply()
        return "" if is_alike and not self.outcome.differs() else "uses objects that the module has changed"

    def apply(self) -> None:
        for change in self.changes:
            change.apply()

    def undo(self, *, imports: bool) -> None:
        for change in reversed(self.changes):
            if not isinstance(change, Imported):
                change.reversed().apply()
            elif imports:
                change.hide()


class EffectRecorder:
    """Records one set-up."""

    def __init__(self, roots: list[object], preloaded: Preloaded) -> None:
        """`roots` are the fixture's function and arguments."""
        self.effects = Effects()
        self._roots, self._find = roots, preloaded.modules.find
        self._objects = WatchedObjects(roots)
        self._imports = FixtureImports(preloaded, self._collect, self._imported)
        self._is_listening = False
        self._start()
        self.effects.settings = [
            pair
            for pair in zip(_SETTINGS, self._settings, strict=True)
            if pair[0].is_read and pair[1] is not None
        ]

    def _start(self) -> None:
        self._objects.take()
        self._is_listening = True
        self._variables = _variables()
        self._settings = [setting.value() for setting in _SETTINGS]
        self._seeds = seeds.seeded_states(self._find)

    def _collect(self) -> None:
        self._is_listening = False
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

    def _imported(self, imported: Imported | None) -> None:
        self.effects.changes += [imported] if imported else []
        self._objects.add(self._roots)
        self._start()

    @contextmanager
    def recording(self) -> Iterator[None]:
        with (
            self._imports.listening(),
            _watching_variables(self._read, self._written),
            warnings.catch_warnings(record=True) as self.effects.warnings,
        ):
            try:
                yield
            finally:
                self._collect()
        self.effects.outcome = self._objects

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For another fixture, which this one requests as it runs."""
        self._collect()
        try:
            with self._imports.listening(is_on=False):
                yield
        finally:
            self._start()

    def _read(self, name: str, value: str | None) -> None:
        is_own = any(
            isinstance(each, _ChangedVariable) and each.name == name for each in self.effects.changes
        )
        if self._is_listening and name not in _VOLATILE and not is_own:
            self.effects.variables.setdefault(name, value)

    def _written(self, name: str, value: str) -> None:
        """A job may have another value, so this counts even if it changes nothing in the slot."""
        if self._is_listening and name not in _VOLATILE:
            self.effects.changes.append(_ChangedVariable(name, self._variables.get(name), value))
            self._variables[name] = value


def _variables() -> dict[str, str]:
    """A copy that no watch takes for a read."""
    return {os.fsdecode(name): os.fsdecode(value) for name, value in os.environb.items()}


@contextmanager
def _watching_variables(
    on_read: Callable[[str, str | None], None], on_write: Callable[[str, str], None]
) -> Iterator[None]:
    plain: Any = type(os.environ)

    def read(environ: object, name: str) -> Any:
        value = None
        try:
            return (value := plain.__getitem__(environ, name))
        finally:
            if isinstance(name, str):  # os.get_exec_path tries b"PATH" too
                on_read(name, value)

    def write(environ: object, name: str, value: str) -> None:
        plain.__setitem__(environ, name, value)
        on_write(name, value)

    os.environ.__class__ = type(plain.__name__, (plain,), {"__getitem__": read, "__setitem__": write})
    try:
        yield
    finally:
        os.environ.__class__ = plain
