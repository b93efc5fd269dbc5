import re
from functools import partial
from pathlib import Path

import pytest
from records import HOSTILE, case, record, result

from testrunner import events
from testrunner.model import Piece
from testrunner.protocol.journal import Outcome
from testrunner.record import Attempt, RankReport, RerunCommand
from testrunner.reporting import overview, rerun_commands
from testrunner.reporting.terminal import summary
from testrunner.reporting.terminal.lines import Style
from testrunner.reporting.terminal.listener import Terminal


@pytest.fixture
def show(capsys, monkeypatch):
    """Plays the events that lead to a record, and gives what the terminal printed."""
    for name in ("GITHUB_ACTIONS", "FORCE_COLOR", "NO_COLOR"):
        monkeypatch.delenv(name, raising=False)

    def play(*results, verbose=0, during=(), **fields):
        with Terminal(
            verbose=verbose, interactive=False, rerun=partial(rerun_commands.rerun, RerunCommand())
        ) as terminal:
            terminal(events.RunStarted(tuple(each.job for each in results), 2))
            for event in during:
                terminal(event)
            for each in results:
                for index, attempt in enumerate(each.attempts):
                    terminal(events.AttemptStarted(each.job, index, attempt.purpose))
                for own in each.cases:
                    if own.outcome is not Outcome.NOT_RUN:
                        terminal(events.CaseFinished(each.job, own))
                for index, attempt in enumerate(each.attempts):
                    terminal(events.AttemptFinished(each.job, index, attempt))
                terminal(events.JobFinished(each))
        terminal.summary(record(*results, **fields), Path("out"))
        return capsys.readouterr().out

    return play


def test_a_failing_run(show):
    failed = case("b.py::t[a b]", "failed", reason="assert 0", detail="> assert 0\nE assert 0", output="hi\n")
    unrun = result(case("c.py", "not run", reason="an earlier job failed"), attempts=[])
    assert show(result(case("a.py::t", seconds=75)), result(failed), unrun).splitlines() == [
        "Starting 3 jobs on 2 cores",
        "    PASS [ 1m15s] a.py  1 passed",
        "    FAIL [ 0.01s] b.py::t[a b]",
        "    > assert 0",
        "    E assert 0",
        "    --- output ---",
        "    hi",
        "   Rerun testrunner 'b.py::t[a b]'",
        "",
        "    FAIL [ 0.01s] b.py  1 failed",
        "--------",
        "    FAIL [ 0.01s] b.py::t[a b]  assert 0",
        " NOT RUN 1 job: an earlier job failed",
        f"  Report {Path('out/report.html')}",
        "  Failed [ 1m15s] 1 failed, 1 not run, 1 passed",
    ]


def test_verbose_shows_each_case_once_and_the_reasons(show):
    spawned = [Attempt(0, 1, forked=False, note="it starts a thread")]
    job = result(case("a.py::t"), case("a.py::s", "skipped", reason="no GPU"), attempts=spawned)
    notice = [events.Notice("preloading torch", verbose=True)]
    quiet, loud = (show(job, verbose=level, during=notice) for level in (0, 1))
    for text in ("a.py::t", "a.py::s  no GPU", "it starts a thread", "preloading torch"):
        assert (quiet.count(text), loud.count(text)) == (0, 1)


def test_slow_cases_retries_and_leftovers_are_told(show):
    first = case("a.py::t", "failed", reason="boom", detail="E the first try")
    job = result(case("a.py::t", earlier=(first,)), attempts=[Attempt(0, 1, leftovers=("sleep (pid 7)",))])
    during = [events.CaseSlow(job.job, "a.py::t", 60), events.CaseFinished(job.job, first, will_retry=True)]
    text = show(job, during=during)
    assert "SLOW a.py::t  still running after 1m00s" in text
    assert "RETRY [ 0.01s] a.py::t  boom" in text
    assert "passed on try 2, after: boom\n    E the first try" in text
    assert "sleep (pid 7)" in text
    assert text.endswith("Passed [ 1.00s] 1 flaky\n")


