"""The pytest plugin that makes a session a slot's: it starts once, holds fixtures, and ends after the last job."""

import os
import traceback
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial

import pytest

from testrunner import system
from testrunner.protocol.clipping import clip, first_line
from testrunner.protocol.journal import Outcome, Problem, ProcessResult
from testrunner.protocol.requests import Files, Order
from testrunner.protocol.slot_requests import (
    ALONE,
    COSTLY_START_SECONDS,
    FAILED_IN_SLOT,
    RENEW,
    Prepare,
    SlotState,
)
from testrunner.protocol.unmocked import real
from testrunner.worker.compat import django_databases, inherited_state, pytest_session, pytest_shortcuts
from testrunner.worker.job_process import JobProcess
from testrunner.worker.plugin import partial_session
from testrunner.worker.plugin.forwarding import Forwarding
from testrunner.worker.server import collection_streams, fork_hazards, preload, seeds
from testrunner.worker.server.hidden_modules import StartAgain
from testrunner.worker.slot import footprint, job_changes
from testrunner.worker.slot.end_hooks import EndHooks
from testrunner.worker.slot.folders import Folders
from testrunner.worker.slot.held_fixtures import Held, HeldFixtures
from testrunner.worker.slot.job_changes import JobChanges
from testrunner.worker.slot.needs import FixtureNeeds, shared_params
from testrunner.worker.slot.preparation import Preparation
from testrunner.worker.slot.requests import Requests


