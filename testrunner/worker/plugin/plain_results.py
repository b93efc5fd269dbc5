"""The plugin with which `diagnose` learns the outcomes of a plain pytest. It is copied, and imports nothing of ours.

Beside its own file, it writes a line of JSON for each report: the file's path, the rest of the id, and the outcome.
"""

import json
import os
from contextlib import suppress

import pytest


class Results:
    def __init__(self, config: pytest.Config) -> None:
        self._root = config.rootpath
        self._stream = open(f"{__file__}.jsonl", "a", encoding="utf-8", buffering=1)  # noqa: SIM115
        self._encode = json.JSONEncoder().encode
        config.add_cleanup(self._stream.close)

    def _write(self, node_id: str, outcome: str) -> None:
        path, separator, rest = node_id.partition("::")
        self._stream.write(self._encode([os.path.join(self._root, path), separator + rest, outcome]) + "\n")

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._write(report.nodeid, report.outcome)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._write(nodeid, "started")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        is_subtest = hasattr(report, "context")
        if report.failed or (
            not is_subtest and (report.skipped or (report.passed and report.when == "call"))
        ):
            self._write(
                report.nodeid, "xfailed" if report.skipped and hasattr(report, "wasxfail") else report.outcome
            )


def pytest_configure(config: pytest.Config) -> None:
    """Only the first process listens. Workers and ranks get this plugin too."""
    with suppress(FileExistsError):
        os.mkdir(f"{__file__}.taken")
        config.pluginmanager.register(Results(config))
