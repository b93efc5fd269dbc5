"""A Dask cluster beside a local run on gpytorch, and beside fixed shards when one of 16 machines is slow."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from benchmarks import suites
from benchmarks.outcomes import differences, read_outcomes

ADDRESS = "tcp://127.0.0.1:8786"  # in a network namespace of our own
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
ISOLATED = "BENCHMARK_IN_NAMESPACE"
SLOWNESS = [3.0, *[1.0] * 15]
TRUE_TIMES, OLDER_TIMES = "pytest-split/onegov-cloud.json", "pytest-split/onegov-cloud.prev.json"
SLEEPER = "def {name}():\n    time.sleep({seconds} * float(os.environ['SLOWNESS']))\n"


@contextmanager
def cluster(folder: Path, variables: list[dict[str, str]]) -> Iterator[None]:
    """A scheduler, and a one-core worker in `folder` for each set of variables."""
    dask = suites.python().with_name("dask")
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def start(arguments: list[str], env: dict[str, str]) -> Path:
            log = scratch / f"{os.urandom(4).hex()}.log"
            env = suites.environment(DASK_TEMPORARY_DIRECTORY=str(scratch), **env)
            with log.open("w") as stream:
                process = subprocess.Popen([dask, *arguments, *LOOPBACK], cwd=folder, env=env, stderr=stream)
            stack.callback(process.wait)
            stack.callback(process.terminate)
            return log

        start(["scheduler"], {})
        logs = [start(["worker", ADDRESS, "--nthreads", "1", "--no-nanny"], env) for env in variables]
        deadline = time.monotonic() + 120
        while not all("Registered to" in log.read_text() for log in logs):
            if time.monotonic() > deadline:
                sys.exit(f"The workers did not join:\n{logs[0].read_text()}")
            time.sleep(0.1)
        yield


def run(folder: Path, report: str, *arguments: object, **env: str) -> tuple[float, Path]:
    """The time of the whole command, and its JUnit file."""
    reports = suites.WORK / "cluster-reports" / report
    command = [suites.python(), "-m", "testrunner", "--continue-through-error", "--report-dir", reports]
    start = time.perf_counter()
    done = subprocess.run(
        list(map(str, [*command, *arguments])), cwd=folder, env=suites.environment(**env), capture_output=True
    )
    if done.returncode not in (0, 1):
        sys.exit(done.stderr.decode())
    return time.perf_counter() - start, reports / "junit.xml"


def gpytorch(rounds: int, first: bool) -> None:
    """A first run has no history and no cache, on the runner or the workers."""
    paths = suites.SUITES["gpytorch"].paths.split()
    folder = suites.WORK / "cluster-gpytorch"
    if not folder.exists():
        shutil.copytree(suites.checkout("gpytorch"), folder, ignore=shutil.ignore_patterns(".testrunner"))
    if first or not (folder / ".testrunner").exists():
        run(folder, "local", "-n", 2, *paths)  # warms the bytecode
    local, remote, differing = [], [], 0
    for _ in range(rounds):
        if first:
            shutil.rmtree(folder / ".testrunner")
        seconds, expected = run(folder, "local", "-n", 2, *paths)
        local.append(seconds)
        if first:
            shutil.rmtree(folder / ".testrunner")
        with cluster(folder, [{}, {}]):
            seconds, junit = run(folder, "remote", "--cluster", ADDRESS, "-n", "auto", *paths)
        remote.append(seconds)
        differing += differences(read_outcomes(expected), read_outcomes(junit))
    times = [" ".join(f"{seconds:.1f}" for seconds in each) for each in (local, remote)]
    cases, ratio = read_outcomes(expected).total(), median(remote) / median(local)
    suites.print_table(
        ["gpytorch", "cases", "differing", "local, 2 cores (s)", "2 workers (s)", "ratio of medians"],
        [["first run" if first else "later run", cases, differing, *times, f"{ratio:.2f}"]],
    )


def sleeping_project(folder: Path, data: Path, scale: float) -> dict[str, float]:
    """A sleeping case for each of a real suite's, and an older timing file to plan on. Returns the true times."""
    true, older = (json.loads((data / name).read_bytes()) for name in (TRUE_TIMES, OLDER_TIMES))
    numbers: dict[str, int] = {}
    texts: dict[str, str] = defaultdict(lambda: "import os, time\n")
    known = {}
    for index, (case, seconds) in enumerate(true.items()):
        module = f"test_{numbers.setdefault(case.partition('::')[0], len(numbers))}.py"
        texts[module] += SLEEPER.format(name=f"test_{index}", seconds=seconds * scale)
        if case in older:
            known[f"{module}::test_{index}"] = older[case] * scale
    for name, text in {**texts, "times.json": json.dumps(known), "pytest.ini": ""}.items():
        (folder / name).write_text(text)
    return {case: seconds * scale for case, seconds in true.items()}


def sleeping(data: Path, scale: float, contestants: list[str]) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        true = sleeping_project(folder, data, scale)
        ideal = max(sum(true.values()) / sum(1 / slowness for slowness in SLOWNESS), *true.values())
        variables = [{"SLOWNESS": str(slowness)} for slowness in SLOWNESS]

        def shard(index: int) -> tuple[float, Path]:
            flags = ["--times", "times.json", "-n", 1, "--shard", index + 1, len(variables)]
            return run(folder, f"shard-{index}", *flags, **variables[index])

        rows = []
        for contestant in contestants:
            shutil.rmtree(folder / ".testrunner", ignore_errors=True)
            if contestant == "cluster":
                learn = [suites.python(), "-m", "testrunner", "stats", "import", "times.json"]
                subprocess.run(learn, cwd=folder, check=True, stdout=subprocess.DEVNULL)
                with cluster(folder, variables):
                    runs = [run(folder, "sleeping", "--cluster", ADDRESS, "-n", "auto")]
            else:
                with ThreadPoolExecutor(len(variables)) as pool:
                    runs = list(pool.map(shard, range(len(variables))))
            outcomes = [key for _, junit in runs for key in read_outcomes(junit).elements()]
            assert len(outcomes) == len({key for key in outcomes if key[2] == "passed"}) == len(true)
            seconds = max(seconds for seconds, _ in runs)
            rows.append([contestant, len(true), f"{ideal:.1f}", f"{seconds:.1f}", f"{seconds / ideal:.3f}"])
    suites.print_table(
        ["16 machines, one 3x slower", "cases", "ideal (s)", "time (s)", "over the ideal"], rows
    )


def main(argv: list[str]) -> None:
    parts = ["first", "later", "cluster", "shards"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds pytest-split/")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--rounds", type=int, default=3, help="of gpytorch")
    parser.add_argument(
        "--scale", type=float, default=0.5, help="the share of its real time that a case sleeps"
    )
    options = parser.parse_args(argv)
    if ISOLATED not in os.environ:
        if not suites.python().with_name("dask").exists():
            subprocess.run([suites.python(), "-m", "pip", "install", "-q", "distributed"], check=True)
        suites.checkout("gpytorch")
        again = suites.offline([sys.executable, "-m", "benchmarks.cluster", *argv])
        subprocess.run(again, env={**os.environ, ISOLATED: "1"}, check=True)
        return
    for part in ("first", "later"):
        if part in options.only:
            gpytorch(options.rounds, first=part == "first")
    if contestants := [part for part in ("cluster", "shards") if part in options.only]:
        sleeping(options.data, options.scale, contestants)


if __name__ == "__main__":
    main(sys.argv[1:])
