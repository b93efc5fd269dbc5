"""The life of a job's process: taking up its order, and ending as an interpreter would."""

import atexit
import faulthandler
import gc
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, NoReturn

from testrunner import system
from testrunner.protocol import origins
from testrunner.protocol.case_filters import First
from testrunner.protocol.journal import Began, Journal, Stale, WorkDone
from testrunner.protocol.requests import STACKS_SIGNAL, THREADS, Boot, Order
from testrunner.protocol.unmocked import exit_now, real
from testrunner.worker import ports, thread_limit, warm_spawn
from testrunner.worker.compat import import_hook, interpreter_exit, torch_store
from testrunner.worker.observe.instruments import INSTRUMENT_VARIABLES, Instruments
from testrunner.worker.server import seeds
from testrunner.worker.server.hidden_modules import HiddenModules, StartAgain
from testrunner.worker.server.import_events import Differs
from testrunner.worker.server.late_imports import LateImports

if TYPE_CHECKING:
    from testrunner.worker.server.preload import Preloaded

_INSTALLATION = os.path.dirname(os.path.dirname(os.path.realpath(sys.executable)))
_SYSTEM_FOLDERS = tuple(
    f"{each}/" for each in ("/usr", "/lib", "/lib64", sys.prefix, sys.base_prefix, _INSTALLATION)
)


def redirect(old: str, path: str, flags: int = os.O_WRONLY | os.O_APPEND) -> None:
    """Point every descriptor that leads to `old`, and so every stream that anyone kept, at `path`."""
    new = os.open(path, flags | os.O_CREAT, 0o600)
    for descriptor, target in system.descriptors().items():
        if target == old and descriptor != new:
            os.dup2(new, descriptor, inheritable=os.get_inheritable(descriptor))
    os.close(new)


