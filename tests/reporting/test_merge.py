"""Each way in which shards' records can fail to prove that every case ran once."""

import pytest
from made_up_runs import digest, record, result
from msgspec.structs import replace

from testrunner.model import Job, Piece
from testrunner.planning.sharding import fingerprint
from testrunner.reporting.merge import Report, verify

NAMED = Job("test_a.py", piece=Piece(1, 2, ("test_a.py::x",)))
REST = Job("test_a.py", piece=Piece(2, 2, ("test_a.py::x",), rest=True))
PLAN = fingerprint([[NAMED], [REST, Job("test_b.py")], []])


def shards(named="x", rest="y", seen_by_named="xy", seen_by_rest="xy"):
    results = [
        [result(NAMED, dict.fromkeys(named, 1.0), collected=seen_by_named)],
        [result(REST, dict.fromkeys(rest, 1.0), collected=seen_by_rest), result("test_b.py", {"z": 1.0})],
        [],
    ]
    return [record(*each, at=number, plan=PLAN, shard=(number, 3)) for number, each in enumerate(results, 1)]


def prove(*records):
    return verify(
        [Report(f"dir{number}", each) for number, each in enumerate(records, 1)], fingerprint, digest
    )


ONE, TWO, THREE = shards()


def test_complete_shards_in_any_order_are_a_proof():
    proof = prove(THREE, ONE, TWO)
    assert ([report.place for report in proof.reports], proof.problems) == (["dir2", "dir3", "dir1"], [])


def test_a_rerun_replaces_a_cancelled_attempt():
    rerun = replace(TWO, id="again", started=TWO.started + 86400)
    proof = prove(ONE, rerun, THREE, replace(TWO, signal=15))
    assert (proof.reports[1].record, proof.problems) == (rerun, [])
    assert proof.notes == ["Shard 2 of 3 was rerun: dir2 replaces dir4."]


def test_unstable_ids_pass_when_the_rest_ran_all_that_it_collected():
    proof = prove(*shards(named="", rest="pq", seen_by_named="rs", seen_by_rest="pq"))
    assert not proof.problems
    assert "split = false" in proof.notes[0]


@pytest.mark.parametrize(
    ("records", "problem"),
    [
        ([ONE, TWO], "Shard 3 of 3 is missing"),
        ([ONE, TWO, THREE, TWO], "Shard 2 of 3 is doubled: dir2 and dir4 hold the same run"),
        (
            [ONE, TWO, THREE, replace(TWO, id="twin")],
            "Shard 2 of 3 is doubled: dir2 and dir4 ran at the same",
        ),
        ([ONE, replace(TWO, signal=2), THREE], "Shard 2 of 3 in dir2 was cancelled"),
        ([replace(ONE, plan="other"), TWO, THREE], "Shard 1 in dir1 is from another plan: its plan is other"),
        ([ONE, TWO, replace(THREE, commit="abc")], "its commit is abc"),
        ([ONE, TWO, replace(THREE, history_key="windows")], "its history key is windows"),
        ([ONE, replace(TWO, results=TWO.results[:1]), THREE], "not those of plan"),
        (shards(rest=""), "account for 1 of its 2 cases"),
        (shards(rest="xy"), "ran more than once, such as test_a.py::x"),
        (shards(seen_by_named="xyw"), "collected different cases"),
        (shards(named="", seen_by_named="wy"), "collected different cases"),
    ],
)
def test_a_gap_is_named(records, problem):
    assert problem in prove(*records).problems[0]
