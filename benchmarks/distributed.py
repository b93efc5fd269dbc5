"""Distributed tests on gloo: against plain pytest, torchrun and spawn, and 200 jobs from two runners."""

import argparse
import json
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median
from xml.etree import ElementTree

from benchmarks import suites
from benchmarks.outcomes import read_outcomes

RULE = '[[tool.testrunner.rule]]\nmatch = ["test_*.py"]\nbackends = ["gloo"]\nworld-size = 2\n'
RANKS = f'{RULE}launch = "ranks"\n'
PYTORCH = """
from torch.testing._internal.distributed.distributed_test import DistributedTest, TestDistBackend

class TestWithSpawn(TestDistBackend, DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._spawn_processes()
"""
SUM = """
import pytest, torch, torch.distributed as d

def check_sum(n):
    d.all_reduce(tensor := torch.full((100,), n))
    assert tensor.eq(2 * n).all()
"""
MODULE = f"""{SUM}
@pytest.fixture(scope="module", autouse=True)
def group():
    d.init_process_group("gloo")
    yield
    d.destroy_process_group()

@pytest.mark.parametrize("n", range(3))
def test_sum(n):
    check_sum(n)
"""
MARKED = f"""{SUM}
@pytest.mark.parametrize("n", range(20))
@pytest.mark.distributed(world_size=2)
def test_sum(n, dist):
    check_sum(n)
"""
SPAWNING = f"""{SUM}
def work(rank, file, n):
    d.init_process_group("gloo", f"file://{{file}}", rank=rank, world_size=2)
    check_sum(n)
    d.destroy_process_group()

@pytest.mark.parametrize("n", range(20))
def test_sum(n, tmp_path):
    torch.multiprocessing.spawn(work, (tmp_path / "file", n), nprocs=2)
"""
FAILING = f"""{SUM}
@pytest.mark.distributed(world_size=2)
def test_fails(dist):
    assert dist.rank == 0
    check_sum(1)
"""
PYTEST = "-m pytest -q --junitxml=junit.xml"
OURS = "-m testrunner -j 2 --continue-through-error --report-dir report --junit-xml junit.xml"
TORCHRUN = "-m torch.distributed.run --nproc-per-node=2 -m pytest -q"


def python(arguments: str, *more: object) -> list:
    return [suites.python(), *arguments.split(), *more]


def make(name: str, files: dict[str, str], rules: str = "") -> Path:
    folder = suites.WORK / "distributed" / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for path, text in {**files, "pyproject.toml": f"[tool.pytest.ini_options]\n{rules}"}.items():
        (folder / path).write_text(text)
    return folder


def passing(arguments: str, folder: Path, cases: int) -> float:
    """The time of a first run, in which exactly that many cases must pass."""
    shutil.rmtree(folder / ".testrunner", ignore_errors=True)
    seconds, done = suites.timed(python(arguments), folder)
    outcomes = [outcome for _, _, outcome in read_outcomes(folder / "junit.xml").elements()]
    if done.returncode or outcomes != ["passed"] * cases:
        sys.exit(f"{arguments} went wrong:\n{done.stdout}{done.stderr}")
    return seconds


def race(contestants: dict[str, Callable[[], float]], rounds: int) -> None:
    """The first contestant is the peer."""
    times = defaultdict(list)
    for _ in range(rounds):
        for name, contestant in contestants.items():
            times[name].append(contestant())
    peer = median(next(iter(times.values())))
    rows = [[name, f"{median(each):.2f} s", f"{peer / median(each):.1f}x"] for name, each in times.items()]
    suites.print_table(["", "time", "speed"], rows)


def modules(options: argparse.Namespace) -> None:
    files = {f"test_{number}.py": MODULE for number in range(20)}
    folder = make("modules", files, RANKS)

    def torchrun(module: str) -> float:
        seconds, done = suites.timed(python(TORCHRUN, module), folder)
        assert (done.returncode, done.stdout.count("3 passed")) == (0, 2), done
        return seconds

    contestants = {
        "torchrun -m pytest, for each": lambda: sum(map(torchrun, files)),
        "testrunner": lambda: passing(OURS, folder, 60),
    }
    race(contestants, options.rounds)


