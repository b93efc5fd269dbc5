"""Records of runs that never happened, for tests of history and merging."""

import hashlib

from testrunner.model import Job
from testrunner.protocol.journal import Outcome
from testrunner.record import RECORD_VERSION, Attempt, CaseResult, JobResult, RunRecord

DAY = 86400
START = 1_700_000_000


def digest(ids):
    return hashlib.sha256("\n".join(sorted(ids)).encode()).hexdigest()


def result(job, cases, *, overhead=1.0, collected=None, **attempt):
    """`cases` maps names to seconds, or to an outcome and seconds. `collected` names all the module's."""
    job = Job(job) if isinstance(job, str) else job
    results = tuple(
        CaseResult(f"{job.module}::{name}", *(value if isinstance(value, tuple) else (Outcome.PASSED, value)))
        for name, value in cases.items()
    )
    ids = [f"{job.module}::{name}" for name in collected or cases]
    seconds = overhead + sum(case.seconds for case in results)
    return JobResult(job, results, (Attempt(0.0, seconds, **attempt),), len(ids), digest(ids))


def record(*results, at=0, **fields):
    fields = {"id": f"run-{at}", "seconds": 10.0, "history_key": "key", **fields}
    return RunRecord(version=RECORD_VERSION, started=START + at, results=results, **fields)
