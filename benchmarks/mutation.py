"""Seeded changes to real suites: does selection ever skip a module that the change makes fail?"""

import argparse
import re
import shutil
import statistics
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager

import msgspec

from benchmarks import mutants, suites
from benchmarks.mutants import Mutant
from benchmarks.selecting import WORK, Copy, Steps, copy_of, cpu_seconds, traces_in
from testrunner.impact.outlines.parts import Outline, Role
from testrunner.impact.reasons import likelihood
from testrunner.project.file_tree import digest

COUNTS = {"click": 120, "networkx": 72, "gpytorch": 32}
TRIED = 4  # selected modules that are run to see a real failure
RUN = ("-j", 1, "--timeout", 60)
METHOD = f"""\
Every module that a change would skip is run with that change in place, together with up to {{group}} - 1
other changes that also skip it; if it fails, the group is halved until single changes are judged.
A change "really fails" if one of its {TRIED} likeliest selected modules fails, so that count is a lower bound.
Modules that fail alone without any change are left out. testmon misses a module that fails for us and not for it."""


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mutation", description=__doc__)
    parser.add_argument("suites", nargs="*", default=list(COUNTS), metavar="SUITE")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--group", type=int, default=100, help="changes checked together; 1 is exact and slow"
    )
    parser.add_argument("--testmon", type=int, default=8, metavar="N", help="failing changes to compare on")
    options = parser.parse_args(argv)
    rows, peers = [], []
    for name in options.suites:
        trial = Trial(name, options.seed)
        rows.append(trial.judge(options.group))
        if options.testmon and not suites.SUITES[name].torch:
            peers.append(trial.against_testmon(options.testmon))
    print(METHOD.format(group=options.group), end="\n\n")
    suites.print_table(
        ["suite", "changes", "really fail", "skipped modules checked", "missed", "time selected", "kinds"],
        rows,
    )
    suites.print_table(
        ["suite", "changes", "failing modules", "testmon misses", "CPU s: ours", "testmon"], peers
    )


