"""What planning costs: for 10,000 modules with 500,000 timed cases, and from a store of 5,000 runs."""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.suites import REPOSITORY, environment, print_table
from testrunner.history import packing, runs, summary
from testrunner.history.store import open_store
from testrunner.protocol.journal import Outcome

CASES = 50
KEY = "benchmark"


def project(root: Path, modules: int) -> dict[str, float]:
    """Writes the modules, and returns made-up seconds for their cases. The first module dominates."""
    seeded, durations = random.Random(0), {}
    text = "".join(f"def test_{number}():\n    pass\n" for number in range(CASES))
    for number in range(modules):
        module = f"tests/part_{number // 100}/test_{number}.py"
        (root / module).parent.mkdir(parents=True, exist_ok=True)
        (root / module).write_text(text)
        scale = modules / 10 if number == 0 else seeded.lognormvariate(0, 1)
        durations |= {f"{module}::test_{case}": scale * seeded.random() for case in range(CASES)}
    (root / "pyproject.toml").write_text("[tool.pytest.ini_options]\n")
    return durations


def measure(root: Path, *arguments: str, **env: str) -> tuple[float, int]:
    """Seconds, and the peak megabytes of the largest process."""
    command = [sys.executable, str(REPOSITORY / "run_tests.py"), *arguments]
    start = time.perf_counter()
    process = subprocess.Popen(command, cwd=root, env=environment(**env), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.perf_counter() - start, usage.ru_maxrss // 1024


def large_suites(folder: Path) -> None:
    rows = []
    for modules in (1_000, 10_000):
        root = folder / str(modules)
        durations = project(root, modules)
        (root / "durations.json").write_text(json.dumps(durations))
        arguments = ["plan", "--shards", "32", "--times", "durations.json", "-o", "plan.json"]
        first, *later = (measure(root, *arguments) for _ in range(4))
        seconds, peak = statistics.median(run[0] for run in later), max(run[1] for run in [first, *later])
        rows.append([modules, modules * CASES, f"{first[0]:.2f} s", f"{seconds:.2f} s", f"{peak} MB"])
    print_table(["modules", "timed cases", "first plan", "later plans", "peak memory"], rows)


def stored_run(durations: dict[str, float], number: int) -> runs.StoredRun:
    modules = dict.fromkeys(case.partition("::")[0] for case in durations)
    jobs = tuple(runs.StoredJob(module, module, CASES, 1.0, overhead=0.1) for module in modules)
    columns = runs.columns([(case, Outcome.PASSED, seconds) for case, seconds in durations.items()])
    return runs.StoredRun(runs.VERSION, f"run-{number}", 1.7e9 + number, KEY, jobs, *columns)


def long_history(folder: Path, count: int) -> None:
    sys.path.append(str(REPOSITORY / "tests/helpers"))
    import s3_server

    root, rows = folder / "history", []
    durations = project(root, 40)
    with s3_server.server() as port:
        bucket = s3_server.Bucket(port)
        os.environ.update(bucket.env)

        def upload(number: int) -> None:
            run = stored_run(durations, number)
            bucket.client.put_object(
                Bucket=bucket.name, Key=f"history/{runs.key_of(run)}", Body=packing.pack(run)
            )

        def plan_shards(state: str, first_count: int) -> None:
            """Each number of shards has a pin of its own, so shard 1 always takes a new one."""
            for index, role in ((1, "takes the pin"), (2, "reads the pin")):
                seconds = []
                for shards in range(first_count, first_count + 3):
                    bucket.requests.clear()
                    flags = ["--store", bucket.url, "--history-key", KEY, "--shard", str(index), str(shards)]
                    seconds.append(measure(root, *flags, "--dry-run")[0])
                rows.append([state, role, f"{statistics.median(seconds):.2f} s", len(bucket.requests)])

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(upload, range(count - 1)))
        plan_shards("summary lost", 8)
        summary.add_runs(open_store(bucket.url, root), [stored_run(durations, count)], print)
        plan_shards("as runs leave it", 16)
    print_table([f"store of {count} runs of {len(durations)} cases", "shard", "--dry-run", "requests"], rows)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["suites", "history"])
    parser.add_argument("--runs", type=int, default=5000)
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as folder:
        if options.only != "history":
            large_suites(Path(folder))
        if options.only != "suites":
            long_history(Path(folder), options.runs)


if __name__ == "__main__":
    main(sys.argv[1:])
