"""The pytest plugin that makes a session a slot's: it starts once, holds fixtures, and ends after the last job."""

import inspect
import os
import traceback
from collections.abc import Callable, Generator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import pytest

from testrunner import system
from testrunner.protocol import origins
from testrunner.protocol.clipping import clip, first_line
from testrunner.protocol.journal import Outcome, Problem, ProcessResult
from testrunner.protocol.requests import Order
from testrunner.protocol.slot_requests import (
    ALONE,
    COSTLY_SECONDS,
    COSTLY_START_SECONDS,
    FAILED_IN_SLOT,
    FAILS,
    RENEW,
    Prepare,
    SlotState,
    Want,
)
from testrunner.protocol.unmocked import real
from testrunner.worker.compat import django_databases, inherited_state, pytest_session, pytest_shortcuts
from testrunner.worker.job_process import JobProcess
from testrunner.worker.plugin import partial_session
from testrunner.worker.plugin.forwarding import Forwarding
from testrunner.worker.server import collection_streams, fork_hazards, preload, seeds
from testrunner.worker.slot import footprint, job_changes
from testrunner.worker.slot.folders import Folders
from testrunner.worker.slot.held_fixtures import Held, HeldFixtures
from testrunner.worker.slot.job_changes import JobChanges
from testrunner.worker.slot.needs import Needs, shared_params
from testrunner.worker.slot.requests import Requests
from testrunner.worker.slot.watched_objects import WatchedObjects

_END_HOOKS = ("pytest_sessionfinish", "pytest_terminal_summary", "pytest_unconfigure")


