"""Recording what a test process depends on: functions run, modules loaded, files and folders consulted.

Each process of a job leaves `<name>.started` in the job's folder and, when it ends in good order,
`<name>.trace`. `impact/recording.py` reads them.
"""

import marshal
import os
import sys
from collections.abc import Callable
from io import FileIO
from os import fsdecode, getpid, urandom
from os.path import basename, isdir, join
from sys import _getframe
from types import CodeType, FrameType, ModuleType
from typing import Any

from testrunner.worker.trace_calls import Calls, nested
from testrunner.worker.trace_children import HOOK, VARIABLE, Child, has_hook
from testrunner.worker.trace_places import LIBRARY, LOOSE, PROJECT, PYTEST, RUNNER, Places

READ, LISTED, LOOKED = "read", "listed", "looked"
STARTED = "started"  # a program that may use any file of the project, unseen

_STARTERS = (
    "subprocess.",
    "os.",
    "asyncio.",
    "pty.",
)  # unlike `platform` and `ctypes.util`, which ask the system
# These look at a function's code only to describe how it is called.
_HARMLESS_READERS = {"_signature_from_function", "_signature_is_functionlike", "_has_code_flag", "overload"}
# A function that names no more than these gives the same code another name, and a call of the copy is seen.
_COPYING = {"types", "FunctionType", "functools", "update_wrapper"}


