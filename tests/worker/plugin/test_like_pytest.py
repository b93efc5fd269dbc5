"""Whatever a project asks of pytest, its cases and outcomes are those of plain `python -m pytest`."""

import sys
from xml.etree import ElementTree

import pytest
from support import Project

from testrunner import system

PASS = "def test_it(): pass"
FAIL = "def test_it(): assert False"
PROJECTS = {
    "ignored files": {
        "pytest.ini": """
            [pytest]
            addopts = --ignore=old --ignore-glob=*_wip.py --deselect=test_a.py::test_dropped
            python_files = test_*.py check_*.py
            norecursedirs = vendor
        """,
        "conftest.py": "collect_ignore = ['test_ignored.py']",
        "test_a.py": PASS + "\ndef test_dropped(): assert False",
        "sub/conftest.py": "collect_ignore_glob = ['*_gpu.py']",
        "sub/check_b.py": PASS,
        **dict.fromkeys(
            ["test_ignored.py", "old/test_c.py", "test_d_wip.py", "sub/test_e_gpu.py", "vendor/test_f.py"],
            FAIL,
        ),
    },
    "doctests and a custom collector": {
        "pytest.ini": "[pytest]\naddopts = --doctest-modules --doctest-glob=*.rst\npythonpath = src",
        "src/app/__init__.py": 'def one():\n    """\n    >>> one()\n    2\n    """\n    return 1',
        "src/app/plain.py": "VALUE = 1",
        "guide.rst": ">>> 1 + 1\n2\n",
        "cases.spec": "good\nbad\n",
        "conftest.py": """
            import pytest

            class Line(pytest.Item):
                def runtest(self): assert self.name == "good"

            class Spec(pytest.File):
                def collect(self):
                    return [Line.from_parent(self, name=name) for name in self.path.read_text().split()]

            def pytest_collect_file(parent, file_path):
                if file_path.suffix == ".spec":
                    return Spec.from_parent(parent, path=file_path)
        """,
    },
    "warnings as errors": {
        "pytest.ini": "[pytest]\naddopts = -W error --continue-on-collection-errors",
        "noisy.py": "import warnings; warnings.warn('old', DeprecationWarning)",
        "test_a.py": "import noisy\n" + PASS,
        "test_b.py": "import noisy\n" + PASS,
        "test_c.py": "import warnings\ndef test_it(): warnings.warn('w')",
    },
    "a submodule that only another module imports": {
        **dict.fromkeys(["app/__init__.py", "app/used.py", "app/unused.py"], ""),
        "test_a.py": "import app\ndef test_used(): app.used.__name__\ndef test_unused(): app.unused",
        "test_b.py": "from app import used\n" + PASS,
    },
    "marks and hooks": {
        "conftest.py": """
            import pytest

            def pytest_collection_modifyitems(items):
                for item in items:
                    if "slow" in item.name:
                        item.add_marker(pytest.mark.skip)
        """,
        "a/test_a.py": PASS,
        "b/test_b.py": """
            import pytest

            def test_slow(): assert False
            @pytest.mark.xfail
            def test_known(): assert False
            @pytest.mark.xfail(strict=True)
            def test_strict(): pass
            @pytest.mark.parametrize("n", [])
            def test_empty(n): pass
            def test_no_fixture(absent): pass
        """,
        "b/test_skipped.py": "import pytest; pytest.importorskip('absent')\n" + FAIL,
    },
}


def verdicts(path):
    return sorted(
        (case.get("classname"), case.get("name"), *{c.tag for c in case} & {"failure", "error", "skipped"})
        for case in ElementTree.parse(path).iter("testcase")
    )


@pytest.mark.parametrize("name", PROJECTS)
def test_gives_the_cases_and_outcomes_of_plain_pytest(project, name):
    plain = project.write(PROJECTS[name]).shell(f"{sys.executable} -m pytest --junitxml=../plain.xml")
    expected = verdicts(project.root.parent / "plain.xml")
    assert len(expected) > 1
    for isolation in ("fork", "spawn"):
        run = project.run("--continue-through-error", "--isolation", isolation)
        assert (run.code, verdicts(run.report / "junit.xml")) == (plain.returncode, expected)


@pytest.mark.parametrize("args", [[], ["tests/test_a.py"]])
def test_the_project_may_lie_under_an_odd_path(tmp_path, args):
    files = {"pytest.ini": "[pytest]\ntestpaths = tests", "tests/test_a.py": PASS}
    run = Project(tmp_path / "my prøject [1]").write(files).run(*args)
    assert (run.code, run.outcomes) == (0, {"tests/test_a.py::test_it": "passed"})


def test_a_failing_subtest_fails_its_case(project, isolation):
    project.write(
        {
            "test_sub.py": """
                import unittest

                class T(unittest.TestCase):
                    def test_it(self):
                        for n in range(3):
                            with self.subTest(n=n):
                                self.assertNotEqual(n, 1)
            """
        }
    )
    run = project.run(*isolation)
    assert (run.code, run.by_name) == (1, {"test_it": "failed"})


def test_cases_after_pytest_exit_are_listed_as_not_run(project, isolation):
    cases = "import pytest\ndef test_a(): pass\ndef test_b(): pytest.exit('enough', 0)\ndef test_c(): pass"
    run = project.write({"test_exit.py": cases}).run(*isolation)
    assert (run.code, run.by_name) == (1, {"test_a": "passed", "test_b": "not run", "test_c": "not run"})
    assert "enough" in run.cases["test_exit.py::test_c"].reason


def test_addopts_start_no_nested_pool_and_one_junit_file_holds_all(project, isolation):
    alone = "import sys\ndef test_it(): assert sys.argv != ['-c']"
    options = "[pytest]\naddopts = -p xdist.plugin -n 2 --junitxml=out/all.xml"
    run = project.write({"pytest.ini": options, "test_a.py": alone, "test_b.py": alone}).run(*isolation)
    assert run.code == 0, run.output
    assert verdicts(project.root / "out/all.xml") == [("test_a", "test_it"), ("test_b", "test_it")]


@pytest.mark.parametrize(
    ("flags", "slots"), [([], 5), (["-j", "3"], 3), (["-n", "auto"], system.usable_cores())]
)
def test_a_number_of_workers_in_addopts_counts_unless_one_is_typed(project, flags, slots):
    conftest = "def pytest_xdist_setupnodes(specs): open('specs', 'w').write(str(len(specs)))"
    case = f"import os\ndef test_it(): assert os.environ['PYTEST_XDIST_WORKER_COUNT'] == '{slots}'"
    options = "[pytest]\naddopts = -p xdist.plugin -n 5"
    run = project.write({"pytest.ini": options, "conftest.py": conftest, "test_a.py": case}).run(*flags)
    assert (run.code, run.record.cores, (project.root / "specs").read_text()) == (0, slots, str(slots))