class SlotSession:
    def __init__(self, job: JobProcess) -> None:
        assert job.preloaded
        self._job, self._order, self._preloaded = job, job.order, job.preloaded
        self._requests = Requests(job.order.folder, job.scratch)
        self._torn_down = Files(job.order.folder).torn_down
        self._children: set[int] = set()
        self._merged: set[tuple[str, int]] = set()
        self._open, self._memory = fork_hazards.open_files(), system.shared_memory()
        self._starting = ExitStack()
        self._start = self._starting.enter_context(footprint.tracking())
        # A conftest that no server could load may have drawn a name, which the slot's jobs then share.
        inherited = job.preloaded.conftests.folders() if job.preloaded.conftests else ()
        self._has_own_conftests = not set(job.order.slot.conftests) <= set(inherited)
        self._modules: list[str] = []  # those that ran in this process
        self._ran_all = True  # of their cases
        self._job_plugins: list[object] = []  # those of the one that is running here

    def join(self, config: pytest.Config, equip: Callable[[], list[object]]) -> None:
        """`equip` gets pytest ready for the job's present order, and returns the plugins that it has registered."""
        self._config, self._equip, self._began = config, equip, real.clock()
        self._usual_names = {*vars(config), "workerinput", "workeroutput"}
        self._starting.enter_context(self._start.keeping_calls_of(config, "add_cleanup"))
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

    def pytest_deselected(self) -> None:
        self._ran_all = False

    def _finish_starting(self) -> None:
        job, session = self._job, self._session
        self._starting.close()
        self._start_seconds = real.clock() - self._began
        self._end_hooks = EndHooks(session, self._start, self._usual_names, self._order.slot.knows_xdist)
        self._fixtures = HeldFixtures(self._config, self._preloaded, partial(job.start_again, ALONE))
        self._folders = Folders(session, self._preloaded)
        self._seeds = dict.fromkeys(("random", "numpy", "torch")) | seeds.seeded_states(job.hidden.find)
        for plugin in (self._fixtures, self._folders):
            self._config.pluginmanager.register(plugin)
        self._prepared = prepared = Preparation(
            session, self._fixtures, self._folders, self._hazard, self._tear_down
        )
        if not pytest_session.is_supported(session):
            prepared.unforkable = "this version of pytest cannot share its session"
        elif self._start.left_by_library:
            prepared.unforkable = (
                "an installed plugin starts something that it may stop at the end of each job"
            )
        elif hazard := self._hazard():
            prepared.unforkable = f"the start of the session {hazard}"
            prepared.runs_jobs = self._order.slot.may_run_jobs and self._start_seconds >= COSTLY_START_SECONDS

    def _hazard(self) -> str:
        return fork_hazards.lost_in_a_fork(fork_hazards.open_files() - self._open, self._memory)

    def _serve(self) -> Order | None:
        self._requests.answer(self._state())
        while not self._prepared.unforkable and (request := self._requests.next(self._before_forks)):
            if isinstance(request, Order):
                return request
            self._prepare(request)
            self._requests.answer(self._state())
        while self._prepared.unforkable and (order := self._requests.next_order()):
            self._run_here(order)
        return None

    def _state(self) -> SlotState:
        held, prepared = self._fixtures.held, self._prepared
        return SlotState(
            fixtures=[each.name for each in held],
            packages=sorted({each.package for each in held} - {""}),
            seconds=self._start_seconds + sum(each.seconds for each in held),
            is_exclusive=bool(prepared.unforkable)
            or self._start.by_project
            or bool(self._end_hooks.roots())
            or any(each.is_exclusive for each in held),
            is_in_vain=all(each.is_quick_value for each in held)
            and not all(each.is_plugins for each in held),
            refused=prepared.refused,
            unforkable=prepared.unforkable,
            runs_jobs=prepared.runs_jobs,
            own_fixtures=[each.name for each in prepared.latest] if prepared.runs_jobs else [],
            has_twin=self._requests.has_twin and not prepared.is_for_all,
        )

    def _before_forks(self) -> None:
        django_databases.close_connections()
        inherited_state.empty_pools()
        self._children.update(system.children() if system.has_children() else ())
        self._sockets = system.open_sockets() - self._requests.descriptors
        self._fixtures.flush_files(self._end_hooks.roots())
        self._job.instruments.pause()

    def _prepare(self, request: Prepare) -> None:
        job, prepared, held = self._job, self._prepared, self._fixtures.held
        job.instruments.enter(self._order)
        self._tear_down([each for each in held if not f"{request.folder}/".startswith(f"{each.package}/")])
        if request.wants:
            with collection_streams.captured(self._config):
                preload.import_prefix(self._preloaded)  # as each job will, before its first fixture
            job.hidden.keep_revealed()
        job.hidden.disturbed = True
        needs_twin = True
        for want in request.wants:
            if want.name not in prepared.refused and not prepared.unforkable:
                if needs_twin:
                    self._requests.keep_twin(False)
                    self._before_forks()
                    if self._requests.fork_twin():
                        return
                    job.instruments.enter(self._order)
                databases = django_databases.widened(want.databases, request.databases)
                prepared.set_up(
                    replace(want, databases=databases), may_run_jobs=self._order.slot.may_run_jobs
                )
                needs_twin = not all(each.is_quick_value for each in prepared.latest)
        self._requests.keep_twin(bool(prepared.unforkable))

    def _become_job(self, order: Order) -> None:
        job, fixtures = self._job, self._fixtures
        inherited_state.disown(self._children)
        is_spoiled = self._sockets - system.open_sockets() or os.path.exists(self._torn_down)
        for folder in self._start.empty_folders:  # a plugin may have removed it at the end of an earlier job
            os.makedirs(folder, 0o700, exist_ok=True)
        job.take_up(order, is_fork=True)
        seeds.restore_states(job.hidden.find, self._seeds)
        self._folders.show(os.path.commonpath(job.conftest_folders))
        self._folders.drop_others()
        changes = JobChanges(self._order.folder)
        hook_roots = self._end_hooks.roots()  # they cannot be found once the hooks are dropped
        with changes.aside(hook_roots):
            self._end_hooks.keep_the_jobs()
        fixtures.serve_a_fork(partial(self._changing, changes))
        if (
            self._has_own_conftests
            or self._start.by_project
            or not all(each.is_plugins for each in fixtures.held)
        ):
            self._doubt_failures()
        if is_spoiled:
            job.start_again(RENEW, "an earlier job has closed a connection or a fixture of the slot")
        self._start_job(may_ask=True)
        if fixtures.held or self._end_hooks.are_the_slots:
            pytest_shortcuts.register_without_fixtures(self._config, changes)
            self._config.add_cleanup(partial(self._save, changes, hook_roots))

    def _changing(self, changes: JobChanges, held: Held) -> AbstractContextManager[None]:
        if held.databases or held.footprint.is_shared:
            self._doubt_failures()
        return changes.aside(held.roots)

    def _doubt_failures(self) -> None:
        if self._job.order.slot.confirms_failures:
            self._job.hidden.doubt = self._job.hidden.doubt or (ALONE, FAILED_IN_SLOT)

    def _start_job(self, *, may_ask: bool) -> list[object]:
        needs = FixtureNeeds(self._job, self._fixtures, may_ask=may_ask)
        pytest_shortcuts.register_without_fixtures(self._config, needs)
        return [needs, *self._equip()]

    def _save(self, changes: JobChanges, hook_roots: list[object]) -> None:
        """If the teardown needs something that only this job has, the job runs it, and the slot is replaced."""
        self._fixtures.flush_files(hook_roots)
        if not changes.save() and not os.path.exists(self._torn_down):
            os.mkdir(self._torn_down)
            self._tear_down(self._fixtures.held, own_changes=changes.path)

    def _run_here(self, order: Order) -> None:
        """Run a job in the slot's own process, after those before it."""
        job, config, session = self._job, self._config, self._session
        self._fixtures.serve_in_place(
            lambda request, each: shared_params(pytest_session.case_of(request), each) == {}
        )
        job.take_up(order, is_fork=False)
        job.hidden.doubt = (ALONE, FAILED_IN_SLOT)
        self._folders.show(os.path.commonpath(job.conftest_folders))
        self._job_plugins = self._start_job(may_ask=False)
        self._modules += config.option.file_or_dir
        try:
            config.hook.pytest_collection(session=session)
            config.hook.pytest_runtestloop(session=session)
        except StartAgain:
            pytest_session.tear_down(session)
            pytest_session.forget_failures(session)
            self._ran_all = False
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

    def _tear_down(
        self, leaving: list[Held], further_roots: Sequence[object] = (), own_changes: str = ""
    ) -> None:
        roots = [*further_roots, *(root for each in leaving for root in each.roots)]
        if not (roots or leaving):
            return
        with collection_streams.as_in_a_case(self._config):
            errors = self._fixtures.tear_down(
                leaving, partial(job_changes.merge, self._order.folder, roots, self._merged, own_changes)
            )
        for name, error in errors:
            reason = first_line(f"{type(error).__name__}: {error}")
            detail = clip("".join(traceback.format_exception(error)))
            self._job.journal.write(
                Problem(
                    ProcessResult(
                        name if self._job.order is self._order else "", Outcome.ERRORED, reason, detail
                    )
                )
            )

    def _end(self) -> None:
        job, config, has_forked = self._job, self._config, not self._prepared.unforkable
        self._requests.keep_twin(False)
        pytest_session.tear_down(self._session)
        self._leave_job()
        job.instruments.enter(self._order)
        config.pluginmanager.register(_NothingToRun())
        self._tear_down(
            [] if os.path.exists(self._torn_down) else self._fixtures.held, self._end_hooks.roots()
        )
        self._end_hooks.keep_the_slots(and_the_jobs=not has_forked)
        config.option.file_or_dir = self._modules
        if not (self._modules and self._ran_all):
            partial_session.excuse_the_rest(config)
        if self._end_hooks.are_the_slots or self._modules:
            config.pluginmanager.register(Forwarding(config, job.journal, sends_import_warnings=False))


class _NothingToRun:
    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> bool:
        session.testscollected = 1  # or the hooks would be told that no tests were found
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> bool:
        return True
