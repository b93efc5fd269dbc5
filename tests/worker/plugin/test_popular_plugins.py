"""Fifteen popular plugins, autoloaded, give the same output under pytest, xdist and both of our commands."""

import json
import re
import sys
from xml.etree import ElementTree

import pytest
from support import RUN_TESTS, Project

FILES = {
    "pytest.ini": """
        [pytest]
        DJANGO_SETTINGS_MODULE = settings
        pythonpath = .
        asyncio_default_fixture_loop_scope = function
        junit_suite_name = shop
        log_file = out/pytest.log
    """,
    "settings.py": """
        SECRET_KEY = "x"
        INSTALLED_APPS = ["django.contrib.contenttypes", "django.contrib.auth"]
        DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db", "TEST": {"NAME": "test_db"}}}
    """,
    "shop.py": "def total(prices):\n    return sum(prices)\n\ndef unused():\n    return 0",
    **{
        f"test_{name}.py": """
            import pytest
            from django.contrib.auth.models import Group

            @pytest.mark.django_db(transaction=True)
            def test_database():
                Group.objects.create(name="only")
                assert Group.objects.count() == 1

            def test_snapshot(snapshot):
                assert __name__ == snapshot
        """
        for name in ("users", "orders")
    },
    **{
        f"__snapshots__/test_{name}.ambr": f"# serializer version: 1\n# name: test_snapshot\n  'test_{name}'\n# ---\n"
        for name in ("users", "orders")
    },
    "test_async.py": """
        import asyncio, pytest

        @pytest.mark.asyncio
        async def test_asyncio():
            await asyncio.sleep(0)

        @pytest.fixture
        def anyio_backend():
            return "asyncio"

        @pytest.mark.anyio
        async def test_anyio():
            await asyncio.sleep(0)
    """,
    "test_rest.py": """
        import random, time, warnings
        import pytest, shop
        from hypothesis import given, settings, strategies
        from inline_snapshot import snapshot

        done = []

        @pytest.mark.order(2)
        def test_second():
            assert "first" in done

        @pytest.mark.order(1)
        def test_first():
            done.append("first")

        @pytest.mark.flaky(reruns=1)
        def test_rerun():
            done.append("try")
            assert done.count("try") == 2

        @pytest.mark.timeout(0.2)
        def test_timeout():
            time.sleep(30)

        @settings(max_examples=5, deadline=None, database=None)
        @given(strategies.lists(strategies.integers()))
        def test_hypothesis(prices):
            assert shop.total(prices) == sum(prices)

        def test_inline_snapshot():
            assert shop.total([1, 2]) == snapshot(3)

        def test_benchmark(benchmark):
            assert benchmark.pedantic(shop.total, ([1],), rounds=1) == 1

        def test_random(record_property):
            record_property("drawn", random.random())
            warnings.warn("the shop closes")

        @pytest.mark.skip(reason="later")
        def test_skipped(): ...
    """,
}
FLAGS = (
    "-ra --durations=2 --randomly-seed=7 --hypothesis-show-statistics --cov=shop --cov-report=json:out/cov.json "
    "--html=out/report.html --json-report --json-report-file=out/report.json --alluredir=out/allure "
    "--clean-alluredir --junitxml=out/junit.xml"
)
COMMANDS = {
    "pytest": "-m pytest",
    "xdist": "-m pytest -n 2 --dist loadfile",
    "testrunner": f"{RUN_TESTS} -j 2 --keep-going",
    "pytest --testrunner": "-m pytest --testrunner",
    "without xdist": f"{RUN_TESTS} -j 2 --keep-going -p no:xdist",
}
OURS = pytest.mark.parametrize("way", list(COMMANDS)[2:])


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """For each command: what it printed, its exit code, and the folder with what the plugins wrote."""
    done = {}
    for way, command in COMMANDS.items():
        project = Project(tmp_path_factory.mktemp("shop")).write(FILES)
        run = project.shell(f"{sys.executable} {command} {FLAGS}", PYTEST_DISABLE_PLUGIN_AUTOLOAD=None)
        done[way] = run.stdout + run.stderr, run.returncode, project.root / "out"
    return done


def assert_alike(runs, way, read, peers=("pytest", "xdist")):
    text, _, out = runs[way]
    ours = read(text, out)
    assert ours, text
    for peer in peers:
        assert ours == read(runs[peer][0], runs[peer][2]), peer


@OURS
def test_outcomes_in_json_report(runs, way):
    """These show that django, asyncio, anyio, order, timeout, inline-snapshot and benchmark work."""

    def outcomes(_, out):
        report = json.loads((out / "report.json").read_text())
        return report["exitcode"], {case["nodeid"]: case["outcome"] for case in report["tests"]}

    assert_alike(runs, way, outcomes)
    code, found = outcomes("", runs[way][2])
    assert code == runs[way][1] == 1
    assert [name for name, outcome in found.items() if outcome == "failed"] == ["test_rest.py::test_timeout"]
    assert len(found) == 15


@OURS
def test_html(runs, way):
    def totals(_, out):
        return sorted(re.findall(r'<span class="\w+">(\d+ [\w ]+)', (out / "report.html").read_text()))

    assert_alike(runs, way, totals)


@OURS
def test_allure(runs, way):
    def results(_, out):
        files = [json.loads(path.read_text()) for path in out.glob("allure/*-result.json")]
        return sorted((each["fullName"], each["status"]) for each in files)

    assert_alike(runs, way, results)


@OURS
def test_cov(runs, way):
    assert_alike(runs, way, lambda _, out: json.loads((out / "cov.json").read_text())["totals"])


@OURS
def test_junit_and_the_seed_of_randomly(runs, way):
    def facts(_, out):
        root = ElementTree.parse(out / "junit.xml")
        return root.find("testsuite").get("name"), root.find(".//testcase//property").attrib

    assert_alike(runs, way, facts)


@OURS
@pytest.mark.parametrize(
    "pattern",
    [
        r"Using --randomly-seed=\d+",
        r"django: version.*",
        r"\d+ snapshots passed",
        r"test_rest.py::test_hypothesis:",
        r"UserWarning: the shop closes",
        r"SKIPPED \[1\] test_rest.py.*",
        r"slowest 2 durations",
    ],
)
def test_header_and_summary(runs, way, pattern):
    assert_alike(runs, way, lambda text, _: re.findall(pattern, text))


@OURS
def test_rerunfailures(runs, way):
    assert re.search(r"1 (rerun|flaky)", runs[way][0])
