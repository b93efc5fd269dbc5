"""Run random projects: each module's cases and outcomes must be those of `python -m pytest MODULE`."""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from benchmarks import suites
from benchmarks.random_projects import Project, Run, generate, marker_of

Outcomes = dict[str, str]  # by case id; a fault of the module itself has the module's path as its id

PYTEST_STATUSES = range(6)
NO_SESSION = "pytest cannot start"
INTERNAL_ERROR = "pytest itself fails"
# The plugin imports nothing, so that plain pytest stays as plain as it can be.
RECORDER = """\
def note(*fields):
    with open('../scratch/outcomes', 'a') as file:
        print(*fields, sep='\\t', file=file)

def pytest_collection():
    note('', 'started')

def pytest_collectreport(report):
    if report.failed:
        note('', 'errored')

def pytest_runtest_logreport(report):
    if report.failed:
        note(report.nodeid, 'failed' if report.when == 'call' else 'errored')
    elif report.skipped:
        note(report.nodeid, 'skipped ' + report.longrepr[2].removeprefix('Skipped: '))
    elif report.when == 'call':
        note(report.nodeid, 'passed')
"""


@dataclass
class Comparison:
    """What became of one project."""

    seed: int
    ingredients: tuple[str, ...]
    counts: Counter = field(default_factory=Counter)
    differences: list[str] = field(default_factory=list)


def execute(folder: Path, project: Project, run: Run, arguments: list[str]) -> tuple[int, str, str]:
    """Run Python on the files as they were generated. Returns its status, its output and the command."""
    for name, text in {**run.files, "site-packages/recorder.py": RECORDER}.items():
        path = folder / name
        if (
            not path.exists() or path.read_text() != text
        ):  # Other files keep their times, and caches stay warm.
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
    shutil.rmtree(folder / "scratch", ignore_errors=True)
    (folder / "scratch").mkdir()
    variables = {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTHONPATH": os.pathsep.join(str(folder / entry) for entry in project.search_path),
        **run.variables,
    }
    inherited = {name: os.environ[name] for name in ("PATH", "HOME", "LANG", "TMPDIR") if name in os.environ}
    command = [sys.executable, *arguments]
    shown = shlex.join([*(f"{name}={value}" for name, value in variables.items()), *command])
    done = subprocess.run(
        command,
        cwd=folder / "project",
        env=inherited | variables,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )
    return done.returncode, done.stdout + done.stderr, shown


def exit_hooks(folder: Path, module: str) -> Outcomes:
    """Which exit hooks wrote for the module."""
    path = folder / f"scratch/exit-{marker_of(module)}"
    return {f"exit hooks of {module}": " ".join(sorted(path.read_text().split()))} if path.exists() else {}


def ask_pytest(folder: Path, project: Project, run: Run, module: str) -> Outcomes:
    status, _, _ = execute(
        folder, project, run, ["-m", "pytest", "-p", "recorder", *project.arguments, module]
    )
    path = folder / "scratch/outcomes"
    if not path.exists():
        return {module: NO_SESSION}
    if status == 3:
        return {module: INTERNAL_ERROR}
    lines = [line.split("\t") for line in path.read_text().splitlines()]
    outcomes = {case or module: outcome for case, outcome in lines if outcome != "started"}
    if status not in PYTEST_STATUSES:
        outcomes.setdefault(module, "crashed")
    elif status and not outcomes:  # A hook raised during collection.
        outcomes[module] = "errored"
    return outcomes | exit_hooks(folder, module)


def read_record(folder: Path, modules: tuple[str, ...]) -> dict[str, Outcomes]:
    """The runner's outcomes for each module that it ran."""
    found: dict[str, Outcomes] = {}
    for result in json.loads((folder / "scratch/report/run.json").read_text())["results"]:
        name = result["job"]["module"]
        # A folder whose conftest fails is one job, which stands for all the modules in it.
        for module in [module for module in modules if module.startswith(f"{name}/")] or [name]:
            outcomes = found.setdefault(module, exit_hooks(folder, module))
            for case in result["cases"]:
                case_id = module if case["id"] == name else case["id"]
                reason = f" {case.get('reason', '')}" if case["outcome"] == "skipped" else ""
                outcomes[case_id + " (again)" * (case_id in outcomes)] = case["outcome"] + reason
    return found


