"""The start of a daemon. It imports all that a run may need, so that its forks do not have to."""

import socket
import sys
from importlib import import_module

from testrunner import cli
from testrunner.execution.daemon import server

_OURS = (
    *(
        "cli.run",
        "cli.streams",
        "app.run",
        "app.steps.passes",
        "app.steps.pytest_options",
        "app.steps.stored_traces",
    ),
    *(
        "app.watch.head_start",
        "app.watch.outcome",
        "impact.outlines.outline",
        "impact.passes.choice",
        "impact.passes.recorder",
    ),
    *("project.parsing", "project.scanning", "reporting.terminal.live"),
)


def main() -> None:
    listener, path, idle, parent = sys.argv[2:]
    for name in (*(f"testrunner.{name}" for name in _OURS), "pathspec", "concurrent.futures.thread"):
        import_module(name)
    server.serve(socket.socket(fileno=int(listener)), path, float(idle), int(parent), cli.carry_out)
