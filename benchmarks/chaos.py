"""Kill jobs and warm servers at random: no case may be lost, doubled or falsely green, and no process left."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import suites

MODULE = """\
import os, time, pytest

@pytest.mark.parametrize("n", range({cases}))
def test_it(n, request, rows):
    time.sleep(0.005)
    with open("completed", "a") as log:
        log.write(request.node.nodeid + "\\n")
    assert n != 7
"""
# Each module must find it as it was set up, whichever slots have died meanwhile.
CONFTEST = """\
import pytest

@pytest.fixture(scope="session")
def database():
    yield {}

@pytest.fixture
def rows(database, request):
    assert database.setdefault("owner", request.path) == request.path
"""


def storm(root: Path, seed: int, modules: int, cases: int) -> tuple[Counter, list[str]]:
    """One run under fire. Returns what happened, and each promise that was broken."""
    for number in range(modules):
        (root / f"test_{number}.py").write_text(MODULE.format(cases=cases))
    (root / "pytest.ini").touch()
    (root / "conftest.py").write_text(CONFTEST)
    chance, tally = random.Random(seed), Counter()
    command = [
        suites.REPOSITORY / "run_tests.py",
        "-n3",  # so that processes which share a module are killed too
        "--report-dir",
        "report",
    ]
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "CHAOS_ROOT": str(root)}
    runner = psutil.Popen([sys.executable, *command], cwd=root, env=env, stdout=subprocess.DEVNULL)
    while runner.poll() is None:
        time.sleep(chance.uniform(0.02, 0.3))
        with suppress(psutil.Error):
            if (root / "completed").exists() and (victims := runner.children(recursive=True)):
                chance.choice(victims).kill()
                tally["kills"] += 1

    record = json.loads((root / "report/run.json").read_text())
    verdicts = [(case["id"], case["outcome"]) for job in record["results"] for case in job["cases"]]
    outcomes, completed = dict(verdicts), Counter((root / "completed").read_text().splitlines())
    tally.update(outcomes.values())
    broken = ["a case has two verdicts"] * (len(outcomes) != len(verdicts))
    broken += [f"exit {runner.returncode}"] * (runner.returncode != 1)
    for module in (f"test_{number}.py" for number in range(modules)):
        for case in (f"{module}::test_it[{n}]" for n in range(cases)):
            # A module starts again twice to confirm its failure, which repeats the cases up to that one.
            if completed[case] > 1 + 2 * (int(case[:-1].rpartition("[")[2]) <= 7):
                broken.append(f"{case} ran twice")
            if outcomes.get(case) == "errored":
                broken.append(f"{case} has seen another module's fixture")
            if outcomes.get(case) == "passed" and (not completed[case] or case.endswith("[7]")):
                broken.append(f"{case} is falsely green")
            # A module that is killed as it is imported has one error, in place of its cases.
            if outcomes.get(case) in (None, "not run") and outcomes.get(module) != "crashed":
                broken.append(f"{case} is lost")
    return tally, [*broken, *(f"process {pid} is left" for pid in survivors(root))]


def survivors(root: Path) -> list[int]:
    return [
        process.pid
        for process in psutil.process_iter(["environ"])
        if (process.info["environ"] or {}).get("CHAOS_ROOT") == str(root)
    ]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--modules", type=int, default=40)
    parser.add_argument("--cases", type=int, default=50, help="in each module")
    options = parser.parse_args(argv)
    total, faults = Counter(), []
    for seed in range(options.rounds):
        with tempfile.TemporaryDirectory() as folder:
            tally, broken = storm(Path(folder), seed, options.modules, options.cases)
        total += tally
        faults += [f"seed {seed}: {fault}" for fault in broken[:5]]
    suites.print_table([*total, "broken promises"], [[*total.values(), len(faults)]])
    sys.exit("\n".join(faults) or 0)
