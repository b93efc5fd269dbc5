"""The share of suite time that selection keeps, over the real commits of any git repository."""

import argparse
import ast
import fnmatch
import json
import re
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from msgspec.structs import replace

from benchmarks import suites
from benchmarks.selecting import WORK, Copy, Steps, traces_in
from testrunner.impact import changed_files
from testrunner.impact.decisions import Decider
from testrunner.impact.lint_settings import essence
from testrunner.impact.outlines.outline import outline
from testrunner.impact.question import Question
from testrunner.impact.reasons import Ground
from testrunner.impact.traces.stored_form import Knowledge, Outline, Recording, Role, Traces
from testrunner.model import Job
from testrunner.project import implicit_submodules
from testrunner.project.file_tree import Tree, state_of
from testrunner.project.import_resolver import ImportResolver
from testrunner.project.source_index import SourceIndex

MODULES_IN_A_STEP = 10
METHOD = """\
A code commit is a first-parent commit that changes more than comments and docstrings in a Python file
under {folders}. The suite was recorded {recordings} time(s): at the newest of every {every} such commits.
Approximation: for each commit, that recording is carried to the commit's parent by function name. A function
that the recording never saw counts as run by the jobs that ran code that names it; such a method or test, by all
that ran anything in its file. A module that it never saw has no trace and the median time.
Tests are not run at each commit."""


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.replay", description=__doc__)
    parser.add_argument("repository", type=Path)
    parser.add_argument("--name", help="for the copy and the saved steps (default: the folder's)")
    parser.add_argument("--tests", nargs="+", default=[], metavar="PATH", help="default: the whole suite")
    parser.add_argument("--python", type=Path, help="an interpreter with the project's dependencies")
    parser.add_argument("--head", default="HEAD", help="the newest commit")
    parser.add_argument("--commits", type=int, default=100, help="how many code commits")
    parser.add_argument("--record-every", type=int, default=25, metavar="N", help="1 approximates least")
    parser.add_argument("-v", "--verbose", action="store_true", help="show each commit")
    options = parser.parse_args(argv)
    name = options.name or options.repository.resolve().name
    replay = Replay(options.repository, name, tuple(options.tests), options.python)
    copy = replay.copy
    head = copy.git("rev-parse", "origin/HEAD" if options.head == "HEAD" else options.head)
    folders = sorted({path.partition("/")[0] for path in replay.record(head).recordings[0].loaded})
    commits = replay.steps.get(
        f"{options.commits} commits to {head}", lambda: replay.code_commits(head, folders, options.commits)
    )
    rows = []
    for start in range(0, len(commits), options.record_every):
        traces = replay.record(commits[start] if start else head)
        for commit in commits[start : start + options.record_every]:
            rows.append(shares := replay.measure(commit, traces))
            if options.verbose:
                print(f"{sum(shares.values()):4.0%} {copy.git('log', '-1', '--format=%h %s', commit)[:70]}")
                print(f"       {replay.costliest[:300]}", flush=True)
    recordings = len(range(0, len(commits), options.record_every))
    print(
        METHOD.format(folders=", ".join(folders), recordings=recordings, every=options.record_every),
        end="\n\n",
    )
    report(name, rows)


def report(name: str, rows: list[dict[Ground, float]]) -> None:
    def mean(grounds) -> str:
        return f"{statistics.mean(sum(row.get(ground, 0) for ground in grounds) for row in rows):.1%}"

    totals = [sum(row.values()) for row in rows]
    suites.print_table(
        [
            "repository",
            "commits",
            "suite time selected, mean",
            "median",
            "its own file changed or it ran changed code",
        ],
        [[name, len(rows), mean(Ground), f"{statistics.median(totals):.1%}", mean([Ground.OWN, Ground.RAN])]],
    )
    suites.print_table(
        ["ground", "mean share"], [[g, mean([g])] for g in Ground if any(g in row for row in rows)]
    )


