"""The pytest plugin that keeps session fixtures beyond the case that sets them up, and supplies them later."""

import warnings
from collections.abc import Callable, Generator, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pytest

from testrunner.protocol import origins
from testrunner.protocol.unmocked import real
from testrunner.worker.compat import django_databases, pytest_session
from testrunner.worker.server import seeds
from testrunner.worker.server.preload import Preloaded
from testrunner.worker.slot import footprint
from testrunner.worker.slot.effects import EffectRecorder, Effects
from testrunner.worker.slot.footprint import Footprint
from testrunner.worker.slot.watched_objects import WatchedObjects

_QUICK_SECONDS = 0.02  # about what forking a job takes
_SUPPLIED = object()  # the hook's result, since None would make pytest set the fixture up


@dataclass(eq=False)
class Held:
    """One value of a session or package fixture."""

    definition: pytest.FixtureDef[Any]
    request: pytest.FixtureRequest
    value: object = None
    arguments: list[tuple[str, object]] = field(default_factory=list)  # the fixtures that it requested
    params: dict[str, object] = field(default_factory=dict)  # its own, and those of its arguments
    finalizers: list[Callable[[], object]] = field(default_factory=list)
    effects: Effects = field(default_factory=Effects)
    footprint: Footprint = field(default_factory=Footprint)
    seconds: float = 0.0
    databases: list[list[str]] = field(default_factory=list)  # if it is pytest-django's
    models: set[Any] = field(default_factory=set)

    @property
    def name(self) -> str:
        return self.definition.argname

    @property
    def package(self) -> str:
        node = self.request.node
        return "" if isinstance(node, pytest.Session) else str(node.path)

    @property
    def roots(self) -> list[object]:
        """What its teardown may use."""
        return list(self.finalizers)

    def lacks(self, databases: list[list[str]]) -> bool:
        return any(set(wanted) - set(made) for wanted, made in zip(databases, self.databases, strict=False))

    @property
    def is_quick_value(self) -> bool:
        return self.seconds < _QUICK_SECONDS and not (self.is_exclusive or self.footprint.by_project)

    @property
    def is_plugins(self) -> bool:
        """Whether an installed plugin defines it. Many have one that every case uses."""
        return origins.is_library(pytest_session.file_of(self.definition.func))

    @property
    def is_exclusive(self) -> bool:
        """Whether a second set-up of the fixture must wait until this one has been torn down."""
        return bool(self.finalizers) or self.footprint.is_shared


