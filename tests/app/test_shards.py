"""Shards, history, `plan` and `merge` through the real command, on a real S3 server."""

import bz2
import json
import shutil
import signal
import socket
from collections import Counter
from pathlib import Path

import pytest
from made_up_runs import record, result
from s3_server import bucket, s3_port  # noqa: F401
from support import wait_for

from testrunner.history import runs, summary
from testrunner.history.store import open_store
from testrunner.model import Job

KEY = ("--history-key", "key")
SUITE = {f"tests/test_{name}.py": "def test_it():\n    pass\n" for name in "abcd"}
EVERY_CASE = {f"{module}::test_it" for module in SUITE}


def feed(url, at, **seconds):
    """Add a run to a store, as the history branch would."""
    results = [result(f"tests/test_{name}.py", {"test_it": cost}) for name, cost in seconds.items()]
    summary.add_runs(open_store(url, Path()), [runs.condense(record(*results, at=at))], print)


def ran(*shards):
    assert [shard.code for shard in shards] == [0] * len(shards), [shard.output for shard in shards]
    return Counter(case for shard in shards for case in shard.cases)


def test_shards_agree_whatever_history_does_meanwhile(project, request, tmp_path):
    server = request.getfixturevalue("bucket")
    project.write(SUITE).commit()
    other = project.clone(tmp_path / "other")
    flags = ("--store", server.url, *KEY)
    feed(server.url, 0, a=90, b=10, c=10, d=10)
    first = project.run("--shard", 1, 2, "-j", 1, *flags, env=server.env)
    for at in range(1, 6):
        feed(server.url, at, a=1, b=1, c=1, d=90)
    feed(str(other.write({".testrunner/.gitignore": "*"}).root / ".testrunner/history"), 0, c=500)
    second = other.run("--shard", 2, 2, "-j", 2, *flags, env=server.env)
    rerun = other.run("--shard", 1, 2, *flags, env=server.env)
    assert first.modules == rerun.modules == {"tests/test_a.py"}
    assert ran(first, second) == Counter(EVERY_CASE)

    merged = project.run("merge", first.report, second.report, rerun.report, "--junit-xml", "all.xml")
    assert (merged.code, "Shard 1 of 2 was rerun" in merged.output) == (0, True), merged.output
    assert (project.root / "all.xml").read_text().count("<testcase ") == 4
    assert len(list(runs.read_runs(open_store(server.url, Path()), "key", None))) == 6 + 3


def test_merge_names_a_missing_doubled_cancelled_or_foreign_shard(project, request, tmp_path):
    server = request.getfixturevalue("bucket")
    waits = """
        import os, time

        def test_it():
            if flag := os.environ.get("FLAG"):
                open(flag, "w").close()
                time.sleep(60)
    """
    project.write({"test_a.py": waits, "test_b.py": waits}).commit()
    flags, flag = ("--store", server.url, *KEY), tmp_path / "flag"
    first = project.run("--shard", 1, 2, *flags, env=server.env).report
    process, cancelled = project.start("--shard", 2, 2, *flags, env={**server.env, "FLAG": str(flag)})
    wait_for(flag.exists)
    process.send_signal(signal.SIGTERM)
    assert project.finish(process, cancelled).code == 143
    foreign = project.run("--shard", 2, 3, *flags, env=server.env).report
    rerun = project.run("--shard", 2, 2, *flags, env=server.env).report
    gaps = {
        "Shard 2 of 2 is missing": [first],
        "Shard 1 of 2 is doubled": [first, shutil.copytree(first, tmp_path / "copy"), rerun],
        f"Shard 2 of 2 in {cancelled} was cancelled": [first, cancelled],
        f"Shard 2 in {foreign} is from another plan": [first, foreign, rerun],
    }
    for gap, reports in gaps.items():
        merged = project.run("merge", *reports)
        assert (merged.code, gap in merged.output) == (1, True), merged.output
    assert project.run("merge", first, cancelled, rerun).code == 0


@pytest.mark.thorough
def test_skipped_filtered_crashed_and_traced_runs_leave_the_shared_estimate(project, request):
    server = request.getfixturevalue("bucket")
    module = """
        import os, time, pytest

        def test_quick():
            pass

        def test_slow():
            {"skip": pytest.skip, "crash": os.abort}.get(os.environ["MODE"], int)()
            time.sleep(0.3 if os.environ["MODE"] == "plain" else 0)
    """
    project.write({"test_a.py": module}).commit()
    store, seen = open_store(server.url, Path()), []
    for mode, *flags in [["plain"], ["skip"], ["filter", "-k", "quick"], ["crash"], ["trace", "--record"]]:
        project.run("--store", server.url, *KEY, *flags, env={**server.env, "MODE": mode})
        timing = summary.read(store, "key", pytest.fail).timings.jobs["test_a.py"]
        seen.append(timing.cases["test_a.py::test_slow"])
    assert len(store.list("runs/")) == 5
    assert seen == [seen[0]] * 5


