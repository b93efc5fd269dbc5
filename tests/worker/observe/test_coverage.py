"""Coverage through the real command, held against what coverage.py and pytest-cov measure by themselves."""

import json
import shutil
import subprocess
import sys

import pytest
from coverage import CoverageData
from support import environment

# pytest-asyncio warns when it is not configured, and some of these projects make warnings errors.
WITH_PLUGINS = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": None, "PYTEST_ADDOPTS": "-p no:asyncio"}
PLACES = ["job", "other", "thread", "child", "grandchild", "forked", "spawned", "at_exit", "script", "never"]
LIBRARY = {
    "app/__init__.py": "from app.places import *\n",
    "app/places.py": "".join(f"def {place}():\n    return {place!r}\n" for place in PLACES),
    "app/unused.py": "UNUSED = 1\n",
    "app/omitted.py": "OMITTED = 1\n",
    "tests/test_a.py": "import app\n\ndef test_a():\n    assert app.job()\n",
    "tests/test_b.py": "import app\n\ndef test_b():\n    assert app.other()\n",
}


def measured(project, name=".coverage"):
    data = CoverageData(project.root / name)
    data.read()
    return {
        path.removeprefix(f"{project.root}/"): set(data.arcs(path) if data.has_arcs() else data.lines(path))
        for path in data.measured_files()
    }


def reached(project, name=".coverage"):
    """The functions of app/places.py whose bodies ran."""
    found = measured(project, name)["app/places.py"]
    lines = {line for item in found for line in (item if isinstance(item, tuple) else [item])}
    return {place for index, place in enumerate(PLACES) if 2 * index + 2 in lines}


def with_addopts(project, addopts, rest=""):
    settings = f'[tool.pytest.ini_options]\naddopts = "{addopts}"\n{rest}'
    return project.write({**LIBRARY, "pyproject.toml": settings})


def test_forked_and_spawned_runs_measure_the_same_in_every_descendant(project):
    project.write(LIBRARY).write(
        {
            "pyproject.toml": """
                [tool.coverage.run]
                source = ["app"]
                omit = ["app/omitted.py"]
                branch = true
                concurrency = ["thread", "multiprocessing"]
                [[tool.testrunner.rule]]
                match = ["tests/run_me.py"]
                framework = "script"
                env = { PYTHONPATH = "." }
                """,
            "conftest.py": "import app.early\n",
            "app/early.py": "EARLY = 1\n",
            "tests/run_me.py": """
                import unittest, app

                class Script(unittest.TestCase):
                    def test_it(self):
                        app.script()

                unittest.main()
                """,
            "tests/test_family.py": """
                import atexit, multiprocessing, os, subprocess, sys, threading
                import app

                def test_children(tmp_path):
                    grandchild = "import app, app.omitted, os; app.grandchild(); os._exit(0)"
                    child = f"import app, subprocess; app.child(); subprocess.run({[sys.executable, '-c', grandchild]})"
                    env = {**os.environ, "PYTHONPATH": os.getcwd()}
                    subprocess.run([sys.executable, "-c", child], cwd=tmp_path, env=env, check=True)

                def test_others():
                    atexit.register(app.at_exit)
                    for runner in [
                        multiprocessing.get_context("fork").Process(target=app.forked),
                        multiprocessing.get_context("spawn").Process(target=app.spawned),
                        threading.Thread(target=app.thread),
                    ]:
                        runner.start()
                        runner.join()
                """,
        }
    )
    forked = project.run("-c")
    assert forked.code == 0, forked.output
    assert sum(attempt.forked for attempt in forked.attempts) >= 3
    assert reached(project) == set(PLACES) - {"never"}
    from_forks = measured(project)
    assert set(from_forks) == {f"app/{name}.py" for name in ("__init__", "places", "early", "unused")}
    assert from_forks["app/early.py"]
    assert "Coverage is 91% of 4 files: see htmlcov/index.html" in forked.output
    assert "91%" in (project.root / "htmlcov/index.html").read_text()

    assert project.run("-c", "--isolation", "spawn").code == 0
    assert measured(project) == from_forks


