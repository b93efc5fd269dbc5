"""The arguments of `watch`."""

from testrunner import system
from testrunner.app.options import SHOWING_FLAGS
from testrunner.app.steps import startup
from testrunner.cli.options import Parser, parse, with_run_options
from testrunner.errors import UsageError


def main(arguments: list[str]) -> int:
    parser = Parser(
        prog="testrunner watch",
        usage="%(prog)s [SELECTOR...] [options] [pytest options] [-- ARGS]",
        description="Run what has not passed on this code, and again after each save.\n\n"
        "keys:\n"
        "  a      run everything, changed or not\n"
        "  f      run only the failures, until they pass\n"
        "  /      run only a path, or the cases that fit an expression for -k\n"
        "  d      open the debugger on the first failure\n"
        "  Enter  run what has changed\n"
        "  q      quit",
    )
    options = parse(with_run_options(parser), ["--changed", *arguments])
    if not system.POSIX:
        raise UsageError("watch needs Linux or macOS. Use --changed here.")
    workspace = startup.open_workspace(options)
    if (
        options.dry_run
        or options.export_past_test_times is not None
        or SHOWING_FLAGS.intersection(options.passthrough)
    ):
        raise UsageError("watch runs tests. Drop the flag that only shows them.")

    from testrunner.app.watch import loop

    return loop.watch(workspace, options, arguments)