def test_six_variants_are_timed_and_placed_apart(project, request):
    server = request.getfixturevalue("bucket")
    variants = ", ".join(f"v{number} = {{}}" for number in range(6))
    rule = f'[[tool.testrunner.rule]]\nmatch = ["*.py"]\nvariants = {{{variants}}}\n'
    project.write({"pyproject.toml": rule, "test_a.py": SUITE["tests/test_a.py"]}).commit()
    results = [result(Job("test_a.py", f"v{n}"), {"test_it": 90 if n == 4 else 1}) for n in range(6)]
    store = open_store(server.url, Path())
    summary.add_runs(store, [runs.condense(record(*results, instrumented=True))], print)
    shards = [
        project.run("--shard", i, 2, "-j", 1, "--store", server.url, *KEY, env=server.env) for i in (1, 2)
    ]
    assert (set(shards[0].cases), len(ran(*shards))) == ({"test_a.py::test_it@v4"}, 6)
    timings = summary.read(store, "key", pytest.fail).timings.jobs
    for job, case in (pair for shard in shards for pair in shard.record.cases()):
        assert timings[job.key].cases[case.id] == pytest.approx(case.seconds, abs=1e-3)


@pytest.mark.parametrize("fault", ["unreachable", "read-only"])
@pytest.mark.thorough(but=1)
def test_a_shard_without_its_pin_stops(project, request, fault):
    server = request.getfixturevalue("bucket")
    server.refuse = lambda method, path: 403 if method == "PUT" else None
    env = {**server.env, "AWS_MAX_ATTEMPTS": "1"}
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        if fault == "unreachable":
            env["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{closed.getsockname()[1]}"
        shard = project.write(SUITE).run("--shard", 1, 2, "--store", server.url, env=env)
        assert (shard.code, "`plan`" in shard.stderr, "--times" in shard.stderr) == (3, True, True)
        plan = project.run("plan", "--shards", 2, "-o", "plan.json", "--store", server.url, env=env)
    assert plan.code == 0, plan.output
    assert ("Planned from the source, without the store" in plan.stdout) == (fault == "unreachable")


def test_a_failed_upload_keeps_the_verdict_and_the_record(project, request):
    server = request.getfixturevalue("bucket")
    server.refuse = lambda method, path: 403 if method == "PUT" else None
    project.write(SUITE).commit()
    run = project.run("--store", server.url, *KEY, env=server.env)
    assert (run.code, "The upload failed" in run.output) == (0, True)
    [kept] = runs.read_runs(open_store(".testrunner/history", project.root), "key", None)
    assert set(kept.ids) == EVERY_CASE


def test_only_the_history_branch_feeds_the_store_and_its_failures_start_first(project, tmp_path):
    project.write({**SUITE, "tests/test_c.py": "def test_it():\n    assert False\n"}).commit()
    flags = ("--store", tmp_path / "store", "--continue-through-error", "-j", 1, *KEY)
    fresh = project.clone(tmp_path / "fresh")
    fresh.git("switch", "-qc", "feature")
    project.run(*flags)
    run = fresh.run(*flags)
    assert min(run.record.results, key=lambda each: each.attempts[0].start).job.module == "tests/test_c.py"
    assert [each.branch for each in runs.read_runs(open_store("store", tmp_path), "key", None)] == ["main"]


def test_split_modules_run_each_case_once_when_shuffled_equal_unstable_or_new(project, request, tmp_path):
    server = request.getfixturevalue("bucket")
    project.write(
        {
            "conftest.py": """
                import random

                def pytest_collection_modifyitems(items):
                    random.SystemRandom().shuffle(items)

                def pytest_make_parametrize_id(val):
                    return f"{val}-{random.SystemRandom().random()}" if isinstance(val, float) else None
            """,
            "pyproject.toml": '[[tool.testrunner.rule]]\nmatch = ["*.py"]\nsplit = true\n',
            "test_big.py": """
                import pytest

                @pytest.mark.parametrize("n", range(6))
                def test_old(n):
                    pass

                @pytest.mark.parametrize("n", [1, 1])
                def test_new(n):
                    pass
            """,
            "test_unstable.py": """
                import pytest

                @pytest.mark.parametrize("n", [1.0, 2.0])
                def test_it(n):
                    pass
            """,
        }
    )
    durations = {f"test_big.py::test_old[{n}]": 10 for n in range(7)}
    durations |= {f"test_unstable.py::test_it[{n}.0-0.5]": 40 for n in (1, 2)}
    (tmp_path / "durations").write_text(json.dumps(durations))
    project.run("stats", "import", tmp_path / "durations", "--store", server.url, env=server.env)
    shards = [project.run("--shard", i, 3, "-j", 1, "--store", server.url, env=server.env) for i in (1, 2, 3)]
    pieces = {each.job.module for shard in shards for each in shard.record.results if each.job.piece}
    assert pieces == {"test_big.py", "test_unstable.py"}
    assert list(ran(*shards).values()) == [1] * 10
    merged = project.run("merge", *(shard.report for shard in shards))
    assert merged.code == 0, merged.output


def test_empty_shards_pass_and_a_merge_without_any_case_does_not(project, request):
    server = request.getfixturevalue("bucket")
    project.write({"test_a.py": SUITE["tests/test_a.py"]})
    gitlab = [{"CI_NODE_INDEX": index, "CI_NODE_TOTAL": "2", **server.env} for index in "12"]
    shards = [
        project.run("--shard-from-env", "-k", "nothing", "--store", server.url, env=env) for env in gitlab
    ]
    assert not ran(*shards)
    assert "<testsuites" in (shards[1].report / "junit.xml").read_text()
    assert project.run("merge", *(shard.report for shard in shards)).code == 5


@pytest.mark.thorough
def test_exported_times_decide_shards_only_once_they_are_committed(project):
    project.write({**SUITE, "tests/test_d.py": "import time\ndef test_it():\n    time.sleep(1)\n"}).commit()
    assert project.run("--export-past-test-times").code == 2
    project.run()
    assert project.run("--export-past-test-times").code == 0
    assert set(json.loads((project.root / "stats/test-times.json").read_text())["job_times"]) == set(SUITE)
    refused = project.run("--shard", 1, 2)
    assert (refused.code, "--times stats/test-times.json" in refused.stderr) == (2, True)
    assert "match this project" not in project.run("tests/test_a.py", "--dry-run").output
    project.commit()
    assert "tests/test_d.py" in project.run("--shard", 1, 2).modules
    (project.root / "stats/test-times.json").unlink()
    assert project.run("--shard", 1, 2).code == 2


def test_a_plan_is_followed_only_where_it_accounts_for_every_module(project):
    project.write(SUITE).write({"times.json": json.dumps({"job_times": {"test_a": 600, "x": 1, "y": 1}})})
    plan = project.run(
        "plan", "-x", "test_d", "--target-duration", "10m", "-j", 1, "--times", "times.json", "-o", "p"
    )
    assert "3 shards of 1 core" in plan.stdout
    assert "Only 1 of the 3 modules in times.json" in plan.stdout
    assert project.run("--plan", "p", "--shard", 1, 3).modules == {"tests/test_a.py"}
    assert len(json.loads(project.run("plan", "--shards", 5, "--dry-run", "--json").stdout)["shards"]) == 5
    assert "--shard I 3" in project.run("--plan", "p", "--shard", 1, 2).stderr
    stale = project.write({"tests/test_new.py": ""}).run("--plan", "p", "--shard", 1, 3)
    assert (stale.code, "tests/test_new.py" in stale.stderr) == (2, True)


def test_a_plan_carries_its_selectors_and_insists_on_its_filter(project):
    project.write(SUITE).run("plan", "tests/test_b.py", "-k", "it", "--shards", 1, "-o", "p")
    assert project.run("--plan", "p", "-k", "it").modules == {"tests/test_b.py"}
    assert "other -k or -m" in project.run("--plan", "p").stderr


def test_two_runs_at_once_and_a_damaged_record_leave_the_local_history_whole(project):
    project.write(SUITE).write({f".testrunner/history/{runs.folder_of('key')}0.json.gz": "junk"})
    started = [project.start(*KEY, f"test_{name}") for name in "ab"]
    finished = [project.finish(*each) for each in started]
    assert len(ran(*finished)) == 2
    assert any("is damaged" in run.output for run in finished)
    project.run(*KEY, "--export-past-test-times", "out.json")
    assert len(json.loads((project.root / "out.json").read_text())["job_times"]) == 2


def test_a_damaged_summary_is_reported_once_and_heals(project):
    project.write(SUITE).commit()
    flags = ("--store", "../store", *KEY)
    project.run(*flags)
    for history in ("../store", ".testrunner/history"):
        next((project.root / history / "summaries").iterdir()).write_text("junk")
    assert project.run("--dry-run", *KEY).output.count("is damaged") == 1
    assert project.run("--shard", 1, 2, *flags).output.count("is damaged") == 1
    assert "is damaged" not in project.run(*flags).output


def test_pytorch_reports_are_imported_from_an_s3_prefix(project, request):
    server = request.getfixturevalue("bucket")
    cases = {"test_it": {"seconds": 7, "status": None}}
    files = {"test_b": {"total_seconds": 8, "suites": {"T": {"total_seconds": 7, "cases": cases}}}}
    reports = {"1": {"format_version": 2, "files": files}, "2": {"total_seconds": 1, "suites": {}}}
    for sha, report in reports.items():
        key = f"test_time/{sha}/linux_test2/2021-04-0{sha}T10:00:00.5Z.json.bz2"
        server.client.put_object(Bucket=server.name, Key=key, Body=bz2.compress(json.dumps(report).encode()))
    source = f"s3://{server.name}/test_time"
    done = project.write(SUITE).run("stats", "import", source, "--store", server.url, env=server.env)
    assert (done.code, "names no modules" in done.stderr) == (0, True), done.output
    [run] = runs.read_runs(open_store(server.url, Path()), "linux", None)
    assert (run.commit, run.clean) == ("1", True)
    shutil.rmtree(project.root / ".testrunner")
    project.run(
        "--export-past-test-times",
        "out",
        "--store",
        server.url,
        env={**server.env, "CIRCLE_JOB": "linux_test1"},
    )
    assert json.loads((project.root / "out").read_text())["job_times"] == {"tests/test_b.py": 8}
