"""Recording, in a server, what each imported module reads and changes."""

import dis
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from inspect import CO_OPTIMIZED
from types import CodeType
from typing import Any

from testrunner import system
from testrunner.protocol import origins
from testrunner.worker.compat import import_hook
from testrunner.worker.server import import_events, seeds
from testrunner.worker.server.hidden_modules import HiddenModules, Record, Step, loader_of
from testrunner.worker.server.import_events import Event, Place
from testrunner.worker.server.module_snapshots import Change, Snapshot, is_watched
from testrunner.worker.server.process_settings import FILTERS, SEED, SETTINGS, ChangedSetting, ReadSetting

_SHARED = re.compile(r"_?cython_")  # all Cython libraries look for these modules, and the first makes them
_TAKES_IT_WHOLE = {"GET_ITER", "LOAD_FAST_AND_CLEAR", "PRECALL", "CALL"}  # a loop, a comprehension or a call
_STREAMS = {"stdout", "stderr", "StreamHandler"}


@dataclass
class _Visit:
    """The import of a module and all that it loads from its own package. Patches are checked per visit."""

    package: str
    first: str
    modules: set[str] = field(default_factory=set)
    importers: dict[str, list["_Load"]] = field(default_factory=dict)  # outside module -> its importers
    users: dict[str, list[import_events.User]] = field(default_factory=dict)  # the same, as kept in events


@dataclass
class _Load:
    """A module whose import is under way."""

    name: str
    record: Record
    visit: _Visit | None  # None in the standard library, which patches nothing
    filters: Any  # gives the importer its warning filters back
    imported: set[str] = field(default_factory=set)
    code: CodeType | None = None
    user: import_events.User | None = None


