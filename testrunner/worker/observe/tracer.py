"""Recording what a test process depends on: functions run, modules loaded, files and folders consulted.

Each process of a job leaves `<name>.started` in the job's folder and, when it ends in good order,
`<name>.trace`. `impact/traces/recorder.py` reads them.
"""

import dis
import inspect
import marshal
import os
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from io import FileIO
from os import getpid, urandom
from os.path import basename, isabs, join
from sys import _getframe
from time import monotonic
from types import CodeType, FrameType, ModuleType
from typing import Any

from testrunner.protocol import origins
from testrunner.protocol.observations import ANY_FILE, AS_A_PROGRAM, STARTED, Observations
from testrunner.worker.compat.function_calls import Calls, nested
from testrunner.worker.observe import child_programs, variable_reads
from testrunner.worker.observe.accesses import Accesses
from testrunner.worker.observe.child_programs import has_hook
from testrunner.worker.observe.file_owners import LIBRARY, LOOSE, PYTEST, RUNNER, STANDARD, FileOwners
from testrunner.worker.observe.loaded_modules import LoadedModules
from testrunner.worker.observe.observed_calls import ObservedFunction, observe_import_module

# These look at a function's code only to learn what kind of function it is.
_HARMLESS_READERS = {"_signature_is_functionlike", "_has_code_flag", "overload", "_on_code_read"}
# What a code object says of its place and its parameters.
_DESCRIPTION = {"co_filename", "co_name", "co_qualname", "co_firstlineno", "co_argcount", "co_kwonlyargcount"}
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
        self._since = monotonic()
        self._accesses = accesses = Accesses(self._owners, seen)
        self._modules = LoadedModules(
            self._owners, seen, self._code, partial(self._guarded, self._note_import)
        )
        if not self._calls.works:
            seen.gaps.add("this interpreter cannot report which functions run")
        self._handlers: dict[str, Callable[..., None]] = {
            "exec": self._on_exec,
            "object.__getattr__": self._on_code_read,
            "code.__new__": self._on_new_code,
            "pickle.find_class": lambda frame, module, name: seen.names.update(name.split(".")),
            "open": accesses.opened,
            "os.listdir": accesses.lists,
            "os.scandir": accesses.lists,
            "os.mkdir": accesses.writes,
            "os.rename": lambda frame, old, new, *_: accesses.writes(frame, new),
            "sqlite3.connect": accesses.connects,
            "ctypes.dlopen": accesses.reads,
            "subprocess.Popen": lambda frame, program, args, cwd, env: accesses.starts(frame, args, env, cwd),
            "os.posix_spawn": lambda frame, program, args, env: accesses.starts(frame, args, env),
            "os.exec": lambda frame, program, args, env: accesses.starts(frame, args, env),
            "os.system": lambda frame, command: accesses.starts(frame, ["sh", command]),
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
        self._folder, self._accesses.is_job = folder, True
        self._begin()
        child_programs.pass_the_hook_on(f"{self._root}\n{folder}")

    def save(self) -> None:
        if self._name:
            self._collect()
            if "multiprocessing.popen_spawn_posix" in sys.modules and not has_hook(os.environ):
                self._seen.accesses.add((STARTED, "python", ()))
            self._earlier.append(self._seen.take())
            self._write("trace", marshal.dumps(self._earlier))

    def pause(self) -> None:
        self.save()
        self._folder = self._name = ""
        self._accesses.is_job = False

    def finish(self) -> None:
        if self._name:
            self.pause()
            self._handlers.clear()

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """As the last of the import system's finders, it hears of each module that the others lack."""
        self._seen.missing.add(name)

    def _install(self) -> None:
        handlers, guarded = self._handlers, self._guarded

        def audit(event: str, args: tuple[Any, ...]) -> None:
            """Dispatch an audit event. Each job raises thousands, so most must return at the first test."""
            if event in handlers and (event != "object.__getattr__" or args[1] == "__code__"):
                frame = _getframe().f_back
                if (
                    event != "object.__getattr__"
                    or not frame
                    or frame.f_code.co_name not in _HARMLESS_READERS
                ):
                    guarded(handlers[event], frame, *args)

        sys.addaudithook(audit)
        sys.meta_path.append(self)
        variable_reads.watch(partial(guarded, self._accesses.reads_variable))
        # These raise no audit event.
        ObservedFunction.replace(os, "stat", partial(guarded, self._accesses.stats))
        ObservedFunction.replace(os, "lstat", partial(guarded, self._accesses.looks))
        ObservedFunction.replace(os, "access", partial(guarded, self._accesses.looks))
        ObservedFunction.replace(os, "_exit", lambda *_: self.finish())
        ObservedFunction.replace(inspect, "getdoc", partial(guarded, self._on_docstring))
        observe_import_module(partial(guarded, self._on_import_module))
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._begin)

    def _guarded(self, handler: Callable[..., None], *args: object) -> None:
        """Call a handler, and record any error as a gap in the trace, so that tracing never fails a test."""
        try:
            handler(*args)
        except Exception as error:
            self._seen.gaps.add(f"the tracer met {type(error).__name__}")

    def _begin(self) -> None:
        self._since = monotonic()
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
        self._modules.update(self._accesses.outside)
        self._seen.periods.add((self._since, now := monotonic()))
        self._since = now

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
            if not _is_imported(frame):
                self._seen.ran.add((path, AS_A_PROGRAM))
        elif owner == LOOSE and self._folder and not self._library_is_importing():
            self._seen.names.update(name for inner in nested(code) for name in inner.co_names)

    def _library_is_importing(self) -> bool:
        """The code that a library generates as it loads, as for a dataclass, is about that library."""
        frame = next(origins.importing(), None)
        is_module = frame is not None and frame.f_globals.get("__name__") != "__main__"
        return bool(
            frame and is_module and self._owners.source(frame.f_code.co_filename)[0] in (LIBRARY, STANDARD)
        )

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

    def _on_import_module(self, frame: FrameType, module: ModuleType) -> None:
        filename = origins.file_in(module)
        if path := self._owners.source(filename)[1]:
            if (caller := self._owners.caller(frame)) not in (PYTEST, RUNNER):
                (self._seen.exposed if caller == LIBRARY else self._seen.fetched).add(path)
        elif "__path__" in origins.namespace_of(module) and not isabs(filename):
            self._seen.fetched.add(ANY_FILE)  # a package without an __init__.py

    def _on_code_read(self, frame: FrameType, function: Any, name: str) -> None:
        """Count a read of `__code__` as a run, since a compiler reads code in place of calling it."""
        reader = frame.f_code
        if reader.co_name == "_signature_from_function" or (
            (is_foreign := self._owners.source(reader.co_filename)[0] not in (PYTEST, RUNNER))
            and _only_describes(reader, frame.f_lasti)
        ):
            if path := self._owners.source((code := function.__code__).co_filename)[1]:
                self._seen.inspected.add((path, code.co_firstlineno))
        elif is_foreign and not _only_copies(reader):
            self._note_compiled(function.__code__)

    def _on_docstring(self, frame: FrameType, owner: object = None, *_: object) -> None:
        """A method without a docstring gets that of a base class, so any method of its name counts."""
        owner = owner if callable(owner) or inspect.ismodule(owner) else type(owner)
        name = str(getattr(owner, "__name__", "")).rpartition(".")[2]
        self._seen.documented.add(str(getattr(owner, "__qualname__", name)) if owner.__doc__ else f"*.{name}")

    def _on_new_code(self, frame: FrameType, bytecode: object, filename: str, name: str, *_: object) -> None:
        """Count a function as run when its code is copied, since `torch.compile` runs a rewritten copy."""
        if module := self._code.get(self._owners.source(filename)[1]):
            for code in nested(module):
                if code.co_name == name:
                    self._note_compiled(code)

    def _note_compiled(self, code: CodeType) -> None:
        for inner in nested(code):
            self._note_run(inner)


def _is_imported(executor: FrameType | None) -> bool:
    """Whether the frame that executes a file's code is a loader, which does not call the module `__main__`."""
    if executor and executor.f_code.co_name == "_call_with_frames_removed":
        executor = executor.f_back
    module = (
        executor.f_locals.get("module") if executor and executor.f_code.co_name == "exec_module" else None
    )
    return str(origins.namespace_of(module).get("__name__", "__main__")) != "__main__"


@lru_cache(1024)
def _only_describes(reader: CodeType, offset: int) -> bool:
    """Whether the instruction that has read `__code__` is followed by one like `.co_filename`."""
    following = next((step for step in dis.get_instructions(reader) if step.offset > offset), None)
    return following is not None and following.opname == "LOAD_ATTR" and following.argval in _DESCRIPTION


def _only_copies(code: CodeType) -> bool:
    names = code.co_names
    return "FunctionType" in names and all(name in _COPYING or name.startswith("__") for name in names)
