"""A long module is shared between idle cores, and between shards, where the project allows that."""

import json

import pytest

SLOW = """
    import os, time, pytest

    @pytest.mark.parametrize("n", range(20))
    def test_it(n):
        time.sleep(0.25)
        with open("ran", "a") as ran:
            ran.write(f"{n} {os.getpid()}\\n")
"""


def shares(project):
    by_process = {}
    for line in (project.root / "ran").read_text().splitlines():
        case, pid = line.split()
        by_process.setdefault(pid, []).append(int(case))
    return list(by_process.values())


def test_each_case_runs_once_and_in_the_order_of_the_file(project):
    run = project.write({"test_slow.py": SLOW}).run("-n", 3)
    assert (run.code, len(run.outcomes), run.record.cores) == (0, 20, 3)
    assert "Split 1 module: test_slow.py" in run.stdout
    pieces = shares(project)
    assert len(pieces) > 1 and [n for piece in sorted(pieces) for n in piece] == list(range(20))


def test_a_times_file_shows_where_to_cut(project):
    uneven = SLOW.replace("0.25", "2 * (n > 17)")
    times = {f"test_slow.py::test_it[{n}]": 2.0 * (n > 17) for n in range(20)}
    run = project.write({"test_slow.py": uneven, "times": json.dumps(times)}).run("-j", 2, "--times", "times")
    assert (run.code, sorted(shares(project))) == (0, [list(range(19)), [19]])


def test_a_failure_says_that_its_module_was_split(project):
    run = project.write({"test_slow.py": SLOW + "        assert n < 19"}).run("-n", 3)
    assert run.code == 1 and "split" in run.stdout


@pytest.mark.parametrize("scope", ["class", "module"])
def test_a_costly_fixture_is_not_set_up_again_for_quick_cases(project, scope):
    module = f"""
        import time, pytest

        @pytest.fixture(scope={scope!r})
        def costly():
            time.sleep(1.5)

        class TestAll:
            @pytest.mark.parametrize("n", range(20))
            def test_it(self, costly, n): pass
    """
    assert len(project.write({"test_quick.py": module}).run("-n", 3).attempts) == 1


@pytest.mark.parametrize(
    "addition",
    [
        "    from pytest import mark as hidden\n    @hidden.incremental\n    def test_ordered(): pass",
        "    @pytest.mark.parametrize('pid', [os.getpid()])\n    def test_unstable(pid): pass",
    ],
)
def test_a_module_with_an_ordering_mark_or_unstable_ids_stays_whole(project, addition):
    run = project.write({"test_slow.py": SLOW.replace("0.25", "0.1") + addition}).run("-n", 3)
    assert (run.code, len(run.outcomes), shares(project)) == (0, 21, [list(range(20))])
    assert "Split" not in run.stdout


def test_by_default_idle_cores_do_not_hide_what_one_case_leaves_to_another(project):
    module = SLOW.replace("0.25", "0.1").replace("time, pytest", "time, pytest, app")
    module += "        app.opened.append(n)\n    def test_nothing_leaked(): assert 0 not in app.opened"
    run = project.write({"test_slow.py": module, "app.py": "opened = []"}).run("-j", 3)
    assert (run.code, run.by_name["test_nothing_leaked"], len(run.attempts)) == (1, "failed", 1)


CLASSES = """
    import os, time, pytest

    class Steps:
        @classmethod
        def setup_class(cls): cls.done = []

        @pytest.mark.parametrize("n", range(5))
        def test_step(self, n):
            time.sleep(float(os.environ.get("PAUSE", 0)))
            assert self.done == list(range(n))
            self.done.append(n)

    class TestA(Steps): pass
    class TestB(Steps): pass
    class TestC(Steps): pass
"""
STEP_TIMES = {f"test_a.py::Test{name}::test_step[{n}]": 10 for name in "ABC" for n in range(5)}


def in_shards(project, *flags, count=2):
    """The shards of one run, which `merge` must accept."""
    shards = [project.run("--shard", index + 1, count, *flags) for index in range(count)]
    merged = project.run("merge", *(shard.report for shard in shards))
    assert merged.code == 0, merged.output
    return shards


def test_loadscope_keeps_classes_whole_between_cores(project):
    run = project.write({"test_a.py": CLASSES}).run("-n", 2, "--dist", "loadscope", env={"PAUSE": "0.2"})
    assert (run.code, len(run.outcomes)) == (0, 15)
    assert len({case.attempt for case in run.cases.values()}) > 1


def test_loadscope_keeps_classes_whole_between_shards(project):
    project.write({"test_a.py": CLASSES, "times": json.dumps(STEP_TIMES)})
    shards = in_shards(project, "--times", "times", "-n", 1, "--dist", "loadscope")
    assert sorted(len(shard.outcomes) for shard in shards) == [5, 10]


