"""Modules that run as `python FILE`."""

import pytest

MAIN = '\nif __name__ == "__main__":\n    unittest.main()\n'
CASES = """import os, sys, unittest

class Basics(unittest.TestCase):
    def test_1_main(self): self.assertEqual(__name__, "__main__")
    def test_2_fails(self): self.assertEqual(1, 2)
    def test_3_crashes(self): os.abort()
    def test_4_raises(self): raise KeyError("k")
    @unittest.skip("not today")
    def test_5_skips(self): pass
    @unittest.expectedFailure
    def test_6_known(self): self.fail()
    def test_7_subtests(self):
        for n in range(3):
            with self.subTest(n=n):
                self.assertNotEqual(n, 1)

class NoSetUp(unittest.TestCase):
    @classmethod
    def setUpClass(cls): raise OSError("no device")
    def test_held_up(self): pass
"""
FAILING = "import atexit, os, unittest\nclass T(unittest.TestCase):\n    def test_it(self): self.fail()\n"


@pytest.fixture
def scripts(project):
    return project.write(
        {"pyproject.toml": '[[tool.testrunner.rule]]\nmatch = ["checks/*"]\nframework = "script"'}
    )


@pytest.mark.parametrize("isolation", ["fork", "spawn"], indirect=True)
def test_reports_each_unittest_case(scripts, isolation):
    scripts.write({"checks/basics.py": CASES + MAIN, "checks/other.py": FAILING + MAIN})
    run = scripts.run("--continue-through-error", *isolation)
    assert run.by_name == {
        "test_1_main": "passed",
        "test_2_fails": "failed",
        "test_3_crashes": "crashed",
        "test_4_raises": "errored",
        "test_5_skips": "skipped",
        "test_6_known": "xfailed",
        "test_7_subtests": "failed",
        "test_held_up": "errored",
        "test_it": "failed",
    }
    assert "(n=1)" in run.cases["checks/basics.py::Basics::test_7_subtests"].detail
    assert {attempt.forked for attempt in run.attempts} == {"fork" in isolation}


@pytest.mark.parametrize(
    "args", [["checks/basics.Basics.test_1_main"], ["-k", "1_main"], ["--", "-v", "Basics.test_1_main"]]
)
def test_cases_can_be_selected(scripts, args):
    run = scripts.write({"checks/basics.py": CASES + MAIN}).run(*args)
    assert (run.code, run.by_name) == (0, {"test_1_main": "passed"})


def test_pytest_flag_overrides_the_rule(scripts):
    run = scripts.write({"checks/basics.py": CASES + MAIN}).run("-pt", "-k", "1_main")
    assert run.by_name == {"test_1_main": "failed"}


def test_a_script_cannot_hide_a_failure_or_pass_without_cases(scripts, isolation):
    scripts.write(
        {
            "checks/drops_result.py": FAILING + "unittest.main(exit=False)",
            "checks/forces_zero.py": FAILING + "atexit.register(os._exit, 0)" + MAIN,
            "checks/no_main.py": FAILING,
            "checks/pytest_style.py": "def test_it(): assert False",
            "checks/no_cases.py": "import unittest" + MAIN,
            "checks/fails_afterwards.py": FAILING.replace("self.fail()", "pass")
            + "unittest.main(exit=False)\nraise SystemExit(7)",
        }
    )
    run = scripts.run("--continue-through-error", *isolation)
    assert run.code == 1
    assert len(run.record.results) == 6
    assert [result.job.module for result in run.record.results if result.passed] == []
    assert "ran no unittest case" in run.cases["checks/pytest_style.py"].reason
