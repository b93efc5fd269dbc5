"""Recording what a test process depends on: functions run, modules loaded, files and folders consulted.

Each process of a job leaves `<name>.started` in the job's folder and, when it ends in good order,
`<name>.trace`. `impact/traces/recorder.py` reads them.
"""

import marshal
import os
import sys
from collections.abc import Callable
from functools import partial
from io import FileIO
from os import fsdecode, getpid, urandom
from os.path import basename, isdir, join
from sys import _getframe
from types import CodeType, FrameType
from typing import Any

from testrunner.protocol.observations import LISTED, LOOKED, PYPROJECT, READ, STARTED, Observations
from testrunner.worker.compat.function_calls import Calls, nested
from testrunner.worker.observe.child_programs import HOOK, VARIABLE, Child, has_hook
from testrunner.worker.observe.file_owners import LIBRARY, LOOSE, PROJECT, PYTEST, RUNNER, FileOwners
from testrunner.worker.observe.loaded_modules import LoadedModules

# These start programs for their caller. `platform` and `ctypes.util` start them only to query the system.
_STARTERS = ("subprocess.", "os.", "asyncio.", "pty.")
# These look at a function's code only to describe how it is called.
_HARMLESS_READERS = {"_signature_from_function", "_signature_is_functionlike", "_has_code_flag", "overload"}
# A function that uses only these names just copies a function, and calls of the copy are still seen.
_COPYING = {"types", "FunctionType", "functools", "update_wrapper"}


