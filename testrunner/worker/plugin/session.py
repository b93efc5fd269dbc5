"""Starting the user's own pytest, and stepping in between its start-up and its session.

A server forks at that point: plugins and conftest files are imported and arguments are parsed,
while every `pytest_configure`, fixture and test runs in the job, as it does in a fresh interpreter.
"""

import os
import socket
import sys
import traceback
from collections.abc import Callable, Generator
from importlib.util import find_spec
from typing import NoReturn

import pytest

from testrunner import system
from testrunner.protocol.clipping import clip, first_line
from testrunner.protocol.journal import Outcome, Problem, ProcessResult
from testrunner.protocol.requests import Boot, Extension
from testrunner.worker import probe, secret_watch
from testrunner.worker.compat import pytest_shortcuts, pytest_tmp_path
from testrunner.worker.compat.pytest_conftests import Conftests
from testrunner.worker.compat.pytest_shortcuts import QuickFixtureSearch
from testrunner.worker.job_process import JobProcess, redirect
from testrunner.worker.observe.instruments import Instruments
from testrunner.worker.plugin import marker, unittest_names
from testrunner.worker.plugin.implicit_submodules import ImplicitSubmodules
from testrunner.worker.plugin.outcomes import Outcomes
from testrunner.worker.plugin.scope import Scope
from testrunner.worker.plugin.survey import SurveyPlugin
from testrunner.worker.server import serve
from testrunner.worker.server.fork_hazards import HazardWatch
from testrunner.worker.server.hidden_modules import StartAgain
from testrunner.worker.server.preload import Extending, Preloaded

# Options that would start a nested pool, or make each job write or read one shared file.
_OVERRIDES = {
    "numprocesses": 0,
    "dist": "no",
    "distload": False,
    "tx": [],
    "looponfail": False,
    "xmlpath": None,
    "lf": False,
    "failedfirst": False,
    "newfirst": False,
    "stepwise": False,
    "continue_on_collection_errors": True,
    "no_header": True,
}


def run(job: JobProcess) -> int:
    conftests = Conftests(job.conftest_folders if job.order.modules else None)
    return _main(job.order.args, Gate(lambda _: job, conftests), job.instruments)


def start_and_serve(
    requests: socket.socket, request: Extension, boot: Boot, instruments: Instruments, preloaded: Preloaded
) -> NoReturn:
    """Start pytest, and be a server from the moment that it has parsed its arguments."""
    extending = Extending(request, preloaded, requests)
    preloaded.conftests = Conftests(request.steps if request.steps[0] else None)

    def fork_job(config: pytest.Config) -> JobProcess:
        extending.watch.__exit__()
        config.pluginmanager.register(QuickFixtureSearch(config))
        order = serve.serve(requests, extending.conclude_conftests(), boot, instruments, preloaded)
        return JobProcess(order, boot, instruments, preloaded)

    gate = Gate(fork_job, preloaded.conftests, extending.watch)
    extending.announce()
    extending.watch.__enter__()
    status = _main(request.args, gate, instruments)
    if gate.job:
        gate.job.end(status)
    os._exit(status)


def _main(args: list[str], gate: "Gate", instruments: Instruments) -> int:
    sys.path.insert(0, os.getcwd())  # as `python -m pytest` does
    sys.argv = [os.path.join(os.path.dirname(pytest.__file__), "__main__.py"), *args]
    # Libraries that start worker processes look for the main module, as anyio and multiprocessing do.
    vars(sys.modules["__main__"]).update(__file__=sys.argv[0], __spec__=find_spec("pytest.__main__"))
    plugins = [marker, unittest_names, gate, gate.conftests, instruments.pytest_plugin()]
    try:
        return int(pytest.main(list(args), plugins=plugins))
    except StartAgain:
        return pytest.ExitCode.INTERRUPTED


class Gate:
    def __init__(
        self,
        obtain_job: Callable[[pytest.Config], JobProcess],
        conftests: Conftests,
        watch: HazardWatch | None = None,
    ) -> None:
        self.conftests = conftests
        self.job: JobProcess | None = None
        self._obtain_job = obtain_job
        self._watch = watch
        self._captures: list[str] = []
        self._until_session = pytest.MonkeyPatch()

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> None:
        if early_config.known_args_namespace.capture == "fd" and system.LINUX:
            streams = system.descriptors()
            self._captures = [streams[1], streams[2]]
            if self._watch:
                self._watch.ignore(self._captures)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, int, int]:
        job = self.job = self._obtain_job(config)
        if job.order.kind == "probe":
            job.end(probe.run(job))
        for old, path in zip(self._captures, job.order.files.captures, strict=False):
            redirect(old, path, os.O_RDWR)
        secret_watch.hear_options(config.getini("addopts"), job.scratch)
        self._load_conftests(job)
        if job.order.dotted_names:
            config.pluginmanager.register(ImplicitSubmodules(job.order.dotted_names, config, job.journal))
        if job.order.kind == "survey":
            config.pluginmanager.register(SurveyPlugin(job, config))
        else:
            config.pluginmanager.register(Scope(job, config))
            config.pluginmanager.register(Outcomes(job))
        _adjust(config, job)
        pytest_shortcuts.skip_reading_last_failures(self._until_session)
        return (yield)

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
    def pytest_sessionstart(self) -> None:
        self._until_session.undo()


def _adjust(config: pytest.Config, job: JobProcess) -> None:
    for name, value in _OVERRIDES.items():
        if hasattr(config.option, name):
            setattr(config.option, name, value)
    for plugin in ("lfplugin", "nfplugin"):
        config.pluginmanager.set_blocked(plugin)
    if not job.interactive:
        config.option.showcapture = "no"  # the journal already has the captured output
    pytest_tmp_path.assign(config, job.order, job.scratch)
