"""A run that `watch` starts ahead of the next save. It lists the modules, and then waits.

It goes on only if the save has changed nothing that pytest's start has used. Otherwise `watch` starts a new one.
"""

import math
import os
import select
import time

from testrunner.app.options import Options
from testrunner.app.steps.passes import Passes
from testrunner.app.steps.startup import Startup
from testrunner.app.workspace import Workspace
from testrunner.errors import StartAnew
from testrunner.execution.controller import ARTIFACTS
from testrunner.execution.daemon.shelf import Shelf
from testrunner.execution.scratch import Scratch
from testrunner.impact.file_kinds import Kind, kind_of
from testrunner.impact.traces.recorder import read_job
from testrunner.project import stamps
from testrunner.project.local_tree import LocalTree
from testrunner.protocol.journal import Survey

_PAUSE, _COLD_START = 0.01, 2.0


def is_harmless(survey: Survey, scratch: Scratch) -> bool:
    """Whether nobody could tell that the session has started early: no hook starts a service or begins a report."""
    return survey.is_idle and not read_job(scratch.artifacts / ARTIFACTS).written


def await_servers(shelf: Shelf) -> None:
    """The last run may still be making them. Once the save has come, wait no longer than a cold start takes."""
    deadline = math.inf
    while shelf.is_being_changed() and time.monotonic() < deadline:
        time.sleep(_PAUSE)
        if select.select([0], [], [], 0)[0]:
            deadline = min(deadline, time.monotonic() + _COLD_START)
    if shelf.is_outdated():
        raise StartAnew


def await_save(workspace: Workspace, options: Options, started: Startup, survey: Survey) -> Passes:
    """`watch` writes a byte to standard input for a save, or closes it. Returns a new snapshot of the files."""
    assert started.passes
    earlier = started.passes.tree
    started.controller.ready_a_fork()
    if os.read(0, 1):
        passes = Passes(workspace, options)
        if (
            _differ_only_in_code(earlier, passes.tree)
            and stamps.take(survey.project_files, since=earlier.taken) is not None
            and started.host.servers.still_hold()
        ):
            return passes
    started.controller.abandon()
    raise StartAnew


def _differ_only_in_code(then: LocalTree, now: LocalTree) -> bool:
    """Whether the same files are there, and each edit is to a Python file."""
    edited = {path for path, _ in then.tracked.items() ^ now.tracked.items()}
    return (
        then.tracked.keys() == now.tracked.keys()
        and all(kind_of(path, now.prefix, True) is Kind.PYTHON for path in edited)
        and all(then.listing(folder or ".") == now.listing(folder or ".") for folder in now.folders)
    )