def describe(module: str, expected: Outcomes, found: Outcomes) -> list[str]:
    if expected == {module: INTERNAL_ERROR} and found.get(module) == "errored":
        return []  # pytest gives no outcomes to compare with
    # Where pytest stops before its session, all that matters is that the runner does not run the module.
    if (
        expected == {module: NO_SESSION}
        and found.keys() == {module}
        and found[module] in ("errored", "crashed")
    ):
        return []
    return [
        f"  {case}\n    pytest:     {expected.get(case, 'absent')}\n    testrunner: {found.get(case, 'absent')}"
        for case in sorted(expected.keys() | found.keys(), key=lambda case: (case != module, case))
        if expected.get(case) != found.get(case)
    ]


def compare(folder: Path, seed: int, runner: list[str]) -> Comparison:
    """Make the project's runs, and stop at the first that differs so that its files stay as they were."""
    project = generate(seed)
    comparison = Comparison(seed, project.ingredients)
    answers: dict[str, Outcomes] = {}
    for number, run in enumerate(project.runs):
        edited = run.files != project.runs[0].files or run.variables != project.runs[0].variables
        if edited:
            answers.clear()
        flags = ["--continue-through-error", "--report-dir", "../scratch/report", *run.flags]
        passed_on = ["--", *project.arguments] if project.arguments else []
        status, output, command = execute(folder, project, run, [*runner, *run.modules, *flags, *passed_on])
        selected = run.modules or project.modules
        recorded = (folder / "scratch/report/run.json").exists()
        found = read_record(folder, selected) if recorded else {}
        refused = not found and status != 0
        whole = ["-m", "pytest", "--collect-only", *project.arguments, *run.modules]
        if refused and status == 2 and execute(folder, project, run, whole)[0] in (3, 4):
            continue  # pytest cannot start with this selection either, and the runner has said so
        lines = []
        for module in sorted(found if "--shard" in run.flags and not refused else {*found, *selected}):
            if module not in answers:
                answers[module] = ask_pytest(folder, project, run, module)
            outcomes = {module: "errored"} if refused else found.get(module, {})
            lines += describe(module, answers[module], outcomes)[:4]
            comparison.counts.update(modules=1, cases=len(answers[module]))
            comparison.counts["module faults"] += module in answers[module]
        comparison.counts.update(runs=1)
        if lines:
            cache = "cold" if number == 0 else "warm, after an edit" if edited else "warm"
            comparison.differences = [
                f"seed {seed} ({', '.join(project.ingredients)}), run {number + 1} ({cache}), exit {status}",
                f"  cd {folder / 'project'} && {command}",
                *[f"  the runner ran nothing: {output[-600:]}"] * refused,
                *lines,
            ]
            break
    return comparison


def check(seed: int, runner: list[str], keep: Path | None) -> Comparison:
    with tempfile.TemporaryDirectory(prefix=f"seed-{seed}-", dir=keep) as temporary:
        folder = Path(temporary).resolve()
        comparison = compare(folder, seed, runner)
        if comparison.differences and keep:
            kept = keep.resolve() / f"seed-{seed}"
            shutil.rmtree(kept, ignore_errors=True)
            # Bytecode names the old folder, and pytest would show that in its tracebacks.
            shutil.copytree(folder, kept, ignore=shutil.ignore_patterns("__pycache__"))
            comparison.differences = [line.replace(str(folder), str(kept)) for line in comparison.differences]
    return comparison


def print_summary(comparisons: list[Comparison]) -> None:
    names = sorted({name for comparison in comparisons for name in comparison.ingredients})
    groups = {name: [each for each in comparisons if name in each.ingredients] for name in names}
    columns = ["runs", "modules", "module faults", "cases"]
    rows = [
        [
            name,
            len(group),
            *(sum(each.counts[column] for each in group) for column in columns),
            sum(bool(each.differences) for each in group),
        ]
        for name, group in {**groups, "all": comparisons}.items()
    ]
    suites.print_table(["ingredient", "projects", *columns, "projects that differ"], rows)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--projects", type=int, default=500)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--runner", type=Path, default=suites.REPOSITORY / "run_tests.py")
    parser.add_argument(
        "--isolation", choices=["fork", "spawn"], help="spawn shows what is not due to forking"
    )
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the projects that differ here")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args(argv)
    runner = [
        str(options.runner.resolve()),
        *(["--isolation", options.isolation] if options.isolation else []),
    ]
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)
    seeds = range(options.first_seed, options.first_seed + options.projects)
    comparisons = []
    with ThreadPoolExecutor(options.workers) as pool:
        for comparison in pool.map(partial(check, runner=runner, keep=options.keep), seeds):
            comparisons.append(comparison)
            if comparison.differences:
                print(*comparison.differences, "", sep="\n", flush=True)
    print_summary(comparisons)
    differing = [str(comparison.seed) for comparison in comparisons if comparison.differences]
    sys.exit(f"These seeds differ: {' '.join(differing)}" if differing else 0)
