"""Annotations and the step summary, in which a test's text stays text."""

from made_up_runs import record

from testrunner.model import Job
from testrunner.protocol.journal import Outcome
from testrunner.record import CaseResult, JobResult
from testrunner.reporting import github

ODD = CaseResult(
    "test_a.py::test[a,b]", Outcome.FAILED, reason="100%\n::add-mask::x", detail="</pre>\n\n<img>\x1b", line=3
)


def publish(tmp_path, *cases, active="true"):
    environ = {
        "GITHUB_ACTIONS": active,
        "GITHUB_WORKSPACE": str(tmp_path),
        "GITHUB_STEP_SUMMARY": str(tmp_path / "summary"),
    }
    github.publish(record(JobResult(Job("test_a.py"), cases)), tmp_path / "sub", environ)
    return tmp_path / "summary"


def test_a_failure_is_one_escaped_command_and_inert_html(tmp_path, capsys):
    summary = publish(tmp_path, ODD, CaseResult("test_a.py::ok", Outcome.PASSED)).read_text()
    assert capsys.readouterr().out == (
        "::error file=sub/test_a.py,line=3,title=test_a.py%3A%3Atest[a%2Cb]"
        "::100%25%0A::add-mask::x%0A%0A</pre>%0A%0A<img>\\x1b\n"
    )
    assert summary.startswith("### Failed: 1 failed, 1 passed")
    assert "&lt;/pre&gt;&#10;&#10;&lt;img&gt;" in summary


def test_many_long_failures_stay_within_githubs_limits(tmp_path, capsys):
    cases = [CaseResult(f"test_a.py::t{n}", Outcome.FAILED, 0, "'" * 9000, "'" * 9000) for n in range(200)]
    assert publish(tmp_path, *cases).stat().st_size < 2**20
    assert len(capsys.readouterr().out.splitlines()) == 10


def test_nothing_happens_elsewhere(tmp_path, capsys):
    assert not publish(tmp_path, ODD, active="").exists()
    assert not capsys.readouterr().out
