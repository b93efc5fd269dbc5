"""What a journal and an exit status add up to."""

import signal

import pytest

from testrunner.execution.attempt.journals import ProcessState
from testrunner.execution.attempt.verdicts import Cause, Remains, conclude
from testrunner.protocol.journal import (
    Collected,
    Journal,
    Outcome,
    Problem,
    ProcessResult,
    Stale,
    Started,
    Troubled,
    WorkDone,
)
from testrunner.protocol.requests import Files

COLLECTED = Collected("", 1, ("a",), ("a",))
IN_A_CASE = (COLLECTED, Started("a"))
FAILED = Troubled(ProcessResult("a", Outcome.FAILED, "assert 0"))


def state(entries, status):
    process = ProcessState(Files(""), 0.0, status=status)
    for entry in entries:
        process.apply(entry, 0.0)
    return process


def verdicts(*states, cause=Cause.EXITED, failed=False):
    results = conclude("m.py", states, [Remains()] * len(states), cause, 7.0, failed)
    return [f"{each.id} {each.outcome}: {each.reason}" for each in results]


@pytest.mark.parametrize(
    ("entries", "status", "expected"),
    [
        ((), 0, "m.py crashed: exited with status 0 while it was imported"),
        ((COLLECTED,), 0, "m.py crashed: exited with status 0 between cases"),
        (IN_A_CASE, 0, "a crashed: exited with status 0"),
        (IN_A_CASE, -signal.SIGSEGV, "a crashed: killed by SIGSEGV"),
        ((*IN_A_CASE, WorkDone(0, {})), 0, "a errored: the session ended during this case"),
        ((COLLECTED, WorkDone(0, {})), -signal.SIGABRT, "m.py crashed: killed by SIGABRT on its way out"),
        ((COLLECTED, WorkDone(1, {})), 1, "m.py errored: exited with status 1, though no case failed"),
        ((WorkDone(0, {}),), 0, "m.py errored: exited with status 0, though no case failed"),
        ((Problem(ProcessResult("", Outcome.ERRORED, "boom")), WorkDone(1, {})), 1, "m.py errored: boom"),
    ],
)
def test_an_exit_status_alone_makes_nothing_green(entries, status, expected):
    assert verdicts(state(entries, status)) == [expected]


def test_an_orderly_end_owes_no_verdict():
    assert verdicts(state([COLLECTED, WorkDone(0, {})], 0)) == []
    assert verdicts(state([COLLECTED, WorkDone(1, {})], 1), failed=True) == []


def test_a_timeout_falls_on_the_running_case_or_else_on_the_module():
    assert verdicts(state(IN_A_CASE, None), cause=Cause.TIMED_OUT) == ["a timed out: timed out after 7 s"]
    assert verdicts(state([], None), cause=Cause.TIMED_OUT)[0].startswith("m.py timed out")


def test_an_interrupt_keeps_a_failure_that_was_already_known():
    assert verdicts(state([*IN_A_CASE, FAILED], None), cause=Cause.INTERRUPTED) == ["a failed: assert 0"]
    assert verdicts(state(IN_A_CASE, None), cause=Cause.INTERRUPTED) == ["a not run: the run was interrupted"]


def test_ranks_that_collected_different_cases_are_an_error():
    ranks = [state([each, WorkDone(0, {})], 0) for each in (COLLECTED, COLLECTED._replace(run=("b",)))]
    assert verdicts(*ranks) == ["m.py errored: rank 1 collected different cases from rank 0"]


def test_what_follows_a_stale_entry_is_ignored():
    process = state([*IN_A_CASE, Stale("libraries x", "why"), FAILED, Started("b")], None)
    assert (process.current, process.troubled) == ("", None)


@pytest.mark.parametrize("damage", [b'Started ["a"Started ["b"]\n', b"Star\n", b"Started [1]\n"])
def test_a_damaged_journal_is_an_error(tmp_path, damage):
    process = ProcessState(Files(str(tmp_path)), 0.0)
    Journal(process.files.journal).write(COLLECTED)
    Journal.append(process.files.journal, damage + b'Started ["unfinished')
    process.read(0.0)
    assert process.collections == [COLLECTED]
    assert [each.outcome for each in process.problems] == [Outcome.ERRORED]
