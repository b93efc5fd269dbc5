"""Which rank is named when the ranks of a case disagree."""

import pytest

from testrunner.execution.attempt.blame import combine
from testrunner.protocol.journal import Outcome, ProcessResult

WAITING = 'Stack (most recent call first):\n  File "t.py", line 3 in test\n    dist.barrier()'
BUSY = 'Stack (most recent call first):\n  File "t.py", line 2 in test\n    time.sleep(99)'


def rank(outcome, reason="", detail="", at=0.0):
    return ProcessResult("a", Outcome(outcome), reason, detail, at=at)


@pytest.mark.parametrize(
    ("bystander", "culprit"),
    [
        (rank("passed"), rank("failed", "assert 0")),
        (rank("failed", "Connection closed by peer", at=1), rank("failed", "assert 0", at=2)),
        (rank("failed", "late", at=2), rank("failed", "early", at=1)),
        (rank("crashed", "killed by SIGABRT"), rank("failed", "assert 0", at=1)),
        (rank("failed", "assert 0"), rank("crashed", "killed by SIGSEGV", at=1)),
        (rank("timed out", "after 9 s", WAITING), rank("timed out", "after 9 s", BUSY)),
    ],
)
@pytest.mark.parametrize("place", [0, 1])
def test_the_cause_is_named_whichever_rank_it_is(bystander, culprit, place):
    result = combine([bystander, culprit] if place else [culprit, bystander])
    assert (result.outcome, result.reason) == (culprit.outcome, f"rank {place}: {culprit.reason}")
    assert [each.rank for each in result.ranks] == [place, 1 - place]


def test_the_same_failure_everywhere_names_no_rank():
    assert combine([rank("failed", "assert 0")] * 3).reason == "every rank: assert 0"


def test_a_skip_on_one_rank_alone_is_a_failure():
    result = combine([rank("passed"), rank("skipped", "no GPU")])
    assert (result.outcome, result.reason) == (Outcome.FAILED, "rank 1 skipped while others did not: no GPU")


def test_one_rank_that_fails_as_expected_is_enough():
    assert combine([rank("failed", "[XPASS(strict)]"), rank("xfailed")]).outcome is Outcome.XFAILED
    assert combine([rank("crashed"), rank("xfailed")]).outcome is Outcome.CRASHED


def test_the_tries_that_a_plugin_discarded_are_kept():
    assert combine([rank("passed")._replace(earlier=(rank("failed"),)), rank("passed")]).flaky