def marked(options: argparse.Namespace) -> None:
    spawning, marking = make("spawning", {"test_a.py": SPAWNING}), make("marked", {"test_a.py": MARKED})
    contestants = {
        "spawn for each, pytest": lambda: passing(PYTEST, spawning, 20),
        "marked, testrunner": lambda: passing(OURS, marking, 20),
        "marked, pytest": lambda: passing(PYTEST, marking, 20),
        "spawn for each, testrunner": lambda: passing(OURS, spawning, 20),
    }
    race(contestants, options.rounds)


def read_cases(report: Path) -> dict[str, tuple[str, float]]:
    times = {
        case.attrib["name"]: float(case.attrib["time"]) for case in ElementTree.parse(report).iter("testcase")
    }
    return {name.removesuffix("@gloo"): (outcome, times[name]) for _, name, outcome in read_outcomes(report)}


def pytorch(options: argparse.Namespace) -> None:
    folder = make("pytorch", {"test_a.py": PYTORCH}, f'python_classes = ["TestWithSpawn"]\n{RULE}')
    for name in ("barrier", "test_dir"):
        (folder / "temp" / name).mkdir(parents=True)
    variables = {"BACKEND": "gloo", "WORLD_SIZE": "2", "TEMP_DIR": str(folder / "temp")}
    wholes, results = [], []
    for arguments, env in ((PYTEST, variables), (OURS, {})):
        wholes.append(suites.timed(python(arguments, "-k", options.k), folder, **env)[0])
        results.append(read_cases(folder / "junit.xml"))
    plain, ours = results
    differing = [name for name in plain | ours if plain.get(name, " ")[0] != ours.get(name, " ")[0]]
    if differing:
        sys.exit(f"outcomes differ: {differing}")
    passed = [name for name, (outcome, _) in plain.items() if outcome == "passed"]
    print(f"{len(plain)} cases have the same outcomes, and {len(passed)} of them pass")
    middles = [median(cases[name][1] for name in passed) for cases in results]
    rows = [
        [name, *(f"{seconds:.2f} s" for seconds in pair), f"{pair[0] / pair[1]:.1f}x"]
        for name, pair in {"median passing case": middles, "whole command": wholes}.items()
    ]
    suites.print_table(["", "pytest", "testrunner", "speed"], rows)
    ratios = sorted((plain[name][1] / ours[name][1], name) for name in passed)
    rows = [[name, *(f"{cases[name][1]:.2f} s" for cases in results), f"{r:.1f}x"] for r, name in ratios]
    suites.print_table(["passing case", "pytest", "testrunner", "speed"], rows)


def failure(options: argparse.Namespace) -> None:
    folder, times = make("failure", {"test_a.py": FAILING}), []
    for _ in range(options.rounds):
        suites.timed(python(OURS), folder)
        (result,) = json.loads((folder / "report/run.json").read_text())["results"]
        assert result["cases"][0]["reason"].startswith("rank 1: AssertionError"), result
        times.append(result["attempts"][-1]["seconds"])
    print(
        f"from starting the ranks to the verdict, when rank 0 waits for a failed rank 1: {median(times):.2f} s"
    )


def ports(options: argparse.Namespace) -> None:
    """Both runners are in one network namespace, where port 29500 is taken, and run 4 jobs at a time each."""
    folder = make("ports", {f"test_{number}.py": MODULE for number in range(100)}, RANKS)
    both = """
import socket, subprocess, sys
with socket.create_server(("127.0.0.1", 29500)):
    runners = [subprocess.Popen([*sys.argv[1:], "--report-dir", name]) for name in "ab"]
    sys.exit(max([runner.wait() for runner in runners]))
"""
    command = suites.offline([sys.executable, "-c", both, *python(OURS, "-j", 8, "--timeout", 60)])
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=suites.environment(), stdout=subprocess.DEVNULL)
    results = [
        job for name in "ab" for job in json.loads((folder / name / "run.json").read_text())["results"]
    ]
    good = sum([case["outcome"] for case in job["cases"]] == ["passed"] * 3 for job in results)
    print(f"{good} of {len(results)} two-rank jobs passed in {time.perf_counter() - start:.0f} s")
    if done.returncode:
        sys.exit(f"see the reports in {folder}")


def main(argv: list[str]) -> None:
    parts = {part.__name__: part for part in (pytorch, modules, marked, failure, ports)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3, help="for all but pytorch and ports, which run once")
    parser.add_argument("-k", default="", help="which of PyTorch's 285 cases to run, as in pytest")
    options = parser.parse_args(argv)
    for name in options.parts:
        print(f"## {name}", flush=True)
        parts[name](options)
