import csv
import io
import json
import sys

import pytest
from histories import KEY, write_store
from records import HOSTILE, case, result

from testrunner import api, cli
from testrunner.errors import RunnerError

FORMULAS = ["=cmd|' /C calc'!A0", "+1+1", "-1;=2", "@SUM(A1)", " =1", "\t=1", "\r=1"]


@pytest.fixture
def stats(project, monkeypatch, capsys):
    """The command's own entry point, in this process: importing pandas anew would take a second each time."""
    monkeypatch.chdir(project.root)
    monkeypatch.setenv("TESTRUNNER_HISTORY_KEY", KEY)
    for name in ("TESTRUNNER_STORE", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments, code=0):
        assert cli.main(["stats", *arguments]) == code
        return capsys.readouterr()

    return run


def keep(project, *runs):
    (project.root / ".testrunner").mkdir(exist_ok=True)
    write_store(project.root / ".testrunner/history", *runs)


def flaking(*names):
    return [("c", [result(case(name, outcome)) for name in names]) for outcome in ("failed", "passed")]


def test_real_runs_reveal_a_flaky_case_and_its_quarantine_works(project):
    test = "import os\ndef test_ok(): pass\ndef test_coin(): assert os.environ['COIN'] == 'heads'\n"
    project.write({"test_a.py": test}).commit()
    assert [project.run(env={"COIN": side}).code for side in ("heads", "tails")] == [0, 1]
    found = project.run("stats", "flaky", "--json", "--write-quarantine", "flaky.txt")
    assert [(row["case"], row["rate"]) for row in json.loads(found.stdout)["rows"]] == [
        ("test_a.py::test_coin", 0.5)
    ]
    assert project.run("--quarantine", "flaky.txt", env={"COIN": "tails"}).code == 0


@pytest.mark.parametrize("question", ["slowest", "slowest --cases", "flaky", "trend"])
def test_an_empty_history_says_how_to_get_one(stats, question):
    assert "stats import" in stats(*question.split(), "--html", "page.html").out
    as_json = stats(*question.split(), "--json")
    assert json.loads(as_json.out)["rows"] == []
    assert "stats import" in as_json.err


def test_runs_under_another_key_or_branch_are_pointed_out(project, stats):
    keep(project, *flaking("t.py::a"))
    assert f"--history-key with one of: {KEY}" in stats("flaky", "--history-key", "other").out
    assert "branch topic" in stats("flaky", "--branch", "topic").out


def test_the_table_is_ranked_and_cut(project, stats):
    keep(project, ("c", [result(case(f"t{n}.py::a", seconds=n)) for n in (1, 6, 3)]))
    assert stats("slowest", "--top", "2").out.splitlines()[2:] == [
        " Time  Share  Cases  Runs  Job",
        "6.00s  60.0%      1     1  t6.py",
        "3.00s  30.0%      1     1  t3.py",
        "",
        "1 more not shown: give --top N. For single cases, give --cases.",
    ]


def test_a_configured_store_is_read_unless_local_is_given(project, stats):
    project.write({"pyproject.toml": '[tool.testrunner]\nstore = "shared"\n'})
    write_store(project.root / "shared", *flaking("t.py::shared"))
    keep(project, *flaking("t.py::local"))
    assert "t.py::shared" in stats("flaky").out
    assert "t.py::local" in stats("flaky", "--local").out
    assert "No case has both" in stats("flaky", "--runs", "1").out


def test_trend_names_the_range(project, stats):
    keep(project, *[(f"c{n}", [result(case("t.py::a", seconds=1 + (n > 3)))]) for n in range(8)])
    assert "1.00s  2.00s    2.0x      1   c3..c4  t.py" in stats("trend", "--html", "trend.html").out
    assert '"range":"c3..c4"' in (project.root / "trend.html").read_text("utf-8")
    assert "There are 4 so far" in stats("trend", "--runs", "4").out


def test_formulas_and_controls_stay_inert(project, stats):
    keep(project, *flaking(*FORMULAS, HOSTILE))
    cells = [row["case"] for row in csv.DictReader(io.StringIO(stats("flaky", "--csv").out))]
    assert len(cells) == len(FORMULAS) + 1
    assert all(cell.isprintable() and cell.lstrip()[0] not in "=+-@" for cell in cells)
    assert stats("flaky").out.replace("\n", "").isprintable()


def test_the_quarantine_file_only_grows(project, stats):
    keep(project, *flaking("t.py::known", "t.py::new[a\nb]", "#t.py::odd"))
    path = project.root / "quarantine.txt"
    path.write_bytes(b"\xef\xbb\xbf# ours\r\nt.py::known \r\nother.py::*")
    for _ in range(2):
        stats("flaky", "--top", "1", "--write-quarantine", path.name)
    entries = [line for line in path.read_text("utf-8").splitlines() if "found by" not in line]
    assert entries == ["# ours", "t.py::known ", "other.py::*", "?t.py::odd", "t.py::new[a?b]"]


def test_a_json_quarantine_file_is_left_alone(project, stats):
    project.write({"disabled.json": "{}"})
    assert "is JSON" in stats("flaky", "--write-quarantine", "disabled.json", code=2).err
    assert (project.root / "disabled.json").read_text() == "{}"


def test_mistakes_are_explained(stats, monkeypatch):
    assert "slowest|flaky|trend|import" in stats(code=2).err
    assert "not allowed with" in stats("flaky", "--json", "--csv", code=2).err
    monkeypatch.setitem(sys.modules, "pandas", None)
    assert "pip install pandas" in stats("flaky", code=2).err


@pytest.mark.usefixtures("stats")
def test_the_api_gives_frames(project):
    empty = {of: api.history(of) for of in ("cases", "jobs")}
    keep(project, *flaking("t.py::a"))
    cases, jobs = api.history(), api.history("jobs")
    assert cases[["run", "module", "case", "outcome"]].to_numpy().tolist() == [
        ["run1", "t.py", "t.py::a", "passed"],
        ["run0", "t.py", "t.py::a", "failed"],
    ]
    assert jobs[["job", "cases", "failed"]].to_numpy().tolist() == [["t.py", 1, 0], ["t.py", 1, 1]]
    assert cases["started"].dt.year.tolist() == [2027, 2027]
    assert [list(frame) for frame in empty.values()] == [list(cases), list(jobs)]
    with pytest.raises(RunnerError, match="'cases' or 'jobs'"):
        api.history("modules")