class Tracer:
    def __init__(self, root: str, folder: str) -> None:
        self._root = root
        self._owners = FileOwners(root)
        self._calls = Calls()
        self._folder = self._name = ""  # until `enter`, this is a server
        self._seen = seen = Observations()
        self._earlier: list[bytes] = []  # what was seen up to each checkpoint
        self._code: dict[str, CodeType] = {}  # of each loaded file
        self._modules = LoadedModules(
            self._owners, seen, self._code, partial(self._guarded, self._note_import)
        )
        if not self._calls.works:
            seen.gaps.add("this interpreter cannot report which functions run")
        self._handlers: dict[str, Callable[..., None]] = {
            "exec": self._on_exec,
            "open": self._on_open,
            "os.listdir": self._on_listing,
            "os.scandir": self._on_listing,
            "sqlite3.connect": lambda frame, path: self._access(frame, READ, path),
            "ctypes.dlopen": lambda frame, path: self._access(frame, READ, path),
            "object.__getattr__": self._on_attribute,
            "code.__new__": self._on_new_code,
            "pickle.find_class": lambda frame, module, name: seen.names.update(name.split(".")),
            "subprocess.Popen": lambda frame, program, args, cwd, env: self._on_child(frame, args, env, cwd),
            "os.posix_spawn": lambda frame, program, args, env: self._on_child(frame, args, env),
            "os.exec": lambda frame, program, args, env: self._on_child(frame, args, env),
            "os.system": lambda frame, command: self._on_child(frame, ["sh", command]),
        }
        self._install()

    def checkpoint(self) -> None:
        """Collect what has happened so far, so that each fork need not."""
        self._collect()
        self._modules.watch()
        self._seen.preloaded |= self._seen.loaded
        self._earlier.append(self._seen.take())

    def enter(self, folder: str) -> None:
        """From here on this process works for one job."""
        if not self._earlier:
            self.checkpoint()
        self._modules.watch()
        self._folder = folder
        self._begin()
        os.environ[VARIABLE] = f"{self._root}\n{folder}"
        if not has_hook(os.environ):
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [HOOK, os.environ.get("PYTHONPATH")]))

    def pause(self) -> None:
        if self._name:
            self._collect()
            if "multiprocessing.popen_spawn_posix" in sys.modules and not has_hook(os.environ):
                self._seen.accesses.add((STARTED, "python", ()))
            self._earlier.append(self._seen.take())
            self._write("trace", marshal.dumps(self._earlier))
            self._folder = self._name = ""

    def finish(self) -> None:
        if self._name:
            self.pause()
            self._handlers.clear()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """As the last of the import system's finders, it hears of each module that the others lack."""
        self._seen.missing.add(name)

    def _install(self) -> None:
        handlers = self._handlers

        def audit(event: str, args: tuple[Any, ...]) -> None:
            """Dispatch an audit event. Each job raises thousands, so most must return at the first test."""
            if event in handlers and (event != "object.__getattr__" or args[1] == "__code__"):
                frame = _getframe().f_back
                if (
                    event != "object.__getattr__"
                    or not frame
                    or frame.f_code.co_name not in _HARMLESS_READERS
                ):
                    self._guarded(handlers[event], frame, *args)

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
        """Call a handler, and record any error as a gap in the trace, so that tracing never fails a test."""
        try:
            handler(*args)
        except Exception as error:
            self._seen.gaps.add(f"the tracer met {type(error).__name__}")

    def _begin(self) -> None:
        if self._folder:
            self._name = f"{getpid()}-{urandom(4).hex()}"
            self._write("started", b"")

    def _write(self, suffix: str, data: bytes) -> None:
        try:
            with FileIO(join(self._folder, f"{self._name}.{suffix}"), "w") as stream:
                stream.write(data)
        except OSError:
            self._seen.gaps.add("the tracer could not write its files")

    def _collect(self) -> None:
        for code in self._calls.drain():
            self._note_run(code)
        self._modules.update()

    def _note_run(self, code: CodeType) -> None:
        if path := self._owners.source(code.co_filename)[1]:
            self._seen.ran.add((path, code.co_firstlineno))
            if self._folder:
                self._seen.used.add(path)

    def _on_exec(self, frame: FrameType, code: object) -> None:
        if type(code) is not CodeType:
            return
        owner, path = self._owners.source(code.co_filename)
        if path:
            self._calls.watch(code)
            self._seen.loaded.add(path)
            self._code.setdefault(path, code)
            self._note_import(frame, path)
        elif owner == LOOSE and self._folder:
            self._seen.names.update(name for inner in nested(code) for name in inner.co_names)

    def _note_import(self, frame: FrameType, path: str) -> None:
        importer = self._owners.caller(frame)
        if importer == LIBRARY:
            self._seen.exposed.add(path)
        if self._folder:
            self._seen.used.add(path)
        elif parent := next(self._owners.project_files(frame), None):
            self._seen.imports.add((parent, path))
        elif importer != RUNNER and basename(path) != "conftest.py":
            self._seen.used.add(path)  # a plugin, or what a plugin loads

    def _on_attribute(self, frame: FrameType, function: Any, name: str) -> None:
        """Count a read of `__code__` as a run, since a compiler reads code in place of calling it."""
        reader = frame.f_code
        if self._owners.source(reader.co_filename)[0] not in (PYTEST, RUNNER) and not _only_copies(reader):
            self._note_compiled(function.__code__)

    def _on_new_code(self, frame: FrameType, bytecode: object, filename: str, name: str, *_: object) -> None:
        """Count a function as run when its code is copied, since `torch.compile` runs a rewritten copy."""
        if module := self._code.get(self._owners.source(filename)[1]):
            for code in nested(module):
                if code.co_name == name:
                    self._note_compiled(code)

    def _note_compiled(self, code: CodeType) -> None:
        for inner in nested(code):
            self._note_run(inner)

    def _on_open(self, frame: FrameType, path: object, mode: object, flags: int) -> None:
        if not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
            self._access(frame, READ, path)

    def _on_listing(self, frame: FrameType, path: object) -> None:
        self._access(frame, LISTED, "." if path is None else path)

    def _access(self, frame: FrameType, how: str, target: object) -> None:
        if not isinstance(target, str | bytes | os.PathLike):
            return
        path = self._owners.inside(fsdecode(target))
        if path is None or (how, path, ()) in self._seen.accesses:
            return
        is_data = how == READ and not path.endswith((".py", ".pyc"))
        # What pytest takes from pyproject.toml counts for all jobs anyway.
        if (not is_data or basename(path) == PYPROJECT) and self._owners.caller(frame) in (PYTEST, RUNNER):
            return
        between = self._owners.standard_functions(frame)
        if not is_data and _imports(between):
            return
        if any(function.startswith("linecache.") for function in between):
            if "inspect.getsourcelines" not in between:
                return  # a warning or a traceback shows a line
            how = READ  # once it has the lines, linecache only checks the file's time
        self._note_access(frame, how, path)

    def _note_access(self, frame: FrameType, how: str, path: str) -> None:
        self._seen.accesses.add(
            (how, path, () if self._folder else tuple({*self._owners.project_files(frame)}))
        )

    def _on_child(self, frame: FrameType, args: object, env: object = None, cwd: object = None) -> None:
        owner, between = self._owners.caller(frame), self._owners.standard_functions(frame)
        by_project = owner in (PROJECT, LOOSE) and all(name.startswith(_STARTERS) for name in between)
        child, inside = Child(args, env, cwd), self._owners.inside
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
        for own in filter(None, [*given.values(), inside(join(child.cwd, PYPROJECT))]):
            self._note_access(frame, READ, own)


class _Observed:
    """Wraps a function of `os` to report each call. It is a class so that it never binds as a method."""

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


def _imports(functions: set[str]) -> bool:
    """Whether the import system, or a search for installed packages, made the call."""
    return any(
        name.startswith(("importlib._bootstrap", "_frozen_importlib", "importlib.metadata"))
        for name in functions
    )