class Tracer:
    def __init__(self, root: str, folder: str) -> None:
        self._root = root
        self._places = Places(root)
        self._calls = Calls()
        self._folder = self._name = ""  # until `enter`, this is a server
        self._gap = "" if self._calls.works else "this interpreter cannot report which functions run"
        self._ran: dict[str, set[int]] = {}  # file -> the first lines of its functions that ran
        self._loaded: set[str] = set()
        self._used: set[str] = set()  # what counts for the job itself, unlike all that a server preloads
        self._exposed: set[str] = set()  # modules that a library imported, and may use in any way
        self._imports: set[tuple[str, str]] = set()  # seen in a server
        self._accesses: set[tuple[str, str, tuple[str, ...]]] = set()  # how, path, files that it was for
        self._names: set[str] = set()  # used by code that is no project file: doctests, `python -c`, exec
        self._missing: set[str] = set()  # modules that an import did not find
        self._preloaded: set[str] = set()
        self._handlers: dict[str, Callable[..., None]] = {
            "exec": self._on_exec,
            "open": self._on_open,
            "os.listdir": self._on_listing,
            "os.scandir": self._on_listing,
            "sqlite3.connect": lambda frame, path: self._access(frame, READ, path),
            "ctypes.dlopen": lambda frame, path: self._access(frame, READ, path),
            "object.__getattr__": self._on_attribute,
            "pickle.find_class": lambda frame, module, name: self._names.update(name.split(".")),
            "subprocess.Popen": lambda frame, program, args, cwd, env: self._on_child(frame, args, env, cwd),
            "os.posix_spawn": lambda frame, program, args, env: self._on_child(frame, args, env),
            "os.exec": lambda frame, program, args, env: self._on_child(frame, args, env),
            "os.system": lambda frame, command: self._on_child(frame, ["sh", command]),
        }
        self._install()

    def checkpoint(self) -> None:
        """Collect what has run so far, so that each fork need not."""
        for code in self._calls.drain():
            self._note_run(code)

    def enter(self, folder: str) -> None:
        """From here on this process works for one job."""
        self.checkpoint()
        self._folder = folder
        self._begin()
        os.environ[VARIABLE] = f"{self._root}\n{folder}"
        if not has_hook(os.environ):
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [HOOK, os.environ.get("PYTHONPATH")]))
        self._watch_preloaded()

    def finish(self) -> None:
        if not self._name:
            return
        self.checkpoint()
        self._handlers.clear()
        if "multiprocessing.popen_spawn_posix" in sys.modules and not has_hook(os.environ):
            self._accesses.add((STARTED, "python", ()))
        foreign = set()
        for name, filename in _module_files():
            if not (path := self._places.source(filename)[1]):
                foreign.add(name.partition(".")[0])
            elif path not in self._loaded:  # an extension, or bytecode that names another file
                self._accesses.add((READ, path, ()))
            elif (link := self._places.inside(filename)) and link != path:
                self._accesses.add((READ, link, (path,)))
        dump = {
            "ran": self._ran,
            "loaded": self._loaded,
            "used": self._used,
            "exposed": self._exposed,
            "imports": self._imports,
            "accesses": self._accesses,
            "names": self._names,
            "missing": self._missing,
            "preloaded": self._preloaded,
            "foreign": foreign,
            "gap": self._gap,
        }
        self._write("trace", marshal.dumps(dump))
        self._name = ""

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """As the last of the import system's finders, it hears of each module that the others lack."""
        self._missing.add(name)

    def _install(self) -> None:
        handlers = self._handlers

        def audit(event: str, args: tuple[Any, ...]) -> None:
            if event in handlers and (event != "object.__getattr__" or args[1] == "__code__"):
                self._guarded(handlers[event], _getframe().f_back, *args)

        def look(frame: FrameType, path: object = None, *_: object) -> None:
            self._guarded(self._access, frame, LOOKED, path)

        sys.addaudithook(audit)
        sys.meta_path.append(self)
        for name in ("stat", "lstat", "access"):  # they raise no audit event
            _Observed.replace(name, look)
        _Observed.replace("_exit", lambda *_: self.finish())
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._begin)

    def _guarded(self, handler: Callable[..., None], *args: object) -> None:
        """A test must never fail because it is watched, whatever it mocks or passes."""
        try:
            handler(*args)
        except Exception as error:
            self._gap = f"the tracer met {type(error).__name__}"

    def _begin(self) -> None:
        if self._folder:
            self._name = f"{getpid()}-{urandom(4).hex()}"
            self._write("started", b"")

    def _write(self, suffix: str, data: bytes) -> None:
        try:
            with FileIO(join(self._folder, f"{self._name}.{suffix}"), "w") as stream:
                stream.write(data)
        except OSError:
            self._gap = "the tracer could not write its files"

    def _note_run(self, code: CodeType) -> None:
        if path := self._places.source(code.co_filename)[1]:
            self._ran.setdefault(path, set()).add(code.co_firstlineno)
            if self._folder:
                self._used.add(path)

    def _on_exec(self, frame: FrameType, code: object) -> None:
        if type(code) is not CodeType:
            return
        owner, path = self._places.source(code.co_filename)
        if path:
            self._calls.watch(code)
            self._loaded.add(path)
            self._note_import(frame, path)
        elif owner == LOOSE and self._folder:
            self._names.update(name for inner in nested(code) for name in inner.co_names)

    def _note_import(self, frame: FrameType, path: str) -> None:
        importer = self._places.caller(frame)[0]
        if importer == LIBRARY:
            self._exposed.add(path)
        if self._folder:
            self._used.add(path)
        elif parents := self._places.project_files(frame):
            self._imports.add((parents[0], path))
        elif importer != RUNNER and basename(path) != "conftest.py":
            self._used.add(path)  # a plugin, or what a plugin loads

    def _watch_preloaded(self) -> None:
        """Importing a module again raises no event, but reads its `__spec__`. Notice that, once for each."""
        preloaded: dict[int, str] = {}
        self._preloaded = set(self._loaded)

        def get(module: ModuleType, name: str) -> object:
            # Any other attribute may be the work of a loop over `sys.modules`.
            if name == "__spec__" or not name.startswith("__"):
                object.__setattr__(module, "__class__", ModuleType)
                if path := preloaded.pop(id(module), None):
                    self._guarded(self._note_import, _getframe(1), path)
            return ModuleType if name == "__class__" else ModuleType.__getattribute__(module, name)

        watched = type("module", (ModuleType,), {"__getattribute__": get, "__slots__": ()})
        for name, filename in _module_files():
            module, path = sys.modules[name], self._places.source(filename)[1]
            if path in self._loaded and type(module) is ModuleType:
                preloaded[id(module)] = path
                module.__class__ = watched
            elif path in self._loaded and type(module) is not watched:
                self._used.add(path)

    def _on_attribute(self, frame: FrameType, function: Any, name: str) -> None:
        """A compiler reads a function's code or source in place of running it."""
        reader = frame.f_code
        harmless = reader.co_name in _HARMLESS_READERS or _only_copies(reader)
        if not harmless and self._places.source(reader.co_filename)[0] not in (PYTEST, RUNNER):
            self._note_run(function.__code__)

    def _on_open(self, frame: FrameType, path: object, mode: object, flags: int) -> None:
        if not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            self._access(frame, READ, path)

    def _on_listing(self, frame: FrameType, path: object) -> None:
        self._access(frame, LISTED, "." if path is None else path)

    def _access(self, frame: FrameType, how: str, target: object) -> None:
        if not isinstance(target, str | bytes | os.PathLike):
            return
        path = self._places.inside(fsdecode(target))
        if path is None or (how, path, ()) in self._accesses:
            return
        owner, between = self._places.caller(frame)
        is_data = how == READ and not path.endswith((".py", ".pyc"))
        if not is_data and (owner in (PYTEST, RUNNER) or _imports(between)):
            return
        if any(function.startswith("linecache.") for function in between):
            if "inspect.getsourcelines" not in between:
                return  # a warning or a traceback shows a line
            how = READ  # once it has the lines, linecache only checks the file's time
        self._note_access(frame, how, path)

    def _note_access(self, frame: FrameType, how: str, path: str) -> None:
        self._accesses.add((how, path, () if self._folder else self._places.project_files(frame)))

    def _on_child(self, frame: FrameType, args: object, env: object = None, cwd: object = None) -> None:
        owner, between = self._places.caller(frame)
        by_project = owner in (PROJECT, LOOSE) and all(name.startswith(_STARTERS) for name in between)
        child, inside = Child(args, env, cwd), self._places.inside
        if not (self._folder or by_project) or child.only_asks_the_version:
            return
        is_python = child.is_python()
        if is_python and self._folder and child.loads_the_hook():
            return
        given = {path: own for path in child.paths if (own := inside(path))}
        is_ours = os.sep in child.program and inside(join(child.cwd, child.program))
        may_read_anything = is_ours or any(map(isdir, given)) or (by_project and inside(child.cwd))
        if is_python or child.may_start_python() or may_read_anything:
            self._note_access(frame, STARTED, basename(child.program))
        for own in given.values():
            self._note_access(frame, READ, own)


