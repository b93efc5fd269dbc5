"""Starting the user's own pytest, and stepping in between its start-up and its session.

A server forks at that point: plugins and conftest files are imported and arguments are parsed,
while every `pytest_configure`, fixture and test runs in the job or in its slot.
"""

import os
import socket
import sys
import traceback
from collections.abc import Callable, Generator
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, NoReturn

import pytest

from testrunner import system
from testrunner.protocol.case_filters import Remaining, Share
from testrunner.protocol.clipping import clip, first_line
from testrunner.protocol.journal import Outcome, Positionals, Problem, ProcessResult
from testrunner.protocol.requests import Boot, Extension, Loaded, Order
from testrunner.protocol.slot_requests import OWN_START
from testrunner.worker import probe, secret_watch
from testrunner.worker.compat import pytest_shortcuts
from testrunner.worker.compat.pytest_conftests import Conftests
from testrunner.worker.compat.pytest_shortcuts import QuickFixtureSearch
from testrunner.worker.compat.pytest_tmp_path import TmpPath
from testrunner.worker.job_process import JobProcess, redirect
from testrunner.worker.observe.instruments import Instruments
from testrunner.worker.plugin import marker, project_options, unittest_names, xdist_roles
from testrunner.worker.plugin.controller import ControllerPlugin
from testrunner.worker.plugin.failure_log import FailureLog
from testrunner.worker.plugin.forwarding import Forwarding
from testrunner.worker.plugin.implicit_submodules import ImplicitSubmodules
from testrunner.worker.plugin.objections import Objections
from testrunner.worker.plugin.outcomes import Outcomes
from testrunner.worker.plugin.scope import Scope
from testrunner.worker.plugin.summary import SummaryPlugin
from testrunner.worker.plugin.survey import SurveyPlugin
from testrunner.worker.server import serve
from testrunner.worker.server.fork_hazards import HazardWatch
from testrunner.worker.server.hidden_modules import StartAgain
from testrunner.worker.server.preload import Extending, Preloaded

if TYPE_CHECKING:
    from testrunner.worker.slot.session import SlotSession


def run(job: JobProcess) -> int:
    conftests = Conftests(job.conftest_folders if job.order.modules else None)
    gate = Gate(lambda _: job, conftests)
    gate.open_slot(job)
    return _main(job.order.args, gate, job.instruments)


def start_and_serve(
    requests: socket.socket, request: Extension, boot: Boot, instruments: Instruments, preloaded: Preloaded
) -> NoReturn:
    """Start pytest, and be a server from the moment that it has parsed its arguments."""
    start = _ServerStart(boot, instruments, preloaded)
    start.take_on(request, requests)
    status = _main(request.args, start.gate, instruments, *[start] * (request.kind == "plugins"))
    if start.gate.job:
        start.gate.job.end(status)
    os._exit(status)


class _ServerStart:
    """pytest's start in a server. As a plugin, it also makes a server of the moment before the conftests."""

    def __init__(self, boot: Boot, instruments: Instruments, preloaded: Preloaded) -> None:
        self.gate = Gate(self._fork_job, Conftests(None))
        self._boot, self._instruments, self._preloaded = boot, instruments, preloaded
        self._job: JobProcess | None = None

    def take_on(self, request: Extension, requests: socket.socket) -> None:
        self._requests, self._extending = requests, Extending(request, self._preloaded, requests)
        if request.kind == "pytest":
            self._preloaded.conftests = self.gate.conftests
            self.gate.conftests.first = request.steps if request.steps[0] else None
        self.gate.watch = self._extending.watch
        self._extending.announce()
        self._extending.watch.__enter__()

    def _serve(self, loaded: Loaded, *, is_paused: bool) -> None:
        request, requests, self._boot = serve.serve(
            self._requests, loaded, self._boot, self._instruments, self._preloaded, is_paused=is_paused
        )
        if isinstance(request, Order):
            self._job = JobProcess(request, self._boot, self._instruments, self._preloaded)
        else:
            self.take_on(request, requests)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_load_initial_conftests(self) -> Generator[None, None, None]:
        self._serve(self._extending.conclude_plugins(), is_paused=True)
        if job := self._job:
            if job.order.kind == "probe":
                job.end(probe.run(job))
            self.gate.conftests.first = job.conftest_folders if job.order.modules else None
            self.gate.job = job
            self.gate.open_slot(job)
        return (yield)

    def _fork_job(self, config: pytest.Config) -> JobProcess:
        if not self._job:
            self._extending.watch.__exit__()
            config.pluginmanager.register(QuickFixtureSearch(config))
            pytest_shortcuts.speed_up_fixtures()
            self._serve(self._extending.conclude_conftests(), is_paused=False)
        assert self._job
        return self._job


