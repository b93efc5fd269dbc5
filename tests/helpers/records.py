"""Run records made by hand, for tests of the reports."""

from testrunner.model import Job
from testrunner.protocol.journal import Outcome
from testrunner.record import RECORD_VERSION, Attempt, CaseResult, JobResult, RunRecord

# Markup, terminal escapes, controls and a right-to-left override, as a test's name or output may hold them.
HOSTILE = (
    "</script><img src=x onerror='window.pwned=1'><!--<script>[bold red]&amp;]]>"
    "\x1b]0;title\x07\x1b[2J\x00\x08\x9b\u202e\uffff"
)


def case(name, outcome="passed", seconds=0.01, **fields):
    return CaseResult(name, Outcome(outcome), seconds, **fields)


def result(*cases, attempts=None, **job):
    """A job of the first case's module. Unless told otherwise it ran once, for as long as its cases."""
    if attempts is None:
        attempts = [Attempt(0.0, sum(each.seconds for each in cases))]
    return JobResult(Job(cases[0].id.partition("::")[0], **job), cases, tuple(attempts))


def record(*results, **fields):
    ends = [attempt.start + attempt.seconds for each in results for attempt in each.attempts]
    defaults = {"id": "run", "started": 1.8e9, "seconds": max(ends, default=0.0)}
    return RunRecord(RECORD_VERSION, results=results, **{**defaults, **fields})
