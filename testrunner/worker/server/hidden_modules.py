"""The preloaded modules, which stay out of `sys.modules` until the job imports them."""

import os
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib.machinery import ModuleSpec
from typing import Any

from testrunner.protocol import origins
from testrunner.worker.compat import import_hook
from testrunner.worker.server import seeds
from testrunner.worker.server.import_events import Differs, Event, MayDiffer, Place, Replay, in_a_case


@dataclass(eq=False)
class Step:
    """One request to preload, and the circumstances in which it was carried out."""

    name: str  # the step's `Preload.label`
    path: list[str] = field(default_factory=lambda: list(sys.path))
    finders: list[Any] = field(default_factory=lambda: list(sys.meta_path))
    cwd: str = field(default_factory=os.getcwd)
    first: list[str] = field(default_factory=list)  # the project's modules that the step itself imported


@dataclass(slots=True, eq=False)
class Record:
    """What importing one module did, in order. A string among the events is a module that it imported."""

    step: Step
    module: Any = None
    is_project: bool = False
    events: list[str | Event] = field(default_factory=list)
    part_of: str = ""  # the module of the same package whose import loaded this one
    brief: list[str | Event] = field(default_factory=list)  # replayed in place of `events` within `part_of`
    parent: Any = None  # set if the parent package lacks this attribute until the module is imported
    loader: tuple[str | None, type] | None = None  # None for a module that another put in `sys.modules`


class StartAgain(KeyboardInterrupt):
    """Unwinds a process that needs a module imported anew. pytest tears its fixtures down, as after Ctrl-C."""


class HiddenModules:
    def __init__(self) -> None:
        self.records: dict[str, Record] = {}
        self.project_steps: list[Step] = []  # in the order in which a job must import them
        self.patched: set[str] = set()  # the modules that some preloaded import has changed
        self.configured: set[str] = set()  # packages of plugins, which may have changed their settings
        self.excused: set[str] = set()
        self.disturbed = False  # code that was not recorded has run, and may have changed anything
        self.first_imports: Collection[str] = ()  # the job's module starts by importing these
        self.own_modules: Collection[str] = ()  # that module, and the empty packages above it
        self.on_stale: Callable[[str, str], None] = lambda step, reason: None
        self.doubt: tuple[str, str] | None = None  # the arguments for `on_stale`, should a case fail
        self.is_frozen = False  # this is a job, and the garbage collector does not see what its server made
        self.is_rehearsal = False
        self.undo: list[Callable[[], None]] = []
        self._hidden: dict[str, Record] = {}
        self._lock = threading.RLock()
        self._packages: set[int] = set()  # those that have a handler for missing attributes

    def find(self, name: str) -> Any:
        """The module, whether it is hidden or not."""
        return self._hidden[name].module if name in self._hidden else sys.modules.get(name)

    def pack(self, names: Collection[str]) -> None:
        """Copy these records so that they lie side by side in memory.

        Reading an object changes its reference count, so a job has to copy each page that holds one of them.
        Scattered among the objects of the import, the records of torch would cost it a thousand pages.
        """
        copy_of = cache(lambda text: "".join([text[:1], text[1:]]))

        def packed(event: Any) -> Any:
            if type(event) is str:
                return copy_of(event)
            return event._make(copy_of(part) if type(part) is str else part for part in event)

        # All stay alive until the end, or each copy would fill the gap that the last original has left.
        originals = {name: self.records.pop(name) for name in dict.fromkeys(names)}
        for name, record in originals.items():
            brief = [packed(event) for event in record.events if not getattr(event, "is_repeat", False)]
            self.records[copy_of(name)] = replace(record, brief=brief, part_of=copy_of(record.part_of))

    def hide(self, *, keep: Collection[str] = ()) -> None:
        """Undo all recorded imports. Those in `keep` have become part of the server for good."""
        while self.undo:
            self.undo.pop()()
        for name in keep:
            del self.records[name]
        for name, record in self.records.items():
            if name not in self._hidden:
                self._hidden[name] = record
                sys.modules.pop(name, None)
                if record.parent is not None:
                    self._detach(name, record)

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Put the hidden modules in `sys.modules` for a moment, so that the tracer can list them."""
        names = self._hidden.keys() - sys.modules.keys()
        sys.modules.update({name: self._hidden[name].module for name in names})
        yield
        for name in names:
            del sys.modules[name]

    def keep_revealed(self) -> None:
        self.undo.clear()
        self.hide(keep=self.records.keys() - self._hidden.keys())

    def keep(self, names: Collection[str]) -> None:
        """Leave these revealed modules in place for good."""
        for name in names:
            self.records.pop(name, None)

    def _detach(self, name: str, record: Record) -> None:
        package, _, child = name.rpartition(".")
        namespace = origins.namespace_of(record.parent)
        if namespace.get(child) is record.module:
            del namespace[child]
        if id(record.parent) not in self._packages and not record.is_project:
            self._packages.add(id(record.parent))
            import_hook.add_missing_attribute_handler(record.parent, partial(self._for_hidden_code, package))

    def _for_hidden_code(self, package: str, child: str) -> bool:
        """Reveal a submodule if a hidden library's callback asks for it. Returns whether it was revealed."""
        name = f"{package}.{child}"
        if name not in self._hidden or sys._getframe(2).f_globals.get("__name__") not in self._hidden:
            return False
        self.supply(name)
        return True

    def supply(self, name: str) -> None:
        if name not in self._hidden or name in sys.modules:
            return
        with self._lock:
            if record := self._hidden.get(name):
                _Import(self, self._hidden, name, record).run()

    def loading(self, name: str) -> None:
        pass

    def loaded(self, name: str) -> None:
        seeds.note_import(name)
        if name in self.own_modules or origins.is_standard(path := origins.file_of(name)):
            return
        self.disturbed = True
        if not origins.is_library(path) and (step := self.pending_step()):
            self.on_stale(step.name, f"{step.first[0]} was preloaded, but {name} is imported before it")

    def pending_step(self) -> Step | None:
        """The first of the project's preloaded imports that the job has yet to make."""
        return next((s for s in self.project_steps if any(name in self._hidden for name in s.first)), None)


