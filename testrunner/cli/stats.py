"""The arguments of `stats`, and the forms in which it prints its answer."""

import sys
from pathlib import Path

from testrunner import files
from testrunner.app import stats
from testrunner.app.steps import quarantine
from testrunner.app.workspace import Workspace
from testrunner.cli.options import Parser, at_least
from testrunner.errors import ExitCode
from testrunner.reporting import tables
from testrunner.reporting.tables import Topic
from testrunner.reporting.terminal import lines, listing
from testrunner.reporting.text import inline, plural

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
            default=stats.RUNS,
            metavar="N",
            help=f"newest runs to read (default: {stats.RUNS})",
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
    topic: Topic = (
        ("cases" if options.cases else "jobs") if options.question == "slowest" else options.question
    )
    workspace = Workspace.open(store=options.store, history_key=options.history_key)
    answer = stats.ask(
        workspace, topic, stats.Window(options.local, options.runs, options.branch), charts=bool(options.html)
    )
    if topic == "flaky" and options.write_quarantine:
        added = quarantine.extend(options.write_quarantine, [row["case"] for row in answer.rows])
        print(f"Added {plural(added, 'case')} to {options.write_quarantine}", file=sys.stderr)
    for_programs = options.json or options.csv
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
