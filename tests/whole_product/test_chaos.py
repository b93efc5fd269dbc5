"""The short version of the chaos benchmark."""

import subprocess
import sys

from support import REPOSITORY, environment


def test_random_kills_break_no_promise():
    command = [sys.executable, "-m", "benchmarks", "chaos", "--rounds", "2", "--modules", "12"]
    done = subprocess.run(command, cwd=REPOSITORY, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0 and "kills" in done.stdout, done.stdout + done.stderr
