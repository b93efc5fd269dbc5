"""The steps of a run that concern changes. Every run imports this, so the work is imported on demand."""

import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from testrunner.app.workspace import Workspace
from testrunner.cli.options import Options
from testrunner.impact import reasons
from testrunner.model import Evidence, Plan, RunRecord, Selection

if TYPE_CHECKING:
    from testrunner.app.steps.discovery import Discovered
    from testrunner.execution.host import Host

_STARTED = time.time()  # before any test process: files that change later may differ from what ran


def _asked(options: Options) -> bool:
    return bool(options.determine_from or options.changed_since) and not options.run_all


def gather(workspace: Workspace, options: Options, *, shared: bool) -> Evidence:
    """What selection reads beyond the checkout. With `shared`, nothing comes from the local history."""
    if not _asked(options):
        return Evidence()
    from testrunner.app.steps import select_by_change

    return select_by_change.gather(workspace, options, shared=shared)


def apply(workspace: Workspace, options: Options, found: "Discovered", evidence: Evidence) -> Selection:
    """The jobs that the changes can affect, with a reason for each job kept or left out."""
    if not _asked(options):
        return found.selection
    from testrunner.app.steps import select_by_change

    return select_by_change.apply(workspace, options, found.selection, found.sources, evidence)


def likelihood(plan: Plan) -> Mapping[str, float]:
    return {key: reasons.likelihood(reason) for key, reason in plan.reasons.items()}


def start_recording(workspace: Workspace, options: Options, host: "Host") -> Callable[[RunRecord], list[str]]:
    """Returns what stores the traces of a run, and gives sentences for the summary."""
    if not options.record or options.dry_run:
        return lambda record: []
    from concurrent.futures import ThreadPoolExecutor

    from testrunner.app.steps import stored_traces

    # A core idles while the first server imports.
    graph = ThreadPoolExecutor(1).submit(stored_traces.import_graph, workspace)
    return lambda record: stored_traces.store(workspace, options, record, host, graph.result(), _STARTED)


def audit(plan: Plan, record: RunRecord) -> list[str]:
    spared = [
        result
        for result in record.results
        if plan.reasons.get(result.job.key, "").startswith(reasons.Ground.AUDIT)
    ]
    missed = [
        f"Audit: selection would have skipped {result.job.key}, where {case.id} {case.outcome}."
        for result in spared
        for case in result.cases
        if case.outcome.is_failure
    ]
    if missed or not spared:
        return missed
    passed = sum(result.passed for result in spared)
    return [f"Audit: no failure among the jobs that selection would skip; {passed} of {len(spared)} passed."]
