"""The `run` command. Imports are delayed so that the warm server starts as early as possible."""

import os
from typing import TYPE_CHECKING

from testrunner.app.options import SHOWING_FLAGS, Options
from testrunner.cli.options import parse, run_parser
from testrunner.errors import StartAnew

if TYPE_CHECKING:
    from testrunner.app.workspace import Workspace
    from testrunner.execution.daemon.server import Visit


def main(arguments: list[str], visit: "Visit | None" = None) -> int:
    options = parse(run_parser(), arguments)
    options.coverage |= bool(options.coverage_run) or os.environ.get("PYTORCH_COLLECT_COVERAGE") == "1"

    from testrunner.app.steps import keep_warm, startup

    workspace = startup.open_workspace(options)
    if options.export_past_test_times is not None:
        from testrunner.app import export_times

        return export_times.export_times(workspace, options)
    if SHOWING_FLAGS.intersection(options.passthrough[: options.typed]):
        from testrunner.app import show

        return show.show(workspace, options)
    if call := keep_warm.arrange(workspace, options, arguments, visit):
        return call.wait_in_its_place()
    try:
        if options.waits and visit:
            from testrunner.app.watch import head_start

            head_start.await_servers(visit.shelf)
        return _run(workspace, options, visit)
    except StartAnew:
        return StartAnew.exit_code


def _run(workspace: "Workspace", options: Options, visit: "Visit | None") -> int:
    from testrunner.app.steps import startup
    from testrunner.app.steps.signals import Signals

    passes = None
    if options.changed:
        from testrunner.app.steps.passes import Passes

        passes = Passes(workspace, options)
        if not options.needs_a_session and (jobs := passes.all_unchanged()):
            from testrunner.reporting.terminal import unchanged

            return unchanged.show(jobs)
    elif visit:
        from testrunner.project.local_tree import remove_stale_bytecode

        remove_stale_bytecode(workspace.root, workspace.state / "cache")
    child = visit.caller if visit else os.getpid()
    with (
        Signals(follow_parent_of=child if options.controller else 0) as signals,
        startup.start(workspace, options, passes, visit) as started,
    ):
        from testrunner.app import run

        return run.run(workspace, options, started, signals)
