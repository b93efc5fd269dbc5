"""What the runner itself costs: start-up, each further module, memory, huge output and huge suites."""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

import psutil

from benchmarks import suites

Row = tuple[str, str]
MANY = "import pytest\n@pytest.mark.parametrize('n', range(1000))\ndef test_it(n): pass\n"
OWN_TIME = "import time, testrunner.cli; assert not testrunner.cli.main(); print(time.process_time())"
LOUD = "import sys\ndef test_it():\n    for _ in range(1000):\n        sys.stdout.write('x' * 2**20)\n    assert 0\n"


@contextmanager
def project(text: str, modules: int = 1) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "pytest.ini").touch()
        for number in range(modules):
            Path(folder, f"test_{number}.py").write_text(text)
        yield Path(folder)


def ours(*args: object) -> list:
    return [suites.python(), "-m", "testrunner", *args]


def pytest(*args: object) -> list:
    return [suites.python(), "-m", "pytest", "-q", *args]


def typical(command: list, folder: Path, rounds: int = 5) -> float:
    """The median time, after one run that warms the caches."""
    runs = [suites.timed(command, folder) for _ in range(rounds + 1)]
    assert all(done.returncode == 0 for _, done in runs), runs[-1][1].stdout
    return median(seconds for seconds, _ in runs[1:])


def peak(command: list, folder: Path, size: Callable[[psutil.Process], int]) -> tuple[float, float]:
    """The seconds that a command takes, and the most megabytes that `size` sees meanwhile."""
    start, most = time.perf_counter(), 0
    process = psutil.Popen(
        suites.offline(command), cwd=folder, env=suites.environment(), stdout=subprocess.DEVNULL
    )
    while process.poll() is None:
        with suppress(psutil.Error):
            most = max(most, size(process))
        time.sleep(0.05)
    return time.perf_counter() - start, most / 2**20


def own_memory(process: psutil.Process) -> int:
    return process.memory_info().rss


def family_memory(process: psutil.Process) -> int:
    return sum(each.memory_full_info().pss for each in [process, *process.children(recursive=True)])


def start_up() -> Iterator[Row]:
    with project("def test_it(): pass") as folder:
        yield "--help", f"{typical(ours('--help'), folder):.2f} s"
        own, plain = typical(ours(), folder), typical(pytest(), folder)
        yield "one quick test", f"{own:.2f} s; pytest {plain:.2f} s"


def each_module() -> Iterator[Row]:
    seconds = []
    for count in (10, 110):
        with project("import torch\ndef test_it(): pass", count) as folder:
            seconds.append(typical(ours("-j", 1), folder, rounds=3))
    yield "one more empty module, torch preloaded", f"{(seconds[1] - seconds[0]) * 10:.0f} ms"


def job_rate() -> Iterator[Row]:
    """With `-j 64`: the processor time that each job takes in the runner, whose threads share one core."""
    costs = []
    for count in (128, 768):
        with project("import time\ndef test_it(): time.sleep(0.5)", count) as folder:
            suites.timed(ours("-j", 64), folder)
            _, done = suites.timed([suites.python(), "-c", OWN_TIME, "-j", 64], folder)
            costs.append(float(done.stdout.split()[-1]))
    seconds = (costs[1] - costs[0]) / 640
    yield (
        "the runner's processor time for each job",
        f"{seconds * 1000:.1f} ms, or {1 / seconds:.0f} jobs a second",
    )


def memory() -> Iterator[Row]:
    for name in ("linear_operator", "gpytorch"):
        folder, paths = suites.checkout(name), suites.SUITES[name].paths.split()
        commands = ours("-n", 4, *paths), pytest("-n", 4, "--dist", "worksteal", *paths)
        own, xdist = (peak(command, folder, family_memory)[1] for command in commands)
        yield f"peak PSS, 4 workers, {name}", f"{own:.0f} MB; xdist {xdist:.0f} MB ({own / xdist:.2f})"


def size() -> Iterator[Row]:
    with project(LOUD) as folder:
        yield "the runner, when a case prints 1 GB", f"{peak(ours(), folder, own_memory)[1]:.0f} MB"
    for modules in (10, 100):
        with project(MANY, modules) as folder:
            seconds, megabytes = peak(ours(), folder, own_memory)
            yield f"{modules * 1000:,} cases", f"{seconds:.1f} s, {megabytes:.0f} MB in the runner"


def main(argv: list[str]) -> None:
    parts = {part.__name__: part for part in (start_up, each_module, job_rate, memory, size)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    rows = [list(row) for name in parser.parse_args(argv).only for row in parts[name]()]
    suites.print_table(["what", "cost"], rows)
