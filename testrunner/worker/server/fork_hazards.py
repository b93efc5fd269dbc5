"""Watching imports for whatever a fork cannot give each job a copy of."""

import atexit
import gc
import os
import random
import sys
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from types import CodeType, FrameType
from typing import Any, NoReturn

from testrunner import system
from testrunner.protocol import origins
from testrunner.protocol.requests import SLOT_VARIABLES, WHOLE_ENVIRONMENT
from testrunner.worker.compat import import_hook
from testrunner.worker.server import gc_calls, import_events, seeds
from testrunner.worker.server.import_recorder import ImportRecorder
from testrunner.worker.server.process_settings import SEED, ChangedSetting

_HARMLESS_FILES = ("/dev/null", "/dev/urandom", "/dev/random")
_FORK_AWARE_THREADS = ("jemalloc_bg_thd",)
_CLOCKS = {"time", "time_ns", "monotonic", "monotonic_ns", "perf_counter", "perf_counter_ns", "strftime"}
_DATES = {"now", "utcnow", "today"}
_DRAWS = {"urandom", "getrandom", "generate_time_safe", "random", "getrandbits", "seed"}
_WATCHED_CALLS = {*_CLOCKS, *_DATES, *_DRAWS, "getpid"}
_AUDITED = {"exec", "open", "os.listdir", "os.scandir", "os.mkdir", "tempfile.mkdtemp", "ctypes.dlopen"}
_BUILT_IN_MARKS = {"skip", "skipif", "xfail", "parametrize", "usefixtures", "filterwarnings"}
_GLOBAL_RANDOM = getattr(random.random, "__self__", None)
_active: "HazardWatch | None" = None
listener: Callable[[str, tuple[Any, ...]], None] | None = None  # hears of audit events in a slot


def install_audit_hook() -> None:
    """Call this once in each process, since an audit hook cannot be removed."""

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if _active and event in _AUDITED:
            _active.audited(event, args)
        if event in gc_calls.LISTING_EVENTS:
            gc.unfreeze()
        if listener:
            listener(event, args)

    sys.addaudithook(audit)


@dataclass
class KeptInputs:
    """What a server that outlives its run has consulted, apart from libraries."""

    opened: set[str] = field(default_factory=set)
    looked_for: set[str] = field(default_factory=set)
    variables: set[str] = field(default_factory=set)


