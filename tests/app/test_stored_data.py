"""What is stored is not lost, what is written can be read, and a hostile file costs little."""

import json
import os
import shutil
import subprocess
import sys

import msgspec
import pytest
from support import RUN_TESTS, environment

from testrunner import files
from testrunner.history import packing, runs, store
from testrunner.history.store import BadRecord, FolderStore
from testrunner.model import Timing

PASSES = "def test_a(): pass"
TIMES = "stats/test-times.json"


def test_a_large_import_leaves_the_users_runs_and_failures(project):
    project.write({"test_a.py": "def test_a(): assert 0\ndef test_b(): pass"})
    own = project.run("--history-key", "k").record.id
    project.write({f"old/{n}.json": json.dumps({"test_a.py::test_a": n + 1}) for n in range(1010)})
    assert project.run("stats", "import", "old", "--limit", 2000, "--history-key", "k").code == 0
    history = FolderStore(project.root / ".testrunner/history")
    assert len(history.list(runs.folder_of("k"))) == 1001
    assert own in [run.id for run in runs.read_runs(history, "k", 1000)]
    assert project.run("--lf", "--history-key", "k").by_name == {"test_a": "failed"}


@pytest.mark.parametrize(
    "committed",
    [
        {
            "version": 1,
            "job_times": {"tests/test_a.py": 90, "tests/test_b.py": 70, "tests/test_gone.py": 5},
            "jobs": {"tests/test_b.py": {"cases": {"test_a": 70}}},
        },
        {"job_times": {"test_a": 90, "test_b": 70, "test_gone": 5}},
        {"tests/test_a.py::test_a": 90, "tests/test_b.py::test_a": 70},
    ],
    ids=["ours", "pytorch", "pytest-split"],
)
def test_an_export_keeps_the_times_that_the_history_lacks(project, committed):
    project.write(
        {"tests/test_a.py": PASSES, "tests/test_b.py": PASSES, TIMES: json.dumps(committed)}
    ).commit()
    project.run("tests/test_a.py")
    assert "2 jobs" in project.run("--export-past-test-times").stdout
    written = json.loads((project.root / TIMES).read_text())
    assert written["job_times"].keys() == {"tests/test_a.py", "tests/test_b.py"}
    assert written["job_times"]["tests/test_a.py"] != 90 and written["job_times"]["tests/test_b.py"] == 70
    assert ("tests/test_b.py" in written["jobs"]) == (list(committed) != ["job_times"])


def test_an_export_does_not_replace_a_file_that_it_cannot_read(project):
    project.write({"test_a.py": PASSES}).run()
    run = project.write({TIMES: "<<<<<<< HEAD"}).run("--export-past-test-times")
    assert (run.code, "Delete or repair it" in run.stderr) == (2, True)
    assert (project.root / TIMES).read_text() == "<<<<<<< HEAD"


def test_merge_reads_a_record_of_any_size(project):
    shard = project.write({"test_a.py": PASSES}).run("--shard", 1, 1)
    with (shard.report / "run.json").open("ab") as record:
        record.write(b" " * files.MAX_INPUT_BYTES)
    merged = project.run("merge", shard.report)
    (shard.report / "run.json").unlink()
    assert merged.code == 0, merged.output


def test_a_plan_and_a_record_without_a_timeout_can_be_read(project):
    project.write({"test_a.py": PASSES, "pyproject.toml": "[tool.testrunner]\ntimeout = inf"})
    project.run("plan", "--shards", 1, "-o", "plan.json")
    shard = project.run("--plan", "plan.json", "--shard", 1, 1)
    assert (shard.code, project.run("merge", shard.report).code) == (0, 0), shard.output


def test_an_object_that_could_not_be_read_is_not_stored(monkeypatch):
    monkeypatch.setattr(store, "MAX_INPUT_BYTES", 100)
    with pytest.raises(BadRecord, match="over the limit"):
        packing.pack(Timing(1.0, cases={"a" * 100: 1.0}))


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory in Linux's unit")
@pytest.mark.parametrize(
    ("head", "unit", "tail"),
    [
        ("<testsuite>", "<a/>", "</testsuite>"),
        ("<testsuite>", "<testcase/>", "</testsuite>"),
        ("<testsuite>", "<a>", ""),
        ('{"job_times": [', "[],", "[]]}"),
        ("[", "{},", "{}]"),
        ('{"a": ', "[", ""),
    ],
    ids=["elements", "cases", "deep-xml", "arrays", "objects", "deep-json"],
)
def test_a_timing_file_full_of_nothing_is_refused_in_little_memory(project, head, unit, tail):
    project.write({"test_a.py": PASSES})
    (project.root / "times").write_text(head + unit * (16_000_000 // len(unit)) + tail)
    # A process inherits its parent's peak, so a small one in between does the measuring.
    measure = (
        "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"
    )
    command = [
        sys.executable,
        "-c",
        measure,
        sys.executable,
        RUN_TESTS,
        "plan",
        "--shards",
        "1",
        "--times",
        "times",
    ]
    done = subprocess.run(command, cwd=project.root, env=environment(), capture_output=True, text=True)
    (project.root / "times").unlink()
    assert "times is not a timing file" in done.stderr
    assert int(done.stdout) < 150_000


def test_damaged_caches_are_rebuilt(project):
    project.write({"test_a.py": "import json\n" + PASSES}).commit()
    assert project.run("--record").code == 0
    caches = [path for path in (project.root / ".testrunner/cache").rglob("*") if path.is_file()]
    deep = {".json": b'{"version": 1, "x": ' + b"[" * 200_000, ".msgpack": b"\x81\xa1a" + b"\x91" * 200_000}
    assert {path.suffix for path in caches} == set(deep)
    for path in caches:
        path.write_bytes(deep[path.suffix])
    run = project.run("--record")
    assert (run.code, run.stderr) == (0, "")
    assert all(path.stat().st_size < 200_000 for path in caches)


@pytest.mark.parametrize(
    "content", [b"", b"\xff", b'{"a": "\xff"}', b"[]", b'{"a": ' + b"[" * 200_000], ids=range(5)
)
def test_a_damaged_cache_reads_as_nothing(tmp_path, content):
    (tmp_path / "cache").write_bytes(content)
    assert files.read_cache(tmp_path / "cache", dict[str, object]) is None
    assert files.read_cache(tmp_path / "cache", dict[str, object], msgspec.msgpack.decode) is None


def test_a_cache_that_is_no_file_reads_as_nothing(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert [files.read_cache(tmp_path / name, int) for name in ("pipe", ".", "missing")] == [None] * 3


def test_json_below_a_comment_is_not_taken_for_lines_of_ids(project):
    project.write({"test_a.py": PASSES, "q.json": '// disabled\n{"test_a (__main__.T)": [1, "", []]}'})
    run = project.run("--quarantine", "q.json")
    assert (run.code, "q.json is damaged" in run.stderr) == (2, True)


def test_merge_notices_a_shard_that_has_lost_its_coverage(project):
    project.write({"test_a.py": PASSES, "test_b.py": PASSES})
    shards = [project.run("-c", "--shard", index, 2).report for index in (1, 2)]
    shutil.rmtree(shards[1] / "coverage")
    merged = project.run("merge", *shards)
    assert (merged.code, "has lost its coverage data" in merged.stdout) == (1, True)
