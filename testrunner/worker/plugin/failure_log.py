"""The pytest plugin that writes each failure to the job's log at once, with all its captured output.

pytest prints failures only when its session ends, which a process that crashes or times out never reaches.
"""

import os
from collections.abc import Generator
from contextlib import suppress

import pytest

from testrunner.protocol.unmocked import real


class FailureLog:
    def __init__(self, path: str) -> None:
        self._path = path
        self._has_failed = False
        self._written: set[tuple[str, str]] = set()  # each report of a case repeats the earlier output

    def pytest_runtest_logstart(self) -> None:
        self._has_failed, self._written = False, set()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._write([(f"_____ {report.nodeid} _____", str(report.longrepr)), *_sections(report)])

    @pytest.hookimpl(trylast=True)  # after the journal has the failure, and the time at which it happened
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed or str(report.outcome) == "rerun":
            self._has_failed = True
            self._write([(f"_____ {report.nodeid} ({report.when}) _____", str(report.longrepr))])
        if self._has_failed:
            self._write([section for section in _sections(report) if section not in self._written])
            self._written.update(_sections(report))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, config: pytest.Config) -> Generator[None, object, object]:
        """Keep pytest from printing the failures a second time."""
        style, config.option.tbstyle = config.option.tbstyle, "no"
        try:
            return (yield)
        finally:
            config.option.tbstyle = style

    def _write(self, parts: list[tuple[str, str]]) -> None:
        for title, text in parts:
            with suppress(OSError):  # the journal has the verdict even so
                log = real.open(self._path, os.O_WRONLY | os.O_APPEND)
                try:
                    real.write(log, f"\n{title}\n{text}\n".encode(errors="backslashreplace"))
                finally:
                    real.close(log)


def _sections(report: pytest.TestReport | pytest.CollectReport) -> list[tuple[str, str]]:
    return [(f"----- {title} -----", text) for title, text in report.sections]