class HazardWatch:
    """A context manager that records the variables and files that imports use, and refuses unsafe imports."""

    def __init__(
        self,
        refuse: Callable[[str, set[str]], NoReturn],
        recorder: ImportRecorder,
        varying: Collection[str] = (),
        *,
        argv_varies: bool = False,
    ) -> None:
        """`refuse` gets a phrase such as "reads the clock", and the modules that were being imported."""
        self.reads: dict[str, str | None] = {}
        self.files: set[tuple[str, bool]] = set()  # (path, whether it was listed), for the project's code
        self.pytest_is_late = False  # a job would have configured pytest before these imports
        self.kept: KeptInputs | None = None
        self._refuse = refuse
        self._recorder = recorder
        self._varying = varying
        self._argv_varies = argv_varies
        self._undo = ExitStack()
        self._seeded: set[int] = set()
        self._open = set(system.descriptors().values())
        self._memory = system.shared_memory()

    def __enter__(self) -> "HazardWatch":
        global _active
        _active, import_hook.scopes_profile = self, True
        self._watch_environment()
        self._intercept(random, "seed", self._seeding)
        for name in ("register", "unregister"):
            self._intercept(atexit, name, partial(self._call_at_exit, name))
        self._intercept(os, "register_at_fork", self._call_at_fork)
        if logging := sys.modules.get("logging"):
            self._intercept(logging.Logger, "setLevel", self._recorder.set_log_level)
            self._intercept(logging.Logger, "__init__", self._making_logger)
        if self.kept:
            self._intercept(os, "stat", partial(_note_path, self.kept.looked_for))
        if self._argv_varies:
            self._watch_argv()
        return self

    def __exit__(self, *_: object) -> None:
        global _active
        _active, import_hook.scopes_profile = None, False
        if sys.getprofile() == self._profile:
            sys.setprofile(None)
        self._undo.close()

    def ignore(self, files: Collection[str]) -> None:
        """Do not count these open files as left open by an import."""
        self._open.update(files)

    def flag(self, hazard: str) -> NoReturn:
        """Refuse the import and exit at once, before it can create a file with a random name, for example."""
        self.__exit__()
        if frame := next((f for f in origins.stack() if not origins.is_library(f.f_code.co_filename)), None):
            hazard += f" (at {os.path.relpath(frame.f_code.co_filename)}:{frame.f_lineno})"
        self._refuse(hazard, {frame.f_globals.get("__name__", "") for frame in origins.importing()})

    def audited(self, event: str, args: tuple[Any, ...]) -> None:
        target = args[0]
        if self.kept and event == "open":
            _note_path(self.kept.opened, target)
        if event == "exec":
            if type(target) is CodeType and target.co_filename.endswith(".py"):
                self._recorder.executing(target)
                sys.setprofile(None if origins.is_library(target.co_filename) else self._profile)
        elif event == "tempfile.mkdtemp":
            self.flag("makes a temporary folder that jobs would share")
        elif event == "ctypes.dlopen":
            self._recorder.loaded_native_code()
        elif isinstance(target, str | os.PathLike) and _is_data(path := os.fspath(target)):
            caller, listed = sys._getframe(2).f_code.co_filename, event in ("os.listdir", "os.scandir")
            is_machinery = "importlib" in caller or "_pytest" in caller or caller.startswith(origins.RUNNER)
            if not is_machinery and (not listed or origins.project_is_calling()):
                self._recorder.used_file(path, listed)
                if origins.project_is_importing():
                    self.files.add((path, listed))

    def _profile(self, frame: FrameType, event: str, function: Any) -> None:
        """Watch the project's code for clocks, random numbers and pids, which must differ between jobs."""
        is_getattr = event == "call" and frame.f_code.co_name == "__getattr__"  # this runs for every call
        if is_getattr and self.pytest_is_late and _makes_own_mark(frame):
            self.flag("uses a mark, which pytest can check only once it is configured")
        if event != "c_call" or (name := function.__name__) not in _WATCHED_CALLS:
            return
        owner, module = function.__self__, function.__module__
        direct = not origins.is_library(frame.f_code.co_filename)
        if name == "getpid" and direct:
            self.flag("asks for its process id")
        is_clock = name in _CLOCKS and module == "time"
        if direct and (is_clock or (name in _DATES and getattr(owner, "__module__", "") == "datetime")):
            self.flag("reads the clock")
        if name not in _DRAWS or not (module in ("posix", "_uuid") or isinstance(owner, random.Random)):
            return
        if name == "seed" and frame.f_locals.get("a") is not None:
            self._seeded.add(id(owner))
        is_seeded = id(owner) in self._seeded or (seeds.random_is_seeded and owner is _GLOBAL_RANDOM)
        if not (is_seeded or _is_thrown_away(frame)) and (
            origins.project_is_importing() or origins.project_is_calling()
        ):
            self.flag("draws a random number")

    def _seeding(self, a: Any = None, version: int = 2) -> None:
        seeds.random_is_seeded = a is not None
        # Record every call: even if the state is unchanged here, it would change in a job.
        self._recorder.note(ChangedSetting(SEED, (), () if a is None else random.Random(a).getstate()))

    def _making_logger(self, logger: object, *_: object, **__: object) -> None:
        self._recorder.note(import_events.MadeLogger(logger))

    def _call_at_exit(self, function: str, *args: Any, **keywords: Any) -> bool:
        return self._defer(import_events.CalledAtexit(function, args, keywords))

    def _call_at_fork(self, **callbacks: Any) -> bool:
        return self._defer(import_events.RegisteredAtFork(callbacks))

    def _defer(self, event: import_events.Event) -> bool:
        """Defer a hook until a job imports the module. The standard library's hooks are not deferred."""
        is_standard = origins.is_standard(sys._getframe(3).f_code.co_filename)
        return not is_standard and self._recorder.note(event)

    def _replace(self, owner: object, name: str, value: object) -> None:
        original = getattr(owner, name)
        setattr(owner, name, value)
        self._undo.callback(lambda: getattr(owner, name) is value and setattr(owner, name, original))  # type: ignore[func-returns-value]

    def _intercept(self, owner: object, name: str, observe: Callable[..., bool | None]) -> None:
        """Call `observe` first. If it returns True, skip the function and return its first argument."""
        original = getattr(owner, name)

        @wraps(original)
        def wrapper(*args: Any, **keywords: Any) -> Any:
            # A module may keep the wrapper and call it after the watch has ended.
            is_taken = _active is not None and observe(*args, **keywords)
            return next(iter(args), None) if is_taken else original(*args, **keywords)

        self._replace(owner, name, wrapper)

    def _read(self, name: str, value: str | None) -> None:
        self.reads.setdefault(name, value)
        if self.kept:
            self.kept.variables.add(name)
        if name in self._varying or (
            name == WHOLE_ENVIRONMENT and set(self._varying).difference(SLOT_VARIABLES)
        ):
            what = "the whole environment" if name == WHOLE_ENVIRONMENT else name
            self.flag(f"reads {what}, which differs between jobs")

    def _watch_environment(self) -> None:
        watch, recorder, plain = self, self._recorder, type(os.environ)

        def peek(name: str) -> str | None:
            try:
                return plain.__getitem__(os.environ, name)
            except KeyError:
                return None

        def by_an_import() -> bool:
            """Whether imported code made this access, and not the recorder or the replay of a module."""
            paths = (frame.f_code.co_filename for frame in origins.stack())
            others = (p for p in paths if p != __file__ and not p.startswith(("<frozen os", "<frozen _coll")))
            return _active is watch and not next(others).startswith(origins.RUNNER)

        class Watched(plain):  # type: ignore[misc,valid-type]
            def __getitem__(self, name: str) -> Any:
                if isinstance(name, str) and by_an_import():  # os.get_exec_path tries b"PATH" too
                    watch._read(name, peek(name))
                    recorder.note(import_events.ReadVariable(name, peek(name)))
                return plain.__getitem__(self, name)

            def __setitem__(self, name: str, value: str) -> None:
                old = peek(name)
                plain.__setitem__(self, name, value)
                recorder.set_variable(name, old, value)

            def __delitem__(self, name: str) -> None:
                old = peek(name)
                plain.__delitem__(self, name)
                recorder.set_variable(name, old, None)

            def __iter__(self) -> Iterator[str]:
                if by_an_import():
                    if origins.project_is_calling():
                        watch._read(WHOLE_ENVIRONMENT, None)
                    recorder.note(
                        import_events.ReadEnvironment({n: peek(n) or "" for n in plain.__iter__(self)})
                    )
                return plain.__iter__(self)

        self._replace(os.environ, "__class__", Watched)

    def _watch_argv(self) -> None:
        watch = self

        class Watched(list[str]):
            pass

        def flagging(name: str) -> Callable[..., Any]:
            def method(*args: Any) -> Any:
                if _active is watch and (origins.project_is_calling() or args[1:] == (slice(1, None),)):
                    watch.flag("reads sys.argv, which differs between jobs")
                return getattr(list, name)(*args)

            return method

        for name in ("__getitem__", "__iter__", "__contains__", "__len__"):
            setattr(Watched, name, flagging(name))
        self._replace(sys, "argv", Watched(sys.argv))

    @contextmanager
    def for_stray_errors(self, *, in_garbage: bool) -> Iterator[None]:
        """Refuse an import that fails in a thread or finalizer, since pytest must report that in the job."""
        errors: list[object] = []
        hooks = [(sys, "unraisablehook"), (threading, "excepthook")]
        with ExitStack() as stack:
            for owner, name in hooks:
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, errors.append)
            yield
            if in_garbage:
                with warnings.catch_warnings(action="error"):
                    gc.collect()
            if any(getattr(owner, name) != errors.append for owner, name in hooks):
                self.flag("replaces a hook for errors that pytest also sets")
        if errors:
            self.flag("has an error in a thread or a finalizer")

    def lasting_hazard(self) -> str:
        """Describe what the imports have left running or open, such as "starts a process". Else ""."""
        opened = open_files() - self._open
        if hazard := lost_in_a_fork(opened, self._memory):
            return hazard
        if opened:
            return f"keeps {min(opened)} open"
        return "starts a process" if system.has_children() else ""


