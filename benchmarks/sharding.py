"""The longest shard over its lower bound, on real timing files, beside whole-file greedy and pytest-split."""

import argparse
import json
import subprocess
import sys
from collections import Counter, namedtuple
from pathlib import Path

from benchmarks.suites import WORK, print_table
from testrunner.history.timing_files import conversion, formats
from testrunner.history.timing_files.module_names import ModuleNames
from testrunner.model import Job
from testrunner.planning.estimates import estimate
from testrunner.planning.sharding import partition
from testrunner.project.source import Source

COUNTS = range(4, 33)
SHOWN = (4, 8, 16, 32)
PYTORCH = ("pytorch/test-times.2026-07-23.json", "pytorch/test-times.2026-08-22.json")
ONEGOV = ("pytest-split/onegov-cloud.prev.json", "pytest-split/onegov-cloud.json")
# A name, the file to plan on, the file to score on, and the table.
SAME = [
    ("pennylane-core", *["pytest-split/pennylane-core.json"] * 2, ""),
    ("onegov-cloud", ONEGOV[1], ONEGOV[1], ""),
    ("pgmpy", *["pytest-split/pgmpy.json"] * 2, ""),
    ("pytorch default", PYTORCH[1], PYTORCH[1], "default"),
    ("pytorch distributed", PYTORCH[1], PYTORCH[1], "distributed"),
]
DRIFTED = [
    ("onegov-cloud", *ONEGOV, ""),
    ("pytorch default", *PYTORCH, "default"),
    ("pytorch distributed", *PYTORCH, "distributed"),
]
Test = namedtuple("Test", "nodeid")


def durations(path: Path, table: str) -> dict[str, float]:
    """Seconds for each indivisible item: a case, or in PyTorch's files a module."""
    document = json.loads(path.read_bytes())
    return document["default"][table] if table else document


def module_of(item: str) -> str:
    return item.partition("::")[0]


def ours(path: Path, table: str, items: list[str]):
    """Gives a function from a number of shards to each shard's items, as the other contestants do.

    Only pytest-split's files time single cases, and such a file allows splitting.
    """
    modules: dict[str, list[str]] = {}
    for item in items:
        modules.setdefault(module_of(item), []).append(item)
    names = ModuleNames(modules)
    timings = conversion.timings_of(
        formats.read(path.read_bytes(), path.name, names, f"default/{table}"), names
    )
    sources = {module: Source(cases=len(cases)) for module, cases in modules.items()}
    jobs = estimate([Job(module, splittable=True) for module in modules], timings, sources)

    def cases(job: Job) -> list[str]:
        named = set(job.piece.cases if job.piece else ())
        return [case for case in modules[job.module] if not job.piece or (case in named) != job.piece.rest]

    def plan(count: int) -> list[list[str]]:
        shards = partition(jobs, timings, count)
        return [[case for job in shard for case in cases(job)] for shard in shards]

    return plan


def whole_files(known: dict[str, float], items: list[str], count: int) -> list[list[str]]:
    """Longest file first to the shortest shard; files without a time take turns."""
    seconds, loads, places = Counter(), [0.0] * count, {}
    for item, cost in known.items():
        seconds[module_of(item)] += cost
    modules = dict.fromkeys(map(module_of, items))
    for turn, module in enumerate(sorted(modules, key=lambda name: -seconds[name])):
        places[module] = loads.index(min(loads)) if module in seconds else turn % count
        loads[places[module]] += seconds[module]
    return [[item for item in items if places[module_of(item)] == shard] for shard in range(count)]


def pytest_split(algorithm: str, known: dict[str, float], items: list[str], count: int) -> list[list[str]]:
    folder = WORK / "pytest-split"
    if not folder.exists():
        install = ["install", "-q", "--no-deps", "--target", folder, "pytest-split==0.11.0"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    sys.path.append(str(folder))
    from pytest_split.algorithms import Algorithms

    groups = Algorithms[algorithm].value(count, [Test(item) for item in items], known)
    return [[test.nodeid for test in group.selected] for group in groups]


def score(shards: list[list[str]], truth: dict[str, float]) -> tuple[float, int]:
    """The longest shard over the lower bound, and the number of modules in more than one shard."""
    assert sorted(item for shard in shards for item in shard) == sorted(truth)
    bound = max(sum(truth.values()) / len(shards), *truth.values())
    spread = Counter(module for shard in shards for module in set(map(module_of, shard)))
    longest = max(sum(truth[item] for item in shard) for shard in shards)
    return longest / bound, sum(count > 1 for count in spread.values())


def compare(data: Path, suites: list[tuple[str, str, str, str]]) -> None:
    rows = []
    for name, planned, scored, table in suites:
        known, truth = durations(data / planned, table), durations(data / scored, table)
        items = list(truth)
        plan = ours(data / planned, table, items)
        scores = {count: score(plan(count), truth) for count in COUNTS}
        for count in SHOWN:
            peers = [
                whole_files(known, items, count),
                pytest_split("duration_based_chunks", known, items, count),
                pytest_split("least_duration", known, items, count),
            ]
            results = [scores[count], *(score(shards, truth) for shards in peers)]
            rows.append([name, count, *("{:.3f} ({})".format(*result) for result in results)])
        rows.append([name, "worst of 4-32", "{:.3f} ({})".format(*max(scores.values())), "", "", ""])
    print_table(
        ["suite", "shards", "testrunner", "whole files", "pytest-split", "pytest-split, scattered"], rows
    )


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds pytorch/ and pytest-split/")
    data = parser.parse_args(argv).data
    print("Longest shard over the lower bound (modules split), planned and scored on the same times\n")
    compare(data, SAME)
    print("Planned on older times, scored on newer ones\n")
    compare(data, DRIFTED)


if __name__ == "__main__":
    main(sys.argv[1:])