class ImportRecorder:
    def __init__(self, modules: HiddenModules) -> None:
        self.new: list[str] = []  # the modules that the latest step loaded, each after those that it imported
        self.refuse: Callable[[str], None] = lambda hazard: None
        self.is_captured = False  # the standard streams are those that a job's imports will find
        self._modules = modules
        self._warning: set[str] = set()  # the modules whose import gives a warning
        self._step: Step | None = None
        self._loads: list[_Load] = []
        self._under_way: list[str] = []  # their names
        self._listening = False
        self._before: dict[str, Any] = {}  # the modules that the latest step must leave in place
        self._known: set[str] = set()
        self._settings: list[Any] = []
        self._snapshots: dict[str, Snapshot] = {}
        self._used: set[Snapshot] = set()  # the snapshots that the latest step used, outdated ones too
        self._compiled: dict[str, _Visit] = {}  # by package: the import that loaded mypyc's code for it
        self._binaries: list[str] = []
        self._environment: import_events.ReadEnvironment | None = None
        self._files: list[tuple[Record, str, bool]] = []

    @contextmanager
    def recording(self, step: Step) -> Iterator[None]:
        """Record the imports in the block. They stay in effect until `HiddenModules.hide` undoes them."""
        self._step, self.new, self._known = step, [], set(sys.modules)
        self._snapshots, self._binaries, self._environment, self._files = {}, [], None, []
        self._used = set()
        binaries, self._before = system.binaries(), dict(sys.modules)
        records = self._modules.records
        project = [
            Snapshot(name, whole=True) for name in records if records[name].is_project and name in sys.modules
        ]
        import_hook.observer = self
        try:
            with import_hook.watching_statements(self._imported, self._sought), import_hook.packing_modules():
                yield
        finally:
            import_hook.observer = self._modules
        self._check_module_table()
        self._binaries += system.binaries() - binaries
        for record, path, listed in self._files:
            record.events.append(import_events.UsedFile.now(path, listed))
        # A job binds the names of `from a import b` before its later imports can assign to them.
        for change in [change for snapshot in project for change in snapshot.changes()] if step.first else ():
            self._patch([self._modules.records[step.first[-1]]], change)
        # Private flags, such as `_is_registered`, are not undone: what they stand for may be native state.
        for snapshot in self._used:
            snapshot.accept_private_changes()
        self._modules.pack(self.new)

    def _check_module_table(self) -> None:
        """Refuse a step that replaced an earlier module in `sys.modules`, and update the new records."""
        for name, module in self._before.items():
            if sys.modules.get(name) is not module:
                self.refuse(f"replaces the module {name}")
        for name in list(self.new):
            if name not in sys.modules:
                self.new.remove(name)
                del self._modules.records[name]
            elif (record := self._modules.records[name]).module is not sys.modules[name]:
                record.module, record.loader = sys.modules[name], None

    def note(self, event: Event) -> bool:
        """Add the event to the record of the module being imported. Returns False if there is none."""
        if self._listening:
            self._loads[-1].record.events.append(event)
        return self._listening

    def set_variable(self, name: str, old: str | None, new: str | None) -> None:
        self._environment = None
        if self.note(import_events.SetVariable(name, new)):
            self._modules.undo.append(lambda: import_events.set_variable(name, old))
            if self._step and origins.is_library(next(origins.importing()).f_code.co_filename):
                self._modules.excused.add(name)

    def set_log_level(self, logger: Any, level: Any) -> None:
        number = sys.modules["logging"].getLevelNamesMapping().get(level, level)
        if isinstance(number, int) and self.note(import_events.SetLogLevel(logger, number)):
            self._modules.undo.append(partial(logger.setLevel, logger.level))

    def used_file(self, path: str, listed: bool) -> None:
        if self._listening:
            self._files.append((self._loads[-1].record, path, listed))

    def loaded_native_code(self) -> None:
        with self._not_recording():
            self._environment = self._environment or import_events.ReadEnvironment(
                dict(os.environ), self._binaries
            )
        self.note(self._environment)

    def executing(self, code: CodeType) -> None:
        if self._listening and (load := self._loads[-1]).visit and load.code is None:
            bodies = [
                each for each in code.co_consts if type(each) is CodeType and not each.co_flags & CO_OPTIMIZED
            ]
            load.code = code
            load.user = import_events.User(load.name, (code, *bodies), [])
            for target in {"builtins", *load.imported} & load.visit.users.keys():
                load.visit.users[target].append(load.user)
            if self.is_captured and any(not _STREAMS.isdisjoint(each.co_names) for each in load.user.codes):
                self.note(import_events.UsedStreams(sys.stdout, sys.stderr))
            for name in _sought_modules(code):
                if name:
                    self.note(import_events.SoughtModule(name, name in sys.modules))
                elif not origins.is_library(code.co_filename):
                    self.refuse("goes through all modules or warning filters, which differ between jobs")

    @contextmanager
    def _not_recording(self) -> Iterator[None]:
        listening, self._listening = self._listening, False
        try:
            yield
        finally:
            self._listening = listening

    def supply(self, name: str) -> None:
        self._catch_up()
        if name not in sys.modules:
            with self._not_recording():
                self._modules.supply(name)
            if name in sys.modules:
                self._known, self._settings = set(sys.modules), [setting.value() for setting in SETTINGS]
        if name in sys.modules:
            self._imported(name)

    def loading(self, name: str) -> None:
        assert self._step
        package = name.partition(".")[0]
        visit = next((load.visit for load in reversed(self._loads) if load.visit), None)
        if package in sys.stdlib_module_names:
            visit = None
        elif visit is None or visit.package != package:
            visit = _Visit(package, name)
        load = _Load(
            name, Record(self._step, part_of=visit.first if visit else name), visit, warnings.catch_warnings()
        )
        # Which warnings are errors depends on the job, so all are recorded, whatever the importer ignores.
        load.filters.__enter__()
        warnings.resetwarnings()
        warnings.filterwarnings("always", ".*")  # unlike any that the module will add
        warnings.showwarning = self._warned
        self._loads.append(load)
        self._under_way.append(name)
        self._known.add(name)
        self._listening, self._settings = True, [setting.value() for setting in SETTINGS]
        if visit and not visit.modules:
            self._imported("builtins")
            for setting, value in zip(SETTINGS, self._settings, strict=True):
                if setting.is_read and value is not None:
                    self.note(ReadSetting(setting, value))
        if visit:
            visit.modules.add(name)
        self._imported(name.rpartition(".")[0])

    def loaded(self, name: str) -> None:
        load = self._loads[-1]
        assert self._step
        if name not in sys.modules:
            self._known.discard(name)
        self._catch_up()
        record, path = load.record, origins.file_of(name)
        if load.visit and path.endswith(".so"):
            self.loaded_native_code()
        if load.visit and not any(outer.visit is load.visit for outer in self._loads[:-1]):
            for target in load.visit.importers:
                self._look_for_patches(target)
        self._under_way.pop()
        self._loads.pop().filters.__exit__(None, None, None)
        self._listening, self._settings = bool(self._loads), [setting.value() for setting in SETTINGS]
        if name in sys.modules:
            self._keep(name, record)
            record.loader = loader_of(origins.namespace_of(record.module).get("__spec__"))
            if getattr(origins.namespace_of(record.module).get("__spec__"), "name", name) != name:
                record.loader = None  # it has put another module in its place
            seeds.note_import(name)
            self._imported(name)
            if not self._loads and record.is_project:
                self._step.first.append(name)
        elif self._loads:  # what it did before it failed stays done
            self._loads[-1].record.events += [
                import_events.SoughtModule(name, False, load.code is None),
                *record.events,
            ]

    def _keep(self, name: str, record: Record) -> None:
        record.module = sys.modules[name]
        self._check_compiled(name)
        if (first := self._modules.records.get(name)) and first.step is not self._step:
            self._before.setdefault(name, first.module)
        if first or name in self._before:  # a second copy, which counts as a part of its importer
            if self._loads:
                self._loads[-1].record.events += record.events
            return
        record.is_project = not origins.is_library(origins.file_of(name))
        self._modules.records[name] = record
        self.new.append(name)
        parent, _, child = name.rpartition(".")
        under_way = parent in self._under_way  # then the two are revealed together
        if not under_way and origins.namespace_of(sys.modules.get(parent)).get(child) is record.module:
            record.parent = sys.modules[parent]

    def _check_compiled(self, name: str) -> None:
        """mypyc's code imports its own package's modules unheard. So they can be hidden only all together."""
        first = self._compiled.get(name.partition(".")[0])
        if first and name != first.first and not any(load.visit is first for load in self._loads):
            self.refuse("is a further part of a library that mypyc has compiled")

    def _catch_up(self) -> None:
        """Note what the running module has done to `sys.modules` and to the settings since it last imported."""
        if not self._listening or not self._step:
            return
        if len(sys.modules) != len(self._known):
            self._known.update(self._under_way)  # a native module may put itself there only as it ends
            for name in [name for name in sys.modules if name not in self._known and not _SHARED.match(name)]:
                self._keep(name, record := Record(self._step))
                record.parent = None
                self._loads[-1].record.events.append(name)
            self._known = set(sys.modules)
        settings = [setting.value() for setting in SETTINGS]
        if settings != self._settings:
            for setting, old, new in zip(SETTINGS, self._settings, settings, strict=True):
                if old != new and None not in (old, new):
                    if setting is SEED and old:  # it may have drawn from the seed of an earlier import
                        self.note(ReadSetting(setting, old))
                    self.note(ChangedSetting(setting, old, new))
                    if setting is not FILTERS:  # those end with the module's import
                        self._modules.undo.append(lambda s=setting, old=old: s.assign(old))  # type: ignore[misc]
            self._settings = settings

    def _imported(self, name: str) -> None:
        if not self._listening or name in (load := self._loads[-1]).imported or name not in sys.modules:
            return
        load.imported.add(name)
        if name.endswith("__mypyc") and load.visit:
            self._compiled.setdefault(load.visit.package, load.visit)
        if "." in name:
            self._imported(name.rpartition(".")[0])
        is_recorded = name in self._modules.records
        under_way = not is_recorded and name in self._under_way
        if under_way and not f"{load.name}.".startswith(f"{name}."):
            load.record.events.append(import_events.ClosedCycle(name))
        if under_way or is_recorded:
            load.record.events.append(name)
        if name in self._warning:
            self._warning.add(load.name)
            if warnings.showwarning != self._warned:
                self.refuse(f"collects the warnings of {name}, which a job may have imported before")
        visit = load.visit
        if not visit or under_way or name in visit.modules or not is_watched(name):
            return
        if not (is_repeat := name in visit.importers):
            self._look_for_patches(name)
            visit.importers[name], visit.users[name] = [], []
        self._used.add(self._snapshots[name])
        self.note(import_events.UsedModule(name, self._snapshots[name], visit.users[name], is_repeat))
        visit.importers[name].append(load)
        visit.users[name] += [load.user] if load.user else []

    def _sought(self, name: str, found: bool) -> None:
        self.note(import_events.SoughtModule(name, None if found else False, searched=True))

    def _look_for_patches(self, name: str) -> None:
        """Record the changes to this module as patches by the innermost visit that imported it."""
        snapshot = self._snapshots.get(name)
        changes = list(snapshot.changes()) if snapshot else []
        visits = [load.visit for load in reversed(self._loads) if load.visit and name in load.visit.importers]
        for change in changes if visits else ():
            suspects = visits[0].importers[name]
            culprits = [
                load for load in suspects if load.code and import_events.mentions(load.code, change.key)
            ]
            self._patch([load.record for load in culprits or suspects], change)
            for user in filter(None, (load.user for load in culprits or suspects)):
                user.patches.append(change)
        private = snapshot and snapshot.private_change()
        if visits and (changes or private):
            self._modules.patched.add(name)
        if (changes or private or not snapshot) and name in sys.modules:
            self._snapshots[name] = Snapshot(name)

    def _patch(self, records: list[Record], change: Change) -> None:
        self._modules.undo.append(change.undo)
        for record in records:
            record.events.append(import_events.Patched(change))

    def _warned(
        self, message: Warning | str, category: type[Warning], filename: str, lineno: int, *_: Any, **__: Any
    ) -> None:
        """Record a warning. If its `stacklevel` points at the importer, each job fills in its own place."""
        if not self._listening:
            return
        self._catch_up()
        # Only the compiler gives a SyntaxWarning, so cached bytecode would hide it from the job.
        if category is SyntaxWarning:
            self._modules.undo.append(partial(setattr, sys, "dont_write_bytecode", sys.dont_write_bytecode))
            sys.dont_write_bytecode = True
        place: Place | None = Place(filename, lineno, filename.removesuffix(".py"))
        imports_passed, codes = 0, [load.code for load in self._loads]
        for frame in origins.stack():
            if frame.f_code.co_filename == filename and frame.f_lineno == lineno:
                blames_importer = imports_passed == 1 or (origins.is_standard(filename) and imports_passed)
                place = (
                    None if blames_importer else Place(filename, lineno, frame.f_globals.get("__name__", ""))
                )
                break
            is_native = frame.f_code.co_name == "find_and_load" and not imports_passed
            imports_passed += is_native or any(frame.f_code is code for code in codes)
        self._warning.add(self._loads[-1].name)
        self.note(import_events.GaveWarning(message, category, place, is_far=imports_passed > 1))


def _sought_modules(code: CodeType) -> Iterator[str]:
    """What a module's top level looks up in `sys.modules`, which cannot be watched as it happens.

    An empty name means that the code iterates over `sys.modules` or `warnings.filters`.
    """
    if {"sys", "modules"} <= (names := set(code.co_names)) or {"warnings", "filters"} <= names:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for place in range(1, len(steps) - 1):
            owner, attribute, following = steps[place - 1 : place + 2]
            if (owner.argval, attribute.argval) in (("sys", "modules"), ("warnings", "filters")):
                nearby = steps[max(0, place - 2) : place + 3]
                yield from (s.argval for s in nearby if s.opname == "LOAD_CONST" and type(s.argval) is str)
                if following.opname in _TAKES_IT_WHOLE or following.argval in ("items", "keys", "values"):
                    yield ""
