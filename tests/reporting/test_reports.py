"""What real runs print and write."""

import json
import re
import subprocess
import sys
from xml.etree import ElementTree

from support import REPOSITORY, environment

from testrunner.reporting import folder, rerun_commands

KINDS = """
    import pytest

    @pytest.fixture
    def broken():
        raise RuntimeError

    def test_passes(): pass
    def test_errs(broken): pass
    def test_skips(): pytest.skip("why")
    def test_xfails(): pytest.xfail("known")

    class TestOuter:
        class TestInner:
            @pytest.mark.parametrize("text", ["a::b[c] d/e.py", "it's $HOME"])
            def test_fails(self, text):
                print("<b>\\x1b[2J\\x00")
                assert text == "other"
"""


def junit_cases(path):
    def verdicts(case):
        return tuple(each.tag for each in case if each.tag != "system-out")

    cases = ElementTree.parse(path).iter("testcase")
    return sorted((case.get("classname"), case.get("name"), verdicts(case)) for case in cases)


def test_junit_names_and_verdicts_are_those_of_pytest(project):
    project.write({"tests/deep/test_kinds.py": KINDS, "tests/test_broken.py": "import missing_module"})
    plain = [sys.executable, "-m", "pytest", "--continue-on-collection-errors", "--junitxml=plain.xml"]
    subprocess.run(plain, cwd=project.root, env=environment(), capture_output=True)
    project.run("--continue-through-error", "--junit-xml", "ours.xml")
    assert len(junit_cases(project.root / "ours.xml")) == 7
    assert junit_cases(project.root / "ours.xml") == junit_cases(project.root / "plain.xml")


def test_junit_holds_crashes_timeouts_retries_and_what_never_ran(project):
    faults = """
        import os, time
        def test_crashes(): os.abort()
        def test_hangs():
            if not os.path.exists("hung"):
                open("hung", "w").close()
                time.sleep(600)
    """
    project.write({"test_a.py": faults, "test_b.py": "def test_never(): pass"})
    run = project.run("-j", 1, "--timeout", 2, "--retries", 1, "--bring-to-front", "test_a.py")
    assert junit_cases(run.report / "junit.xml") == [
        ("", "test_b", ("skipped",)),
        ("test_a", "test_crashes", ("error", "rerunError")),
        ("test_a", "test_hangs", ("flakyError",)),
    ]


def test_a_log_has_plain_lines_and_commands_that_rerun_each_failure(project):
    run = project.write({"test_kinds.py": KINDS}).run()
    assert run.stdout.replace("\n", "").isprintable()
    assert '>       assert text == "other"' in run.stdout
    command = next(line for line in re.findall(r"Rerun (.*)", run.stdout) if "HOME" in line)
    again = subprocess.run(
        command, shell=True, cwd=project.root, env=environment(), capture_output=True, text=True
    )
    assert again.returncode == 1 and "HOME" in again.stdout.rpartition("--------")[2]


def test_without_capture_a_traceback_is_not_printed_twice(project):
    run = project.write({"test_a.py": "def test_a():\n    assert 1 == 2"}).run("-s")
    assert (run.stdout.count(">       assert 1 == 2"), run.stdout.count("Rerun")) == (1, 1)


def test_a_terminal_that_lacks_a_character_gets_it_spelled_out(project):
    run = project.write({"test_a.py": "def test_é(): assert 0"}).run(env={"PYTHONIOENCODING": "ascii"})
    assert (run.code, r"test_\xe9" in run.stdout) == (1, True)


def test_a_plain_run_imports_no_library_for_its_reports(project):
    run = project.write({"test_a.py": "def test_a(): pass"}).run(env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = set(re.findall(r"\| +(\w+)", run.stderr))
    assert "testrunner" in imported
    assert not imported & {"rich", "pandas", "numpy"}


def test_dry_run_lists_jobs_and_omissions(project):
    rule = '[[tool.testrunner.rule]]\nmatch = ["test_a.py"]\nserial = true\n'
    project.write({"pyproject.toml": rule, "test_a.py": "def test_a(): assert 0", "test_b.py": ""})
    listing = project.run("--dry-run", "-v", "-x", "test_b")
    assert re.search(r"RUN \[.*\] test_a.py\n +serial = true\n +OMIT test_b.py  --exclude", listing.stdout)
    document = json.loads(project.run("--dry-run", "--json", "-x", "test_b").stdout)
    assert [(job["id"], job["settings"]["serial"]) for job in document["jobs"]] == [("test_a.py", True)]
    assert [(each["name"], each["step"]) for each in document["omissions"]] == [("test_b.py", "exclude")]


def test_the_command_of_a_run_under_pytest_works_in_its_subfolder(project):
    project.write({"sub/test_a.py": "def test_a(): assert 0\ndef test_b(): pass"})
    env = {"PYTHONPATH": str(REPOSITORY)}
    project.shell("cd sub && python -m pytest -p testrunner.pytest_plugin --testrunner test_a.py", **env)
    [report] = project.root.glob(".testrunner/reports/*")
    record = folder.read_record(report)
    command = rerun_commands.rerun(record.rerun_command, *next(record.cases()))
    assert project.shell(f"cd {record.rerun_command.folder} && {command}", **env).stdout.endswith(
        "] 1 failed\n"
    )
