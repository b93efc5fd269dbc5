"""The `stats` command: questions to the history."""

import argparse
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from testrunner import files
from testrunner.app.steps import quarantine, run_history
from testrunner.app.workspace import Workspace
from testrunner.cli.options import Parser, at_least
from testrunner.errors import ExitCode, UsageError, missing_extra
from testrunner.history import runs
from testrunner.history.store import Store
from testrunner.reporting import tables
from testrunner.reporting.terminal import lines, listing
from testrunner.reporting.text import inline, plural

if TYPE_CHECKING:
    from testrunner.history.statistics.frames import History

RUNS = 1000
TOP = 20
QUESTIONS = {
    "slowest": "the jobs, or the cases, that take longest",
    "flaky": "the cases that both passed and failed on one commit",
    "trend": "the jobs that became slower, and in which commits",
}


def stats_parser() -> Parser:
    top = Parser(prog="testrunner stats", description="Read or feed the history.")
    commands = top.add_subparsers(dest="question", metavar="slowest|flaky|trend|import", required=True)
    for name, purpose in QUESTIONS.items():
        command = commands.add_parser(name, help=purpose, description=f"Show {purpose}.")
        add = command.add_argument
        if name == "slowest":
            add("--cases", action="store_true", help="list cases instead of jobs")
        if name == "flaky":
            add("--write-quarantine", type=Path, metavar="FILE", help="add them all to this quarantine file")
        add(
            "--top", type=at_least(1), metavar="N", help=f"rows to show (default: {TOP} in a table, else all)"
        )
        add(
            "--runs",
            type=at_least(1),
            default=RUNS,
            metavar="N",
            help=f"newest runs to read (default: {RUNS})",
        )
        add("--branch", metavar="NAME", help="among them, use only the runs of this branch")
        add("--history-key", metavar="NAME", help="the configuration (default: this machine's)")
        add = command.add_mutually_exclusive_group().add_argument
        add("--store", metavar="URL", help="read this shared history (default: the store setting)")
        add("--local", action="store_true", help="read the local history even where a store is set")
        add = command.add_mutually_exclusive_group().add_argument
        add("--json", action="store_true", help="print JSON")
        add("--csv", action="store_true", help="print CSV")
        command.add_argument("--html", type=Path, metavar="FILE", help="also write a page with charts")
    commands.add_parser("import", help="add timing files and reports of other tools to the history")
    return top


def main(arguments: list[str]) -> int:
    if arguments[:1] == ["import"]:
        from testrunner.cli import stats_import

        return stats_import.main(arguments[1:])
    options = stats_parser().parse_args(arguments)
    workspace = Workspace.open(store=options.store, history_key=options.history_key)
    store = choose_store(workspace, options.local)
    history = load(store, workspace.history_key, options.runs, options.branch)

    from testrunner.app.steps import stats_tables

    for_programs = options.json or options.csv
    question = options.question
    if question == "slowest":
        question = "cases" if options.cases else "jobs"
    place = "the local history" if options.local or not workspace.config.store else store.url
    source = f"{plural(len(history.runs), 'run')} of {workspace.history_key} in {place}"
    answer = stats_tables.answer(history, question, source, charts=bool(options.html))
    if history.runs.empty:
        answer = replace(answer, remark=_how_to_get_history(store, workspace.history_key, options))
    if question == "flaky" and options.write_quarantine:
        added = extend_quarantine(options.write_quarantine, [row["case"] for row in answer.rows])
        print(f"Added {plural(added, 'case')} to {options.write_quarantine}", file=sys.stderr)
    if options.html:
        files.write_atomically(options.html, tables.as_page(tables.first(answer, options.top)))
        print(f"Wrote {options.html}", file=sys.stderr)

    answer = tables.first(answer, options.top or (None if for_programs else TOP))
    if options.json:
        listing.print_json(tables.as_json(answer))
    elif options.csv:
        sys.stdout.buffer.write(tables.as_csv(answer))
    else:
        lines.write(tables.as_lines(answer, lines.Style.for_stdout()))
    if for_programs and not answer.rows:
        print(inline(answer.remark), file=sys.stderr)
    return ExitCode.PASSED


def choose_store(workspace: Workspace, local: bool) -> Store:
    return (None if local else run_history.shared_store(workspace)) or run_history.local_store(workspace)


def load(store: Store, history_key: str, limit: int | None, branch: str | None) -> "History":
    if find_spec("pandas") is None:
        raise missing_extra("Reading statistics", "stats", "pandas")
    from testrunner.history.statistics import frames

    stored = runs.read_runs(store, history_key, limit, run_history.warn)
    return frames.tabulate(run for run in stored if branch in (None, run.branch))


def _how_to_get_history(store: Store, history_key: str, options: argparse.Namespace) -> str:
    keys = runs.history_keys(store)
    if history_key in keys and options.branch:
        return f"None of the newest runs is of the branch {options.branch}. Check --branch, or raise --runs."
    if others := [key for key in keys if key != history_key]:
        return f"The runs here have other keys. Give --history-key with one of: {', '.join(others)}."
    return (
        "The history is empty. Every run of the tests adds to the local one (--local), and runs of a clean "
        "checkout of the history branch add to a store. `testrunner stats import FILE` adds existing timings."
    )


def extend_quarantine(path: Path, cases: list[str]) -> int:
    """Append the cases that the file lacks, and keep all that it holds. Returns how many were new."""
    text = files.read_text(path, "the quarantine file") if files.is_stored(path) else ""
    if quarantine.is_json(text):
        raise UsageError(f"{path} is JSON, and --write-quarantine adds lines. Give a text file.")
    entries = set(map(quarantine.line_for, cases))
    new = sorted(entries - {line.strip() for line in text.splitlines()})
    if new or not text:
        added = ["# Flaky cases, found by `testrunner stats flaky`", *new, ""]
        separator = "\n" if text and not text.endswith("\n") else ""
        ending = "\r\n" if "\r\n" in text else "\n"
        files.write_atomically(path, (text + separator + ending.join(added)).encode())
    return len(new)
