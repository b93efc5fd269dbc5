"""A short version of the benchmark that checks warm runs against cold ones."""

import subprocess
import sys

from support import REPOSITORY, environment


def test_random_edits_give_the_verdict_of_a_cold_run():
    command = [sys.executable, "-m", "benchmarks", "random_edits", "--steps", "10"]
    done = subprocess.run(command, cwd=REPOSITORY, env=environment(), capture_output=True, text=True)

    assert done.returncode == 0 and "10 steps, 0 wrong" in done.stdout, done.stdout + done.stderr
