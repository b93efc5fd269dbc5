"""The share of suite time that selection keeps, over the real commits of any git repository."""

import argparse
import ast
import fnmatch
import json
import statistics
import subprocess
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from benchmarks import ablation, suites
from benchmarks.carrying import Carrier
from benchmarks.selecting import WORK, Copy, Steps, traces_in
from testrunner.impact import changed_files
from testrunner.impact.decisions import Decider
from testrunner.impact.file_kinds import Kind
from testrunner.impact.question import Question
from testrunner.impact.reasons import Ground
from testrunner.impact.traces.stored_form import Knowledge, Traces
from testrunner.model import Job
from testrunner.project import implicit_submodules
from testrunner.project.file_tree import Tree
from testrunner.project.source_index import SourceIndex

MODULES_IN_A_STEP = 100
FLOOR = (Ground.OWN, Ground.RAN)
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
    parser.add_argument("--addopts", default=Copy.addopts, help="such as `-p pytest_django.plugin`")
    parser.add_argument("--head", default="HEAD", help="the newest commit")
    parser.add_argument("--commits", type=int, default=100, help="how many code commits")
    parser.add_argument("--record-every", type=int, default=25, metavar="N", help="1 approximates least")
    parser.add_argument("--without-each-rule", action="store_true", help="what each narrowing rule saves")
    parser.add_argument("--revert", type=int, metavar="N", help="instead: take back the source of N commits")
    parser.add_argument("-v", "--verbose", action="store_true", help="show each commit")
    options = parser.parse_args(argv)
    name = options.name or options.repository.resolve().name
    replay = Replay(options.repository, name, tuple(options.tests), options.python, options.addopts)
    copy = replay.copy
    head = copy.git("rev-parse", "origin/HEAD" if options.head == "HEAD" else options.head)
    folders = sorted({path.partition("/")[0] for path in replay.record(head).recordings[0].loaded})
    commits = replay.steps.get(
        f"{options.commits} commits to {head}", lambda: replay.code_commits(head, folders, options.commits)
    )
    if options.revert:
        check_reverts(replay, commits, options.revert)
        return
    rows, builds, without = [], [], defaultdict(list)
    for start in range(0, len(commits), options.record_every):
        traces = replay.record(commits[start] if start else head)
        for commit in commits[start : start + options.record_every]:
            case = replay.ask(commit, traces)
            (builds if case.changes_the_build() else rows).append(shares := case.shares())
            for rule in ablation.RULES if options.without_each_rule and not case.changes_the_build() else ():
                with ablation.without(rule):
                    without[rule].append(case.shares())
            if options.verbose:
                title = copy.git("log", "-1", "--format=%h %s", commit)[:70]
                print(f"{shares.total():4.0%} for {share([shares], FLOOR):4.0%} {title}")
                beyond = Counter({why: part for why, part in shares.items() if not why.startswith(FLOOR)})
                for why, part in beyond.most_common(2):
                    print(f"    {part:4.0%} {why[:300]}", flush=True)
    recordings = len(range(0, len(commits), options.record_every))
    print(
        METHOD.format(folders=", ".join(folders), recordings=recordings, every=options.record_every),
        end="\n\n",
    )
    report(
        {name: rows, "with a build file": builds, **{f"without {rule}": without[rule] for rule in without}}
    )


def share(rows: list[Counter], grounds: tuple[str, ...] = ("",)) -> float:
    return statistics.mean(sum(part for why, part in row.items() if why.startswith(grounds)) for row in rows)


def report(groups: dict[str, list[Counter]]) -> None:
    suites.print_table(
        ["", "commits", "suite time selected, mean", "median", "changed or ran a changed function", "ratio"],
        [
            [
                *(
                    name,
                    len(rows),
                    f"{share(rows):.1%}",
                    f"{statistics.median(map(Counter.total, rows)):.1%}",
                ),
                *(f"{share(rows, FLOOR):.1%}", f"{share(rows) / (share(rows, FLOOR) or 1e-9):.2f}x"),
            ]
            for name, rows in groups.items()
            if rows
        ],
    )
    rows = next(iter(groups.values()))
    suites.print_table(["ground", "mean share"], [[each, f"{share(rows, (each,)):.1%}"] for each in Ground])


