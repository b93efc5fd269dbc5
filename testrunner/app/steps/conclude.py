"""Turning a run's results into its record, its reports and what history keeps of it."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from testrunner.app.options import Options
from testrunner.app.steps import run_history, secrets, session
from testrunner.app.steps.discovery import Discovered
from testrunner.app.steps.execute import Executed
from testrunner.app.steps.run_context import RunContext
from testrunner.app.steps.signals import Signals
from testrunner.app.workspace import Workspace
from testrunner.errors import RunnerError
from testrunner.events import Notice
from testrunner.model import Job, Omission, Plan
from testrunner.planning import linked_modules
from testrunner.project import git
from testrunner.record import RECORD_VERSION, JobResult, RunRecord
from testrunner.reporting import folder, github, overview

if TYPE_CHECKING:
    pass


def conclude(this: RunContext, done: Executed, signals: Signals) -> int:
    """Returns the exit code."""
    workspace, options, masker, notes = this.workspace, this.options, this.masker, list(done.notes)
    record = session.conclude(_record(this, done, signals.received), done.closing)
    record = _with_checks(workspace, options, this.found, done.work.plan, record, done.report_dir, notes)
    if graph := this.graph:
        from testrunner.app.steps import stored_traces

        observed = stored_traces.Observed(
            record, this.found, done.dispatcher.borrowed, graph, this.started.watch
        )
        notes += stored_traces.store(workspace, options, observed) if options.record else []

    record = replace(record, notes=(*done.work.plan.notes, *notes), rerun_command=this.rerun_command())
    if (
        this.shard is None
    ):  # a shard keeps its selectors as they are: `merge` checks them against the plan's id
        record = secrets.hide_in_jobs(record, masker)
    record = masker.value(record)
    error = _report(this, done, record, notes)

    if this.passes and graph:
        this.passes.remember(observed)
        for note in masker.value(this.passes.notes):
            done.terminal(Notice(note, verbose=True))
    elif overview.failures(record):
        from testrunner.app.steps.passes import note_failures

        note_failures(workspace, record)
    if options.outcome:
        from testrunner.app.watch import head_start, outcome

        is_harmless = head_start.is_harmless(this.found.local.survey, this.started.host.scratch)
        outcome.write(options.outcome, record, this.passes, may_start_early=is_harmless)
    if error:
        raise error
    return record.exit_code


def _record(this: RunContext, done: Executed, signal: int) -> RunRecord:
    workspace, options, work, error = this.workspace, this.options, done.work, done.dispatcher.error
    checkout = workspace.checkout
    return RunRecord(
        version=RECORD_VERSION,
        id=this.id,
        started=this.unix_time,
        seconds=round(time.monotonic() - this.began, 3),
        results=done.results,
        plan=work.plan.id,
        shard=this.shard or (1, 1),
        cores=done.dispatcher.cores,
        omissions=tuple(omission for omission in work.omissions if omission.step != "shard"),
        commit=checkout.commit,
        branch=checkout.branch,
        clean=checkout.clean and not _any_untracked(workspace, work.jobs),
        history_key=workspace.history_key,
        filtered=options.may_have_filtered(done.results),
        instrumented=options.coverage or options.record or options.pdb,
        signal=signal,
        problems=(
            *[f"the run ended early: {error}"] * bool(error),
            *done.slots.problems,
            *(linked_modules.scattered(done.relay.groups) if this.found.permission.keeps_groups else ()),
        ),
        may_be_empty=this.shard is not None or _explains_emptiness(work.omissions, done.results),
    )


def _report(this: RunContext, done: Executed, record: RunRecord, notes: list[str]) -> Exception | None:
    """Write the reports and the history, and print the summary. Returns what has ended the run, or failed here."""
    mask, error = this.masker.value, done.dispatcher.error
    try:
        folder.write_reports(record, done.report_dir, this.junit)
        folder.finish_pytests_outputs(record, done.report_dir, done.closing.log, this.pytests_junit, mask)
    except RunnerError as unwritten:
        error = error or unwritten
    notes = [*notes, *run_history.remember(this.workspace, record)]
    github.publish(record, this.workspace.root, os.environ)
    done.terminal.show_pytest(
        mask("\n".join([*done.slots.problems.values(), done.closing.summary])).splitlines()
    )
    if not (this.options.outcome and record.signal):  # `watch` stops runs all the time
        done.terminal.summary(record, done.report_dir, mask(notes))
    return error


def _with_checks(
    workspace: Workspace,
    options: Options,
    found: Discovered,
    plan: Plan,
    record: RunRecord,
    report_dir: Path,
    notes: list[str],
) -> RunRecord:
    """Add coverage and dependency problems to the record, and append messages for the user to `notes`."""
    if found.local.survey.linking_marks:
        record = replace(record, problems=(*record.problems, *linked_modules.missed(record.cases())))
    artifacts = found.local.host.scratch.artifacts
    if options.coverage or any(artifacts.rglob("coverage.*")):
        from testrunner.app.steps import coverage

        totals, problems = coverage.conclude(workspace, options, record, artifacts, report_dir)
        record = replace(record, problems=(*record.problems, *problems), instrumented=True, has_coverage=True)
        notes += totals
    if options.audit:
        from testrunner.app.steps import select_by_change

        notes += select_by_change.audit(plan, record)
    return record


def _any_untracked(workspace: Workspace, jobs: Sequence[Job]) -> bool:
    untracked = tuple(git.paths(workspace.root, "ls-files", "--others", "--exclude-standard", "--directory"))
    return any(module.startswith(untracked) for job in jobs for module in job.modules)


def _explains_emptiness(omissions: Sequence[Omission], results: Sequence[JobResult]) -> bool:
    steps = {omission.step for omission in omissions}
    return not steps.isdisjoint(("impact", "unchanged")) or (not results and "platform" in steps)