def test_without_settings_it_measures_what_coverage_run_does(project):
    project.write(LIBRARY)
    command = [sys.executable, "-m", "coverage", "run", "--data-file=plain", "-m", "pytest"]
    subprocess.run(command, cwd=project.root, env=environment(), check=True, capture_output=True)
    assert project.run("-c").code == 0
    assert measured(project) == measured(project, "plain")


@pytest.mark.parametrize("program", ["testrunner", "pytest -p testrunner.pytest_plugin --testrunner"])
def test_coverage_run_gets_the_data_of_the_jobs(project, program):
    command = f"{sys.executable} -m coverage run --branch --source=app --omit=app/omitted.py"
    assert project.write(LIBRARY).shell(f"{command} --data-file=plain -m pytest").returncode == 0
    done = project.shell(f"{command} -m {program}")
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stdout + done.stderr
    assert reached(project) == {"job", "other"} and measured(project) == measured(project, "plain")


def test_an_old_coverage_py_is_refused_only_when_it_must_measure(project):
    old = {"old/sitecustomize.py": "import coverage\ncoverage.__version__ = '7.8.0'"}
    env = {"PYTHONPATH": str(project.write(LIBRARY | old).root / "old"), **WITH_PLUGINS}
    assert project.run(env=env).code == 0
    for flag in ("-c", "--cov"):
        run = project.run(flag, env=env)
        assert run.code == 2 and "needs coverage.py 7.13 or later, and this is 7.8.0" in run.output


def test_every_rank_is_measured(project):
    pytest.importorskip("torch")
    project.write(LIBRARY).write(
        {
            "pyproject.toml": """
                [tool.coverage.run]
                source = ["app"]
                [[tool.testrunner.rule]]
                match = ["tests/test_a.py"]
                launch = "ranks"
                world-size = 2
                """,
            "tests/test_a.py": """
                import os, app

                def test_a():
                    [app.job, app.other][int(os.environ["RANK"])]()
                """,
        }
    )
    run = project.run("-c", "tests/test_a.py")
    assert (run.code, reached(project)) == (0, {"job", "other"}), run.output


def test_a_run_replaces_the_data_and_the_pytorch_variable_appends(project):
    project.write(LIBRARY)
    project.run("-c", "tests/test_a.py")
    project.run("-c", "tests/test_b.py")
    assert reached(project) == {"other"}
    project.run("tests/test_a.py", env={"PYTORCH_COLLECT_COVERAGE": "1"})
    assert reached(project) == {"job", "other"}


@pytest.mark.parametrize("flags", [["-c"], ["--", "--cov=app"]])
@pytest.mark.thorough(but=1)
def test_a_rule_leaves_a_module_and_its_imports_unmeasured(project, flags):
    with_addopts(project, "", '[[tool.testrunner.rule]]\nmatch = ["test_b"]\ncoverage = false\n')
    project.write({"tests/test_b.py": "import app.unused\n" + LIBRARY["tests/test_b.py"]})
    run = project.run(*flags, env=WITH_PLUGINS)
    assert (run.code, reached(project)) == (0, {"job"}), run.output
    assert not measured(project).get("app/unused.py")


