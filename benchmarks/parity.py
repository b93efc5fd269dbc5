"""Real suites: does each case have plain pytest's outcome forked, spawned, split, and in three unlike shards?"""

import argparse
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks import suites
from benchmarks.outcomes import differences, read_outcomes

WAYS = ("fork", "spawn", "split", "shards")
FLAGS = {"fork": ["--isolation", "fork"], "spawn": ["--isolation", "spawn"], "split": ["-n", 2]}


def outcomes_of(command: list, folder: Path, scratch: Path) -> Counter:
    report = scratch / "junit.xml"
    report.unlink(missing_ok=True)
    flag = "--junitxml" if command[0] == "pytest" else "--junit-xml"
    suites.timed([suites.python(), "-m", *command, flag, report], folder)
    return read_outcomes(report)


def in_shards(command: list, folder: Path, scratch: Path) -> Counter:
    """Each copy has its own path and core count, and only the first has the suite's local history."""
    total: Counter = Counter()
    for index in (1, 2, 3):
        copy = scratch.joinpath(*["deeper"] * index, f"copy{index}")
        shutil.copytree(folder, copy, ignore=shutil.ignore_patterns(*[".testrunner"] * (index > 1)))
        total += outcomes_of([*command, "-j", index, "--shard", index, 3], copy, scratch)
    return total


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=list(suites.SUITES))
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    options = parser.parse_args(argv)
    rows = []
    for name in options.suites:
        folder, paths = suites.checkout(name), suites.SUITES[name].paths.split()
        command = ["testrunner", "--continue-through-error", *paths]
        with tempfile.TemporaryDirectory() as scratch:
            expected = outcomes_of(["pytest", *paths], folder, Path(scratch))
            found = [
                in_shards(command, folder, Path(scratch))
                if way == "shards"
                else outcomes_of([*command, *FLAGS[way]], folder, Path(scratch))
                for way in options.ways
            ]
        rows.append([name, expected.total(), *(differences(expected, each) for each in found)])
    suites.print_table(["suite", "cases", *(f"differ: {way}" for way in options.ways)], rows)
    sys.exit(any(any(row[2:]) for row in rows))
