"""`pytest --testrunner`: the user's own pytest is the controller, and starts the runner to run the modules."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Generator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn

import pytest

from testrunner.protocol import command_line, coverage_run
from testrunner.protocol.clipping import clipped_file
from testrunner.protocol.journal import Journal
from testrunner.protocol.requests import Files
from testrunner.worker.compat import other_plugins
from testrunner.worker.plugin import xdist_roles
from testrunner.worker.plugin.controller import ControllerPlugin
from testrunner.worker.plugin.forwarding import JobEnd
from testrunner.worker.plugin.survey import SurveyPlugin

# With any of these, pytest runs no case, or runs them under a debugger that needs this process.
_PLAIN_OPTIONS = (
    "collectonly",
    "usepdb",
    "trace",
    "showfixtures",
    "show_fixtures_per_test",
    "markers",
    "setupplan",
    "help",
    "version",
    "cacheshow",
)
_DEBUGGERS = ("debugpy", "pydevd")
_TYPED_S = re.compile(r"-[xvql]*s[xvql]*|--capture=no")
_CASE_ANNOTATION = re.compile(r"(?m)^::error file=.*\n?")
_STOPPING = 20.0  # seconds for the runner to end its jobs
_USAGE, _FAILED = 2, 1  # the runner's exit codes


def steps_aside(given: Namespace) -> bool:
    return any(getattr(given, name, False) for name in _PLAIN_OPTIONS) or any(
        name in sys.modules for name in _DEBUGGERS
    )


class UsersPytest:
    def __init__(self, config: pytest.Config) -> None:
        """Make it before any conftest is loaded. The runner's servers then start while this process imports them."""
        given = config.known_args_namespace
        self._folder = tempfile.mkdtemp(prefix="testrunner-")
        self._files = Files(self._folder)
        Path(self._files.inbox).touch()
        self._measures = bool(getattr(given, "cov_source", None)) and not given.no_cov
        given.cov_source = []  # the jobs measure, and the runner reports
        xdist_roles.stand_in(config)
        typed = command_line.expanded(map(str, config.invocation_params.args))
        own = ["--calling-pytest-controller", self._folder, "--calling-pytest-root", str(config.rootpath)]
        own += _translated(given, typed)
        config.add_cleanup((last := ExitStack()).close)
        own += last.enter_context(coverage_run.flags())
        with open(self._files.log, "wb") as log:
            self._runner = subprocess.Popen(
                [sys.executable, "-P", "-m", "testrunner", *own, "--", *without_session_options(typed)],
                cwd=config.invocation_params.dir,
                stdin=None if "-s" in own else subprocess.DEVNULL,
                stdout=None if "-s" in own else log,
                stderr=log,
                start_new_session=True,  # Ctrl-C reaches it once, through us
            )
        config.add_cleanup(self._clean_up)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Generator[None, int, int]:
        root = str(config.rootpath)
        survey = SurveyPlugin(config, root, Journal(self._files.journal), is_controller=True)
        survey.pytest_cov = self._measures
        controller = self._controller = ControllerPlugin(config, root, self._files)
        controller.is_users_pytest = True
        controller.is_runner_alive = lambda: self._runner.poll() is None
        config.pluginmanager.register(survey)
        config.pluginmanager.register(controller, "dsession")
        xdist_roles.switch_off_pool(config)
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        try:
            result = yield
        except KeyboardInterrupt:
            self._stop_runner()
            raise
        status = self._runner.wait()
        if status == _USAGE:
            raise pytest.UsageError(self._take_output().removeprefix("error: "))
        if status not in (0, _FAILED, pytest.ExitCode.NO_TESTS_COLLECTED):
            pytest.exit(
                f"testrunner ended with status {status}\n{self._take_output()}",
                pytest.ExitCode.INTERNAL_ERROR,
            )
        if status == _FAILED and (ending := self._controller.ending):
            _end_like(ending, session)
        session.testsfailed = session.testsfailed or int(status == _FAILED)  # as when cases could not run
        return result

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        text = self._take_output()
        if other_plugins.annotates_failures(terminalreporter.config):
            text = _CASE_ANNOTATION.sub("", text).rstrip()
        if text:
            terminalreporter.write_sep("=", "testrunner")
            terminalreporter.write_line(text)

    def _take_output(self) -> str:
        text = clipped_file(self._files.log, limit=1_000_000)
        os.truncate(self._files.log, 0)
        return text.rstrip()

    def _stop_runner(self) -> None:
        if self._runner.poll() is None:
            self._runner.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._runner.wait(_STOPPING)

    def _clean_up(self) -> None:
        self._stop_runner()
        self._runner.kill()
        self._runner.wait()
        shutil.rmtree(self._folder, ignore_errors=True)


def _end_like(job: JobEnd, session: pytest.Session) -> NoReturn:
    """End this session in the way that a job's has ended."""
    if job.status == pytest.ExitCode.USAGE_ERROR:
        raise pytest.UsageError(job.reason)
    if job.status == pytest.ExitCode.TESTS_FAILED:
        session.shouldfail = job.reason
        raise session.Failed(job.reason)
    # The cases that it has left out must not look green, whatever status it asked for.
    pytest.exit(job.reason, job.status or pytest.ExitCode.TESTS_FAILED)


def _translated(given: Namespace, typed: list[str]) -> list[str]:
    """The runner's own flags for those of pytest's that concern the whole run."""
    flags = ["--lf"] * bool(getattr(given, "lf", False)) + ["-s"] * any(map(_TYPED_S.fullmatch, typed))
    if (workers := getattr(given, "numprocesses", None)) is not None:
        flags += ["-n", str(workers)]
    if (idle := given.testrunner_keep_warm) is not None:
        flags += ["--keep-warm", idle]
    return flags


def without_session_options(arguments: Sequence[str]) -> list[str]:
    """pytest's arguments for a process that has no debugger, and must not report to an editor."""
    joined = "".join(f"\0{argument}" for argument in arguments)
    return re.sub(r"\0(--pdb|--trace|--keep-warm[\0=][^\0]*|-p\0?vscode_pytest)(?=\0|$)", "", joined).split(
        "\0"
    )[1:]
