"""What the runner tells the controller: the process that holds a run's one pytest session.

The runner appends these to a file, as a test process does with its journal. So it never waits for a slow plugin.
"""

import json
from typing import Any, NamedTuple, get_args

COUNTS_PASSES = "testrunner_counts_passes"  # in `workerinput`: nothing needs the reports of a plain pass


class WorkerWanted(NamedTuple):
    """A slot is about to get its first job. The controller answers with `WorkerReady` in its journal."""

    slot: int
    slots: int
    run_uid: str


class Expecting(NamedTuple):
    """The number of cases in the run. It is an estimate until every job has collected."""

    cases: int


class Listed(NamedTuple):
    slot: int
    cases: tuple[str, ...]


class CaseOver(NamedTuple):
    """The verdict on a case, or on a module that failed or was skipped as a whole."""

    case: str
    outcome: str
    slot: int = -1
    reports: str = ""  # as in the journal's `Reports`. Without them, the controller makes some from the rest
    reason: str = ""
    detail: str = ""
    output: str = ""
    seconds: float = 0.0
    line: int = 0
    quarantined: bool = False


class AttemptOver(NamedTuple):
    slot: int
    data: str  # as in the journal's `Reports`; empty if the process died


class RunOver(NamedTuple):
    interrupted: bool = False


Message = WorkerWanted | Expecting | Listed | CaseOver | AttemptOver | RunOver
_TYPES = {kind.__name__.encode(): kind for kind in get_args(Message)}


def decode(line: bytes) -> Message:
    kind, _, fields = line.partition(b" ")
    message: Message = _TYPES[kind](*json.loads(fields))
    return message


def usual_input(slot: int, slots: int, run_uid: str) -> dict[str, Any]:
    """A worker's `workerinput`, before plugins add to it."""
    return {"workerid": f"gw{slot}", "workercount": slots, "testrunuid": run_uid, "mainargv": ["pytest"]}
