"""The pytest plugin that readies the controller's closing output and exit status for the runner's summary."""

import os
import sys
from collections.abc import Generator

import pytest

from testrunner.protocol.journal import SessionOver
from testrunner.worker.job_process import JobProcess
from testrunner.worker.plugin.controller import ControllerPlugin


class SummaryPlugin:
    def __init__(self, job: JobProcess, controller: ControllerPlugin) -> None:
        self._job, self._controller = job, controller
        self._start = 0
        self._status = 0
        self._session: pytest.Session | None = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> Generator[None, None, None]:
        self._session, self._status, config = session, exitstatus, session.config
        if self._controller.ended_green and exitstatus != pytest.ExitCode.NO_TESTS_COLLECTED:
            self._status = 0  # any other status comes from a hook around the test loop
        if terminal := config.pluginmanager.get_plugin("terminalreporter"):
            # The runner has shown each failure, so pytest lists them only where -r asks for it.
            config.option.tbstyle = "no"
            if config.option.reportchars == "fE":
                terminal.reportchars = terminal.reportchars.replace("f", "").replace("E", "")
            terminal.summary_stats = lambda: None  # the runner's last line has the counts
            terminal.ensure_newline()
            terminal.flush()
        sys.stdout.flush()
        self._start = os.path.getsize(self._job.order.files.log)
        return (yield)

    def finish(self, status: int) -> None:
        """Call with pytest's exit status, once it has been unconfigured."""
        objection = status if self._session and status != self._status else -1
        self._job.journal.write(SessionOver(objection, self._start, self._controller.counted_warnings()))