class _Import:
    """One import of a hidden module, which reveals the hidden modules that it imported."""

    def __init__(self, modules: HiddenModules, hidden: dict[str, Record], name: str, record: Record) -> None:
        self._modules, self._hidden, self._name, self._record = modules, hidden, name, record
        self._revealed: set[str] = set()
        self._step = record.step
        self._checks_all = modules.disturbed or name not in modules.first_imports
        self._difference: tuple[str, str] | None = None
        self._path_changes = cache(self._find_path_changes)
        self._now = Replay(
            statement := _importer(),
            statement,
            modules.excused,
            self._is_suspect,
            self._is_findable,
            lambda name: name not in hidden and name not in self._revealed,
            modules.undo,
            modules.is_rehearsal,
        )

    def run(self) -> None:
        try:
            self._check_request()
        except Differs as difference:
            self._note(self._name, self._record, difference)
        self._reveal(self._name, self._now.importer)
        for action in self._now.last.values():
            action()
        if self._name not in self._modules.first_imports and not self._now.is_rehearsal:
            self._modules.configured.add(self._name)
        if self._difference:
            self._modules.on_stale(*self._difference)

    def _note(self, name: str, record: Record, difference: object) -> None:
        found = (record.step.name, f"{name} was preloaded, but {difference}")
        if not isinstance(difference, MayDiffer):
            self._difference = self._difference or found
        elif not self._now.is_rehearsal:
            self._modules.doubt = self._modules.doubt or found

    def _check_request(self) -> None:
        name, record, modules = self._name, self._record, self._modules
        if record.is_project and name not in modules.own_modules:
            step = modules.pending_step()
            expected = (
                [n for n in step.first if n in self._hidden and n not in modules.own_modules] if step else []
            )
            if expected and expected[0] != name:
                raise Differs(f"{expected[0]} has not been imported before it")
        if import_hook.is_replaced():
            raise Differs("__import__ has been replaced")
        if not in_a_case() and os.getcwd() != record.step.cwd:
            raise Differs("the current folder has changed")
        parent = name.rpartition(".")[0]
        if parent in modules.records and sys.modules.get(parent) is not modules.records[parent].module:
            raise Differs(f"{parent} has been replaced")
        path = getattr(sys.modules.get(parent), "__path__", None)
        if record.loader and record.loader != loader_of(_find(name, path, sys.meta_path)):
            raise Differs("it would now be loaded from elsewhere, or in another way")

    def _reveal(self, name: str, importer: Place | str) -> None:
        hidden, now = self._hidden, self._now
        record = hidden.pop(name)
        self._revealed.add(name)
        self._step = record.step
        if sys.modules.setdefault(name, record.module) is not record.module:
            self._note(name, record, "another module has taken its name")
        elif "." not in name and name != self._name and record.loader and self._is_findable(name):
            path = _find(name, None, sys.meta_path)
            if record.loader != loader_of(path):
                self._note(name, record, "it would now be loaded from elsewhere")
        alone = "" if record.part_of in self._revealed else name
        for event in record.events if alone else record.brief:
            if type(event) is str:
                if event in hidden:
                    self._reveal(event, name)
                continue
            self._step = record.step
            now.importer, now.alone = importer, alone
            try:
                event.replay(now)  # type: ignore[union-attr]
            except Differs as difference:
                self._note(name, record, difference)
        if record.parent is not None:
            origins.namespace_of(record.parent)[name.rpartition(".")[2]] = record.module
        if record.is_project:
            getattr(record.module, "__spec__", None)  # which tells the tracer that this job imports it

    def _is_suspect(self, name: str) -> bool:
        if name in self._modules.patched:
            return True
        return name not in self._revealed and (self._checks_all or name in self._modules.configured)

    def _is_findable(self, name: str) -> bool:
        names, finders = self._path_changes(self._step)
        return name in names or ("." not in name and _find(name, None, finders) is not None)

    def _find_path_changes(self, step: Step) -> tuple[set[str], list[Any]]:
        """The names in the folders that have been added to `sys.path` or taken from it, and the new finders."""
        names: set[str] = set()
        for folder in set(sys.path).symmetric_difference(step.path):
            with suppress(OSError, TypeError):
                names.update(entry.partition(".")[0] for entry in os.listdir(folder or "."))
        return names, [finder for finder in sys.meta_path if finder not in step.finders]


def loader_of(spec: ModuleSpec | None) -> tuple[str | None, type] | None:
    """A namespace package has no origin, and gets its loader only when it is imported."""
    return (spec.origin, type(spec.loader) if spec.origin else object) if spec else None


def _find(name: str, path: Any, finders: list[Any]) -> ModuleSpec | None:
    for finder in finders:
        try:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, None)):
                return spec  # type: ignore[no-any-return]
        except ImportError:  # this is how tests block an import
            return ModuleSpec(name, None, origin="blocked")
    return None


def _importer() -> Place:
    for frame in origins.stack():
        path = frame.f_code.co_filename
        if "importlib" not in path and not path.startswith(origins.RUNNER):
            return Place(path, frame.f_lineno, frame.f_globals.get("__name__", ""))
    return Place("<unknown>", 0, "")
