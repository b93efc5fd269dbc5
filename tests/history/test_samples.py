"""What a series of runs adds up to, and which runs must not spoil it."""

import time

import pytest
from made_up_runs import DAY, START, record, result

from testrunner.history import runs, summary
from testrunner.model import Job, Piece, Timing
from testrunner.protocol.journal import Outcome

A, B, MODULE = "test_m.py::a", "test_m.py::b", "test_m.py"
NORMAL = {"a": 10.0, "b": 20.0}


def timings(*records):
    """One run at a time, as they arrive."""
    known = summary.Summary(summary.VERSION)
    for each in records:
        known = summary.extend(known, [runs.condense(each)])
    return known.timings


def run(at, cases=NORMAL, **fields):
    return record(result(MODULE, cases), at=at, **fields)


def test_the_estimate_holds_start_up_and_cases():
    assert timings(run(0)).jobs == {MODULE: Timing(31.0, 1.0, {A: 10.0, B: 20.0})}


def test_session_fixtures_count_as_overhead():
    timing = timings(record(result(MODULE, NORMAL, shared_setup=8.0))).jobs[MODULE]
    assert timing == Timing(31.0, 9.0, {A: 2.0, B: 20.0})


def test_an_outlier_is_ignored_and_a_lasting_change_is_followed():
    usual, slow = [run(at) for at in range(3)], [run(at, {"a": 500.0, "b": 20.0}) for at in range(3, 6)]
    assert timings(*usual, slow[0]).jobs[MODULE].seconds == 31.0
    assert timings(*usual, *slow).jobs[MODULE].seconds == 521.0


@pytest.mark.parametrize(
    ("cases", "fields"),
    [
        ({"a": (Outcome.SKIPPED, 0.0), "b": (Outcome.SKIPPED, 0.0)}, {}),
        ({"a": (Outcome.CRASHED, 0.1), "b": (Outcome.NOT_RUN, 0.0)}, {}),
        ({"a": (Outcome.TIMED_OUT, 1800.0), "b": (Outcome.FAILED, 0.1)}, {}),
        ({"a": 10.0}, {"filtered": True}),
        ({"a": 50.0, "b": 90.0}, {"instrumented": True}),
    ],
    ids=["skipped", "crashed", "timed out", "filtered", "traced"],
)
def test_bad_runs_do_not_spoil_the_estimate(cases, fields):
    bad = [run(at, cases, **fields) for at in range(1, 9)]
    assert timings(run(0), *bad).jobs == timings(run(0)).jobs
    assert timings(*bad, run(9)).jobs == timings(run(0)).jobs


def test_a_module_that_was_only_ever_skipped_has_no_estimate():
    assert timings(run(0, {"a": (Outcome.SKIPPED, 2.0)})).jobs == {}


def test_projects_that_always_filter_or_trace_still_get_estimates():
    assert timings(run(0, {"a": 5.0}, filtered=True)).jobs[MODULE] == Timing(6.0, 1.0, {A: 5.0}, partial=True)
    traced = [run(8 * DAY + at, {"a": 50.0, "b": 20.0}, instrumented=True) for at in range(2)]
    assert timings(run(0), *traced).jobs[MODULE].seconds == 71.0


def test_pieces_add_up_and_then_forget_deleted_cases():
    def piece(at, cases):
        job = Job(MODULE, piece=Piece(at, 2, ()))
        return record(result(job, cases, collected=["a", "c"]), at=at)

    assert timings(piece(1, {"a": 10.0})).jobs[MODULE].seconds == 21.0
    assert list(timings(run(0), piece(1, {"a": 10.0}), piece(2, {"c": 3.0})).jobs[MODULE].cases.values()) == [
        10,
        3,
    ]


def test_each_variant_is_timed_apart():
    results = [result(Job(MODULE, f"v{number}"), {"a": float(number)}) for number in range(6)]
    assert [timing.seconds for timing in timings(record(*results)).jobs.values()] == [1, 2, 3, 4, 5, 6]


def test_ids_that_change_on_one_commit_keep_the_module_whole():
    def random_id(at, commit):
        return run(at, {f"a[{at}]": 1.0}, commit=commit, clean=True)

    assert not timings(random_id(0, "x"), random_id(1, "y")).jobs[MODULE].whole
    timing = timings(random_id(0, "x"), random_id(1, "x"), random_id(2, "y")).jobs[MODULE]
    assert (timing.whole, len(timing.cases)) == (True, 1)


def test_a_failure_is_remembered_until_the_case_passes_or_is_gone():
    failing = run(0, {"a": (Outcome.FAILED, 1.0), "b": 1.0})
    assert timings(failing, run(1, {"b": 1.0}, filtered=True)).failed == {MODULE: (A,)}
    assert timings(failing, run(1)).failed == {}
    assert timings(failing, run(1, {"b": 1.0})).failed == {}


def test_an_old_run_is_ignored_and_one_from_a_wrong_clock_blocks_nothing(monkeypatch):
    assert timings(run(9 * DAY), run(0, {"a": 1.0})).jobs == timings(run(0)).jobs
    monkeypatch.setattr(time, "time", lambda: START + 2)
    assert timings(run(900 * DAY, {"a": 1.0}), run(1), run(2)).jobs == timings(run(0)).jobs


def test_a_module_is_forgotten_half_a_year_after_it_was_last_added(monkeypatch):
    known = summary.extend(summary.Summary(summary.VERSION), [runs.condense(run(0))])
    other = [runs.condense(record(result("test_new.py", NORMAL), at=200 * DAY))]
    assert list(summary.extend(known, other).timings.jobs) == [MODULE, "test_new.py"]
    later = time.time() + 200 * DAY
    monkeypatch.setattr(time, "time", lambda: later)
    assert list(summary.extend(known, other).timings.jobs) == ["test_new.py"]
