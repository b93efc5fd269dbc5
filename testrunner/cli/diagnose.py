"""The arguments of `diagnose`."""

from testrunner.app.options import SHOWING_FLAGS
from testrunner.app.steps import startup
from testrunner.cli.options import Parser, duration, parse, with_run_options
from testrunner.errors import UsageError
from testrunner.protocol.command_line import cut_at_dashes

_BUDGET = 300.0


def diagnose_parser() -> Parser:
    parser = Parser(
        prog="testrunner diagnose",
        usage="%(prog)s [CASE | FOLDER...] [options] [pytest options] [-- ARGS]",
        description="With a case or a module: find out why it fails, or why it fails only at times.\n"
        "Otherwise: run testrunner and plain pytest, and explain each case that differs.\n"
        "Give the options of the run.",
    )
    parser.add_argument(
        "--budget", type=duration, default=_BUDGET, metavar="TIME", help="for finding causes (default: 5m)"
    )
    return with_run_options(parser)


def main(arguments: list[str]) -> int:
    options = parse(diagnose_parser(), arguments)
    if not (budget := vars(options)["budget"]):
        raise UsageError("--budget 0 leaves no time. Give a time such as 30s.")
    by_others = (
        options.shard
        or options.shard_from_env
        or options.plan
        or options.cluster
        or options.selects_by_change
    )
    if (
        by_others
        or options.traces
        or options.repeats
        or options.interactive
        or options.dry_run
        or options.last_failed
    ):
        raise UsageError(
            "diagnose decides itself what to run, and how. Keep only the selector and pytest's options."
        )
    workspace = startup.open_workspace(options)
    if SHOWING_FLAGS.intersection(options.passthrough):
        raise UsageError("diagnose runs tests. Drop the flag that only shows them.")
    is_one = len(options.selectors) == 1 and not options.include
    path = startup.locate(workspace, options.selectors[0]) if is_one else None
    if is_one and not (path and (workspace.root / path).is_dir()):
        from testrunner.app.diagnose import one_case

        return one_case.explain(workspace, options, budget)
    if any("::" in selector for selector in options.selectors):
        raise UsageError("diagnose explains one case at a time. Give only one.")

    from testrunner.app.diagnose import comparison

    return comparison.compare(workspace, options, _without_budget(arguments), budget)


def _without_budget(arguments: list[str]) -> list[str]:
    ours, rest = cut_at_dashes(arguments)
    pairs = zip(["", *ours], ours, strict=False)
    return [*(word for before, word in pairs if "--budget" not in (before, word.partition("=")[0])), *rest]
