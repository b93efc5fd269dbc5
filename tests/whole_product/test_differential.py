"""The short version of the differential benchmark."""

import subprocess
import sys

import pytest
from support import REPOSITORY, environment


# Seed 11 has a conftest that replaces itself, and 203 an import cycle in a library.
@pytest.mark.parametrize("seed", [*range(3), 11, 203])
@pytest.mark.thorough(but=2)
def test_each_module_has_the_result_that_it_has_under_pytest(seed, tmp_path):
    command = [sys.executable, "-m", "benchmarks", "differential", "--projects", "1"]
    command += ["--first-seed", str(seed), "--keep", str(tmp_path)]
    done = subprocess.run(command, cwd=REPOSITORY, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0 and "| all | 1 |" in done.stdout, done.stdout + done.stderr
