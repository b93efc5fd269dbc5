"""Whole real suites: plain pytest, xdist, rstest, a fresh process for each module, and testrunner."""

import argparse
import json
import shutil
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks import suites
from benchmarks.outcomes import differences, read_outcomes

REPORTS = suites.WORK / "reports"
JUNIT = REPORTS / "junit.xml"
CONTESTANTS = ("plain", "xdist", "rstest", "first", "later", "default", "fresh", "fresh-serial")


def command(contestant: str, paths: list[str], cores: int) -> list:
    """`first` and `later` let us split modules, as -n lets xdist. `default` is a later run without that."""
    python = suites.python()
    flags = ["-j", cores, "--continue-through-error"] if contestant == "default" else ["-n", cores]
    pytest = [python, "-m", "pytest", "-q", f"--junitxml={JUNIT}", *paths]
    ours = [python, "-m", "testrunner", *flags, "--report-dir", REPORTS, *paths]
    return {
        "plain": pytest,
        "xdist": [*pytest, "-n", cores, "--dist", "worksteal"],
        "rstest": [python.with_name("rstest"), "-n", cores, "--python", python, "--junitxml", JUNIT, *paths],
    }.get(contestant, ours)


def fresh_processes(folder: Path, modules: list[str], cores: int) -> tuple[float, Counter]:
    def run(number: int) -> Counter:
        report = REPORTS / f"{number}.xml"
        suites.timed([suites.python(), "-m", "pytest", "-q", f"--junitxml={report}", modules[number]], folder)
        return read_outcomes(report)

    start = time.perf_counter()
    with ThreadPoolExecutor(cores) as pool:
        outcomes = sum(pool.map(run, range(len(modules))), Counter())
    return time.perf_counter() - start, outcomes


def measure(name: str, contestants: list[str], rounds: int, cores: int) -> dict[str, float | str]:
    """The median time of each contestant, or how its outcomes differed from plain pytest's."""
    folder, paths = suites.checkout(name), suites.ALL_SUITES[name].paths.split()
    REPORTS.mkdir(exist_ok=True)
    _, listing = suites.timed([*command("later", paths, cores), "--dry-run", "--json"], folder)
    modules = [job["module"] for job in json.loads(listing.stdout)["jobs"]]
    if "rstest" in contestants and not (folder / ".rstest_cache").exists():
        suites.timed(command("rstest", paths, cores), folder)  # it learns durations, and warms the bytecode
    times, differing, expected = defaultdict(list), Counter(), None
    for round_ in range(rounds):
        for contestant in dict.fromkeys(["plain", *contestants] if round_ == 0 else contestants):
            JUNIT.unlink(missing_ok=True)
            if contestant == "first":
                shutil.rmtree(folder / ".testrunner", ignore_errors=True)
            if contestant.startswith("fresh"):
                seconds, outcomes = fresh_processes(folder, modules, 1 if "serial" in contestant else cores)
            else:
                seconds, _ = suites.timed(command(contestant, paths, cores), folder)
                outcomes = read_outcomes(JUNIT) if JUNIT.exists() else Counter()
            expected = expected or outcomes
            differing[contestant] = max(differing[contestant], differences(expected, outcomes))
            times[contestant].append(seconds)
            for case in list(outcomes - expected)[:3]:
                print("  unlike plain pytest:", *case)
            print(f"{name} {contestant}: {seconds:.2f} s", flush=True)
            if contestant == "later":
                times["ideal"].append(ideal(folder, paths, cores))
    return {c: f"{differing[c]} cases differ" if differing[c] else median(times[c]) for c in times}


def ideal(folder: Path, paths: list[str], cores: int) -> float:
    """Collecting everything once, plus the last run's time inside cases divided by the cores."""
    record = json.loads((REPORTS / "run.json").read_text())
    in_cases = sum(case.get("seconds", 0) for result in record["results"] for case in result["cases"])
    imports, _ = suites.timed([suites.python(), "-m", "pytest", "-q", "--collect-only", *paths], folder)
    return imports + in_cases / cores


def ratio(results: dict, peers: list[str], ours: str) -> str:
    times = [results[peer] for peer in peers if isinstance(results.get(peer), float)]
    return f"{min(times) / results[ours]:.2f}x" if times and isinstance(results.get(ours), float) else ""


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=list(suites.ALL_SUITES))
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=CONTESTANTS[:-1])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cores", type=int, default=2)
    options = parser.parse_args(argv)
    columns = [*dict.fromkeys(["plain", *options.contestants]), "ideal"]
    ratios = {
        "later vs best peer": (["xdist", "rstest"], "later"),
        "first vs xdist": (["xdist"], "first"),
        "default vs best peer": (["xdist", "rstest"], "default"),
        "later vs fresh": (["fresh"], "later"),
        "later vs fresh, serial": (["fresh-serial"], "later"),
    }
    rows = []
    for name in options.suites:
        results = measure(name, list(options.contestants), options.rounds, options.cores)
        cells = [results.get(column, "") for column in columns]
        seconds = [f"{cell:.1f} s" if isinstance(cell, float) else cell for cell in cells]
        rows.append([name, *seconds, *(ratio(results, *pair) for pair in ratios.values())])
    suites.print_table(["suite", *columns, *ratios], rows)
