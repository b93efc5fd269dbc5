import pytest
from histories import tabulated
from msgspec.structs import replace
from records import case, result

from testrunner.history.statistics import frames, queries
from testrunner.model import Piece
from testrunner.record import Attempt


def timed(seconds, outcome="passed", **job):
    return [result(case("t.py::a", outcome, seconds), **job)]


def rows(table, *columns):
    return list(table[list(columns)].itertuples(index=False, name=None))


def test_slowest_is_the_median_of_recent_runs():
    history = tabulated(*[("c", timed(50))] * 30, *[("c", timed(2))] * 9, ("c", timed(90)))
    assert rows(queries.slowest_jobs(history), "job", "seconds", "runs") == [("t.py", 2, 10)]
    assert rows(queries.slowest_cases(history), "case", "seconds", "runs") == [("t.py::a", 2, 10)]


def test_variants_are_ranked_apart():
    history = tabulated(("c", timed(1, variant="gloo") + timed(3, variant="mpi")))
    assert rows(queries.slowest_jobs(history), "job", "share") == [("t.py@mpi", 0.75), ("t.py@gloo", 0.25)]
    assert rows(queries.slowest_cases(history), "variant", "seconds") == [("mpi", 3), ("gloo", 1)]


@pytest.mark.parametrize(
    "odd",
    [
        ("c", timed(99, "timed out")),
        ("c", timed(0, "skipped")),
        ("c", timed(99), {"filtered": True}),
        ("c", timed(99), {"instrumented": True}),
    ],
)
def test_an_unusual_run_does_not_time_a_job(odd):
    assert rows(queries.slowest_jobs(tabulated(("c", timed(2)), odd)), "seconds") == [(2,)]


@pytest.mark.parametrize("kind", ["instrumented", "filtered"])
def test_a_history_that_has_only_unusual_runs_is_used(kind):
    history = tabulated(("c", timed(2), {kind: True}))
    assert rows(queries.slowest_jobs(history), "seconds") == [(2,)]


def test_pieces_add_up_once_all_are_there():
    def piece(commit, index):
        own = result(case(f"t.py::{index}", seconds=4), attempts=[Attempt(0, 5)], piece=Piece(index, 2, ()))
        return commit, [replace(own, collected=2)]

    history = tabulated(piece("whole", 1), piece("whole", 2), piece("half", 1))
    assert rows(queries.slowest_jobs(history), "seconds", "cases", "runs") == [(9, 2, 1)]


def test_flaky_needs_a_pass_and_a_failure_on_one_commit():
    history = tabulated(
        ("a", timed(1)), ("b", timed(1, "crashed")), ("b", timed(1)), ("c", timed(1, "failed"))
    )
    found = rows(queries.flaky_cases(history), "case", "flakes", "runs", "commits", "last_commit")
    assert found == [("t.py::a", 1, 4, 1, "b")]


@pytest.mark.parametrize(
    "runs",
    [
        pytest.param([("a", timed(1, "failed")), ("b", timed(1))], id="fixed by a commit"),
        pytest.param([("a", timed(1, "failed")), ("a", timed(1), {"clean": False})], id="fixed by an edit"),
        pytest.param([("", timed(1, "failed")), ("", timed(1))], id="outside git"),
        pytest.param([("a", timed(1, "failed")), ("a", timed(1, "skipped"))], id="skipped"),
        pytest.param([("a", timed(1, "not run")), ("a", timed(1))], id="not run"),
        pytest.param([("a", timed(1, "failed", variant="x") + timed(1, variant="y"))], id="another variant"),
    ],
)
def test_what_is_not_flaky(runs):
    assert queries.flaky_cases(tabulated(*runs)).empty


def test_a_pass_on_retry_is_flaky_on_any_checkout():
    retried = result(case("t.py::b"), case("t.py::a", earlier=(case("t.py::a", "failed"),)))
    history = tabulated(("a", [retried], {"clean": False}), ("a", timed(1)))
    assert rows(queries.flaky_cases(history), "case", "rate") == [("t.py::a", 0.5)]


def slowdowns(*runs):
    return queries.slowdowns(queries.timelines(tabulated(*runs)))


def test_trend_names_the_commits_in_the_order_they_first_ran():
    runs = [(commit, timed(1 if commit in "zyx" else 3)) for commit in "zyxcbaz"]
    assert rows(slowdowns(*runs), "job", "last_fast", "first_slow", "ratio") == [("t.py", "x", "c", 3)]


@pytest.mark.parametrize("odd", [{"clean": False}, {"instrumented": True}, {"filtered": True}])
def test_unusual_runs_make_no_trend(odd):
    assert slowdowns(*[(c, timed(1)) for c in "abcd"], *[(c, timed(3), odd) for c in "efg"]).empty


def test_the_fix_of_an_early_failure_is_no_slowdown():
    broken = [result(case("t.py::a", "failed", 0.1), case("t.py::b"))]
    assert slowdowns(*[(c, broken) for c in "abc"], *[(c, timed(3)) for c in "def"]).empty


def test_a_job_whose_cases_change_keeps_them_apart():
    history = tabulated(("a", [result(case("t.py::old"), case("t.py::a"))]), ("b", timed(1, "failed")))
    expected = [("b", "t.py::a", "failed"), ("a", "t.py::old", "passed"), ("a", "t.py::a", "passed")]
    assert rows(frames.case_frame(history), "commit", "case", "outcome") == expected