class Trial:
    def __init__(self, name: str, seed: int) -> None:
        self.name, self.copy, self.steps = name, copy_of(name, "mutation"), Steps(f"mutation-{name}")
        base = self.steps.get(
            "base", lambda: self.copy.run(*self.copy.paths, *RUN, "--record", "--continue-through-error")
        )
        self.seconds = {module: seconds for module, (failed, seconds) in base.items() if not failed}
        traces = traces_in(self.copy)
        recording, reached = traces.recordings[0], {}
        for path, ran in recording.ran.items():
            if not re.search(r"(^|/)tests?/|conftest", path):
                reached[path] = {
                    part.full_name
                    for part in msgspec.json.decode(traces.outlines[recording.files[path]], type=Outline)
                    if part.role is Role.BODY and part.line in ran
                }
        read = [access.removeprefix("read:") for access in recording.touched if access.startswith("read:")]
        data = [path for path in read if path in recording.files and "/" in path and not path.endswith(".py")]
        self.mutants = mutants.choose(self.copy.root, reached, data, COUNTS[name], seed)

    @contextmanager
    def changed(self, some: list[Mutant]):
        # Bytecode is trusted by size and whole seconds, so it could outlive a quick change.
        def forget_bytecode() -> None:
            for path in {self.copy.root / mutant.path for mutant in some}:
                for cached in path.parent.glob(f"__pycache__/{path.stem}.*"):
                    cached.unlink()

        mutants.apply(self.copy.root, some)
        forget_bytecode()
        try:
            yield
        finally:
            self.copy.git("checkout", "-q", "--", ".")
            forget_bytecode()

    def selected(self, mutant: Mutant) -> dict[str, str]:
        def select() -> dict[str, str]:
            with self.changed([mutant]):
                listed = self.copy.select("main")
            if any("installed packages differ" in why for why in listed.values()):
                sys.exit(
                    f"Packages have changed since the recording. Delete {self.copy.root}* and start again."
                )
            # A folder whose conftest fails stands for its modules.
            return {
                m: why
                for m in self.seconds
                for job, why in listed.items()
                if f"{m}/".startswith(f"{job}/") or job == "."
            }

        reasons = self.steps.get(f"select {mutant.name} {mutant.text}", select)
        return {module: why for module, why in reasons.items() if module in self.seconds}

    def fails(self, some: list[Mutant], modules: list[str]) -> bool:
        def run() -> bool:
            with self.changed(some):
                return self.copy.runner(*modules, *RUN).returncode != 0

        return self.steps.get(f"run {modules} {digest(repr(some).encode())}", run)

    def really_fails(self, mutant: Mutant) -> bool:
        reasons = self.selected(mutant)
        likeliest = sorted(
            reasons, key=lambda module: (-int(likelihood(reasons[module])), self.seconds[module])
        )
        return bool(reasons) and self.fails([mutant], likeliest[:TRIED])

    def culprits(self, some: list[Mutant], module: str) -> list[Mutant]:
        if not some or not self.fails(some, [module]):
            return []
        half = len(some) // 2
        return some if not half else self.culprits(some[:half], module) + self.culprits(some[half:], module)

    def judge(self, group: int) -> list:
        # A module may pass only after another's imports. One that a change skips is run alone below.
        for module in list(self.seconds):
            if all(module in self.selected(mutant) for mutant in self.mutants[:TRIED]) and self.fails(
                [], [module]
            ):
                del self.seconds[module]
        failing = sum(map(self.really_fails, self.mutants))
        checked = missed = 0
        for module in self.seconds:
            skipping = [mutant for mutant in self.mutants if module not in self.selected(mutant)]
            checked += len(skipping)
            for start in range(0, len(skipping), group):
                for mutant in self.culprits(skipping[start : start + group], module):
                    missed += 1
                    print(f"MISSED {module}: {mutant.name} -> {mutant.text!r}", flush=True)
        shares = [sum(self.seconds[module] for module in self.selected(mutant)) for mutant in self.mutants]
        share = statistics.mean(shares) / sum(self.seconds.values())
        kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(m.kind for m in self.mutants).items())
        return [self.name, len(self.mutants), failing, checked, missed, f"{share:.0%}", kinds]

    def against_testmon(self, count: int) -> list:
        """On the first changes that really fail, of as many kinds as there are."""
        copy, database = self.copy, self.copy.root / ".testmondata"
        saved = WORK / f"testmondata-{self.name}"
        failing = list(filter(self.really_fails, self.mutants))
        sample = sorted(failing, key=lambda m: [each for each in failing if each.kind == m.kind].index(m))[
            :count
        ]
        if not saved.exists():
            _testmon(copy)
            shutil.copy(database, saved)

        def compare(mutant: Mutant) -> list:
            for stale in copy.root.glob(".testmondata*"):
                stale.unlink()
            shutil.copy(saved, database)
            with self.changed([mutant]):
                start = cpu_seconds()
                ours = copy.run(*copy.paths, *RUN, "--changed-since", "main", "--continue-through-error")
                middle = cpu_seconds()
                peer = _testmon(copy)
            failed = {module for module, (bad, _) in ours.items() if bad and module in self.seconds}
            seen = set(re.findall(r"^(?:FAILED|ERROR) ([^\s:]+)", peer.stdout, re.MULTILINE))
            missed = failed - seen if peer.returncode in (0, 1, 5) else ()
            return [len(failed), len(missed), middle - start, cpu_seconds() - middle]

        rows = [self.steps.get(f"testmon {mutant.name}", lambda m=mutant: compare(m)) for mutant in sample]
        return [self.name, len(rows), *(round(sum(column)) for column in zip(*rows, strict=True))]


def _testmon(copy: Copy) -> subprocess.CompletedProcess:
    """testmon is installed apart, so that it is no plugin in the other benchmarks."""
    home = WORK / "testmon"
    if not home.exists():
        subprocess.run(
            [suites.python(), "-m", "pip", "-q", "install", "--no-deps", "--target", home, "pytest-testmon"],
            check=True,
        )
    flags = [
        "-p",
        "testmon.pytest_testmon",
        "--testmon-forceselect",
        "--continue-on-collection-errors",
        "--tb=no",
        "-q",
    ]
    return copy.execute([suites.python(), "-m", "pytest", *flags, *copy.paths], PYTHONPATH=str(home))


if __name__ == "__main__":
    main(sys.argv[1:])