def test_pytest_cov_reports_are_written_and_judged_once(project, isolation):
    reports = "--cov-report=term-missing --cov-report=json:out.json --cov-report=markdown-append:out.md"
    with_addopts(project, f"--cov=app --cov-branch --cov-context=test --cov-fail-under=56 {reports} -W error")
    project.write({".coveragerc": "[run]\ncore = ctrace\n"})  # the default of Python 3.14 has no contexts
    project.write(
        {
            "tests/test_c.py": """
                import app, pytest

                @pytest.mark.no_cover
                def test_hidden(cov):
                    assert app.never() and cov.get_option("run:branch")
                """
        }
    )
    command = [sys.executable, "-m", "pytest"]
    subprocess.run(
        command, cwd=project.root, env=environment(**WITH_PLUGINS), check=True, capture_output=True
    )
    expected = measured(project), json.loads((project.root / "out.json").read_text())["totals"]
    for name in (".coverage", "out.json", "out.md"):
        (project.root / name).unlink()

    run = project.run(*isolation, env=WITH_PLUGINS)  # no module reaches the threshold alone
    assert run.code == 0, run.output
    assert (measured(project), json.loads((project.root / "out.json").read_text())["totals"]) == expected
    assert run.output.count("Missing") == (project.root / "out.md").read_text().count("TOTAL") == 1
    assert not (project.root / "htmlcov").exists()
    data = CoverageData(project.root / ".coverage")
    data.read()
    assert data.contexts_by_lineno(str(project.root / "app/places.py"))[2] == ["tests/test_a.py::test_a|run"]


def test_a_total_under_the_threshold_fails_the_run_and_no_case(project):
    with_addopts(project, "--cov=app --cov-report=", "[tool.coverage.report]\nfail_under = 90\n")
    run = project.run(env=WITH_PLUGINS)
    assert (run.code, set(run.outcomes.values())) == (1, {"passed"})
    assert run.record.problems == ("Coverage of 57% is under the required 90%.",)
    assert project.run("--", "--no-cov", env=WITH_PLUGINS).code == 0


def test_merge_judges_the_total_of_shards_from_other_checkouts(project, tmp_path):
    addopts = "--cov=app --cov-report=xml --cov-fail-under=56"
    with_addopts(project, addopts, "[tool.coverage.run]\nrelative_files = true\n").commit()
    clones = [project.clone(tmp_path / name) for name in "ab"]
    shards = [clone.run("--shard", n, 2, env=WITH_PLUGINS) for n, clone in enumerate(clones, 1)]
    assert [shard.code for shard in shards] == [0, 0], shards[0].output
    assert not (clones[0].root / "coverage.xml").exists()

    merged = project.run("merge", *(shard.report for shard in shards))
    assert (merged.code, "Coverage is 57%" in merged.output) == (0, True), merged.output
    assert 'lines-covered="13"' in (project.root / "coverage.xml").read_text()
    data = CoverageData(project.root / ".coverage")
    data.read()
    assert "app/places.py" in data.measured_files()

    short = project.run("merge", shards[0].report)
    assert "Coverage of 52% is under the required 56%" in short.output
    (shards[1].report / "coverage/testrunner.data").write_text("not a database")
    damaged = project.run("merge", *(shard.report for shard in shards))
    assert (damaged.code, "is missing or damaged" in damaged.output) == (1, True), damaged.output
    for shard in shards:
        shutil.rmtree(shard.report / "coverage")
    lost = project.run("merge", *(shard.report for shard in shards))
    assert (lost.code, "has lost its coverage data" in lost.output) == (1, True), lost.output


def test_coverage_leaves_traces_as_precise_as_they_are_without_it(project):
    project.write({**LIBRARY, ".coveragerc": "[run]\nsource = app\n", ".gitignore": ".coverage\n"}).commit()
    run = project.run("-c", "--record")
    assert (run.code, reached(project)) == (0, {"job", "other"}), run.output
    project.write({"app/places.py": LIBRARY["app/places.py"].replace("'other'", "'another'")})
    assert project.run("--changed-since", "HEAD").modules == {"tests/test_b.py"}


def test_a_crash_loses_only_its_own_process(project):
    project.write(LIBRARY).write({"tests/test_c.py": "import os\n\ndef test_c():\n    os.abort()\n"})
    run = project.run("-c", "--continue-through-error")
    assert (run.code, reached(project)) == (1, {"job", "other"})
    assert "Coverage lacks what ran in 1 killed interpreter" in run.output


def test_bad_settings_are_one_clear_error(project):
    run = project.write({**LIBRARY, ".coveragerc": "[run]\nbranch = perhaps\n"}).run("-c")
    assert (run.code, "perhaps" in run.stderr, "Traceback" in run.output) == (2, True, False), run.output
