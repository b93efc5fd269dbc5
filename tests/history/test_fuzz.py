"""Every reader of a file either refuses a mangled one with a message, or gives what later steps can use."""

import gzip
import json
import random
from contextlib import suppress
from xml.etree import ElementTree

import msgspec
import pytest
from made_up_runs import record, result

from testrunner import cli
from testrunner.app.steps import plan_file, stats_tables
from testrunner.errors import RunnerError
from testrunner.history import runs, summary
from testrunner.history.statistics import frames
from testrunner.history.store import FolderStore
from testrunner.history.timing_files import conversion, formats
from testrunner.history.timing_files.module_names import ModuleNames
from testrunner.model import PLAN_VERSION, Job, Plan, Selection
from testrunner.planning import estimates, sharding
from testrunner.protocol.journal import Outcome
from testrunner.reporting import junit

ROUNDS = 100
ODD = [None, True, -1, 0, 7, 99, 2**63, -0.5, 1e308, "", "a::b", "\x00", "../..", [], [0], [[]], {}, {"a": 1}]
JOBS = (Job("test_a.py", splittable=True), Job("test_b.py", "gloo"))
NAMES = ModuleNames(job.module for job in JOBS)
RECORD = record(
    result(JOBS[0], {"test_1": 1.0, "test_2": 9.0}),
    result(JOBS[1], {"test_3": (Outcome.FAILED, 1.0), "test_4": 2.0}),
    plan=sharding.fingerprint([JOBS]),
    commit="abc",
    clean=True,
)
STORED = runs.condense(RECORD)
SUMMARY = summary.extend(summary.Summary(summary.VERSION), [STORED])
SUITES = {"A": {"cases": {"test_1": {"seconds": 1, "status": "failed"}, "test_2": {"seconds": 2}}}}
TIMING_FILES = {
    "ours": conversion.export(SUMMARY.timings, "abc", "key"),
    "tables": {"default": {"default": {"test_a": 1, "test_b": 2}}},
    "durations": {"test_a.py::test_1": 1, "test_a.py::test_2": 2},
    "report": {"format_version": 2, "files": {"test_a": {"total_seconds": 4, "suites": SUITES}}},
    "junit": junit.render(RECORD),
}


def mangled(sample, rounds=ROUNDS):
    """Copies with one value replaced or, now and then, with a few bytes overwritten."""
    data = sample if isinstance(sample, bytes) else msgspec.json.encode(sample)
    seeded = random.Random(0)
    for _ in range(rounds):
        if seeded.random() < 0.15:
            at = seeded.randrange(len(data))
            yield data[:at] + seeded.randbytes(seeded.randrange(3)) + data[at + seeded.randrange(9) :]
        elif data.startswith(b"<"):
            root = ElementTree.fromstring(data)
            element, name = seeded.choice([(each, name) for each in root.iter() for name in each.attrib])
            element.set(name, str(seeded.choice(ODD)))
            yield ElementTree.tostring(root)
        else:
            document = json.loads(data)
            holder, key = seeded.choice(list(places(document)))
            holder[key] = seeded.choice(ODD)
            yield json.dumps(document).encode()


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def assert_plannable(timings):
    shards = sharding.partition(estimates.estimate(JOBS, timings, {}), timings, 3)
    assert {job.key for shard in shards for job in shard} == {job.key for job in JOBS}


@pytest.mark.parametrize("name", TIMING_FILES)
def test_timing_files(name):
    for data in mangled(TIMING_FILES[name]):
        with suppress(RunnerError):
            sheet = formats.read(data, name, NAMES, "key")
            assert_plannable(conversion.timings_of(sheet, NAMES))
            assert_plannable(
                summary.extend(SUMMARY, [conversion.run_of(sheet, NAMES, "id", 2e9, "key")]).timings
            )


def test_stored_runs(tmp_path):
    store = FolderStore(tmp_path)
    for number, data in enumerate(mangled(STORED, 4 * ROUNDS)):
        store.put(f"{runs.folder_of('key')}{number}", gzip.compress(data))
    skipped = []
    readable = list(runs.read_runs(store, "key", None, skipped.append))
    assert skipped
    for run in readable:
        assert_plannable(summary.extend(summary.Summary(summary.VERSION), [run]).timings)
    history = frames.tabulate(readable)
    for question in ("jobs", "cases", "flaky", "trend"):
        assert stats_tables.answer(history, question, "", charts=True).question == question


def test_summaries(tmp_path):
    store = FolderStore(tmp_path)
    summary.write(store, "key", SUMMARY)
    [key] = store.list("")
    later = runs.condense(msgspec.structs.replace(RECORD, id="later"))
    for data in mangled(SUMMARY, 2 * ROUNDS):
        store.put(key, gzip.compress(data))
        found = summary.read(store, "key", print)
        assert_plannable(found.timings)
        assert_plannable(summary.extend(found, [later]).timings)


def test_plans(tmp_path):
    shards = sharding.partition(estimates.estimate(JOBS, SUMMARY.timings, {}), SUMMARY.timings, 3)
    path, plan = tmp_path / "plan.json", Plan(PLAN_VERSION, sharding.fingerprint(shards), shards)
    for data in mangled(plan):
        path.write_bytes(data)
        with suppress(RunnerError):
            assert sharding.fingerprint(plan_file.adopt(path, "", Selection(JOBS), 3).shards) == plan.id


def test_the_records_that_merge_reads(project, monkeypatch, capsys):
    monkeypatch.chdir(project.root)
    monkeypatch.delenv("GITHUB_ACTIONS", raising=False)
    shard = project.write({"shard/run.json": ""}).root / "shard"
    whole = msgspec.json.encode(RECORD).replace(b"{", b'{"signal":0,"cores":2,"shard":[1,1],', 1)
    for data in mangled(whole, 2 * ROUNDS):
        (shard / "run.json").write_bytes(data)
        assert cli.main(["merge", "shard"]) == 1, (data, capsys.readouterr().err)