def _main(args: list[str], gate: "Gate", instruments: Instruments, *further: object) -> int:
    sys.path.insert(0, os.getcwd())  # as `python -m pytest` does
    sys.argv = [os.path.join(os.path.dirname(pytest.__file__), "__main__.py"), *args]
    # Libraries that start worker processes look for the main module, as anyio and multiprocessing do.
    vars(sys.modules["__main__"]).update(__file__=sys.argv[0], __spec__=find_spec("pytest.__main__"))
    plugins = [marker, project_options, unittest_names, gate, gate.conftests, instruments.pytest_plugin()]
    try:
        return int(pytest.main(list(args), plugins=[*plugins, *further]))
    except StartAgain:
        return pytest.ExitCode.INTERRUPTED


class Gate:
    def __init__(
        self,
        obtain_job: Callable[[pytest.Config], JobProcess],
        conftests: Conftests,
    ) -> None:
        self.conftests = conftests
        self.job: JobProcess | None = None
        self._obtain_job = obtain_job
        self.watch: HazardWatch | None = None
        self._captures: list[str] = []
        self._until_session = pytest.MonkeyPatch()
        self._slot: SlotSession | None = None

    def open_slot(self, job: JobProcess) -> None:
        """A slot must see all of the project's code that runs in its process."""
        if job.order.kind == "slot" and not self._slot:
            from testrunner.worker.slot import session

            self._slot = session.SlotSession(job)

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> None:
        xdist_roles.stand_in(early_config)
        if early_config.known_args_namespace.capture == "fd" and system.LINUX:
            streams = system.descriptors()
            self._captures = [streams[1], streams[2]]
            if self.watch:
                self.watch.ignore(self._captures)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, int, int]:
        job = self.job = self._obtain_job(config)
        if job.order.kind == "probe":
            job.end(probe.run(job))
        if job.order.kind == "positionals":
            job.journal.write(Positionals(tuple(config.option.file_or_dir)))
            job.end(0)
        self.open_slot(job)
        self._capture_for(job)
        secret_watch.hear_options(config.getini("addopts"))
        self._load_conftests(job)
        os.environ.update(job.order.session_env)
        config.pluginmanager.register(tmp_path := TmpPath(config, job.scratch))
        tmp_path.assign(job.order)
        if job.order.kind == "controller":
            summary = _control(config, job, self.conftests)
            summary.finish(status := (yield))
            return status
        if job.order.kind == "survey":
            _survey(config, job)
        elif self._slot:
            self._slot.join(config, partial(self._equip_for_slot, config, job, tmp_path))
        else:
            _work(config, job)
        xdist_roles.switch_off_pool(config)
        xdist_roles.become_worker(config, job.order.worker_input)
        pytest_shortcuts.skip_reading_last_failures(self._until_session)
        return (yield)

    def _capture_for(self, job: JobProcess) -> None:
        for old, path in zip(self._captures, job.order.files.captures, strict=False):
            redirect(old, path, os.O_RDWR)
        self._captures = list(job.order.files.captures) if self._captures else []

    def _equip_for_slot(self, config: pytest.Config, job: JobProcess, tmp_path: TmpPath) -> list[object]:
        """Get the slot's session ready for the job that has just been taken up."""
        self._capture_for(job)
        if job.order.kind == "slot":
            return []
        tmp_path.assign(job.order)
        if not self.conftests.load_late(job.conftest_folders, is_needed=job.order.slot.is_costly):
            job.start_again(OWN_START, "")
        job.hidden.disturbed |= bool(self.conftests.early_hook(collecting=True))
        return _work(config, job)

    def _load_conftests(self, job: JobProcess) -> None:
        """Load the job's conftests that the server has not, before pytest is configured, as pytest would."""
        try:
            self.conftests.load(job.conftest_folders if job.order.modules else self.conftests.usual)
        except (Exception, pytest.skip.Exception) as failure:
            error = failure.__cause__ or failure
            detail = "".join(traceback.format_exception(error))
            print(detail, file=sys.stderr)
            for module in job.order.modules:
                reason = first_line(f"a conftest raises {type(error).__name__}: {error}")
                job.journal.write(Problem(ProcessResult(module, Outcome.ERRORED, reason, clip(detail))))
            job.end(pytest.ExitCode.USAGE_ERROR)
        if self.conftests.early_hook(collecting=True):
            job.hidden.disturbed = True

    @pytest.hookimpl(tryfirst=True)
    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        if isinstance(excinfo.value, StartAgain):  # nobody reads its traceback, which takes 0.1 s to format
            excinfo.traceback = excinfo.traceback[-1:]  # pytest needs one frame

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        self._until_session.undo()


