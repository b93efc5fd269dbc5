"""A run, top to bottom: discover, plan, order, execute, report."""

import os
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import UTC, datetime
from pathlib import Path

from msgspec.structs import replace

from testrunner.app.steps import (
    changes,
    discovery,
    head_start,
    make_plan,
    quarantine,
    report_folder,
    run_history,
    secrets,
)
from testrunner.app.steps.admission import Fitter
from testrunner.app.steps.rerun_command import rerun_command
from testrunner.app.steps.signals import Signals
from testrunner.app.workspace import Workspace
from testrunner.cli.options import Options
from testrunner.errors import ExitCode, RunnerError
from testrunner.execution import scratch
from testrunner.execution.dispatcher import Dispatcher, Policy
from testrunner.execution.host import Host
from testrunner.execution.tasks import Executor
from testrunner.model import RECORD_VERSION, Job, JobResult, Omission, Plan, RunRecord, Timings
from testrunner.planning import estimates, ordering, selection
from testrunner.project import git
from testrunner.reporting import folder, github
from testrunner.reporting.terminal import listing
from testrunner.reporting.terminal.listener import Terminal


def run(workspace: Workspace, options: Options, host: Host, signals: Signals) -> int:
    started, began = time.time(), time.monotonic()
    shard = make_plan.which_shard(options)
    listed = options.quarantine or (
        workspace.config.quarantine and workspace.root / workspace.config.quarantine
    )
    masker = secrets.masker(workspace, options, host.scratch)
    quarantined = quarantine.load(listed or None, workspace.platforms, masker)
    changed = _changed_files(workspace)
    timings = run_history.recall(workspace, options)

    if options.coverage:
        from testrunner.app.steps import coverage

        coverage.check(workspace)
    if options.cluster is not None:
        from testrunner.app.steps import cluster

        cluster.check(options)
    store_traces = changes.start_recording(workspace, options, host)
    host.anticipate(head_start.likely_modules(workspace, options, host.invocation.targets))
    found = discovery.discover(workspace, options, host)
    front = [module for name in options.bring_to_front for module in found.resolve(name, "--bring-to-front")]
    plan, planned = make_plan.make_plan(workspace, options, found, shard[1] if shard else None)
    jobs, omissions = _share(plan, shard[0] if shard else 1, options, timings)
    jobs = estimates.estimate(jobs, timings, found.sources)
    jobs = ordering.order(jobs, front, changed, timings, changes.likelihood(plan))
    run_id = f"{datetime.fromtimestamp(started, UTC):%Y%m%dT%H%M%S.%f}-{os.urandom(3).hex()}"
    rerun = rerun_command(workspace.root, options, masker)
    junit = options.junit_xml or (Path(found.survey.junit) if found.survey.junit else None)
    with _executor(workspace, options, host, found) as executor:
        executor.prepare(jobs)
        fitter = Fitter(options, lambda: executor.hardware)
        jobs = fitter.fit(jobs)
        if options.dry_run:
            listing.print_plan(*masker.value((jobs, omissions, plan)), options.json, options.verbose)
            return ExitCode.PASSED if found.selection.jobs else ExitCode.NO_TESTS
        report_dir = report_folder.prepare(workspace.state, run_id, options.report_dir, junit)
        known = run_history.layered(timings, over=planned)  # a fresh machine has only those of the plan
        policy = Policy(
            options.continue_through_error, quarantined, fitter.admit, known, masker, report_dir, host.scratch
        )
        with Terminal(
            verbose=options.verbose,
            interactive=options.interactive,
            rerun=rerun,
            notes=masker.value(plan.notes),
        ) as terminal:
            signals.defer(host.abandon)
            dispatcher = Dispatcher(jobs, executor, policy, terminal, signals.stop, began)
            with scratch.spare_descriptors():
                results = dispatcher.run()
    host.wind_down()

    checkout = workspace.checkout
    record = RunRecord(
        version=RECORD_VERSION,
        id=run_id,
        started=started,
        seconds=round(time.monotonic() - began, 3),
        results=results,
        plan=plan.id,
        shard=shard or (1, 1),
        cores=dispatcher.cores,
        omissions=tuple(omission for omission in omissions if omission.step != "shard"),
        notes=(*plan.notes, *host.borrowing.notes()),
        commit=checkout.commit,
        branch=checkout.branch,
        clean=checkout.clean and not _any_untracked(workspace, jobs),
        history_key=workspace.history_key,
        filtered=options.may_have_filtered(results),
        instrumented=options.coverage or options.record or options.pdb,
        signal=signals.received,
        problems=(f"the run ended early: {dispatcher.error}",) if dispatcher.error else (),
        may_be_empty=shard is not None or _explains_emptiness(omissions, results),
    )
    if found.survey.linking_marks:
        from testrunner.planning import linked_modules

        record = replace(record, problems=(*record.problems, *linked_modules.missed(record.cases())))
    notes = host.borrowing.notes()
    if options.coverage or any(host.artifacts.rglob("coverage.*")):
        from testrunner.app.steps import coverage

        notes, problems = coverage.conclude(workspace, options, record, host.artifacts, report_dir)
        record = replace(record, problems=(*record.problems, *problems), instrumented=True, has_coverage=True)
    notes += changes.audit(plan, record) + store_traces(record)
    if shard is None:  # `merge` checks a shard's selectors against the plan's id, so those must stay
        record = secrets.hide_in_jobs(record, masker)
    record, error = masker.value(record), dispatcher.error
    try:
        folder.write_reports(record, report_dir, junit, rerun)
    except RunnerError as unwritten:  # the history and the summary can still tell of the run
        error = error or unwritten
    notes += run_history.remember(workspace, options, record)
    github.publish(record, workspace.root, os.environ)
    terminal.summary(record, report_dir, masker.value(notes))
    if error:
        raise error
    return record.exit_code