class HeldFixtures:
    def __init__(self, config: pytest.Config, preloaded: Preloaded, on_misfit: Callable[[str], None]) -> None:
        """`on_misfit` is told why a fixture that it has begun to supply does not suit the case, and must raise."""
        self.held: list[Held] = []  # in the order of their set-up
        self.databases: list[list[str]] = []  # those that the present job needs
        self.cases: list[pytest.Item] = []  # those of the present job
        self.on_missing: Callable[[pytest.FixtureRequest, Any, str], None] = lambda *_: None
        self._config, self._preloaded, self._on_misfit = config, preloaded, on_misfit
        self._hides = True  # a fixture's effects last only while it is supplied
        self._is_fork = False
        self._may_keep: Callable[[pytest.FixtureRequest, Any], bool] = lambda request, definition: True
        self._changing: Callable[[Held], AbstractContextManager[None]] = lambda _: nullcontext()
        self._recording: dict[int, Held] = {}  # by the identity of the request
        self._recorders: list[EffectRecorder] = []
        self._active: dict[str, Held] = {}  # the latest of each name
        self._supplied: dict[int, Held] = {}  # by the identity of a request that the inner hook is to answer

    @pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_fixture_setup")
    def pytest_fixture_setup_around(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        if request.scope not in ("session", "package"):
            return (yield)
        with self._recorders[-1].paused() if self._recorders else nullcontext():
            held, difference = self._look_up(fixturedef, request)
            if held:
                self._supply(held, request)
                self._supplied[id(request)] = held
                yield
                return held.value
            self.on_missing(request, fixturedef, difference)
            if not self._may_keep(request, fixturedef):
                return (yield)
            with ExitStack() as stack:
                self._record(Held(fixturedef, request), stack)
                return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> object:
        if held := self._supplied.pop(id(request), None):
            pytest_session.supply(fixturedef, request, held.value)
            return _SUPPLIED
        return None

    @pytest.hookimpl(wrapper=True, trylast=True, specname="pytest_fixture_setup")
    def pytest_fixture_setup_inside(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        """Take the fixture's own finalizers before other plugins wrap them for the present case, as allure does."""
        if (held := self._recording.pop(id(request), None)) is None:
            return (yield)
        earlier = pytest_session.finalizers_of(fixturedef, request)
        value = yield
        held.finalizers = pytest_session.take_finalizers(fixturedef, request, keep=earlier)
        return value

    def _look_up(self, definition: Any, request: pytest.FixtureRequest) -> tuple[Held | None, str]:
        """The value that setting the fixture up would give now. If there is none, why those that are held differ."""
        difference = ""
        for held in self.held:
            if held.definition is not definition:
                continue
            if getattr(held.request, "param", None) is not getattr(request, "param", None):
                difference = difference or "has another parameter here"
            elif not all(request.getfixturevalue(name) is value for name, value in held.arguments):
                difference = "needs a fixture that is another one here"
            else:
                return held, ""
        return None, difference

    def _supply(self, held: Held, request: pytest.FixtureRequest) -> None:
        self._active[held.name] = held
        if self._hides:
            with self._changing(held):
                if difference := held.effects.repeat():
                    self._on_misfit(f"the session fixture {held.name} {difference}")
            seeds.restore_states(self._preloaded.modules.find, held.effects.seeds)
            request.addfinalizer(partial(self._withdraw, held))
            for each in held.effects.warnings:
                warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
        if held.databases and self.databases:
            blocker = request.getfixturevalue("django_db_blocker")
            request.addfinalizer(django_databases.add_tables(held.models, self.databases[0], blocker))
            request.addfinalizer(
                django_databases.keep_rows(self.cases, self.databases[0], blocker, is_fork=self._is_fork)
            )

    def _withdraw(self, held: Held) -> None:
        if self._hides:
            with self._changing(held):
                held.effects.undo(imports=not self._is_fork)

    def _record(self, held: Held, stack: ExitStack) -> None:
        """Watch the set-up until `stack` closes, and keep the fixture if the set-up has worked."""
        definition, request = held.definition, held.request
        plain, self._recording[id(request)] = request.getfixturevalue, held

        def getfixturevalue(name: str) -> object:
            value = plain(name)
            if name != "request":
                held.arguments.append((name, value))
                held.params |= self._active[name].params if name in self._active else {}
            return value

        def keep(error: object, *_: object) -> None:
            del vars(request)["getfixturevalue"]
            self._recording.pop(id(request), None)
            held.finalizers[:0] = held.footprint.last_calls
            if error or not definition.cached_result:
                for call in held.finalizers:
                    request.addfinalizer(call)
                self._withdraw(held)
                # Without a result pytest would skip the fixture's finalizers, and trip over them later.
                if not definition.cached_result:
                    pytest_session.supply(definition, request, None)
                return
            held.value = definition.cached_result[0]
            held.params |= {held.name: request.param} if hasattr(request, "param") else {}
            if django_databases.is_plugins_own(definition):
                held.databases, held.models = self.databases, django_databases.models()
            self.held.append(held)
            self._active[held.name] = held
            request.addfinalizer(partial(self._withdraw, held))

        arguments = list(map(getfixturevalue, definition.argnames))
        vars(request)["getfixturevalue"] = getfixturevalue
        stack.push(keep)
        held.footprint = stack.enter_context(footprint.tracking())
        stack.enter_context(held.footprint.keeping_calls_of(self._config, "add_cleanup"))
        if self._hides:
            roots = [definition.func, *arguments]
            self._recorders.append(recorder := EffectRecorder(roots, self._preloaded))
            stack.callback(self._recorders.pop)
            stack.enter_context(recorder.recording())
            held.effects = recorder.effects
        start = real.clock()
        stack.callback(lambda: setattr(held, "seconds", real.clock() - start))

    def flush_files(self, further_roots: Iterable[object]) -> None:
        """In a slot this also reads the code of the teardowns, once for all its jobs."""
        values = (held.value for held in self.held if held.footprint.is_shared)
        roots = (root for held in self.held for root in held.roots)
        WatchedObjects([*values, *roots, *further_roots]).flush_files()

    def serve_a_fork(self, changing: Callable[[Held], AbstractContextManager[None]]) -> None:
        """Keep no further fixture. `changing` is entered while the effects of one are applied or undone."""
        self._is_fork, self._changing, self._may_keep = True, changing, lambda *_: False

    def serve_in_place(self, may_keep: Callable[[pytest.FixtureRequest, Any], bool]) -> None:
        """For jobs that run in the slot's own process: the effects of all fixtures stay, as in any session."""
        self._show_all()
        self._hides, self._may_keep = False, may_keep

    def _show_all(self) -> None:
        """Apply the effects of all fixtures. An import that has been made here before needs no check."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(self._preloaded.modules, "on_stale", lambda *_: None)
            for held in self.held if self._hides else ():
                held.effects.apply()

    def tear_down(
        self, leaving: Iterable[Held], before: Callable[[], None]
    ) -> list[tuple[str, BaseException]]:
        """Tear these down, the newest first, and return the names and errors of those that fail.

        `before` is called with all effects in place.
        """
        leaving, errors = list(leaving), list[tuple[str, BaseException]]()
        for held in self.held:
            pytest_session.supply(held.definition, held.request, held.value)
        self._show_all()
        before()
        for held in reversed(leaving):
            for finalizer in reversed(held.finalizers):
                try:
                    finalizer()
                except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:
                    errors.append((held.name, error))
        for held in reversed(self.held):
            held.definition.cached_result = None
            if self._hides:
                held.effects.undo(imports=not self._is_fork)
        self.held = [held for held in self.held if held not in leaving]
        return errors
