"""pytest's reports for a verdict that no pytest process gave: a crash, a timeout, a script's case or that of ranks."""

from collections.abc import Iterable
from typing import Literal

import pytest

from testrunner.protocol.controller_inbox import CaseOver
from testrunner.protocol.journal import Outcome

Location = tuple[str, int | None, str]


def for_case(
    verdict: CaseOver, nodeid: str, location: Location, keywords: Iterable[str] = ()
) -> list[pytest.TestReport]:
    """The reports up to the teardown."""
    marks: dict[str, Literal[1]] = dict.fromkeys(keywords, 1)
    setup = pytest.TestReport(nodeid, location, marks, "passed", None, "setup")
    is_early = verdict.outcome in (Outcome.ERRORED, Outcome.SKIPPED)
    last = setup if is_early else pytest.TestReport(nodeid, location, marks, "passed", None, "call")
    last.duration = verdict.seconds
    _fill(last, verdict, location[0])
    return [setup] if is_early else [setup, last]


def for_module(verdict: CaseOver, nodeid: str) -> pytest.CollectReport:
    report = pytest.CollectReport(nodeid, "passed", None, [])
    _fill(report, verdict, nodeid)
    return report


def _fill(report: pytest.TestReport | pytest.CollectReport, verdict: CaseOver, path: str) -> None:
    if verdict.outcome == Outcome.SKIPPED:
        report.outcome, report.longrepr = "skipped", (path, verdict.line or 1, f"Skipped: {verdict.reason}")
    elif verdict.outcome == Outcome.XFAILED:
        vars(report).update(outcome="skipped", wasxfail=verdict.reason)
    elif verdict.outcome != Outcome.PASSED:
        report.outcome, report.longrepr = (
            "failed",
            "\n\n".join(filter(None, (verdict.reason, verdict.detail))),
        )
        report.sections += [("Captured stdout call", verdict.output)] if verdict.output else []