def _executor(
    workspace: Workspace, options: Options, host: Host, found: discovery.Discovered
) -> AbstractContextManager[Executor]:
    if options.cluster is None:
        return nullcontext(host)
    from testrunner.app.steps import cluster

    return cluster.connect(workspace, options, host, found)


def _changed_files(workspace: Workspace) -> set[str]:
    """What differs from the base branch, from the project's root. Where git cannot tell, nothing."""
    root = workspace.root
    if workspace.checkout.commit and workspace.base:
        with suppress(git.GitError):
            prefix = git.ask(root, "rev-parse", "--show-prefix")
            fork_point = git.run(root, "merge-base", "HEAD", workspace.base).decode().strip()
            return {
                path.removeprefix(prefix)
                for path in git.changed_since(root, fork_point)
                if path.startswith(prefix)
            }
    return set()


def _any_untracked(workspace: Workspace, jobs: Sequence[Job]) -> bool:
    untracked = tuple(git.paths(workspace.root, "ls-files", "--others", "--exclude-standard", "--directory"))
    return any(module.startswith(untracked) for job in jobs for module in job.modules)


def _share(
    plan: Plan, index: int, options: Options, timings: Timings
) -> tuple[Sequence[Job], list[Omission]]:
    """This shard's jobs, and the reason for leaving out each of the others."""
    jobs: Sequence[Job] = plan.shards[index - 1]
    omissions = list(plan.omissions)
    for number, others in enumerate(plan.shards, 1):
        omissions += [
            Omission(job.id, "shard", f"it is in shard {number}") for job in others if number != index
        ]
    if options.last_failed:
        jobs, passed = selection.last_failed(jobs, timings.failed)
        omissions += passed
    return jobs, omissions


def _explains_emptiness(omissions: Sequence[Omission], results: Sequence[JobResult]) -> bool:
    steps = {omission.step for omission in omissions}
    return "impact" in steps or (not results and "platform" in steps)
