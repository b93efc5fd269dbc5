"""The main use case, from top to bottom: discover, plan, execute, record, report."""

import dataclasses
import os
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from testrunner.app.options import Options
from testrunner.app.steps import (
    chance,
    discovery,
    last_failed,
    make_plan,
    quarantine,
    report_folder,
    run_history,
    secrets,
    session,
    startup,
)
from testrunner.app.steps.discovery import Discovered
from testrunner.app.steps.repeats import Repeats
from testrunner.app.steps.rerun_command import rerun_command
from testrunner.app.steps.signals import Signals
from testrunner.app.steps.startup import Startup
from testrunner.app.workspace import Workspace
from testrunner.errors import ExitCode, RunnerError
from testrunner.events import Notice
from testrunner.execution.dispatcher import Dispatcher, Policy
from testrunner.execution.relay import Relay
from testrunner.execution.tasks import Executor
from testrunner.impact import reasons
from testrunner.model import RECORD_VERSION, Job, JobResult, Omission, Plan, RunRecord, Timings
from testrunner.planning import linked_modules, workload
from testrunner.planning.admission import Admission
from testrunner.planning.workload import Preferences, Workload
from testrunner.project import git, implicit_submodules
from testrunner.project.file_tree import Tree
from testrunner.project.source_index import SourceIndex
from testrunner.reporting import folder, github, isolation_notes, overview
from testrunner.reporting.terminal import listing
from testrunner.reporting.terminal.listener import NotesOnly, Terminal

if TYPE_CHECKING:
    from concurrent.futures import Future

    from testrunner.impact.by_imports.graph import Graph


