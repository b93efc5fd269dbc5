"""The life of a job's process: taking up its order, and ending as an interpreter would."""

import atexit
import faulthandler
import gc
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import islice
from typing import NoReturn

from testrunner.worker import origins, ports, punctual, system, warm_spawn
from testrunner.worker.inheritance import Inheritance, LateImports, StalenessCheck, reseed
from testrunner.worker.instruments import Instruments
from testrunner.worker.journal import Journal
from testrunner.worker.protocol import STACKS_SIGNAL, Boot, Order
from testrunner.worker.unmocked import real

_PYTEST_COULD_NOT_START = (3, 4)


def redirect(old: str, path: str, flags: int = os.O_WRONLY | os.O_APPEND) -> None:
    """Point every descriptor that leads to `old`, and so every stream that anyone kept, at `path`."""
    new = os.open(path, flags | os.O_CREAT, 0o600)
    for descriptor, target in system.descriptors().items():
        if target == old and descriptor != new:
            os.dup2(new, descriptor, inheritable=os.get_inheritable(descriptor))
    os.close(new)


class JobProcess:
    def __init__(
        self, order: Order, boot: Boot, instruments: Instruments, inheritance: Inheritance | None
    ) -> None:
        """`inheritance` is None in a fresh interpreter."""
        self.order = order
        self.root = boot.root
        self.interactive = boot.interactive and bool(order.modules) and order.limit != 0
        self.journal = Journal(order.files.journal)
        self.began = real.clock()
        self.instruments = instruments
        self._forked = inheritance is not None
        self._inherited = len(sys.modules)
        self._late = LateImports()
        self._stacks = os.open(order.files.stacks, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        os.environ.update(order.env)
        if not self.interactive:
            self._take_own_log()
        self._check = StalenessCheck(inheritance) if inheritance and inheritance.preloaded else None
        if self._forked:
            reseed()
            sys.meta_path.insert(0, self._late)
            gc.enable()
            if order.ranks > 1:
                punctual.install()
        self.watch_for_faults()
        self.journal.write("began", pid=os.getpid())
        if system.POSIX and order.ranks == 1:
            ports.take_turns(boot.scratch, self.journal)
        if order.warm_spawn:
            warm_spawn.install(order, boot)
        instruments.enter(order)

    def _take_own_log(self) -> None:
        if self._forked:  # the server may have kept copies of its streams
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

    def is_stale(self, unrewritten: Sequence[str] = (), *, failed: bool = False) -> bool:
        """Call once the module is imported. If so, the runner starts the job again from a colder process."""
        check, self._check = self._check, None
        if reason := check.conclude(unrewritten, failed) if check else "":
            self.journal.write("stale", reason=reason)
        return bool(reason)

    def end(self, status: int) -> NoReturn:
        self.watch_for_faults()
        if self.order.modules and status in _PYTEST_COULD_NOT_START:
            self.is_stale(failed=True)
        self.journal.write("finished", status=status, imports=self._late.libraries())
        if not self._forked:
            raise SystemExit(status)
        exit_quickly(status, self._inherited, self.instruments.finish)


def exit_quickly(status: int, inherited: int, after_hooks: Callable[[], None] = lambda: None) -> NoReturn:
    """The interpreter's own exit would spend far longer taking apart the `inherited` modules of a fork."""
    sys.modules["threading"]._shutdown()
    atexit._run_exitfuncs()
    own = list(islice(reversed(sys.modules), max(0, len(sys.modules) - inherited)))
    paths = {name: path for name in own if not origins.is_library(path := origins.file_of(name))}
    after_hooks()
    _finalise(list(paths))
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(Exception):
            stream.flush()  # type: ignore[union-attr]
    if any(not path.endswith(".py") for path in paths.values()):
        system.libc().exit(status)  # runs the destructors of the project's native code
    system.libc().fflush(None)
    os._exit(status)


def _finalise(modules: list[str]) -> None:
    """Drop the data of the job's own modules, so that `__del__` runs and open files are flushed."""
    for name in modules:
        namespace = getattr(sys.modules.get(name), "__dict__", {})
        for key, value in list(namespace.items()):
            kind = type(value)
            if hasattr(kind, "__del__") or (kind in (list, dict, set, tuple) and not key.startswith("__")):
                namespace[key] = None
        value = None