def test_a_quarantined_failure_is_one_line(show):
    text = show(result(case("a.py::t", "failed", reason="boom", detail="E detail", quarantined=True)))
    assert "E detail" not in text
    assert text.endswith("Passed [ 0.01s] 1 quarantined\n")


def test_the_first_real_failure_leads_the_ranks(show):
    ranks = (RankReport(1, Outcome.FAILED, "E cause"), RankReport(0, Outcome.NOT_RUN, "waiting"))
    text = show(result(case("a.py::t", "failed", detail="E cause", ranks=ranks), variant="gloo"))
    assert "a.py::t@gloo\n    --- rank 1: failed ---\n    E cause\n    --- rank 0: stopped ---" in text


def test_a_failure_says_when_the_module_was_split(show):
    attempts = [Attempt(0, 1), Attempt(0, 1, "help")]
    assert "split between cores" in show(result(case("a.py::t", "failed", attempt=1), attempts=attempts))
    assert "split between shards" in show(result(case("a.py::t", "failed"), piece=Piece(1, 2, ())))
    assert "split" not in show(result(case("a.py::t", "failed"), attempts=attempts))


def test_the_summary_stays_short(show):
    text = show(result(*(case(f"a.py::t{index}", "failed", reason="x" * 999) for index in range(50))))
    ending = text.partition("--------\n")[2]
    assert "and 30 more" in ending
    assert len(ending) < 5000


def test_a_narrow_terminal_gives_the_reason_a_line_of_its_own():
    failed = result(case("tests/test_losses.py::test_smoothing", "failed", reason="assert " + "x" * 70))
    narrow, wide = (Style(False, width).case(failed.job, failed.cases[0]).splitlines() for width in (60, 200))
    assert [len(line) for line in narrow] == [54, 60]
    assert len(wide) == 1
    assert Style(False, 45).job(failed).splitlines()[1].strip() == "1 failed"


def test_an_empty_and_an_interrupted_run(show):
    assert "no test matches the selection" in show()
    assert "interrupted by SIGINT" in show(result(case("a.py::t")), signal=2)


def test_users_text_cannot_drive_the_terminal(show):
    odd = case(
        f"a.py::{HOSTILE}\n", "failed", reason=HOSTILE, detail=HOSTILE, output=f"\x1b[31mred\r{HOSTILE}"
    )
    job = result(odd, variant=HOSTILE, attempts=[Attempt(0, 1, note=HOSTILE, leftovers=(HOSTILE,))])
    during = [events.Notice(HOSTILE), events.CaseSlow(job.job, HOSTILE, 1)]
    text = show(job, verbose=2, during=during, problems=(HOSTILE,))
    assert text.replace("\n", "").isprintable()
    assert r"[bold red]&amp;]]>\x1b]0;title\x07" in text
    assert "\n    red\n" in text


def test_output_cannot_command_github(show, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    text = show(result(case("a.py::t", "failed", output="::error::forged\n\t ::add-mask::a\nx ##[group]y")))
    assert "forged" in text
    assert not re.search(r"(?m)^\s*::|##\[", text)


def test_no_color_beats_force_color(show, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "\x1b[1;32m" in show(result(case("a.py::t")))
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in show(result(case("a.py::t")))


def test_a_merge_shows_failures_shards_and_gaps(capsys):
    shards = [
        record(result(case("a.py::t", "failed", detail="E boom"), estimate=2), shard=(1, 3)),
        record(result(case("b.py::t")), shard=(2, 3)),
    ]
    summary.print_merged(overview.join(shards, ["shard 3 is missing"]), shards, Path("out"))
    text = capsys.readouterr().out
    for part in ("E boom", "1/3", "planned 2.00s", "shard 3 is missing", "1 failed", "1 passed"):
        assert part in text
