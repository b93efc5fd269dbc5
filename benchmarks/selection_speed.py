"""What selection itself costs: recording, selecting on networkx, and the import graph of torch."""

import argparse
import shutil
import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path

from benchmarks import suites
from benchmarks.replay import Replay
from benchmarks.selecting import WORK, Copy, copy_of

PARTS = ["record", "select", "graph"]
REPEATS = 3
# A file of networkx, and a change to its text.
EDITS = {
    "a body": ("networkx/algorithms/dag.py", "def has_cycle(G):", "def has_cycle(G):\n    G = G"),
    "a default": (
        "networkx/generators/classic.py",
        "def wheel_graph(n, create_using=None",
        "def wheel_graph(n, create_using=0",
    ),
    "a new method of Graph": (
        "networkx/classes/graph.py",
        "    def order(",
        "    def new(self): pass\n    def order(",
    ),
}
GRAPH = """
import pathlib, time
from testrunner.impact.by_imports.graph import Graph
from testrunner.project.file_tree import Tree
from testrunner.project.source_index import SourceIndex
start = time.perf_counter()
facts = SourceIndex(pathlib.Path.cwd(), pathlib.Path(".testrunner/cache")).references(Tree(pathlib.Path.cwd()))
Graph(facts).reaching({"torch/nn/init.py": ()})
print(len(facts), time.perf_counter() - start)
"""


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.selection_speed", description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, metavar="PART", help=", ".join(PARTS))
    parser.add_argument(
        "--python", type=Path, help="another interpreter, with numpy, scipy and our dependencies"
    )
    parser.add_argument("--networkx", type=Path, metavar="REPOSITORY", help="its git history, for select")
    parser.add_argument("--whole", action="store_true", help="record all of networkx, and not the subset")
    options = parser.parse_args(argv)
    if "record" in options.parts:
        copy = copy_of("networkx", "record")
        recording(replace(copy, paths=("networkx",) if options.whole else copy.paths, python=options.python))
    if "select" in options.parts and options.networkx:
        selecting(Replay(options.networkx, "networkx", ("networkx",), options.python, Copy.addopts))
    elif "select" in options.parts:
        print("Selection is not timed without --networkx.\n")
    if "graph" in options.parts:
        graph()


def seconds(copy: Copy, *args: object) -> float:
    start = time.perf_counter()
    done = copy.runner(*copy.paths, *args)
    assert done.returncode == 0, done.stdout + done.stderr
    return time.perf_counter() - start


def recording(copy: Copy) -> None:
    """The first recording also outlines every file; later ones reuse the outlines of unchanged files."""
    if not (copy.root / ".testrunner").exists():
        seconds(copy)  # bytecode and timings
    rounds = []
    for _ in range(REPEATS):
        shutil.rmtree(copy.root / ".testrunner/history/traces", ignore_errors=True)
        rounds.append([seconds(copy), seconds(copy, "--record"), seconds(copy, "--record")])
    plain, first, later = map(statistics.median, zip(*rounds, strict=True))
    row = [" ".join(copy.paths), f"{plain:.1f} s", f"{first / plain:.2f}x", f"{later / plain:.2f}x"]
    suites.print_table(["suite", "plain", "first --record", "later --record"], [row])


def selecting(replay: Replay) -> None:
    """The time that --changed-since adds to a dry run of the whole suite, with no cache but the traces."""
    copy, head = replay.copy, replay.copy.git("rev-parse", "origin/HEAD")
    replay.record(head)
    key = ("--history-key", head)
    rows = []
    for name, (path, old, new) in EDITS.items():
        text = (copy.root / path).read_text()
        assert old in text
        (copy.root / path).write_text(text.replace(old, new))
        added = []
        for _ in range(REPEATS + 2):
            for cache in copy.root.glob(".testrunner/cache/imports-*"):
                cache.unlink()
            plain = seconds(copy, *key, "--dry-run")
            added.append(seconds(copy, *key, "--dry-run", "--changed-since", "HEAD") - plain)
        rows.append([name, len(copy.select("HEAD", *key)), f"{statistics.median(added):.2f} s"])
        (copy.root / path).write_text(text)
    suites.print_table(["change to networkx", "jobs selected", "selection takes"], rows)


def graph() -> None:
    copy = Copy(WORK / "graph-torch")
    if not copy.root.exists():
        package = next(suites.python().parent.parent.glob("lib/*/site-packages/torch"))
        for path in package.rglob("*.py"):
            target = copy.root / path.relative_to(package.parent)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, target)
        copy.git("init", "-q")
        copy.git("add", "-A")
    rounds = []
    for _ in range(REPEATS):
        shutil.rmtree(copy.root / ".testrunner", ignore_errors=True)
        cold, warm = (copy.execute([suites.python(), "-P", "-c", GRAPH]).stdout.split() for _ in range(2))
        rounds.append([float(cold[1]), float(warm[1])])
    medians = (f"{statistics.median(column):.2f} s" for column in zip(*rounds, strict=True))
    suites.print_table(["import graph of torch: files", "cold", "warm"], [[cold[0], *medians]])


if __name__ == "__main__":
    main(sys.argv[1:])
