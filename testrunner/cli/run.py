"""The `run` command. Imports are delayed so that the warm server starts as early as possible."""

import os

from testrunner.app.options import SHOWING_FLAGS
from testrunner.cli.options import parse, run_parser


def main(arguments: list[str]) -> int:
    options = parse(run_parser(), arguments)
    options.coverage |= os.environ.get("PYTORCH_COLLECT_COVERAGE") == "1"

    from testrunner.app.steps import startup
    from testrunner.app.steps.signals import Signals

    workspace = startup.open_workspace(options)
    if options.export_past_test_times is not None:
        from testrunner.app import export_times

        return export_times.export_times(workspace, options)
    if SHOWING_FLAGS.intersection(options.passthrough[: options.typed]):
        from testrunner.app import show

        return show.show(workspace, options)
    with (
        Signals(follow_parent=bool(options.controller)) as signals,
        startup.start(workspace, options) as started,
    ):
        from testrunner.app import run

        return run.run(workspace, options, started, signals)