def open_files() -> set[str]:
    return set(system.descriptors().values()).difference(_HARMLESS_FILES)


def lost_in_a_fork(opened: set[str], earlier_memory: set[str]) -> str:
    """Describe what this process has that its forks could not use, even one after another. Else ""."""
    if threading.active_count() > 1:
        return f"starts a thread ({threading.enumerate()[-1].name})"
    if any(path.startswith(("/dev/nvidia", "/dev/kfd")) for path in opened):
        return "initialises the GPU"
    if "anon_inode:[eventpoll]" in opened:
        return "keeps an event loop"
    if system.shared_memory() - earlier_memory:
        return "maps memory that jobs would share"
    if threads := _native_threads():
        return f"starts a native thread ({threads[0]})"
    return ""


def _is_thrown_away(frame: FrameType) -> bool:
    """Whether nothing can keep the number that this frame draws.

    tempfile draws a name to try a folder with, and beartype draws which item of a container to check.
    """
    is_type_check = frame.f_code.co_filename.startswith("<@beartype(")
    return is_type_check or any(each.f_code.co_name == "_get_default_tempdir" for each in origins.stack())


def _makes_own_mark(frame: FrameType) -> bool:
    """Whether the call is that of `pytest.mark.NAME`, for a name that pytest does not define itself."""
    is_mark = frame.f_code.co_qualname == "MarkGenerator.__getattr__"
    return is_mark and frame.f_locals.get("name") not in _BUILT_IN_MARKS


def _note_path(paths: set[str], path: object = None, *_: object, **__: object) -> None:
    if isinstance(path, str | os.PathLike) and _is_data(os.fspath(path)):
        paths.add(os.path.abspath(path))


def _is_data(path: object) -> bool:
    """Whether the file may change while the run goes on, and is no module."""
    return isinstance(path, str) and not (
        origins.is_library(path) or path.startswith(("/proc", "/sys", "/dev")) or path.endswith(".pyc")
    )


def _native_threads() -> list[str]:
    """Return the native threads that a fork would lose. A trial fork lets OpenBLAS end its own first."""

    def running() -> list[str]:
        return [name for name in system.other_threads() if name not in _FORK_AWARE_THREADS]

    if running():
        with warnings.catch_warnings(action="ignore"):
            child = os.fork()
        if not child:
            os._exit(0)
        os.waitpid(child, 0)
    return running()
