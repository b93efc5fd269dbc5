"""The main use case, from top to bottom: discover, plan, execute, record, report."""

import dataclasses
import time
from typing import TYPE_CHECKING

from msgspec.structs import replace

from testrunner.app.options import Options
from testrunner.app.steps import (
    conclude,
    discovery,
    execute,
    last_failed,
    make_plan,
    quarantine,
    run_history,
    secrets,
    session,
    startup,
)
from testrunner.app.steps.discovery import Discovered
from testrunner.app.steps.run_context import RunContext, import_graph
from testrunner.app.steps.signals import Signals
from testrunner.app.steps.startup import Startup
from testrunner.app.workspace import Workspace
from testrunner.impact import reasons
from testrunner.model import Timings
from testrunner.planning import workload
from testrunner.planning.workload import Preferences, Workload

if TYPE_CHECKING:
    from concurrent.futures import Future

    from testrunner.impact.by_imports.graph import Graph


def run(workspace: Workspace, options: Options, started: Startup, signals: Signals) -> int:
    passes, now, began = started.passes, time.time(), time.monotonic()
    shard = make_plan.which_shard(options)
    masker = secrets.masker(workspace, options, started.host.scratch.path)
    quarantined = quarantine.load(workspace, options, masker)
    changed, remembered = workspace.changed_files, run_history.recall(workspace, options)
    graph = _start_extras(workspace, options, started)

    startup.guess_libraries(workspace, options, started)
    survey = discovery.ask_pytest(workspace, options, started, to_run=not options.dry_run)
    if options.waits:
        from testrunner.app.watch import head_start

        passes = head_start.await_save(workspace, options, started, survey)
        now, began = passes.tree.taken, time.monotonic()
    found = discovery.discover(workspace, options, started, survey, to_run=not options.dry_run)
    chosen = dataclasses.replace(found, selection=passes.narrow(found)) if passes else found
    work = _plan(workspace, options, chosen, shard, remembered, changed)
    if started.controller.left_its_port:
        work = replace(work, jobs=session.share_port(work.jobs, survey.port))

    this = RunContext(workspace, options, started, found, masker, passes, shard, now, began, graph)
    if options.dry_run:
        return execute.show_plan(this, work)
    executed = execute.execute(this, work, quarantined, signals)
    return conclude.conclude(this, executed, signals)


def _start_extras(workspace: Workspace, options: Options, started: Startup) -> "Future[Graph] | None":
    """Check and import what only some runs need. Returns the import graph that --record will need."""
    if options.coverage:
        from testrunner.app.steps import coverage

        coverage.check(workspace)
    if options.cluster is not None:
        from testrunner.app.steps import cluster

        cluster.check(options)
    if not options.record or options.dry_run:
        return None
    return import_graph(workspace.tree, started.sources)


def _plan(
    workspace: Workspace,
    options: Options,
    found: Discovered,
    shard: tuple[int, int] | None,
    remembered: Timings,
    changed: set[str],
) -> Workload:
    front = [module for name in options.bring_to_front for module in found.resolve(name, "--bring-to-front")]
    plan, shared = make_plan.for_run(workspace, options, found, shard[1] if shard else None)
    likely = {key: reasons.likelihood(reason, key) for key, reason in plan.reasons.items()}
    if options.last_failed:
        remembered = last_failed.with_pytests_failures(remembered, options, found)
    timings = run_history.layered(remembered, over=shared)  # a new machine has no local timings
    wanted = Preferences(options.last_failed, front, changed, likely, found.local.survey.only_failures)
    return workload.for_shard(plan, shard[0] if shard else 1, timings, found.sources, wanted)
