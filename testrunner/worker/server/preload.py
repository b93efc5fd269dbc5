"""Carrying out, in a fork of a server, the runner's request to import more."""

import os
import socket
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import find_spec
from typing import TYPE_CHECKING, NoReturn

from testrunner.protocol import messages, origins
from testrunner.protocol.file_search import file_holds
from testrunner.protocol.imports import lineage, package_of
from testrunner.protocol.requests import Extension, Loaded, Preload, StepStarted
from testrunner.worker.compat import import_hook
from testrunner.worker.server import collection_streams, fork_hazards, gc_calls, import_events, seeds
from testrunner.worker.server.fork_hazards import HazardWatch
from testrunner.worker.server.hidden_modules import HiddenModules, Step
from testrunner.worker.server.import_recorder import ImportRecorder

if TYPE_CHECKING:
    from testrunner.worker.compat.pytest_conftests import Conftests

# After this long the server answers, so that a hazard in a later step costs only the steps since.
CHECKPOINT_SECONDS = 0.7


class Preloaded:
    """All that a server has imported. Each fork goes on with its own copy."""

    def __init__(self) -> None:
        self.modules = HiddenModules()
        self.recorder = ImportRecorder(self.modules)
        self.conftests: Conftests | None = None  # None until pytest has started
        self.prefix: list[Preload] = []  # the project's imports, in order
        self.files: list[tuple[str, import_events.UsedFile]] = []  # (step label, a file that a conftest used)
        self.native_variables: dict[str, str] = {}  # set by native code, unseen by `os.environ`
        self.first_environment = dict(os.environ)
        self.inputs = fork_hazards.KeptInputs()
        self.can_hide = import_hook.install()
        import_hook.observer = self.modules
        fork_hazards.install_audit_hook()
        gc_calls.watch(self.modules)

    def change_variables(self, changes: Mapping[str, str | None]) -> None:
        """A kept server takes on those of a later command. The runner has checked that no import has read them."""
        for name, value in changes.items():
            import_events.set_variable(name, value)
        self.first_environment = {
            k: v for k, v in {**self.first_environment, **changes}.items() if v is not None
        }
        self.modules.excused.update(changes)


