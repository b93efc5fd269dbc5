"""The main command's start, which does no more than it must before the warm server is on its way."""

import os

from testrunner.cli.options import parse, run_parser


def main(arguments: list[str]) -> int:
    options = parse(run_parser(), arguments)
    options.coverage |= os.environ.get("PYTORCH_COLLECT_COVERAGE") == "1"

    from testrunner.app.steps import discovery
    from testrunner.app.steps.signals import Signals

    workspace = discovery.open_workspace(options)
    if options.export_past_test_times is not None:
        from testrunner.app import export_times

        return export_times.export_times(workspace, options)
    with Signals() as signals, discovery.open_host(workspace, options) as host:
        from testrunner.app import run

        return run.run(workspace, options, host, signals)
