"""pytest's options that show something and run nothing, such as --collect-only, for our selection."""

import os
import subprocess
import sys

from testrunner.app.options import SHOWING_FLAGS, Options
from testrunner.app.steps import discovery, make_plan
from testrunner.app.workspace import Workspace
from testrunner.errors import ExitCode
from testrunner.execution import recipes
from testrunner.execution.recipes import Invocation
from testrunner.model import Settings


def show(workspace: Workspace, options: Options) -> int:
    """Plain pytest does it, in one process."""
    arguments = recipes.pytest_arguments(
        Settings(),
        Invocation(
            passthrough=tuple(options.passthrough),
            is_whole_project=options.starts_here,
            keyword=options.keyword or "",
            marker=options.marker or "",
        ),
        workspace.root,
        None,
    )
    options.passthrough = [argument for argument in options.passthrough if argument not in SHOWING_FLAGS]
    options.dry_run, shard = True, make_plan.which_shard(options)
    found = discovery.discover_and_close(workspace, options)
    plan, _ = make_plan.for_run(workspace, options, found, shard[1] if shard else None)
    jobs = [job for job in plan.shards[shard[0] - 1 if shard else 0] if job.settings.framework == "pytest"]
    if options.selectors or options.include or shard or plan.omissions:
        if not jobs:
            return ExitCode.NO_TESTS
        up = os.path.relpath(workspace.root) if options.starts_here else ""
        arguments += dict.fromkeys(
            os.path.join(up, name) for job in jobs for name in job.select or job.modules
        )
    arguments += dict.fromkeys(f"--deselect={name}" for job in jobs for name in job.deselect)
    sys.stdout.flush()
    cwd = None if options.starts_here else workspace.root
    return subprocess.call([sys.executable, "-m", "pytest", *arguments], cwd=cwd)
