"""Hiding what a fixture imports as it is set up, in the way that a server hides what it preloads."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from testrunner.protocol import origins
from testrunner.protocol.slot_requests import ALONE
from testrunner.worker.compat import import_hook
from testrunner.worker.server.fork_hazards import HazardWatch
from testrunner.worker.server.hidden_modules import HiddenModules, Step
from testrunner.worker.server.preload import Preloaded


class Imported(NamedTuple):
    """An import by the project's code. A job repeats it by replaying its record, with all the checks of that."""

    name: str
    modules: HiddenModules
    undo: list[Callable[[], None]]

    def apply(self) -> None:
        known = len(self.modules.undo)
        __import__(self.name)
        self.undo[:], self.modules.undo[known:] = self.modules.undo[known:], []

    def hide(self) -> None:
        self.modules.undo[:], self.undo[:] = self.undo, []
        self.modules.hide()


class _Lenient(HazardWatch):
    """A slot is no server: what it draws at random is its own, and it checks its threads after each fixture."""

    def flag(self, hazard: str) -> Any:
        pass


class FixtureImports:
    """Hears of imports. Those that a library makes as it works stay in place, as in any long session."""

    def __init__(
        self, preloaded: Preloaded, before: Callable[[], None], after: Callable[[Imported | None], None]
    ) -> None:
        """`before` and `after` are called around each import by the project's code that loads something."""
        self._preloaded, self._before, self._after = preloaded, before, after
        self._usual = import_hook.observer
        self._loads: list[tuple[Any, ExitStack]] = []  # each import under way: who hears of it, and its end

    @contextmanager
    def listening(self, is_on: bool = True) -> Iterator[None]:
        earlier, import_hook.observer = import_hook.observer, self if is_on else self._usual
        try:
            yield
        finally:
            import_hook.observer = earlier

    def supply(self, name: str) -> None:
        if name in sys.modules:
            return
        observer = self._begin(name, stack := ExitStack())
        self._loads.append((observer, stack))
        try:
            observer.supply(name)
        finally:
            if name in sys.modules or sys.exception():
                self._loads.pop()[1].close()

    def loading(self, name: str) -> None:
        self._loads[-1][0].loading(name)

    def loaded(self, name: str) -> None:
        try:
            self._loads[-1][0].loaded(name)
        finally:
            self._loads.pop()[1].close()

    def _begin(self, name: str, stack: ExitStack) -> Any:
        modules, recorder = self._preloaded.modules, self._preloaded.recorder
        if not _is_for_the_project():
            if name.rpartition(".")[2] != "conftest":  # what that imports is the project's doing
                known = set(sys.modules)
                stack.callback(lambda: modules.keep(sys.modules.keys() - known))
                stack.enter_context(self.listening(is_on=False))
            return self._usual
        self._before()
        modules.undo.clear()
        stack.callback(
            lambda: self._after(Imported(name, modules, modules.undo[:]) if name in sys.modules else None)
        )
        recorder.refuse, recorder.is_captured = lambda hazard: None, True
        stack.enter_context(self.listening())
        stack.enter_context(_Lenient(lambda *_: sys.exit(), recorder))
        stack.enter_context(recorder.recording(Step(ALONE)))
        return recorder


def _is_for_the_project() -> bool:
    """Whether the project's code makes the import, be it through mock or pytest."""
    paths = (frame.f_code.co_filename for frame in origins.stack())
    others = (path for path in paths if not (origins.is_standard(path) or origins.is_pytests(path)))
    return not origins.is_library(next(others, "<none>"))
