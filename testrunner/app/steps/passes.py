"""The steps of a run with --changed: leaving out what has passed on this code, and remembering new passes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING

from msgspec.structs import replace

from testrunner.app.options import Options
from testrunner.app.workspace import Workspace
from testrunner.impact.passes import database, failures, settled, surroundings
from testrunner.impact.passes.database import Database
from testrunner.impact.traces.states import UNSTABLE
from testrunner.impact.traces.stored_form import members
from testrunner.masking import Masker
from testrunner.model import Omission, Selection
from testrunner.project.file_tree import digest
from testrunner.project.local_tree import LocalTree
from testrunner.protocol.observations import LISTED, READ
from testrunner.record import JobResult, RunRecord

if TYPE_CHECKING:
    from testrunner.app.steps.discovery import Discovered
    from testrunner.app.steps.stored_traces import Observed
    from testrunner.impact.traces.stored_form import Recording

_PARTIAL = "it ran only in part, or the run had a problem"
_REASON = "it has passed before, and nothing that it depends on has changed"


class Passes:
    def __init__(self, workspace: Workspace, options: Options) -> None:
        """This takes the snapshot of the files, so make it before any test process starts."""
        self.tree = LocalTree(workspace.root, workspace.state / "cache")
        self.written: set[str] = set()  # by the tests
        self.notes: list[str] = []  # on the jobs that have passed, but will run again
        self.accesses: set[str] = set()  # all that the jobs depend on, besides the tracked files
        self._workspace, self._options = workspace, options
        self._outputs = workspace.outputs_in(self.tree, options)
        self._arguments = options.pytest_arguments(that_matter=True)
        self._checked = ""  # the fingerprint of the surroundings
        self._ids: dict[str, str] = {}
        self._unchanged: set[str] = set()

    def check_surroundings(self) -> str:
        """Returns their fingerprint. It can be called early, while there is nothing else to do."""
        if not self._checked:
            options = self._options
            flags = (options.timeout, options.isolation, options.pytest, options.no_capture)
            self._checked = surroundings.fingerprint(self.tree.top, flags)
            with self._database() as known:
                surroundings.forget_if_libraries_differ(known)
        return self._checked

    @contextmanager
    def _database(self) -> Iterator[Database]:
        """A block that cannot use the database is given up, so its jobs run or are not remembered."""
        try:
            with database.opened(self._workspace.state / "cache") as known:
                yield known
        except database.Unusable as error:
            self._workspace.warn(f"Running without the earlier passes: {error}")

    @cached_property
    def _command(self) -> str:
        """Secrets are left out, since a digest could reveal a weak password."""
        command = (
            os.getcwd(),
            self._options.what_to_run,
            self._arguments,
            self._workspace.config.ignore_changes,
        )
        return digest(Masker(os.environ, self._arguments).with_placeholders(ascii(command)).encode())

    def all_unchanged(self) -> int:
        """The number of the command's jobs, if it is known without pytest that none has to run. Else 0."""
        found = None
        with self._database() as known:
            found = settled.find(known, self._command, self.tree, self._outputs)
        if not found or found.surroundings != self.check_surroundings():
            return 0
        with self._database() as known:
            return found.jobs if settled.has(known, self._command) else 0  # the check may have cleared it
        return 0

    def narrow(self, found: "Discovered") -> Selection:
        from testrunner.impact.passes.choice import Choice, choose
        from testrunner.impact.question import Question
        from testrunner.impact.traces.validity import trace_ids

        selection, ignore = found.selection, self._workspace.config.ignore_changes
        self._ids, choice = trace_ids(selection.jobs, self._arguments), Choice()
        question = Question(
            self.tree, selection.jobs, found.sources, (), "", ignore, self._arguments, self._outputs, True
        )
        packages = self.check_surroundings()
        with self._database() as known:
            choice = choose(known, question, self._ids, packages)
            self._unchanged = self._ids.keys() - choice.reasons.keys()
        for recording in choice.recordings:
            self._depend_on(recording)
        self.tree.finish_looking()
        skipped = set() if self._options.run_all else self._unchanged
        return replace(
            selection,
            jobs=tuple(job for job in selection.jobs if job.key not in skipped),
            omissions=(
                *selection.omissions,
                *(Omission(key, "unchanged", _REASON) for key in sorted(skipped)),
            ),
            reasons=choice.reasons,
        )

    def _depend_on(self, recording: "Recording") -> None:
        self.accesses.update(recording.touched, (f"{READ}:{path}" for path in recording.loaded))

    def remember(self, observed: "Observed") -> None:
        from testrunner.impact.passes.recorder import PassRecorder
        from testrunner.impact.traces.stored_form import Traces

        tree, options, record, found = self.tree, self._options, observed.record, observed.found
        started = [result for result in record.results if result.attempts]
        failed = _failed(record)
        whole = [] if record.problems or options.pdb else [r for r in started if self._ran_whole(r)]
        recorder = PassRecorder(tree, observed.graph.result(), self._outputs)
        head = observed.feed(recorder, tree, started, self._ids, self._checked)
        counted = {self._ids[result.job.key] for result in whole}
        with self._database() as known:
            outlines = known.outlines(map(tree.fingerprint, recorder.loaded))
            traces = recorder.finish(head, [Traces(outlines=outlines)], record.cores)
            recording = _without(traces.recordings[0], counted)
            passed = {trace.id for trace in recording.traces if not trace.flaw}
            if passed and surroundings.add_libraries(known, recorder.library_files, tree.taken):
                known.add(replace(traces, recordings=(recording,)), outlines)
            else:
                passed = set()
            self.notes = [
                f"{key} is not remembered: {trace.flaw}."
                for trace in recording.traces
                if trace.flaw and (key := trace.id.rpartition(" ")[0]) not in failed
            ]
            self.written = recorder.written
            self._depend_on(recording)
            good = {key for key, name in self._ids.items() if name in passed} | (self._unchanged - failed)
            explained = {result.job.key for result in started if self._ran_whole(result)} & (
                failed - self._unchanged
            )
            failures.update(known, passed=good, explained=explained, others=failed - explained)
            if good and good == self._ids.keys() and not record.problems:
                self._settle(known, found)
        tree.save()

    def _ran_whole(self, result: JobResult) -> bool:
        job, options = result.job, self._options
        is_narrowed = job.select or job.deselect or job.rerun or options.keyword or options.marker
        return not (is_narrowed or options.is_stateful or (result.deselected and self._arguments))

    def _settle(self, known: Database, found: "Discovered") -> None:
        tree, jobs = self.tree, found.selection.jobs
        if not any(job.settings.always_run for job in jobs):
            folders = (f"{LISTED}:{tree.path_of(folder)}" for folder in found.local.survey.folders)
            loose = (each for each in self.accesses if each.removeprefix(f"{READ}:") not in tree.tracked)
            head = settled.Settled(len(jobs), self._checked)
            settled.note(known, self._command, head, tree, self._outputs, [*loose, *folders])


def _without(recording: "Recording", counted: set[str]) -> "Recording":
    """Give a flaw to each trace that is not `counted`, or that has an input which was touched during the run."""
    flaws = {
        position: f"{access.partition(':')[2]} was touched during the run"
        for access, (state, jobs) in recording.touched.items()
        if state == UNSTABLE
        for position in members(int(jobs, 16))
    }
    traces = (
        replace(trace, flaw=trace.flaw or flaws.get(position, "" if trace.id in counted else _PARTIAL))
        for position, trace in enumerate(recording.traces)
    )
    return replace(recording, traces=tuple(traces))


def _failed(record: RunRecord) -> set[str]:
    return {job.key for job, case in record.cases() if case.outcome.is_failure or case.flaky}


def note_failures(workspace: Workspace, record: RunRecord) -> None:
    """For a run without --changed. What has failed there must run again, whatever passes it has."""
    if database.exists(cache := workspace.state / "cache"):
        with suppress(database.Unusable), database.opened(cache) as known:
            failures.update(known, passed=(), explained=(), others=_failed(record))
