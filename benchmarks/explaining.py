"""Finding one polluter among 1,000 torch cases, and repeating a small one, beside the tools that do the same."""

import argparse
import shutil
import subprocess
from statistics import median

from benchmarks import suites

FOLDER = suites.WORK / "explaining"
PEER = suites.WORK / "pollution/site-packages"
CASES, REPEATS = 1000, 200
VICTIM, SMALL = "test_many.py::test_victim", "test_small.py::test_small"
USUAL = "def test_{0}():\n    x = torch.full((8, 8), {0}.0)\n    assert (x @ x).shape == (8, 8)\n"
POLLUTER = "def test_{0}():\n    torch.set_default_dtype(torch.float64)\n"
LAST = "def test_victim():\n    assert torch.ones(1).dtype == torch.float32\n"
DETECTOR = f"PYTHONPATH={PEER} python {PEER}/bin/detect-test-pollution"
FINDERS = {
    "testrunner diagnose": f"testrunner diagnose {VICTIM}",
    "detect-test-pollution": f"{DETECTOR} --failing-test {VICTIM} --tests test_many.py",
    "rstest bisect": f"rstest bisect {VICTIM}",
}
REPEATERS = {
    "testrunner --repeat": f"testrunner {SMALL} --repeat {REPEATS}",
    "fresh processes, two at a time": f"seq {REPEATS} | xargs -P 2 -I NUMBER python -m pytest -q {SMALL}",
}


def write_project(polluter: int) -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    cases = [(POLLUTER if number == polluter else USUAL).format(number) for number in range(CASES - 1)]
    (FOLDER / "pytest.ini").write_text("[pytest]\n")
    (FOLDER / "test_many.py").write_text("\n".join(["import torch\n", *cases, LAST]))
    (FOLDER / "test_small.py").write_text(
        "import torch\n" + USUAL.replace("test_{0}", "test_small").format(1)
    )
    suites.timed(["python", "-m", "pytest"], FOLDER)  # for warm bytecode


def seconds_of(command: str, expected: str) -> float:
    seconds, done = suites.timed(["sh", "-c", command], FOLDER)
    assert expected in done.stdout + done.stderr, done.stdout + done.stderr
    return seconds


def print_times(title: str, times: dict[str, list[float]]) -> None:
    ours = median(next(iter(times.values())))
    rows = [[name, f"{median(each):.1f} s", f"{median(each) / ours:.1f}x"] for name, each in times.items()]
    suites.print_table([title, "time", "against ours"], rows)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["polluter", "repeat"])
    only = parser.parse_args(arguments).only
    if not PEER.exists():
        install = ["pip", "install", "-q", "--no-deps", "--target", PEER, "detect-test-pollution"]
        subprocess.run([suites.python(), "-m", *install], check=True)
    if only != "repeat":
        times = {name: [] for name in FINDERS}
        for polluter in (137, 512, 861):
            write_project(polluter)
            for name, command in FINDERS.items():
                times[name].append(seconds_of(command, f"test_many.py::test_{polluter}"))
        print_times(f"one polluter among {CASES:,}", times)
    if only != "polluter":
        write_project(0)
        times = {name: [seconds_of(command, "1 passed")] for name, command in REPEATERS.items()}
        print_times(f"{REPEATS} repeats", times)
