"""What earlier releases stored still opens whole. Each folder in `released/` was written by the commit of its name."""

import json
import shutil
from pathlib import Path

import pytest
import rank_faults

FILES = {
    "pyproject.toml": '[[tool.testrunner.rule]]\nmatch = ["test_gpu.py"]\ngpus = 1\n',
    "test_a.py": "def test_passes(): pass\ndef test_fails(): assert 0\n",
    "test_gpu.py": "def test_it(): pass\n",
    **rank_faults.made_up_torch([]),
}


@pytest.mark.thorough(but=1)
@pytest.mark.parametrize("commit", ["218f6b3", "6edddb0"])
def test_history_plan_and_report(project, commit):
    stored, env = (
        Path(__file__).parent / "released" / commit,
        {"TESTRUNNER_HISTORY_KEY": "old", "CUDA_VISIBLE_DEVICES": ""},
    )
    shutil.copytree(stored / "history", project.write(FILES).root / ".testrunner/history")

    again = project.run("--lf", env=env)
    assert (again.outcomes, again.stderr) == ({"test_a.py::test_fails": "failed"}, "")
    (row,) = json.loads(project.run("stats", "slowest", "--json", env=env).stdout)["rows"]
    assert (row["job"], row["cases"], row["runs"]) == ("test_a.py", 2, 1) and row["memory"] > 0

    shard = project.run("--plan", stored / "plan.json", "--shard", 1, 1, env=env)
    merged = project.run("merge", stored / "report", "--report-dir", "merged", env=env)
    assert merged.outcomes == shard.outcomes and not merged.record.problems
    assert sorted(merged.outcomes.values()) == ["failed", "passed", "skipped"]