def check_reverts(replay: "Replay", commits: list[str], count: int) -> None:
    tried = ((commit, outcome) for commit in commits if (outcome := replay.revert(commit)))
    rows = [
        [commit[:10], len(failed), len(selected), " ".join(sorted(failed - selected))]
        for commit, (failed, selected) in islice(tried, count)
    ]
    suites.print_table(["commit", "modules that fail", "selected", "missed"], rows)


@dataclass
class Case:
    question: Question
    knowledge: Knowledge
    seconds: dict[str, float]  # of each module

    def changes_the_build(self) -> bool:
        return any(self.question.kind(p) in (Kind.CONFIGURATION, Kind.NATIVE) for p in self.question.changed)

    def shares(self) -> Counter[str]:
        """The share of suite time that is selected for each reason."""
        decider, shares = Decider(self.question, self.knowledge), Counter()
        everything = decider.why_everything()
        for module, decision in decider.decisions().items():
            # Where everything runs, the jobs that ran the changed code are still counted as such.
            is_direct = decision.reason.startswith(FLOOR)
            reason = (
                Ground.EVERYTHING.because(everything) if everything and not is_direct else decision.reason
            )
            if everything or decision.runs:
                shares[reason] += self.seconds[module] / sum(self.seconds.values())
        return shares


class Replay:
    def __init__(
        self, repository: Path, name: str, tests: tuple[str, ...], python: Path | None, addopts: str
    ) -> None:
        self.copy, self.steps = Copy(WORK / f"replay-{name}", tests, python, addopts), Steps(f"replay-{name}")
        if not self.copy.root.exists():
            subprocess.run(["git", "clone", "-q", "--shared", repository, self.copy.root], check=True)
            (self.copy.root / ".git/info/exclude").write_text("__pycache__/\n.*_cache/\n")
        self._carrier, self._index = Carrier(), None
        self._seconds: dict[str, float] = {}  # of each module in the last recording
        self._failed: set[str] = set()

    def _switch(self, commit: str) -> Tree:
        self.copy.git("checkout", "-q", "-f", "--detach", commit)
        self.copy.git("clean", "-q", "-f", "-d")
        return Tree(self.copy.root)

    def _sources(self) -> SourceIndex:
        if self._index is not None:
            self._index.save()
        self._index = SourceIndex(self.copy.root, self.copy.root / ".testrunner/cache")
        return self._index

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
        self._seconds, self._failed = {}, set()
        for start in range(0, len(modules), MODULES_IN_A_STEP):
            some = modules[start : start + MODULES_IN_A_STEP]
            results = self.steps.get(
                f"record {commit} {start}",
                lambda some=some: self.copy.run(*some, *key, "--record", "--continue-through-error"),
            )
            self._seconds |= {module: seconds for module, (_, seconds) in results.items()}
            self._failed |= {module for module, (has_failed, _) in results.items() if has_failed}
        if not any(self._seconds.values()):
            sys.exit(f"No test could be collected at {commit}. Give a --python that has its dependencies.")
        return traces_in(self.copy, commit)

    def ask(self, commit: str, traces: Traces) -> "Case":
        """Check the commit out, with traces as of its parent."""
        parent = self._switch(f"{commit}^")
        jobs = map(Job, self._seconds.keys() & parent.tracked.keys())
        carried = self._carrier.carry(traces, parent, implicit_submodules.imported_by(jobs, self._sources()))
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
        question = Question(
            tree,
            list(map(Job, seconds)),
            self._sources(),
            changed_files.since(tree, base),
            base,
            arguments=self.copy.addopts.split(),
        )
        return Case(question, Knowledge(carried), seconds)

    def revert(self, commit: str) -> tuple[set[str], set[str]] | None:
        """Record the commit and take back its source, but not its tests. Returns what fails, and what is selected."""
        self._switch(commit)
        listing = self.copy.git(
            "diff", "--name-only", "--no-renames", "--diff-filter=M", f"{commit}^", commit
        )
        source = [path for path in listing.splitlines() if path.endswith(".py") and "test" not in path]
        if not source or "test" not in listing:
            return None
        self.record(commit)
        self.copy.git("checkout", "-q", f"{commit}^", "--", *source)
        selected = self.copy.select(commit, "--history-key", commit)
        results = self.steps.get(f"revert {commit}", lambda: self.copy.run(*self.copy.paths, "--keep-going"))
        return {module for module, (has_failed, _) in results.items() if has_failed} - self._failed, set(
            selected
        )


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
