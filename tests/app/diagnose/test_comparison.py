"""`diagnose` without a case."""

import re

from testrunner.app.diagnose.differences import Difference, between

USUAL = """
    import pytest

    @pytest.mark.parametrize("value", [object(), object(), 1, 1], ids=repr)
    def test_ids(value): pass
    def test_fails(): assert 0
    def test_skips(): pytest.skip()
    @pytest.mark.xfail
    def test_xfails(): assert 0
"""


def test_the_same_outcomes_and_both_times(project):
    project.write({"tests/test_a.py": USUAL, "tests/test_b.py": "1 / 0", "test_elsewhere.py": USUAL})
    run = project.run("diagnose", "tests", "--budget=1m", "-k", "not skips")
    assert run.code == 0, run.output
    assert re.search(
        r"Isolated \[.*s\] 1 failed, 1 errored, 4 passed, 1 xfailed\n  pytest \[.*s\] 2 failed, 4 passed",
        run.stdout,
    )
    assert "Same 7 cases; testrunner was" in run.stdout


def test_each_difference_is_explained(project):
    files = {
        "plugins.py": "NAMES = ['plain']\nis_dirty = False",
        "test_a.py": "import plugins\nplugins.NAMES.append('extra')\ndef test_soils(): plugins.is_dirty = True",
        "test_b.py": """
            import plugins, pytest

            @pytest.mark.parametrize("name", plugins.NAMES)
            def test_each(name): pass
            def test_has_extra(): assert "extra" in plugins.NAMES
        """,
        "test_c.py": "import plugins\ndef test_clean(): assert not plugins.is_dirty",
    }
    run = project.write(files).run("diagnose")
    needs, soiled, _ = run.stdout.split("\n\n")[1:]

    assert run.code == 1 and "Differ 3 of 5 cases" in run.stdout
    assert "test_has_extra  (here: failed; pytest: passed)\n         test_b.py::test_each[extra]" in needs
    assert "the import of test_a.py" in needs and "batch = true" in needs
    assert "It fails when it comes after this" in soiled and "test_a.py::test_soils" in soiled
    assert [project.shell(re.search("See it (.*)", each)[1]).returncode for each in (needs, soiled)] == [0, 1]


def test_a_crash_of_pytest_is_named(project):
    run = project.write({"test_a.py": "import os\ndef test_a(): os.abort()\ndef test_b(): pass"}).run(
        "diagnose"
    )
    assert run.code == 1 and "pytest ended early (killed by SIGABRT)" in run.stdout


def test_a_module_that_fails_as_a_whole_is_one_difference():
    cases = {"a.py::test_1": "passed", "a.py::test_2": "skipped"}
    assert between({"a.py": "failed"}, cases) == [Difference("a.py", "failed", "passed")]
    assert between(cases, {"a.py": "failed"}) == [Difference("a.py", "passed", "failed")]
