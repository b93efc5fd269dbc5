from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from records import HOSTILE, case, record, result

from testrunner.protocol.journal import Outcome
from testrunner.record import RankReport
from testrunner.reporting import junit


def parsed(*results, **fields):
    return ElementTree.fromstring(junit.render(record(*results, **fields)))


def totals(root):
    return {name: int(root.get(name)) for name in ("tests", "failures", "errors")}


@pytest.mark.parametrize(
    ("outcome", "tag", "kind"),
    [
        ("failed", "failure", "failed"),
        ("errored", "error", "errored"),
        ("crashed", "error", "crashed"),
        ("timed out", "error", "timed out"),
        ("not run", "skipped", "not run"),
        ("skipped", "skipped", "pytest.skip"),
        ("xfailed", "skipped", "pytest.xfail"),
    ],
)
def test_each_outcome_has_its_element(outcome, tag, kind):
    (element,) = parsed(result(case("t.py::a", outcome, reason="why"))).find("testsuite/testcase")
    assert (element.tag, element.attrib) == (tag, {"type": kind, "message": "why"})


def test_variants_have_names_of_their_own():
    root = parsed(
        result(case("d/t.py::A::a[x]"), variant="gloo"), result(case("d/t.py::A::a[x]"), variant="mpi")
    )
    names = [(each.get("classname"), each.get("name")) for each in root.iter("testcase")]
    assert names == [("d.t.A", "a[x]@gloo"), ("d.t.A", "a[x]@mpi")]
    assert [each.get("value") for each in root.iter("property")] == ["gloo", "mpi"]


def test_every_try_is_kept_and_the_case_counts_once():
    tries = (case("t.py::a", "failed", detail="first"), case("t.py::a", "crashed", detail="second"))
    root = parsed(result(case("t.py::a", earlier=tries), case("t.py::b", "failed", earlier=tries[:1])))
    flaky, failed = root.iter("testcase")
    assert [(each.tag, each.findtext("stackTrace")) for each in flaky] == [
        ("flakyFailure", "first"),
        ("flakyError", "second"),
    ]
    assert [each.tag for each in failed] == ["failure", "rerunFailure"]
    assert totals(root) == {"tests": 2, "failures": 1, "errors": 0}


def test_a_quarantined_failure_keeps_its_detail_and_does_not_count():
    root = parsed(result(case("t.py::a", "failed", detail="E boom", quarantined=True)))
    assert totals(root) == {"tests": 1, "failures": 0, "errors": 0}
    assert root.find(".//skipped").text.startswith("E boom")


def test_ranks_come_in_the_order_of_the_record():
    ranks = (RankReport(1, Outcome.FAILED, "cause", "out 1"), RankReport(0, Outcome.CRASHED, "effect"))
    root = parsed(result(case("t.py::a", "failed", detail="cause", ranks=ranks)))
    assert root.findtext(".//failure") == "--- rank 1: failed ---\ncause\n\n--- rank 0: crashed ---\neffect"
    assert "out 1" in root.findtext(".//system-out")


@pytest.mark.parametrize(
    ("outcome", "fields"), [("passed", {"signal": 2}), ("passed", {"problems": ("gap",)}), ("not run", {})]
)
def test_a_run_that_fails_without_a_failed_case_is_not_green(outcome, fields):
    assert totals(parsed(result(case("t.py::a", outcome)), **fields))["errors"] == 1


def test_an_empty_run_is_valid():
    assert totals(parsed()) == {"tests": 0, "failures": 0, "errors": 0}


@settings(derandomize=True, max_examples=50, deadline=None, database=None)
@given(st.text(st.characters(exclude_categories=())).map(lambda text: text + HOSTILE))
def test_any_text_gives_valid_xml(text):
    texts = {"reason": text, "detail": text, "output": text}
    odd = case(text, "failed", earlier=(case(text, "failed", **texts),), **texts)
    assert totals(parsed(result(odd, variant=text), problems=(text,)))["tests"] == 2