class JobProcess:
    def __init__(
        self, order: Order, boot: Boot, instruments: Instruments, preloaded: "Preloaded | None"
    ) -> None:
        """`preloaded` is None in a fresh interpreter."""
        self.root, self.scratch = boot.root, boot.scratch
        self.instruments, self.preloaded = instruments, preloaded
        self.hidden = preloaded.modules if preloaded else HiddenModules()
        self.late = LateImports(self.hidden)
        self._boot = boot
        self._stacks = -1
        self._ports = ports.Turns(boot.scratch)
        if preloaded:
            import_hook.observer = self.late
            self.hidden.on_stale = self.start_again
            gc.enable()
        self.take_up(order, is_fork=True)

    def take_up(self, order: Order, *, is_fork: bool) -> None:
        """Work for this order from now on. A slot hands its forks further orders, or takes them itself."""
        self.order, limit = order, order.case_filter(First)
        self.interactive = self._boot.interactive and bool(order.modules) and not (limit and limit.count == 0)
        self.journal = Journal(order.files.journal)
        self.began = real.clock()
        self.late.forget()
        self._stale = False
        self._pid = os.getpid()
        earlier, self._stacks = (
            self._stacks,
            os.open(order.files.stacks, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600),
        )
        os.environ.update(order.env)
        if order.kind == "pytest" and order.thread_limit == "ours":
            thread_limit.watch()
        elif order.kind == "pytest" and order.thread_limit == "withdrawn":
            os.environ.pop(THREADS, None)
            self.hidden.excused.add(THREADS)  # the preloaded libraries keep their limit
        if not self.interactive:
            self._take_own_log()
        self.watch_for_faults()
        if earlier >= 0:
            os.close(earlier)
        self._shared_memory = system.memory_of().resident if self.preloaded else 0
        self._has_own_peak = is_fork  # a slot that runs several jobs has one for all of them
        if order.kind in ("pytest", "script"):
            system.be_killed_first()
        self.journal.write(Began(os.getpid(), self._shared_memory))
        # Jobs would wait for the controller's ports for ever.
        if system.POSIX and order.ranks == 1 and order.kind != "controller":
            self._ports.take(self.journal)
        if self.preloaded:
            self._take_over(self.preloaded, is_fork)
        if is_fork:
            seeds.begin(order, self.hidden.find)
            self._inherited = len(sys.modules)
            if order.warm_spawn:
                warm_spawn.install(order, self._boot, self.hidden.find)
            self.instruments.enter(order)

    def _take_over(self, preloaded: "Preloaded", is_fork: bool) -> None:
        order, hidden = self.order, self.hidden
        for label, file in preloaded.files if is_fork else ():
            try:
                file.replay()
            except Differs as difference:
                self.journal.write(Stale(label, f"a conftest was preloaded, but {difference}"))
                os._exit(0)
        hidden.first_imports, hidden.own_modules = set(order.first_imports), set(order.own_modules)
        hidden.excused.update(order.env, INSTRUMENT_VARIABLES)
        hidden.is_frozen = not order.thaw
        if order.thaw:
            gc.unfreeze()
        if order.ranks > 1:
            torch_store.install(hidden.find)

    def start_again(self, step: str, reason: str) -> None:
        """Abort this job. The runner ignores the rest of its journal, and forks it again without `step`."""
        if not self._stale and real.getpid() == self._pid:
            self._stale = True
            self.instruments.save_trace()
            self.journal.write(Stale(step, reason))
            raise StartAgain(reason)

    def doubt_failure(self) -> None:
        """Start again if the failure may be due to the server, or to our limit on threads."""
        if thread_limit.was_asked_for and self.order.thread_limit == "ours":
            self.start_again(
                THREADS, f"a case failed after it had read {THREADS}, which plain pytest does not set"
            )
        if self.hidden.doubt:
            self.start_again(*self.hidden.doubt)

    @property
    def conftest_folders(self) -> list[str]:
        if self.order.kind == "slot":
            return self.order.slot.conftests
        return [os.path.dirname(os.path.normpath(os.path.join(self.root, m))) for m in self.order.modules]

    def _take_own_log(self) -> None:
        if self.preloaded:  # the server may have kept copies of its streams
            streams = system.descriptors()
            for target in {streams[1], streams[2]}:
                redirect(target, self.order.files.log)
        else:
            with open(self.order.files.log, "ab") as log:
                os.dup2(log.fileno(), 1)
                os.dup2(log.fileno(), 2)

    def watch_for_faults(self) -> None:
        with suppress(OSError):  # a test may have closed the descriptor
            faulthandler.enable(self._stacks)
            if STACKS_SIGNAL:
                faulthandler.register(STACKS_SIGNAL, self._stacks)

    def finish(self, status: int) -> None:
        self.watch_for_faults()
        peak = 0
        with suppress(Exception):  # a test may have left `open` mocked
            peak = max(0, system.memory_of().peak - self._shared_memory) if self._has_own_peak else 0
        self.journal.write(WorkDone(status, self.late.libraries(), peak))

    def end(self, status: int) -> NoReturn:
        self.finish(status)
        if not self.preloaded:
            raise SystemExit(status)
        exit_quickly(status, self._inherited, self.hidden, self.instruments.finish)


def exit_quickly(
    status: int, inherited: int, hidden: HiddenModules, after_hooks: Callable[[], None] = lambda: None
) -> NoReturn:
    """Run the exit hooks and exit, skipping the slow teardown of the `inherited` modules of a fork."""
    if not interpreter_exit.run_hooks():
        atexit.register(after_hooks)
        raise SystemExit(status)
    own = list(islice(reversed(sys.modules), max(0, len(sys.modules) - inherited)))
    project = [
        name
        for name in own
        if (
            record.is_project
            if (record := hidden.records.get(name))
            else not origins.is_library(origins.file_of(name))
        )
    ]
    after_hooks()
    _finalise(project)
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    if any(
        not origins.is_library(path) and not path.startswith(_SYSTEM_FOLDERS) for path in system.binaries()
    ):
        system.libc().exit(status)  # runs the destructors of the project's native code
    system.libc().fflush(None)
    exit_now(status)  # under coverage.py, `os._exit` would save the data once more


def _finalise(modules: list[str]) -> None:
    """Drop the data of the job's own modules, so that `__del__` runs and open files are flushed."""
    for name in modules:
        namespace = getattr(sys.modules.get(name), "__dict__", {})
        for key, value in list(namespace.items()):
            kind = type(value)
            if hasattr(kind, "__del__") or (kind in (list, dict, set, tuple) and not key.startswith("__")):
                namespace[key] = None
        value = None