class SlotSession:
    def __init__(self, job: JobProcess) -> None:
        assert job.preloaded
        self._job, self._order, self._preloaded = job, job.order, job.preloaded
        self._requests = Requests(job.order.folder, job.scratch)
        self._changes_path = os.path.join(job.order.folder, "changes")
        self._merged: set[int] = set()
        self._open, self._memory = fork_hazards.open_files(), system.shared_memory()
        self._starting = ExitStack()
        self._footprint = self._starting.enter_context(footprint.tracking())
        inherited = job.preloaded.conftests.folders() if job.preloaded.conftests else ()
        self._has_own_conftests = not set(job.order.slot.conftests) <= set(
            inherited
        )  # perhaps with a random name
        self._refused: dict[str, str] = {}
        self._unforkable = ""
        self._runs_jobs = False
        self._is_for_all = False  # every case uses the fixture that cannot be forked
        self._forkable = 0  # how many of the fixtures were there when it last forked a twin
        self._changes: JobChanges | None = None  # only in a job's fork
        self._modules: list[str] = []  # those that ran in this process
        self._job_plugins: list[object] = []  # those of the one that is running here
        self._ran_all = True  # of their cases

    def join(self, config: pytest.Config, equip: Callable[[], list[object]]) -> None:
        """`equip` gets pytest ready for the job's present order, and returns the plugins that it has registered."""
        self._config, self._equip, self._began = config, equip, real.clock()
        self._usual_names = {*vars(config), "workerinput", "workeroutput"}
        self._starting.enter_context(self._footprint.keeping_calls_of(config, "add_cleanup"))
        config.pluginmanager.register(self)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> Generator[None, None, None]:
        """Returns in the fork of each job, which goes on to collect, and in the slot when it is to end."""
        self._session = session
        self._usual_names.update(vars(session))
        yield
        self._finish_starting()
        order = None
        try:
            order = self._serve()
        except KeyboardInterrupt:
            self._ran_all = False
        if order:
            self._become_job(order)
        else:
            self._end()

    def _finish_starting(self) -> None:
        job, config, session = self._job, self._config, self._session
        self._starting.close()
        if not self._footprint.by_project:  # so each job can end the session as if it had started it
            while self._footprint.last_calls:
                config.add_cleanup(self._footprint.last_calls.pop(0))
        self._start_seconds = real.clock() - self._began
        self._fixtures = HeldFixtures(config, self._preloaded)
        self._fixtures.on_misfit = partial(job.start_again, ALONE)
        self._folders = Folders(session, self._preloaded)
        self._seeds = dict.fromkeys(("random", "numpy", "torch")) | seeds.seeded_states(job.hidden.find)
        for plugin in (self._fixtures, self._folders):
            config.pluginmanager.register(plugin)
        if not pytest_session.is_supported(session):
            self._unforkable = "this version of pytest cannot share its session"
        elif self._footprint.left_by_library:
            self._unforkable = "an installed plugin starts something that it may stop at the end of each job"
        elif hazard := self._hazard():
            self._unforkable = f"the start of the session {hazard}"
            self._runs_jobs = self._order.slot.may_run_jobs and self._start_seconds >= COSTLY_START_SECONDS

    def _hazard(self) -> str:
        return fork_hazards.lost_in_a_fork(fork_hazards.open_files() - self._open, self._memory)

    def _serve(self) -> Order | None:
        self._requests.answer(self._state())
        while not self._unforkable and (request := self._requests.next(self._before_forks)):
            if isinstance(request, Order):
                return request
            self._prepare(request)
            self._requests.answer(self._state())
        while self._unforkable and (order := self._requests.next_order()):
            self._run_here(order)
        return None

    def _state(self) -> SlotState:
        held = self._fixtures.held
        return SlotState(
            fixtures=[each.name for each in held],
            packages=sorted({each.package for each in held} - {""}),
            seconds=self._start_seconds + sum(each.seconds for each in held),
            is_exclusive=self._footprint.by_project or any(each.is_exclusive for each in held),
            refused=self._refused,
            unforkable=self._unforkable,
            runs_jobs=self._runs_jobs,
            own_fixtures=[each.name for each in held[self._forkable :]] if self._runs_jobs else [],
            has_twin=self._requests.has_twin and not self._is_for_all,
        )

    def _before_forks(self) -> None:
        django_databases.close_connections()
        self._sockets = system.open_sockets() - self._requests.descriptors
        roots = [root for held in self._fixtures.held for root in held.roots]
        WatchedObjects([*roots, *self._end_roots()]).flush_files()
        self._job.instruments.pause()

    def _prepare(self, request: Prepare) -> None:
        job, fixtures = self._job, self._fixtures
        job.instruments.enter(self._order)
        outside = (each for each in fixtures.held if not f"{request.folder}/".startswith(f"{each.package}/"))
        self._tear_down(list(outside))
        if request.wants:
            with collection_streams.captured(self._config):
                preload.import_prefix(self._preloaded)  # as each job will, before its first fixture
            job.hidden.keep_revealed()
        job.hidden.disturbed = True
        for want in request.wants:
            if want.name not in self._refused and not self._unforkable:
                self._before_forks()
                if self._requests.fork_twin():
                    return
                job.instruments.enter(self._order)
                self._set_up(want)
                self._requests.keep_twin(bool(self._unforkable))

    def _set_up(self, want: Want) -> None:
        fixtures = self._fixtures
        self._forkable = len(fixtures.held)
        fixtures.databases = want.databases
        self._folders.show(want.folders[-1] if want.folders else os.sep)
        with ExitStack() as stack:
            stack.enter_context(collection_streams.as_in_a_case(self._config))
            stack.enter_context(django_databases.choosing(want.databases))
            stack.enter_context(pytest.MonkeyPatch.context()).setattr(self._session, "items", _NoCases())
            stack.callback(self._folders.show, os.sep)
            stack.callback(pytest_session.tear_down, self._session)
            try:
                request = pytest_session.stand_in_request(self._folders.enter(want.folders), want.params)
                self._is_for_all = not want.folders and want.name in request.fixturenames
                for name in (*(name for name in want.after if name not in self._refused), want.name):
                    request.getfixturevalue(name)
            except _ReadCases:
                self._refused[want.name] = "reads the session's cases"
            except (Exception, pytest.fail.Exception, pytest.skip.Exception, pytest.exit.Exception):
                self._refused[want.name] = FAILS
        new = fixtures.held[self._forkable :]
        seconds = sum(each.seconds for each in new)
        if hazard := self._hazard():
            self._runs_jobs = seconds >= COSTLY_SECONDS and self._order.slot.may_run_jobs
            if not self._runs_jobs:
                self._refused[want.name] = hazard
                self._tear_down(new)
                hazard = self._hazard()
            self._unforkable = hazard and f"the session fixture {want.name} {hazard}"
        elif any(each.params and each.finalizers and each.footprint.is_shared for each in new):
            self._refused[want.name] = "has parameters whose values may use the same files or addresses"
            self._tear_down(new)

    def _become_job(self, order: Order) -> None:
        job, config, fixtures = self._job, self._config, self._fixtures
        inherited_state.disown()
        is_spoiled = bool(self._sockets - system.open_sockets())
        job.take_up(order, is_fork=True)
        seeds.restore_states(job.hidden.find, self._seeds)
        self._folders.show(os.path.commonpath(job.conftest_folders))
        self._folders.drop_others()
        self._changes = changes = JobChanges(self._changes_path)
        with changes.aside(self._end_roots()):
            pytest_session.drop_hooks(config, _END_HOOKS, self._is_the_slots)
        fixtures.supplying = lambda held: changes.aside(held.roots)
        fixtures.may_keep, fixtures.is_slot = lambda *_: False, False
        if (
            self._has_own_conftests
            or self._footprint.by_project
            or not all(each.is_trivial for each in fixtures.held)
        ):
            job.hidden.doubt = job.hidden.doubt or (ALONE, FAILED_IN_SLOT)
        if is_spoiled:
            job.start_again(RENEW, "a connection that the slot holds has been closed")
        self._start_job(may_ask=True)
        config.add_cleanup(self._save_changes)

    def _start_job(self, *, may_ask: bool) -> list[object]:
        needs = Needs(self._job, self._fixtures, may_ask=may_ask)
        pytest_shortcuts.register_without_fixtures(self._config, needs)
        return [needs, *self._equip()]

    def _save_changes(self) -> None:
        if self._changes and not self._changes.save():
            with suppress(KeyboardInterrupt):  # there is nothing left to unwind
                self._job.start_again(ALONE, "its cases leave objects for the teardown of a session fixture")

    def _run_here(self, order: Order) -> None:
        """Run a job in the slot's own process, after those before it."""
        job, config, session, fixtures = self._job, self._config, self._session, self._fixtures
        fixtures.show_all()
        fixtures.may_keep = lambda request, each: shared_params(pytest_session.case_of(request), each) == {}
        job.take_up(order, is_fork=False)
        job.hidden.doubt = (ALONE, FAILED_IN_SLOT)
        self._folders.show(os.path.commonpath(job.conftest_folders))
        self._job_plugins = self._start_job(may_ask=False)
        self._modules += config.option.file_or_dir
        try:
            config.hook.pytest_collection(session=session)
            config.hook.pytest_runtestloop(session=session)
        except (Exception, pytest.fail.Exception) as error:
            job.start_again(ALONE, f"it raised {type(error).__name__} in a process that other modules share")
        job.finish(pytest.ExitCode.OK)
        self._leave_job()
        self._requests.end_order()

    def _leave_job(self) -> None:
        while self._job_plugins:
            self._config.pluginmanager.unregister(self._job_plugins.pop())
        if self._job.order is not self._order:
            self._job.take_up(self._order, is_fork=False)
            self._equip()

    def pytest_deselected(self) -> None:
        self._ran_all = False

    def _is_the_slots(self, hook: Any) -> bool:
        """Whether a hook that ends the session runs once in the slot, as it may undo what the start has done."""
        return self._footprint.by_project and not origins.is_library(inspect.getfile(hook.function))

    def _end_roots(self) -> list[object]:
        """What the slot's own hooks can reach when the session ends."""
        callers = (getattr(self._config.pluginmanager.hook, name) for name in _END_HOOKS)
        hooks = [
            hook.function for caller in callers for hook in caller.get_hookimpls() if self._is_the_slots(hook)
        ]
        attributes = (vars(self._config) | vars(self._session)).items() if hooks else ()
        added = [value for name, value in attributes if name not in self._usual_names]
        return [*hooks, *added, *self._footprint.last_calls]

    def _tear_down(self, leaving: list[Held], further_roots: list[object] | None = None) -> None:
        roots = [*(further_roots or ()), *(root for each in leaving for root in each.roots)]
        if not (roots or leaving):
            return
        with collection_streams.as_in_a_case(self._config):
            errors = self._fixtures.tear_down(
                leaving, lambda: job_changes.merge(self._changes_path, roots, self._merged)
            )
        for name, error in errors:
            reason = first_line(f"{type(error).__name__}: {error}")
            detail = clip("".join(traceback.format_exception(error)))
            self._job.journal.write(Problem(ProcessResult(name, Outcome.ERRORED, reason, detail)))

    def _end(self) -> None:
        job, config = self._job, self._config
        self._requests.keep_twin(False)
        pytest_session.tear_down(self._session)
        self._leave_job()
        job.instruments.enter(self._order)
        config.pluginmanager.register(_NothingToRun())
        self._tear_down(self._fixtures.held, self._end_roots())
        for call in self._footprint.last_calls:
            config.add_cleanup(call)
        config.option.file_or_dir = self._modules
        if not (self._modules and self._ran_all):
            partial_session.excuse_the_rest(config)
        if self._footprint.by_project or self._unforkable:
            config.pluginmanager.register(Forwarding(config, job.journal, sends_import_warnings=False))
        if not self._unforkable:  # each job has run the others

            def is_the_jobs(hook: Any) -> bool:
                path = inspect.getfile(hook.function)
                return not (self._is_the_slots(hook) or origins.is_pytests(path) or origins.is_standard(path))

            pytest_session.drop_hooks(config, _END_HOOKS, is_the_jobs)


class _NothingToRun:
    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        session.testscollected = 1  # or the hooks would be told that no tests were found
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> bool:
        return True


class _ReadCases(BaseException):
    """A fixture has looked at the session's cases, which differ between jobs."""


class _NoCases(list[pytest.Item]):
    def _refuse(self, *_: object) -> Any:
        raise _ReadCases

    __iter__ = __len__ = __getitem__ = __contains__ = _refuse
