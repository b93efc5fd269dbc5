"""What a run tells the `watch` that has started it."""

from pathlib import Path
from typing import TYPE_CHECKING

from testrunner.files import read_cache, write_cache
from testrunner.model import Value
from testrunner.protocol.journal import Outcome
from testrunner.record import RunRecord
from testrunner.reporting import overview

if TYPE_CHECKING:
    from testrunner.app.steps.passes import Passes


class RunOutcome(Value, frozen=True):
    failures: dict[str, str] = {}  # case id -> the reason
    decided: frozenset[str] = frozenset()  # the cases and modules that have a verdict
    written: frozenset[str] = frozenset()  # this and the next are as in `Passes`
    accesses: frozenset[str] = frozenset()
    may_start_early: bool = False  # as head_start.py says


def write(path: Path, record: RunRecord, passes: "Passes | None", *, may_start_early: bool) -> None:
    cases = [(job, case) for job, case in record.cases() if case.outcome is not Outcome.NOT_RUN]
    failures = [case for _, case in cases if case.blocks]
    if not (failures or record.signal):  # as when a case has reached a breakpoint
        failures = [case for _, case in record.cases() if case.blocks][:1]
    outcome = RunOutcome(
        {case.id: overview.reason(case) for case in failures},
        frozenset(name for job, case in cases for name in (case.id, *job.modules)),
        frozenset(passes.written if passes else ()),
        frozenset(passes.accesses if passes else ()),
        may_start_early,
    )
    write_cache(path, outcome)


def take(path: Path) -> RunOutcome:
    """It is empty if the run had nothing to do, or has ended with an error."""
    outcome = read_cache(path, RunOutcome) or RunOutcome()
    path.unlink(missing_ok=True)
    return outcome
