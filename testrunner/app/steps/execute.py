"""Carrying out a machine's workload, with its progress on the terminal."""

from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from testrunner.app.options import Options
from testrunner.app.steps import chance, report_folder, session
from testrunner.app.steps.discovery import Discovered
from testrunner.app.steps.repeats import Repeats
from testrunner.app.steps.run_context import RunContext
from testrunner.app.steps.signals import Signals
from testrunner.app.workspace import Workspace
from testrunner.errors import ExitCode
from testrunner.execution.controller import Closing
from testrunner.execution.dispatcher import Dispatcher, Policy
from testrunner.execution.relay import Relay
from testrunner.execution.slots.endings import SlotEndings
from testrunner.execution.tasks import Executor
from testrunner.planning.admission import Admission
from testrunner.planning.workload import Workload
from testrunner.project import implicit_submodules
from testrunner.record import JobResult
from testrunner.reporting import isolation_notes, rerun_commands
from testrunner.reporting.terminal import listing
from testrunner.reporting.terminal.listener import NotesOnly, Terminal


@dataclass(frozen=True)
class Executed:
    work: Workload  # as admitted to the hardware
    results: tuple[JobResult, ...]
    notes: list[str]
    report_dir: Path
    terminal: Terminal
    dispatcher: Dispatcher
    relay: Relay
    slots: SlotEndings
    closing: Closing


def show_plan(this: RunContext, work: Workload) -> int:
    with _executor(this.workspace, this.options, this.found) as executor:
        executor.prepare(work.jobs)
        jobs = tuple(_admission(this.options, executor).admit_all(work.jobs))
    listing.print_plan(
        *this.masker.value((jobs, work.omissions, work.plan)), this.options.json, this.options.verbose
    )
    return ExitCode.PASSED if this.found.selection.jobs else ExitCode.NO_TESTS


def execute(
    this: RunContext, work: Workload, quarantined: Callable[[str], bool], signals: Signals
) -> Executed:
    options, found, masker, survey = this.options, this.found, this.masker, this.found.local.survey
    host, controller = this.started.host, this.started.controller
    jobs = chance.seeded(work.jobs, options, this.started.invocation.hash_seed)
    coming = Repeats(jobs, options, survey).first if options.repeats else jobs
    slots = found.local.share_sessions(coming if options.cluster is None else (), signals.stop)
    with _executor(this.workspace, options, found) as executor:
        executor.prepare(coming)  # the servers import while torch is asked for the hardware
        admission = _admission(options, executor)
        work = replace(work, jobs=tuple(admission.admit_all(jobs)))
        report_dir = report_folder.prepare(
            this.workspace.state, this.id, options.report_dir, [this.junit, this.pytests_junit]
        )
        repeats = Repeats(work.jobs, options, survey) if options.repeats else None
        policy = Policy(
            session.most_failures(this.workspace, options, survey),
            quarantined,
            admission.admit,
            work.timings,
            masker,
            report_dir,
            host.scratch.path,
            partial(repeats.hear, report_dir) if repeats else None,
        )
        with _terminal(this, work) as terminal, closing(slots):
            signals.defer(host.abandon)
            terminal.show_pytest(masker.value(survey.header))
            jobs, listener = (
                (repeats.first, partial(repeats.show, terminal)) if repeats else (work.jobs, terminal)
            )
            relay = Relay(
                controller.tell, {job.id: sum(found.sources[m].cases for m in job.modules) for job in jobs}
            )
            dispatcher = Dispatcher(
                jobs, executor, controller, relay, policy, listener, signals.stop, this.began
            )
            _ = this.graph  # it is built while the jobs run
            results = dispatcher.run()
    controller.tell(*slots.endings.outputs)
    ending = controller.finish(signals.stop)
    host.servers.kill()
    if (visit := this.started.visit) and options.cluster is None:
        visit.wants_servers = True
        visit.afterwards.callback(found.local.keep_for_later, found.selection.jobs)
    notes = [
        *implicit_submodules.notes(dispatcher.borrowed),
        *isolation_notes.shared_processes(slots.endings.shared),
        *slots.endings.notes,
        *(repeats.notes(dispatcher.cores) if repeats else ()),
        *[f"Shuffled the cases with the seed {options.shuffle}."] * (options.shuffle is not None),
    ]
    results = repeats.results() if repeats else results
    return Executed(work, results, notes, report_dir, terminal, dispatcher, relay, slots.endings, ending)


def _admission(options: Options, executor: Executor) -> Admission:
    return Admission(options.backend, options.require_backend, lambda: executor.hardware)


def _terminal(this: RunContext, work: Workload) -> Terminal:
    return (NotesOnly if this.options.controller else Terminal)(
        this.options.verbose,
        this.options.interactive,
        lambda job, case: rerun_commands.rerun(this.rerun_command(), job, case),
        this.masker.value(work.plan.notes),
    )


def _executor(workspace: Workspace, options: Options, found: Discovered) -> AbstractContextManager[Executor]:
    if options.cluster is None:
        return nullcontext(found.local)
    from testrunner.app.steps import cluster

    return cluster.connect(workspace, options, found)