class Replay:
    def __init__(self, repository: Path, name: str, tests: tuple[str, ...], python: Path | None) -> None:
        self.copy, self.steps = Copy(WORK / f"replay-{name}", tests, python), Steps(f"replay-{name}")
        if not self.copy.root.exists():
            subprocess.run(["git", "clone", "-q", "--shared", repository, self.copy.root], check=True)
            (self.copy.root / ".git/info/exclude").write_text("__pycache__/\n.*_cache/\n")
        self.costliest = ""  # the reason behind most of the last commit's selection
        self._outlines: dict[str, tuple] = {}
        self._seconds: dict[str, float] = {}  # of each module in the last recording

    def _switch(self, commit: str) -> Tree:
        self.copy.git("checkout", "-q", "-f", "--detach", commit)
        self.copy.git("clean", "-q", "-f", "-d")
        return Tree(self.copy.root)

    def _sources(self) -> SourceIndex:
        return SourceIndex(self.copy.root, self.copy.root / ".testrunner/cache")

    def code_commits(self, head: str, folders: list[str], count: int) -> list[str]:
        """Newest first."""
        tree, found = Tree(self.copy.root), []
        for commit in self.copy.git(
            "rev-list", "--first-parent", "--min-parents=1", head, "--", *folders
        ).split():
            listing = self.copy.git(
                "diff", "--name-only", "--no-renames", f"{commit}^", commit, "--", *folders
            )
            paths = [path for path in listing.splitlines() if path.endswith(".py")]
            before, after = (changed_files.contents_at(tree, each, paths) for each in (f"{commit}^", commit))
            if any(_code(before.get(path, b"")) != _code(after.get(path, b"")) for path in paths):
                found.append(commit)
            if len(found) == count:
                break
        return found

    def record(self, commit: str) -> Traces:
        """Each commit's traces are kept under a history key of their own."""
        self._switch(commit)
        key = ("--history-key", commit)
        listed = self.steps.get(
            f"list {commit}", lambda: self.copy.runner(*self.copy.paths, "--dry-run", "--json").stdout
        )
        modules = sorted(job["module"] for job in json.loads(listed)["jobs"])
        self._seconds = {}
        for start in range(0, len(modules), MODULES_IN_A_STEP):
            some = modules[start : start + MODULES_IN_A_STEP]
            results = self.steps.get(
                f"record {commit} {start}",
                lambda some=some: self.copy.run(*some, *key, "--record", "--continue-through-error", "-j", 1),
            )
            self._seconds |= {module: seconds for module, (_, seconds) in results.items()}
        if not any(self._seconds.values()):
            sys.exit(f"No test could be collected at {commit}. Give a --python that has its dependencies.")
        return traces_in(self.copy, commit)

    def measure(self, commit: str, traces: Traces) -> dict[Ground, float]:
        """The share of suite time that is selected on each ground."""
        parent = self._switch(f"{commit}^")
        carried = tuple(self._carry(recording, traces, parent) for recording in traces.recordings)
        outlines = {r.outline_key(path): self._outlines[r.files[path]] for r in carried for path in r.loaded}
        tree, base = self._switch(commit), self.copy.git("rev-parse", f"{commit}^")
        seconds = dict(self._seconds)
        typical, homes = statistics.median(seconds.values()), {module.partition("/")[0] for module in seconds}
        new = (
            path
            for path in fnmatch.filter(tree.sources, "*/test_*.py")
            if path not in traces.recordings[0].files
        )
        seconds |= {path: typical for path in new if path.partition("/")[0] in homes}
        seconds = {module: value for module, value in seconds.items() if module in tree.sources}
        jobs = list(map(Job, seconds))
        question = Question(tree, jobs, self._sources(), changed_files.since(tree, base), base)
        decider = Decider(question, Knowledge(Traces(recordings=carried, outlines=outlines)))
        everything = decider.why_everything()
        grounds, reasons = defaultdict(float), defaultdict(float)
        for module, verdict in decider.decisions().items():
            # Where everything runs, the jobs that ran the changed code are still counted as such.
            direct = verdict.reason.startswith((Ground.OWN, Ground.RAN))
            reason = Ground.EVERYTHING.because(everything) if everything and not direct else verdict.reason
            if everything or verdict.runs:
                share = seconds[module] / sum(seconds.values())
                grounds[next(ground for ground in Ground if reason.startswith(ground))] += share
                reasons[reason] += share
        self.costliest = max(reasons, key=reasons.get, default="")
        return grounds

    def _carry(self, recording: Recording, traces: Traces, tree: Tree) -> Recording:
        files = tree.tracked
        loaded = {path: jobs for path, jobs in recording.loaded.items() if path in files}
        runners: dict[tuple[str, int], int] = {}  # of each part of each file
        unseen = defaultdict(list)
        for path in loaded:
            if files[path] not in self._outlines:
                self._outlines[files[path]] = outline(tree.read(path)) or ()
            then = traces.outlines[recording.outline_key(path)]
            by_name, anything = {part.name: 0 for part in then if part.role is Role.BODY}, 0
            masks = {index: int(jobs, 16) for index, jobs in recording.ran.get(path, {}).items()}
            for index, jobs in masks.items():
                by_name[then[index].name] |= jobs
                anything |= jobs
            for index, part in enumerate(self._outlines[files[path]]):
                if part.role is not Role.BODY:
                    runners[path, index] = int(loaded[path], 16)
                elif files[path] == recording.files[path]:
                    runners[path, index] = masks.get(index, 0)
                else:
                    runners[path, index] = by_name.get(part.name, anything)
                    if part.name not in by_name and "." not in part.name and "test" not in path:
                        unseen[part.name].append((path, index))
        callers, tops = dict.fromkeys(unseen, 0), ImportResolver(tree.sources).tops
        for (path, index), jobs in runners.items():
            part = self._outlines[files[path]][index]
            for name in callers.keys() & _names(part.uses, tops) if callers else ():
                callers[name] |= jobs
        runners |= {place: callers[name] for name, places in unseen.items() for place in places}
        ran = defaultdict(dict)
        for (path, index), jobs in runners.items():
            if jobs and self._outlines[files[path]][index].role is Role.BODY:
                ran[path][index] = f"{jobs:x}"
        nested = {
            path: _carry_layers(
                traces.outlines[recording.outline_key(path)],
                self._outlines[files[path]],
                recording.nested.get(path, {}),
                bodies,
            )
            for path, bodies in ran.items()
        }
        lent = implicit_submodules.imported_by(map(Job, self._seconds.keys() & files.keys()), self._sources())
        borrowed = {name: jobs for name, jobs in recording.borrowed.items() if name in lent}
        essences = {path: essence(tree, path) for path in recording.essences}
        later = recording.files.keys() - files.keys()  # nothing can have led a job to these yet
        touched = {
            access: (state_of(tree, access, ()), jobs)
            for access, (_, jobs) in recording.touched.items()
            if access.partition(":")[2] not in later
        }
        return replace(
            recording,
            files=dict(files),
            loaded=loaded,
            ran=dict(ran),
            nested=nested,
            touched=touched,
            essences=essences,
            borrowed=borrowed,
        )


def _names(uses: str, tops: set[str]) -> list[str]:
    """Those that may be the project's, whose packages are `tops`."""
    return [name for top, name in re.findall(r"(?:(\w+):)?(\w+)", uses) if not top or top in tops]


def _carry_layers(then: Outline, now: Outline, nested: dict[int, str], ran: dict[int, str]) -> dict[int, str]:
    """Nested functions go by their position. Where their number differs, they count as what holds them."""
    earlier, carried = {part.name: part.layers for part in then if part.layers}, {}
    for index, jobs in ran.items():
        layers, old = now[index].layers, earlier.get(now[index].name, ())
        for position, (line, _) in enumerate(layers[1:], 1):
            carried[line] = nested.get(old[position][0], "0") if len(old) == len(layers) else jobs
    return carried


def _code(source: bytes) -> str:
    """Its syntax tree without docstrings."""
    try:
        module = ast.parse(source)
    except SyntaxError:
        return repr(source)
    for node in ast.walk(module):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
            node.value.value = ""
    return ast.dump(module)


if __name__ == "__main__":
    main(sys.argv[1:])