def _survey(config: pytest.Config, job: JobProcess) -> SurveyPlugin:
    survey = SurveyPlugin(config, job.root, job.journal, is_controller=job.order.kind == "controller")
    survey.late_imports = job.late.libraries
    if job.preloaded:
        survey.first_environment = job.preloaded.first_environment
    config.pluginmanager.register(survey)
    xdist_roles.switch_off_pool(config)
    if job.order.as_worker:
        xdist_roles.look_like_a_worker_to_the_project(config)
    return survey


def _control(config: pytest.Config, job: JobProcess, conftests: Conftests) -> SummaryPlugin:
    controller = ControllerPlugin(config, job.root, job.order.files, job.order.slots)
    config.pluginmanager.register(controller, "dsession")
    config.pluginmanager.register(summary := SummaryPlugin(job, controller))
    config.option.lf = config.option.stepwise = False  # the runner has its own --lf
    if job.order.junit and _customises_junit(config):
        config.option.xmlpath = job.order.junit
    survey = _survey(config, job)
    survey.on_started, survey.is_idle = job.instruments.stop_tracing, lambda: not conftests.early_hook()
    return summary


def _customises_junit(config: pytest.Config) -> bool:
    """Whether the project has settings for pytest's own JUnit file."""
    if "xmlpath" not in config.option:
        return False
    usual = {
        "junit_family": "xunit2",
        "junit_suite_name": "pytest",
        "junit_logging": "no",
        "junit_duration_report": "total",
    }
    return bool(config.option.junitprefix) or any(
        config.getini(name) != value for name, value in usual.items()
    )


def _work(config: pytest.Config, job: JobProcess) -> list[object]:
    """Register the plugins that run a job, and return them."""
    order, plugins, forwarding = job.order, list[object](), None
    if order.dotted_names:
        plugins.append(ImplicitSubmodules(order.dotted_names, config, job.journal))
    if order.worker_input and order.rank == 0:
        is_first = not (order.case_filter(Remaining) or ((share := order.case_filter(Share)) and share.helps))
        plugins.append(forwarding := Forwarding(config, job.journal, sends_import_warnings=is_first))
    plugins += [Scope(job, config), Outcomes(job, forwarding), Objections(job.journal)]
    plugins += [] if job.interactive else [FailureLog(job.order.files.log)]
    for plugin in plugins:
        pytest_shortcuts.register_without_fixtures(config, plugin)
    if not job.interactive:
        config.option.showcapture = "no"  # the journal already has the captured output
    return plugins
