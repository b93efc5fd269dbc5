"""The tracer on each supported interpreter that this machine has, since 3.11 and later ones differ."""

import os
import shutil
import subprocess
import sys

import pytest
from support import REPOSITORY

from testrunner.impact.traces.recorder import read_job

SCRIPT = """
import os, sys, threading
from testrunner.worker.observe.tracer import Tracer

tracer = Tracer(os.getcwd(), sys.argv[1])
import lib, spare
tracer.checkpoint()
tracer.enter(sys.argv[1])
import lib
thread = threading.Thread(target=lib.called)
thread.start()
thread.join()
lib.compiled.__code__
lib.rewritten().gi_code.replace()
os.path.exists("absent.txt")
os.listdir("data")
open("data/a.txt").close()
open("data/out.txt", "w").close()
tracer.finish()
"""


@pytest.mark.parametrize("python", [sys.executable, "python3.12", "python3.13"], ids=["own", "3.12", "3.13"])
def test_it_sees_calls_and_files(project, tmp_path, python):
    if not shutil.which(python) or subprocess.run([python, "-V"], capture_output=True).returncode:
        pytest.skip(f"{python} is not installed")
    project.write(
        {
            "lib.py": "def called(): pass\ndef idle(): pass\ndef compiled(): pass\ndef rewritten(): yield\n",
            "spare.py": "",
            "data/a.txt": "",
        }
    )
    env = {**os.environ, "PYTHONPATH": str(REPOSITORY)}
    subprocess.run([python, "-c", SCRIPT, tmp_path], cwd=project.root, env=env, check=True)
    seen = read_job(tmp_path)
    assert (seen.gaps, seen.ran, seen.loaded) == (
        set(),
        {("lib.py", line) for line in (1, 3, 4)},
        {"lib.py", "spare.py"},
    )
    assert seen.accesses == {("looked", "absent.txt", ()), ("listed", "data", ()), ("read", "data/a.txt", ())}
