"""Keeping a run's traces in the history, and reading them back."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING

import msgspec

from testrunner.app.options import Options
from testrunner.app.steps.discovery import Discovered
from testrunner.app.workspace import Workspace
from testrunner.errors import RunnerError
from testrunner.execution.controller import ARTIFACTS
from testrunner.history import traces as stored
from testrunner.history.store import Store
from testrunner.impact.by_imports.graph import Graph
from testrunner.impact.traces import stored_form, validity
from testrunner.impact.traces.open_watch import OpenWatch
from testrunner.impact.traces.stored_form import Recording, Trace, Traces
from testrunner.project import implicit_submodules, packages
from testrunner.project.file_tree import Tree
from testrunner.record import JobResult, RunRecord

if TYPE_CHECKING:
    from testrunner.impact.traces.recorder import TraceRecorder

_NOT_UPLOADED = "The upload of the traces failed: {} They are kept in .testrunner/history."


class StoredTraces:
    """The traces that one store has for this history key."""

    def __init__(self, store: Store, workspace: Workspace, note: Callable[[str], object]) -> None:
        self._store, self._key = store, workspace.history_key
        self._bundles = stored.read(store, self._key, stored_form.VERSION, note)
        self.sets: list[Traces] = []
        for key, bundle in self._bundles.items():
            try:
                self.sets.append(stored_form.decode(bundle.traces, bundle.version))
            except (ValueError, RecursionError) as error:
                note(f"Skipped stored traces: {store.url}/{key} is damaged: {error}.")

    def add(self, new: Traces, tidy: bool) -> None:
        content = msgspec.json.encode(stored_form.compact(stored_form.join([new, *self.sets])))
        stored.write(self._store, self._key, stored_form.VERSION, content, self._bundles, tidy)


@dataclass(frozen=True)
class Observed:
    """What the tracers and the watch on opened files saw of a run."""

    record: RunRecord
    found: Discovered
    borrowed: set[str]  # the submodules that jobs used without importing them
    graph: "Future[Graph]"
    watch: OpenWatch | None

    def feed(
        self,
        recorder: "TraceRecorder",
        tree: Tree,
        results: Sequence[JobResult],
        ids: Mapping[str, str],
        packages: str,
    ) -> Recording:
        """Give the recorder these jobs' traces. Returns the head of the recording."""
        from testrunner.impact.traces.recorder import read_job

        record, found, watch, scratch = self.record, self.found, self.watch, self.found.local.host.scratch
        lent = self.borrowed | implicit_submodules.imported_by(found.selection.jobs, found.sources)
        for result in results:
            modules = [tree.path_of(module) for module in result.job.modules]
            seen = read_job(scratch.artifacts_of(result.job), scratch.artifacts / ARTIFACTS)
            used = sorted(implicit_submodules.named_by(result.job, found.sources) & lent)
            recorder.add(_entry(result, record, ids[result.job.key]), modules, used, seen)
        if watch:
            watch.close()
            recorder.add_native_reads(watch)
        is_complete = bool(watch and watch.is_complete)
        return Recording(
            record.id, record.started, record.commit, packages, {}, (), saw_all_opens=is_complete
        )


def store(workspace: Workspace, options: Options, observed: Observed) -> list[str]:
    """Store the run's traces, and return notes for the user. A failed upload does not fail the run."""
    from testrunner.impact.traces.recorder import TraceRecorder

    record = observed.record
    started = [result for result in record.results if result.attempts]
    results = [
        result for result in started if not (result.job.select or result.job.deselect or result.job.rerun)
    ]
    if options.is_stateful or not results:
        return ["Recorded no traces: only a module that runs whole gives one."] if started else []
    tree = Tree(workspace.root)
    recorder = TraceRecorder(
        tree, observed.graph.result(), workspace.outputs_in(tree, options), workspace.opened
    )
    ids = validity.trace_ids((result.job for result in results), options.pytest_arguments())
    head = observed.feed(recorder, tree, results, ids, packages.fingerprint(tree.top))
    notes: list[str] = []
    places = [StoredTraces(workspace.local_store, workspace, notes.append)]
    try:
        if workspace.feeds_history and (shared := workspace.shared_store):
            places.append(StoredTraces(shared, workspace, notes.append))
    except RunnerError as error:
        notes.append(_NOT_UPLOADED.format(error))
    new = recorder.finish(head, [each for place in places for each in place.sets], record.cores)
    for place in places:
        is_local = place is places[0]
        try:
            place.add(new, tidy=is_local)
        except RunnerError as error:
            notes.append(
                f"The traces could not be stored: {error}" if is_local else _NOT_UPLOADED.format(error)
            )
    return [_summary(new.recordings[0]), *notes]


def _entry(result: JobResult, record: RunRecord, trace_id: str) -> Trace:
    job, piece = result.job, result.job.piece
    flaw = ""
    if not result.passed or any(case.flaky for case in result.cases):
        flaw = "it failed or was cut short when it was traced"
    elif job.settings.setup:
        flaw = "its setup commands are not traced"
    seconds = round(sum(attempt.seconds for attempt in result.attempts), 3)
    split = (
        (f"{record.plan} {record.commit} {result.digest}", piece.index, piece.count) if piece else ("", 1, 1)
    )
    return Trace(trace_id, flaw, seconds, split)


def _summary(recording: Recording) -> str:
    flawed = [each for each in recording.traces if each.flaw]
    sentence = f"Recorded traces of {len(recording.traces) - len(flawed)} of {len(recording.traces)} jobs."
    return f"{sentence} Not of {flawed[0].id.rpartition(' ')[0]}: {flawed[0].flaw}." if flawed else sentence
