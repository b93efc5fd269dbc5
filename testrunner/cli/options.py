"""The flags that `run`, `plan` and `why` share."""

import argparse
import math
import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from typing_extensions import override

from testrunner import __version__
from testrunner.app.options import Options
from testrunner.cli import argparse_compat, pytest_options
from testrunner.errors import UsageError, suggestion
from testrunner.protocol import command_line
from testrunner.protocol.places import PATTERN as PLACES
from testrunner.protocol.places import ranges

BACKENDS = ["gloo", "nccl", "mpi", "test"]
DIST_MODES = ["load", "worksteal", "loadscope", "loadgroup", "loadfile", "each", "no"]  # xdist's


class Parser(argparse.ArgumentParser):
    """Reports mistakes as one message, without the page of usage."""

    def __init__(self, **settings: object) -> None:
        self.help_from: Parser | None = None
        defaults = {"allow_abbrev": False, "formatter_class": argparse.RawDescriptionHelpFormatter}
        super().__init__(**{**defaults, **settings})  # type: ignore[arg-type]

    @override
    def print_help(self, file: Any = None) -> None:
        argparse.ArgumentParser.print_help(self.help_from or self, file)

    @override
    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments: "):
            flag = message.split()[2].partition("=")[0]
            near = suggestion(flag, list(argparse_compat.flags(self)))
            # Only the flag is repeated: its value may be a secret.
            raise UsageError(f"unrecognized arguments: {flag}.{near}")
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def at_least(minimum: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"expected a whole number from {minimum}, got {text!r}")
        return int(text)

    return whole_number


def workers(text: str) -> int | str:
    if text not in ("auto", "logical") and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, auto or logical, got {text!r}")
    return int(text) if text.isdecimal() else text


def seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a positive number of seconds, got {text!r}")
    return float(text)