@pytest.mark.parametrize(
    "hook",
    [
        "def pytest_itemcollected(item): item.add_marker('incremental')",
        "def pytest_runtestloop(session): session.items.sort(key=lambda item: item.nodeid)",
    ],
)
@pytest.mark.thorough(but=1)
def test_an_order_that_only_collection_shows_keeps_a_module_in_one_shard(project, hook):
    project.write({"test_a.py": CLASSES, "conftest.py": hook, "times": json.dumps(STEP_TIMES)})
    shards = in_shards(project, "--times", "times")
    assert sorted(len(shard.outcomes) for shard in shards) == [0, 15]
    assert not any("Split" in shard.stdout for shard in shards)


NOTEBOOKS = """
    import pytest

    class Notebook(pytest.File):
        def collect(self): return []

    def pytest_collect_file(parent, file_path):
        if file_path.suffix == ".ipynb":
            return Notebook.from_parent(parent, path=file_path)
"""
XDIST = "[pytest]\naddopts = -p xdist.plugin "
RULE = "[[tool.testrunner.rule]]\nmatch = ['*']\nsplit = "
DURATIONS = json.dumps({"test_a.py::test_0": 1})


@pytest.mark.parametrize(
    ("files", "flags", "addopts", "allowed"),
    [
        ({}, "-j 4", "", False),
        ({}, "-n auto", "", True),
        ({}, "--dist load", "", False),
        ({}, "-n2 --dist=loadfile", "", False),
        ({}, "-- -p xdist.plugin -n 2", "", True),
        ({}, "", "-p xdist.plugin --numprocesses=auto --dist worksteal", True),
        ({"pytest.ini": XDIST + "-n 2"}, "", "", True),
        ({"pytest.ini": XDIST + "-n 2"}, "-n 0", "", False),
        ({"pytest.ini": XDIST + "--dist loadfile"}, "-n 2", "", False),
        ({"pyproject.toml": "[tool.testrunner]\nsplit = true"}, "", "", True),
        ({"pyproject.toml": RULE + "true"}, "", "", True),
        ({"pyproject.toml": RULE + "false"}, "-n 2", "", False),
        ({".test_durations": DURATIONS}, "", "", True),
        ({"times": DURATIONS}, "--times times", "", True),
        ({"times": json.dumps({"job_times": {"test_a.py": 1}})}, "--times times", "", False),
    ],
)
def test_what_allows_splitting_and_that_nothing_allows_it_for_a_notebook(
    project, files, flags, addopts, allowed
):
    project.write({"test_a.py": "", "cells.ipynb": "", "conftest.py": NOTEBOOKS, **files})
    run = project.run("--dry-run", "--json", *flags.split(), env={"PYTEST_ADDOPTS": addopts})
    jobs = {job["module"]: job["splittable"] for job in json.loads(run.stdout)["jobs"]}
    assert jobs == {"test_a.py": allowed, "cells.ipynb": False}


def test_a_timing_file_that_other_shards_may_lack_allows_nothing(project):
    def splittable():
        return json.loads(project.run("--dry-run", "--json").stdout)["jobs"][0]["splittable"]

    project.write({"test_a.py": ""}).commit()
    project.write({".test_durations": DURATIONS})
    assert not splittable()
    project.commit()
    assert splittable()


def test_plan_says_what_splitting_would_save_and_splits_only_when_allowed(project):
    times = {"job_times": {"test_a.py": 80}, "jobs": {"test_a.py": {"cases": {"test_0": 40, "test_1": 40}}}}
    module = "import pytest\ndef test_0(): pass\ndef test_1(): pass"
    project.write({"test_a.py": module, "times": json.dumps(times)})
    plan = ("plan", "--shards", 2, "--times", "times", "-j", 1)
    whole, split = project.run(*plan).stdout, project.run(*plan, "-n", "auto", "-o", "plan.json").stdout
    assert "would save 40" in whole and "Split between" not in whole
    assert "Split between shards: test_a.py" in split and "would save" not in split
    assert [len(shard.outcomes) for shard in in_shards(project, "--plan", "plan.json")] == [1, 1]
    project.write({"test_a.py": module + "\npytestmark = pytest.mark.order(1)"})
    assert "Split" not in project.run(*plan).stdout + project.run(*plan, "-n", "auto").stdout


def test_a_typed_n_goes_on_after_a_failure(project):
    project.write({f"test_{name}.py": "def test_it(): assert False" for name in "abc"})
    assert list(project.run("-n", 1).outcomes.values()) == ["failed"] * 3
