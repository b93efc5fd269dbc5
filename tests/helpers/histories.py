"""Stored runs made by hand, for tests of the statistics."""

from records import record

from testrunner.history import runs
from testrunner.history.statistics import frames
from testrunner.history.store import FolderStore

KEY = "ci"


def stored(*oldest_first):
    """Each run is (commit, job results) or (commit, job results, other fields of the record)."""
    made = []
    for number, (commit, results, *rest) in enumerate(oldest_first):
        fields = {"clean": True, "branch": "main", "history_key": KEY, **(rest[0] if rest else {})}
        made.append(record(*results, id=f"run{number}", started=1.8e9 + number, commit=commit, **fields))
    return [runs.condense(each) for each in made]


def tabulated(*oldest_first):
    return frames.tabulate(reversed(stored(*oldest_first)))


def write_store(folder, *oldest_first):
    for run in stored(*oldest_first):
        runs.write_run(FolderStore(folder), run)