def run(workspace: Workspace, options: Options, started: Startup, signals: Signals) -> int:
    host, passes, now, began = started.host, started.passes, time.time(), time.monotonic()
    shard = make_plan.which_shard(options)
    masker = secrets.masker(workspace, options, host.scratch.path)
    quarantined = quarantine.load(workspace, options, masker)
    changed, remembered = workspace.changed_files, run_history.recall(workspace, options)
    graph = _start_extras(workspace, options, started)

    startup.guess_libraries(workspace, options, started)
    survey = discovery.ask_pytest(workspace, options, started, to_run=not options.dry_run)
    if options.waits:
        from testrunner.app.watch import head_start

        passes = head_start.await_save(workspace, options, started, survey)
        now, began = passes.tree.taken, time.monotonic()
    run_id = f"{datetime.fromtimestamp(now, UTC):%Y%m%dT%H%M%S.%f}-{os.urandom(3).hex()}"
    found = discovery.discover(workspace, options, started, survey, to_run=not options.dry_run)
    chosen = dataclasses.replace(found, selection=passes.narrow(found)) if passes else found
    work = _plan(workspace, options, chosen, shard, remembered, changed)
    controller = started.controller
    if controller.gave_way:
        work = replace(work, jobs=session.share_port(work.jobs, survey.port))
    if not options.dry_run:
        work = replace(work, jobs=chance.seeded(work.jobs, options, started.invocation.hash_seed))
    command = rerun_command(workspace.root, options, survey, masker)
    pytests_junit = Path(survey.junit) if survey.junit and not options.controller else None
    junit = None if options.junit_xml and options.junit_xml.absolute() == pytests_junit else options.junit_xml

    is_repeated = options.repeats and not options.dry_run
    coming = Repeats(work.jobs, options).first if is_repeated else work.jobs
    slots = found.local.share_sessions(
        coming if options.cluster is None and not options.dry_run else (), signals.stop
    )
    with _executor(workspace, options, found) as executor:
        executor.prepare(coming)  # the servers import while torch is asked for the hardware
        admission = Admission(options.backend, options.require_backend, lambda: executor.hardware)
        work = replace(work, jobs=tuple(admission.admit_all(work.jobs)))
        if options.dry_run:
            listing.print_plan(
                *masker.value((work.jobs, work.omissions, work.plan)), options.json, options.verbose
            )
            return ExitCode.PASSED if found.selection.jobs else ExitCode.NO_TESTS
        report_dir = report_folder.prepare(
            workspace.state, run_id, options.report_dir, [junit, pytests_junit]
        )
        repeats = Repeats(work.jobs, options) if is_repeated else None
        policy = Policy(
            session.most_failures(workspace, options, survey),
            quarantined,
            admission.admit,
            work.timings,
            masker,
            report_dir,
            host.scratch.path,
            partial(repeats.hear, report_dir) if repeats else None,
        )
        with (NotesOnly if options.controller else Terminal)(
            options.verbose,
            options.interactive,
            lambda job, case: overview.rerun(command(), job, case),
            masker.value(work.plan.notes),
        ) as terminal:
            signals.defer(host.abandon)
            terminal.show_pytest(masker.value(survey.header))
            jobs, listener = (
                (repeats.first, partial(repeats.show, terminal)) if repeats else (work.jobs, terminal)
            )
            relay = Relay(
                controller.tell, {job.id: sum(found.sources[m].cases for m in job.modules) for job in jobs}
            )
            dispatcher = Dispatcher(jobs, executor, controller, relay, policy, listener, signals.stop, began)
            if passes and not graph:
                graph = _import_graph(passes.tree, found.sources)
            with closing(slots):
                results = dispatcher.run()
            results = repeats.results() if repeats else results
    controller.tell(*slots.endings.outputs)
    ending = controller.finish(signals.stop)
    host.servers.kill()
    if (visit := started.visit) and options.cluster is None:
        visit.wants_servers = True
        visit.afterwards.callback(found.local.keep_for_later, found.selection.jobs)

    notes, checkout = (
        [
            *implicit_submodules.notes(dispatcher.borrowed),
            *isolation_notes.shared_processes(slots.endings.shared),
            *slots.endings.notes,
            *(repeats.notes(dispatcher.cores) if repeats else ()),
            *[f"Shuffled the cases with the seed {options.shuffle}."] * (options.shuffle is not None),
        ],
        workspace.checkout,
    )
    record = RunRecord(
        version=RECORD_VERSION,
        id=run_id,
        started=now,
        seconds=round(time.monotonic() - began, 3),
        results=results,
        plan=work.plan.id,
        shard=shard or (1, 1),
        cores=dispatcher.cores,
        omissions=tuple(omission for omission in work.omissions if omission.step != "shard"),
        commit=checkout.commit,
        branch=checkout.branch,
        clean=checkout.clean and not _any_untracked(workspace, work.jobs),
        history_key=workspace.history_key,
        filtered=options.may_have_filtered(results),
        instrumented=options.coverage or options.record or options.pdb,
        signal=signals.received,
        problems=(
            *[f"the run ended early: {dispatcher.error}"] * bool(dispatcher.error),
            *slots.endings.problems,
        ),
        may_be_empty=shard is not None or _explains_emptiness(work.omissions, results),
    )
    if found.permission.keeps_groups:
        record = replace(record, problems=(*record.problems, *linked_modules.scattered(relay.groups)))
    record = session.conclude(record, ending)
    record = _conclude(workspace, options, found, work.plan, record, report_dir, notes)
    if graph:
        from testrunner.app.steps import stored_traces

        observed = stored_traces.Observed(record, found, dispatcher.borrowed, graph, started.watch)
        notes += stored_traces.store(workspace, options, observed) if options.record else []

    record = replace(record, notes=(*work.plan.notes, *notes), rerun_command=command())
    if shard is None:  # a shard keeps its selectors as they are: `merge` checks them against the plan's id
        record = secrets.hide_in_jobs(record, masker)
    record, error = masker.value(record), dispatcher.error
    try:
        folder.write_reports(record, report_dir, junit)
        folder.finish_pytests_outputs(record, report_dir, ending.log, pytests_junit, masker.value)
    except RunnerError as unwritten:  # still save the history and print the summary
        error = error or unwritten
    notes += run_history.remember(workspace, record)
    github.publish(record, workspace.root, os.environ)
    terminal.show_pytest(
        masker.value("\n".join([*slots.endings.problems.values(), ending.summary])).splitlines()
    )
    if not (options.outcome and record.signal):  # `watch` stops runs all the time
        terminal.summary(record, report_dir, masker.value(notes))
    if passes and graph:
        passes.remember(observed)
        for note in masker.value(passes.notes):
            terminal(Notice(note, verbose=True))
    elif overview.failures(record):
        from testrunner.app.steps.passes import note_failures

        note_failures(workspace, record)
    if options.outcome:
        from testrunner.app.watch import head_start, outcome

        outcome.write(
            options.outcome, record, passes, may_start_early=head_start.is_harmless(survey, host.scratch)
        )
    if error:
        raise error
    return record.exit_code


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
    return _import_graph(workspace.tree, started.sources)


def _import_graph(tree: Tree, sources: SourceIndex) -> "Future[Graph]":
    """Build it in a thread, while the runner waits for other processes."""
    from concurrent.futures import ThreadPoolExecutor

    from testrunner.impact.by_imports.graph import Graph

    return ThreadPoolExecutor(1).submit(lambda: Graph(sources.references(tree)))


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


def _executor(workspace: Workspace, options: Options, found: Discovered) -> AbstractContextManager[Executor]:
    if options.cluster is None:
        return nullcontext(found.local)
    from testrunner.app.steps import cluster

    return cluster.connect(workspace, options, found)


def _conclude(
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