class Extending:
    """Carries out one `Extension`. If a step proves unsafe, it tells the runner and ends the process."""

    def __init__(self, request: Extension, preloaded: Preloaded, channel: socket.socket) -> None:
        self._request = request
        self._preloaded = preloaded
        self._modules = preloaded.modules
        self._channel = channel
        self._done = 0
        self._before, self._variables = set(sys.modules), dict(os.environ)
        self._modules.on_stale = lambda label, reason: self._end(
            Loaded(self._done, hazard=reason, stale=label)
        )
        argv_varies = preloaded.conftests is None and request.kind not in ("pytest", "plugins")
        self.watch = HazardWatch(self._refuse, preloaded.recorder, request.varying, argv_varies=argv_varies)
        if request.is_kept:
            preloaded.change_variables(request.changes)
            self.watch.kept = preloaded.inputs
        self.watch.pytest_is_late = request.kind == "project"
        preloaded.recorder.refuse = self.watch.flag

    def run(self) -> Loaded:
        request, conftests = self._request, self._preloaded.conftests
        if request.kind == "conftest" and conftests:
            self.announce()
            with self.watch, self._refusing_errors():
                conftests.load([request.steps[0]])
            return self.conclude_conftests()
        if request.steps and not self._preloaded.can_hide:
            self._refuse("cannot be hidden from other jobs on this version of Python")
        self._modules.is_rehearsal = True
        setting = collection_streams.as_in_collection(conftests.config) if conftests else nullcontext()
        self._preloaded.recorder.is_captured = conftests is not None
        with setting, _assuming(request.assume), warnings.catch_warnings(action="ignore"):
            loaded = self._import_project() if request.kind == "project" else self._import_libraries()
        self._modules.is_rehearsal = False
        return loaded

    def announce(self) -> None:
        messages.send(self._channel, StepStarted(self._done, os.getpid()))

    def conclude_conftests(self) -> Loaded:
        """Build the reply after conftests have loaded. Their imports stay visible to every job."""
        if hazard := self.watch.lasting_hazard():
            self._refuse(hazard)
        self._modules.keep_revealed()
        self._modules.configured = (
            self._preloaded.conftests.plugin_packages() if self._preloaded.conftests else set()
        )
        self._modules.disturbed = bool(self._modules.records)
        label = self._preload().label
        self._preloaded.files += [(label, import_events.UsedFile.now(*file)) for file in self.watch.files]
        self._done = 1
        return self._answer(self.watch.reads)

    def conclude_plugins(self) -> Loaded:
        """Build the reply when pytest has come to the conftests. It must not have imported any of the project."""
        self.watch.__exit__()
        if self.watch.lasting_hazard() or self._unwanted():
            self._refuse("")
        self._modules.keep_revealed()
        return Loaded(1)

    def _preload(self) -> Preload:
        return Preload(self._request.kind, self._request.steps[self._done], self._request.home)

    def _import_libraries(self) -> Loaded:
        start, modules = time.monotonic(), self._modules
        with self.watch:
            for step in self._request.steps:
                if not _is_imported(step, modules):
                    if self._done and step in self._request.doubtful:
                        break
                    seeded = seeds.seeded(modules.find)
                    self._record(Step(self._preload().label))
                    if seeds.seeded(modules.find) != seeded:
                        self._refuse("seeds a generator of numpy or torch")
                    if self._request.kind == "libraries" and (unwanted := self._unwanted()):
                        self._refuse("", unwanted)
                    modules.hide()
                    if self._preloaded.prefix and package_of(step) not in sys.stdlib_module_names:
                        self._try_project_again()
                self._done += 1
                if time.monotonic() - start > CHECKPOINT_SECONDS:
                    break
        return Loaded(self._done, reads=self.watch.reads if self._request.kind == "spawned" else {})

    def _try_project_again(self) -> None:
        """Refuse a library after which no job could use the project's preloaded imports."""
        modules, on_stale = self._modules, self._modules.on_stale
        modules.on_stale = lambda _, reason: self._refuse(f"outdates the project's imports: {reason}")
        modules.first_imports = {step.dotted_name for step in self._preloaded.prefix}
        import_prefix(self._preloaded)
        modules.hide()
        modules.on_stale, modules.first_imports = on_stale, ()

    def _import_project(self) -> Loaded:
        """Import the request's step on top of the earlier ones. Without a step, only answer its questions."""
        preloaded = self._preloaded
        import_prefix(preloaded)
        if self._request.steps:
            with self.watch:
                self._go_home(self._request.home)
                self._record(step := Step(self._preload().label))
            self._modules.project_steps.append(step)
            preloaded.prefix.append(self._preload())
            self._done = 1
        loaded = self._answer({})
        self._modules.hide()
        return loaded

    def _record(self, step: Step) -> None:
        self.announce()
        self._before, self._variables = set(sys.modules), dict(os.environ)
        streams = (sys.stdin, sys.stdout, sys.stderr)
        stray_errors = self.watch.for_stray_errors(in_garbage=self._request.kind == "project")
        with stray_errors, self._refusing_errors(), self._preloaded.recorder.recording(step):
            _import(self._preload().name)
        if hazard := self.watch.lasting_hazard():
            self._refuse(hazard)
        if streams != (sys.stdin, sys.stdout, sys.stderr) or os.getcwd() != step.cwd:
            self._refuse("changes the standard streams or the current folder")

    @contextmanager
    def _refusing_errors(self) -> Iterator[None]:
        """Refuse a step that raises. A missing module is not reported here, since its job will report it."""
        try:
            yield
        except BaseException as error:
            name = self._preload().name.partition(":")[0]
            absent = isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")
            if absent and self._request.kind == "libraries" and not self._preloaded.recorder.new:
                return
            self._refuse("" if absent else f"raises {type(error).__name__}")

    def _go_home(self, folder: str) -> None:
        if not _put_on_path(folder, self._preloaded):
            self._refuse("")  # pytest finds such modules in its own way

    def _unwanted(self) -> set[str]:
        """Return the new modules that a library step must not load: the project's, and pytest's plugins."""
        new = sys.modules.keys() - self._before
        plugins = _plugin_packages() if self._request.before_pytest else set()
        return {name for name in new if name in plugins or not origins.is_library(origins.file_of(name))}

    def _answer(self, reads: dict[str, str | None]) -> Loaded:
        questions, conftests = self._request.questions, self._preloaded.conftests
        return Loaded(
            self._done,
            reads=reads,
            imported=[step for step in questions if _is_imported(step)],
            libraries=[name for name in set(map(package_of, questions)) if _is_library(name, self._modules)],
            conftests=conftests.folders() if conftests else [],
            early_hook=conftests.early_hook() if conftests else "",
        )

    def _refuse(self, hazard: str, culprits: set[str] | None = None) -> NoReturn:
        """Tell the runner that the step is unsafe, and exit. An empty `hazard` is not shown to the user."""
        self.watch.__exit__()
        step = self._preload()
        name = step.name.partition(":")[0]
        # A kept server is made at leisure, so it also tries the other modules of the package.
        tainted = culprits or {name if self._request.is_kept else package_of(name)}
        if self._request.before_pytest:  # otherwise each module of each plugin would be tried, and refused
            tainted = tainted | _plugin_packages()
        earlier = self._before | (self._modules.records.keys() - set(self._preloaded.recorder.new))
        new = [module for module in reversed(list(sys.modules)) if module not in earlier]
        # Native code that may read a variable of its importer's would only have to be loaded again in each job.
        variables = {variable for variable, _ in os.environ.items() - self._variables.items()}
        natives = (module for module in new if origins.file_of(module).endswith(".so"))
        tainted = tainted | {
            package_of(module)
            for module in natives
            if any(file_holds(origins.file_of(module), variable) for variable in variables)
        }
        instead = [module for module in new if module != name and _is_candidate(module, tainted)]
        self._end(Loaded(self._done, hazard=f"{step.subject} {hazard}", instead=instead, expected=not hazard))

    def _end(self, loaded: Loaded) -> NoReturn:
        messages.send(self._channel, loaded)
        os._exit(0)


