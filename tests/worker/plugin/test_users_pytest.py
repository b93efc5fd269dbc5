"""`pytest --testrunner`: pytest's own output and exit codes, with our jobs."""

import os
import signal
import subprocess
import sys

import pytest
from support import environment, is_running, wait_for

COMMAND = [sys.executable, "-m", "pytest", "-p", "testrunner.pytest_plugin"]
FILES = {
    "tests/test_a.py": "import sys\nsys.mine = 1\ndef test_one(): pass\ndef test_two(): assert 1 == 2",
    "tests/test_b.py": "import os, sys\ndef test_alone(): assert not hasattr(sys, 'mine')",
}


def run(project, *args, cwd=""):
    done = subprocess.run(
        [*COMMAND, *args], cwd=project.root / cwd, env=environment(), capture_output=True, text=True
    )
    return done.returncode, done.stdout + done.stderr


def test_modules_are_isolated_and_crashes_are_failures(project):
    crash = "import os\ndef test_crash(): os._exit(0)\ndef test_after(): pass"
    code, output = run(project.write({**FILES, "tests/test_c.py": crash}), "--testrunner", "-v")
    assert code == 1 and "2 failed, 3 passed in" in output, output
    assert "assert 1 == 2" in output and "FAILED tests/test_c.py::test_crash" in output


def test_it_works_from_addopts_and_from_a_subfolder_with_rules(project):
    settings = """
        [tool.pytest.ini_options]
        addopts = "--testrunner"

        [[tool.testrunner.rule]]
        match = ["test_c"]
        timeout = 2
        cwd = "."
    """
    hang = "import os, time\ndef test_here(): assert os.path.isdir('tests')\ndef test_hang(): time.sleep(60)"
    project.write({**FILES, "pyproject.toml": settings, "tests/test_c.py": hang})
    code, output = run(project, "test_a.py::test_one", "test_c.py", cwd="tests")
    assert code == 1 and "1 failed, 2 passed in" in output and "timed out" in output, output
    assert project.run("-p", "testrunner.pytest_plugin", "test_b").code == 0


@pytest.mark.parametrize(
    ("args", "code", "expected"),
    [
        (["-k", "test_one"], 0, "1 passed, 2 deselected"),
        (["-k", "nothing"], 5, "3 deselected"),
        (["--collect-only", "-q"], 0, "3 tests collected"),
        (["tests/absent.py"], 4, "not found"),
        (["tests/test_a.py::nope"], 4, "ERROR: not found"),
        (["ends/test_exit.py"], 3, "Exit: enough"),
        (["ends/test_fail.py"], 1, "! enough !"),
        (["--no-such-flag"], 4, "unrecognized"),
    ],
)
def test_exit_codes_are_pytests(project, args, code, expected):
    files = {
        "pytest.ini": "[pytest]\ntestpaths = tests",
        "ends/test_exit.py": "import pytest\ndef test_it(): pytest.exit('enough', returncode=3)",
        "ends/test_fail.py": "def test_it(request): request.session.shouldfail = 'enough'\ndef test_next(): 1 / 0",
    }
    found, output = run(project.write(FILES | files), "--testrunner", *args)
    assert found == code and expected in output, output
    assert "1 error" not in output and "1 failed" not in output


def test_a_mistake_in_our_settings_is_a_usage_error(project):
    project.write({**FILES, "pyproject.toml": "[tool.pytest.ini_options]\n[tool.testrunner]\ntimout = 1"})
    code, output = run(project, "--testrunner")
    assert code == 4 and "timout" in output, output


def test_last_failed_comes_from_pytests_cache(project):
    run(project.write(FILES), "tests/test_a.py")
    assert " 1 failed in" in run(project, "--testrunner", "--lf")[1]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_job_outlives_pytest(project, number):
    hang = "import os, time\ndef test_it():\n    os.mkdir(f'pid-{os.getpid()}')\n    time.sleep(99)"
    project.write({"test_a.py": hang})
    with subprocess.Popen(
        [*COMMAND, "--testrunner"],
        cwd=project.root,
        env=environment(),
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        [folder] = wait_for(lambda: list(project.root.glob("pid-*")))
        os.kill(process.pid, number)
    assert process.returncode == (2 if number == signal.SIGINT else -number)
    wait_for(lambda: not is_running(int(folder.name[4:])))