def duration(text: str) -> float:
    from testrunner.project import durations

    try:
        return durations.seconds(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def size(text: str) -> str:
    from testrunner.project import sizes

    try:
        sizes.in_bytes(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def seeds(text: str) -> tuple[int, int | None]:
    found = re.fullmatch(r"(\d{1,10})(?:-(\d{1,18}))?", text)
    if not found or int(found[1]) >= 2**32:
        raise argparse.ArgumentTypeError(
            f"expected seeds as a rerun command has them, such as 12-345, got {text!r}"
        )
    return int(found[1]), None if found[2] is None else int(found[2])


def places(text: str) -> str:
    if text and not (re.fullmatch(PLACES, text) and all(ranges(text))):
        raise argparse.ArgumentTypeError(f"expected numbers of cases, such as 1-4,7, got {text!r}")
    return text


def with_run_options(own: Parser) -> Parser:
    """A command that also takes the options of a run. Its --help lists only its own."""
    own.epilog = "It also takes the options of a run. `testrunner --help` lists them."
    parser = Parser(prog=own.prog, parents=[own], add_help=False)
    parser.help_from = own
    return _add_run_options(parser)


def _add_run_options(parser: Parser) -> Parser:
    selector = "a path, glob, node id, module name or module.Class[.method]"
    parser.add_argument("selectors", nargs="*", metavar="SELECTOR", help=selector)

    def group(title: str) -> Callable[..., object]:
        return parser.add_argument_group(title).add_argument

    def many(metavar: str) -> dict[str, object]:
        return {"nargs": "+", "action": "extend", "default": [], "metavar": metavar}

    switch = {"action": "store_true"}
    repeated = {"action": "append", "default": []}

    add = group("choosing tests")
    add("-i", "--include", **many("S"), help="keep these selectors")
    add(
        "-x",
        "--exclude",
        **many("S"),
        help="drop these selectors. With none, -x is pytest's: stop at the first failure",
    )
    add("-k", dest="keyword", metavar="EXPR", help="keep the cases whose names match, as in pytest")
    add("-m", dest="marker", metavar="EXPR", help="keep the cases whose marks match, as in pytest")
    add("--lf", "--last-failed", dest="last_failed", **switch, help="rerun the cases that last failed")
    add("--tag", **repeated, metavar="T", help="keep the jobs with this rule tag")
    add("--exclude-tag", **repeated, metavar="T", help="drop the jobs with this rule tag")

    add = group("running them")
    add("-j", "--jobs", type=at_least(1), metavar="N", help="cores to use (default: all that are allowed)")
    add(
        "-n",
        "--numprocesses",
        type=workers,
        metavar="N",
        help="as in xdist: use N cores, or all with auto; split long modules; go on after a failure",
    )
    add(
        "--dist",
        choices=DIST_MODES,
        metavar="MODE",
        help="as in xdist: loadfile keeps modules whole, and loadscope classes",
    )
    add("--memory", type=size, metavar="SIZE", help="memory to use, such as 16G (default: all that is free)")
    add("--isolation", choices=["fork", "spawn", "case"], help="default: fork where it is safe")
    add("-c", "--coverage", **switch, help="measure coverage and write an HTML report")
    add(
        "--keep-warm",
        type=duration,
        metavar="TIME",
        help="keep servers for later commands, such as 30m; 0 ends them",
    )

    add = group("when tests fail or hang")
    add(
        "--keep-going",
        "--continue-through-error",
        dest="continue_through_error",
        **switch,
        help="keep starting jobs after a failure",
    )
    add("--maxfail", type=at_least(0), metavar="N", help="start no further job after N failures")
    add("--timeout", type=seconds, metavar="SECONDS", help="for each case, and for import (default: 1800)")
    add("--retries", type=at_least(0), metavar="N", help="try a failed case again in a new process")
    add("--quarantine", type=Path, metavar="FILE", help="cases that run but cannot fail the run")

    add = group("finding out why they fail")
    add("-s", dest="no_capture", **switch, help="one job at a time, with its output on the terminal")
    add("--pdb", **switch, help="one job at a time, with the debugger on failure")
    add("--repeat", type=at_least(1), metavar="N", help="run the selection N times, and give failure rates")
    add("--until-failure", **switch, help="run the selection again and again, until a case fails")
    add("--shuffle", nargs="?", const="", metavar="SEED", help="run each module's cases in a random order")
    add("--run-seed", type=seeds, metavar="HASH[-RANDOM]", help="seeds for hashes and random numbers")
    add(
        "--run-after",
        type=places,
        default="",
        metavar="PLACES",
        help="also run these cases of the module, as in 1-4,7",
    )

    add = group("running only what a change can affect")
    add(
        "--determine-from", type=Path, metavar="FILE", help="run what the listed files can affect; - is stdin"
    )
    add(
        "--changed-since", metavar="REF", help="run what the changes since the merge base with REF can affect"
    )
    add("--changed", **switch, help="run what has not passed on exactly this code; needs no git")
    add("--run-all", **switch, help="override change selection")
    add("--audit", **switch, help="run everything, and report failures that selection would have skipped")
    add("--record", **switch, help="store traces, which make selection precise")

    add = group("sharing the suite among machines")
    add("--shard", nargs=2, type=at_least(1), metavar=("I", "N"), help="run shard I of N, counted from 1")
    add("--shard-from-env", **switch, help="take I and N from CircleCI, GitLab, Buildkite or Slurm")
    add("--times", type=Path, metavar="FILE", help="shard by this timing file")
    add("--plan", type=Path, metavar="FILE", help="shard by this plan")
    add("--store", metavar="URL", help="shared history: a folder or s3://bucket/prefix")
    add("--history-key", metavar="NAME", help="keeps the history of configurations apart")
    add("--cluster", metavar="ADDRESS", help="run the jobs on this Dask cluster")
    add("--cluster-env", **many("NAME"), help="environment variables to forward to the cluster")

    add = group("distributed tests")
    add("--backend", **many("B"), choices=BACKENDS, help="run only these: gloo, nccl, mpi or test")
    add("--require-backend", **many("B"), choices=BACKENDS, help="fail if one of these is unavailable")

    add = group("output")
    add("-v", "--verbose", action="count", default=0, help="show each case, and reasons; repeatable")
    add("--dry-run", **switch, help="print the jobs and omissions; run nothing")
    add("--json", **switch, help="with --dry-run: print JSON")
    add("--report-dir", type=Path, metavar="DIR", help="for run.json, junit.xml, report.html and logs")
    add("--junit-xml", type=Path, metavar="FILE", help="also write the JUnit report here")

    add = group("coming from PyTorch's run_test.py")
    add("-f", "--first", metavar="S", help="drop the modules before this one, in discovery order")
    add("-l", "--last", metavar="S", help="drop the modules after this one")
    add("--bring-to-front", **many("S"), help="start these first")
    add("--jit", **switch, help="keep the modules with jit in their name")
    add("--exclude-jit-executor", **switch, help="drop the modules tagged jit-executor")
    add("--ignore-win-blocklist", **switch, help='ignore skip-on = ["windows"]')
    add("-pt", "--pytest", **switch, help="use pytest even where a rule says script")
    add("--export-past-test-times", nargs="?", const="", metavar="FILE", help="write estimates; run nothing")

    # These are for `pytest --testrunner`, `coverage run` and `watch`, under names that no project would choose.
    add = partial(parser.add_argument, help=argparse.SUPPRESS)
    add("--calling-pytest-controller", dest="controller", type=Path)
    add("--calling-pytest-root", dest="root", type=Path)
    add("--calling-coverage", dest="coverage_run", type=Path)
    add("--calling-watch-outcome", dest="outcome", type=Path)
    add("--calling-watch-waits", dest="waits", action="store_true")
    add("--calling-watch-only", dest="only", action="append")
    return parser


class _Version(argparse.Action):
    @override
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"testrunner {__version__}, pytest {version('pytest')}")
        parser.exit()


def run_parser() -> Parser:
    parser = Parser(
        prog="testrunner",
        usage="%(prog)s [SELECTOR...] [options] [pytest options] [-- ARGS]",
        description="Run each test module in its own process. "
        "Any option that is not listed here goes to pytest.\n"
        "ARGS go to pytest or to the script, whatever they are.\n\n"
        "other commands (each has --help):\n"
        "  watch       run what has changed, again after each save\n"
        "  diagnose    find out why a case fails, or compare with plain pytest\n"
        "  plan        write a plan for several shards\n"
        "  merge       join the shards' reports and verify them\n"
        "  why         explain why a module runs or not\n"
        "  stats       read or feed the history\n"
        "  completion  print a shell completion script",
    )
    parser.add_argument(
        "-V",
        "--version",
        action=_Version,
        nargs=0,
        default=argparse.SUPPRESS,
        help="show the versions of testrunner and pytest",
    )
    return _add_run_options(parser)


def parse(parser: Parser, arguments: Sequence[str]) -> Options:
    """Parse and cross-check. A command's own flags become further attributes of the result."""
    typed, rest = command_line.cut_at_dashes(arguments)
    typed, rest = command_line.cut_at_dashes([*command_line.expanded(typed), *rest])
    ours, theirs = pytest_options.split(typed, argparse_compat.flags(parser))
    given = vars(parser.parse_intermixed_args(list(map(pytest_options.without_prefix, ours))))
    if (word := given["shuffle"]) is not None:
        is_seed = re.fullmatch(r"\d{1,18}", word)
        given["shuffle"] = int(word) if is_seed else int.from_bytes(os.urandom(3))
        given["selectors"] = [*given["selectors"], *[word] * bool(word and not is_seed)]
    options = Options(**given, our_words=ours, pytest_options=theirs, passthrough=rest[1:])
    if isinstance(options.numprocesses, int):
        options.jobs = options.jobs or max(1, options.numprocesses)
    if options.maxfail is not None:
        theirs.append([f"--maxfail={options.maxfail}"])
        options.continue_through_error |= options.maxfail == 0
    if options.shard and options.shard[0] > options.shard[1]:
        index, count = options.shard
        raise UsageError(
            f"--shard {index} {count}: there is no shard {index} of {count}. Give I from 1 to N."
        )
    sharded = bool(options.shard or options.shard_from_env)
    by_change = bool(options.determine_from or options.changed_since)
    mistakes = {
        "--lf reads this machine's history, so shards would disagree. Drop --lf or --shard.": (
            options.last_failed and sharded
        ),
        "--shard and --shard-from-env both name the shard. Give one.": options.shard
        and options.shard_from_env,
        "--times and --plan both decide the shards. Give one.": options.times and options.plan,
        "--determine-from and --changed-since both name the changes. Give one.": (
            options.determine_from and options.changed_since
        ),
        "--changed reads this machine's passes. Drop it, or the flags for shards, clusters and other changes.": (
            options.changed and (sharded or by_change or options.plan or options.cluster)
        ),
        "--repeat and --until-failure are for one machine's whole run. Drop the flags for shards and traces.": (
            options.repeats and (sharded or options.plan or options.traces)
        ),
        "--run-after adds to one case. Give that case, as a rerun command does.": (
            options.run_after and not (options.selectors or options.include)
        ),
        "--audit checks a selection. Add --changed-since or --determine-from.": options.audit
        and not by_change,
        "--json formats the output of --dry-run. Add --dry-run.": options.json and not options.dry_run,
        "-s and --pdb need this terminal. Drop --cluster.": options.interactive and options.cluster,
    }
    for message, made in mistakes.items():
        if made:
            raise UsageError(message)
    return options