def import_prefix(preloaded: Preloaded) -> None:
    """Make the project's preloaded imports, as a job's module does first."""
    for step in preloaded.prefix:
        _put_on_path(step.home, preloaded)
        _import(step.name)


def _put_on_path(folder: str, preloaded: Preloaded) -> bool:
    """Have the folder on `sys.path` as it will be when the job imports its module. False if it will not be."""
    mode = preloaded.conftests.import_mode if preloaded.conftests else "prepend"
    if folder and mode not in ("prepend", "append"):
        return False
    if folder and folder not in (sys.path[:1] if mode == "prepend" else sys.path):
        preloaded.modules.undo.append(lambda path=list(sys.path): sys.path.__setitem__(slice(None), path))  # type: ignore[misc]
        sys.path.insert(0 if mode == "prepend" else len(sys.path), folder)
    return True


def _import(step: str) -> None:
    module, _, name = step.partition(":")
    __import__(module, fromlist=[name] if name else ())


def _is_imported(step: str, hidden: HiddenModules | None = None) -> bool:
    """Whether the step would run no code."""
    name, _, attribute = step.partition(":")
    find = hidden.find if hidden else sys.modules.get
    if (module := find(name)) is None:
        return False
    namespace = origins.namespace_of(module)
    wanted = namespace.get("__all__", ()) if attribute == "*" else [attribute] if attribute else ()
    return all(each in namespace or find(f"{name}.{each}") for each in wanted)


def _is_library(package: str, modules: HiddenModules) -> bool:
    """Whether it is installed outside the project. A namespace package is where its first folder is."""
    with suppress(ImportError, ValueError, AttributeError):
        module = modules.find(package)
        spec = origins.namespace_of(module).get("__spec__") if module else PathFinder.find_spec(package)
        if spec := spec or find_spec(package):
            places = [spec.origin] if spec.origin else spec.submodule_search_locations or ()
            return all(place in ("built-in", "frozen") or origins.is_library(place) for place in places)
    return False


@contextmanager
def _assuming(variables: dict[str, str]) -> Iterator[None]:
    earlier = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    yield
    for name, value in earlier.items():
        import_events.set_variable(name, value)


@cache
def _plugin_packages() -> set[str]:
    from importlib.metadata import entry_points

    files = (
        path for entry in entry_points(group="pytest11") if entry.dist for path in entry.dist.files or ()
    )
    return {path.parts[0].removesuffix(".py") for path in files} - {"testrunner"}


def _is_candidate(name: str, tainted: set[str]) -> bool:
    """Whether a library that a refused step imported is worth trying alone."""
    above = set(lineage(name))
    path = origins.file_of(name)
    installed = origins.is_library(path) and not origins.is_standard(path)
    return installed and above <= sys.modules.keys() and not above & tainted