class _Observed:
    """A function of `os` that tells an observer of each call. Like the builtin, it is never a method."""

    def __init__(self, function: Callable[..., Any], observer: Callable[..., None]) -> None:
        self.__wrapped__, self.__name__, self._observer = function, function.__name__, observer

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        self._observer(_getframe().f_back, *args)
        return self.__wrapped__(*args, **keywords)

    def __reduce__(self) -> str:
        return self.__name__

    @classmethod
    def replace(cls, name: str, observer: Callable[..., None]) -> None:
        original = getattr(os, name)
        observed = cls(original, observer)
        observed.__module__ = "os"
        setattr(os, name, observed)
        for able in (
            os.supports_fd,
            os.supports_dir_fd,
            os.supports_follow_symlinks,
            os.supports_effective_ids,
        ):
            if original in able:
                able.add(observed)


def _only_copies(code: CodeType) -> bool:
    names = code.co_names
    return "FunctionType" in names and all(name in _COPYING or name.startswith("__") for name in names)


def _module_files() -> list[tuple[str, str]]:
    """Each loaded module's name and file, read without waking a lazy module."""
    modules = [
        (name, module) for name, module in list(sys.modules.items()) if issubclass(type(module), ModuleType)
    ]
    files = [(name, object.__getattribute__(module, "__dict__").get("__file__")) for name, module in modules]
    return [(name, file) for name, file in files if type(file) is str]


def _imports(functions: set[str]) -> bool:
    """Whether the import system, or a search for installed packages, made the call."""
    return any(
        name.startswith(("importlib._bootstrap", "_frozen_importlib", "importlib.metadata"))
        for name in functions
    )
