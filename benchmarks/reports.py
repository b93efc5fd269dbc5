"""Writing and opening the reports of a large run, and `stats` over a large history."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path

import numpy as np

from testrunner.history import runs
from testrunner.history.store import FolderStore
from testrunner.model import Job
from testrunner.protocol.journal import Outcome
from testrunner.record import RECORD_VERSION, Attempt, CaseResult, JobResult, RunRecord
from testrunner.reporting import folder

CASES_IN_A_MODULE = 50
REPEATS = 3
QUESTIONS = ("slowest", "slowest --cases", "flaky", "trend")


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="page|stats", default=["page", "stats"])
    parser.add_argument("--runs", type=int, default=1000, help="stored runs of 10,000 cases")
    options = parser.parse_args(argv)
    with tempfile.TemporaryDirectory() as scratch:
        if "page" in options.parts:
            pages(Path(scratch))
        if "stats" in options.parts:
            stats(Path(scratch), options.runs)


def case_id(number: int) -> str:
    module = number // CASES_IN_A_MODULE
    return f"tests/part_{module % 17}/test_module_{module}.py::TestOperator::test_forward[float32-{number}]"


def made_up_run(cases: int) -> RunRecord:
    """One case in a hundred fails, with 2 kB of traceback."""
    failure = {"reason": "assert 1 == 2", "detail": "    some = source(line)\n" * 85 + "E   assert 1 == 2"}
    results = []
    for index, first in enumerate(range(0, cases, CASES_IN_A_MODULE)):
        own = tuple(
            CaseResult(case_id(number), Outcome.PASSED, 0.02)
            if number % 100
            else CaseResult(case_id(number), Outcome.FAILED, 0.02, **failure)
            for number in range(first, first + CASES_IN_A_MODULE)
        )
        job = Job(own[0].id.partition("::")[0], estimate=1.0)
        results.append(JobResult(job, own, (Attempt(index // 8, 1.0, lane=index % 8),)))
    return RunRecord(RECORD_VERSION, "run", time.time(), len(results) / 8, tuple(results), cores=8)


def median_seconds(action: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    return statistics.median(once() for _ in range(REPEATS))


def pages(scratch: Path) -> None:
    from playwright.sync_api import sync_playwright

    print("| cases | write all reports | extra memory | page size | open | search |\n" + "|---" * 6 + "|")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for cases in (10_000, 100_000):
            print(f"| {cases:,} | {' | '.join(measure_page(browser, made_up_run(cases), scratch))} |")


def measure_page(browser, record: RunRecord, scratch: Path) -> list[str]:
    writing = median_seconds(lambda: folder.write_reports(record, scratch, None))
    tracemalloc.start()
    folder.write_reports(record, scratch, None)
    memory = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    path, tabs = scratch / folder.PAGE, [browser.new_page() for _ in range(REPEATS)]
    unopened, unsearched = iter(tabs), iter(tabs)

    def until_painted(tab, action: Callable[..., object], *arguments: str) -> None:
        action(tab, *arguments)
        tab.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")

    page = type(tabs[0])
    opening = median_seconds(lambda: until_painted(next(unopened), page.goto, path.as_uri()))
    searching = median_seconds(lambda: until_painted(next(unsearched), page.fill, "input", "module_7 float"))
    size = path.stat().st_size
    return [
        f"{writing:.2f} s",
        f"{memory / 1e6:.0f} MB",
        f"{size / 1e6:.1f} MB",
        f"{opening:.2f} s",
        f"{searching:.2f} s",
    ]


def store_history(store: FolderStore, count: int) -> None:
    """Two runs on each commit, with 10% noise, a few random failures, and one module that doubles halfway."""
    random = np.random.default_rng(0)
    ids = np.array([case_id(number) for number in range(10_000)], dtype=object).reshape(-1, CASES_IN_A_MODULE)
    usual = random.lognormal(-3, 1, ids.shape)
    for number in range(count):
        seconds = usual * random.lognormal(0, 0.1, (len(ids), 1))
        seconds[7] *= 1 + (number >= count // 2)
        order = random.permutation(len(ids))  # jobs end in another order each time
        modules = [ids[index, 0].partition("::")[0] for index in order]
        jobs = tuple(
            runs.StoredJob(module, module, CASES_IN_A_MODULE, float(total), overhead=0.05)
            for module, total in zip(modules, seconds[order].sum(axis=1), strict=True)
        )
        outcomes = (random.random(ids.size) < 0.0005).astype(np.uint8).tobytes()
        columns = tuple(ids[order].flat), outcomes, seconds[order].astype("<f4").tobytes()
        facts = {"commit": f"{number // 2:010d}" * 4, "branch": "main", "clean": True}
        run = runs.StoredRun(
            runs.VERSION, str(number), 1.7e9 + number * 3600, "bench", jobs, *columns, **facts
        )
        runs.write_run(store, run)


def stats(scratch: Path, count: int) -> None:
    store_history(FolderStore(scratch / "store"), count)
    print(f"\n| stats over {count:,} runs of 10,000 cases | time | peak memory |\n|---|---|---|")
    for question in QUESTIONS:
        seconds, memory = measure_command(scratch, question)
        print(f"| `{question}` | {seconds:.2f} s | {memory / 1e6:.0f} MB |")


def measure_command(scratch: Path, question: str) -> tuple[float, int]:
    command = [sys.executable, "-m", "testrunner", "stats", *question.split()]
    command += ["--store", "store", "--history-key", "bench"]
    peaks = []

    def run() -> None:
        process = subprocess.Popen(command, cwd=scratch, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            raise SystemExit(f"stats {question} failed")
        peaks.append(usage.ru_maxrss * 1024)

    return median_seconds(run), max(peaks)


if __name__ == "__main__":
    main(sys.argv[1:])
