"""Keeping a run's traces in the history, and reading them back."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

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
from testrunner.model import JobResult, RunRecord
from testrunner.project import implicit_submodules, packages
from testrunner.project.file_tree import Tree
from testrunner.project.source_index import SourceIndex

# These options make pytest choose cases from the previous run, so a trace would not hold next time.
_STATEFUL = {"--lf", "--last-failed", "--sw", "--stepwise", "--sw-skip", "--stepwise-skip", "--testmon"}
_NOT_UPLOADED = "The upload of the traces failed: {} They are kept in .testrunner/history."


def arguments(options: Options) -> list[str]:
    """Return the arguments that every job's pytest gets from the command line and PYTEST_ADDOPTS."""
    filters = [f"{flag}={text}" for flag, text in (("-k", options.keyword), ("-m", options.marker)) if text]
    return [*filters, *options.passthrough, *os.environ.get("PYTEST_ADDOPTS", "").split()]


def outputs(workspace: Workspace, options: Options, tree: Tree) -> list[str]:
    """The paths in the checkout that the runner itself reads or writes, and that no test depends on."""
    resolved = map(Path.resolve, [*options.paths, *workspace.outputs])
    return [
        path.relative_to(tree.top).as_posix()
        for path in resolved
        if tree.top in path.parents and path != workspace.root and path not in workspace.root.parents
    ]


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


def import_graph(workspace: Workspace, sources: SourceIndex) -> "Future[Graph]":
    """Build the import graph in a thread, since a core is idle while the first server imports."""
    return ThreadPoolExecutor(1).submit(lambda: Graph(sources.references(workspace.tree)))


def store(
    workspace: Workspace,
    options: Options,
    record: RunRecord,
    found: Discovered,
    borrowed: set[str],
    graph: "Future[Graph]",
    watch: OpenWatch | None,
) -> list[str]:
    """Store the run's traces, and return notes for the user. A failed upload does not fail the run."""
    from testrunner.impact.traces.recorder import TraceRecorder, read_job

    told = arguments(options)
    started = [result for result in record.results if result.attempts]
    results = [
        result for result in started if not (result.job.select or result.job.deselect or result.job.rerun)
    ]
    if options.last_failed or _STATEFUL.intersection(told) or not results:
        return ["Recorded no traces: only a module that runs whole gives one."] if started else []
    tree, scratch = Tree(workspace.root), found.local.host.scratch
    recorder = TraceRecorder(tree, graph.result(), outputs(workspace, options, tree), workspace.opened)
    ids = validity.trace_ids((result.job for result in results), told)
    lent = borrowed | implicit_submodules.imported_by(found.selection.jobs, found.sources)
    for result in results:
        modules = [tree.path_of(module) for module in result.job.modules]
        seen = read_job(scratch.artifacts_of(result.job), scratch.artifacts / ARTIFACTS)
        used = sorted(implicit_submodules.named_by(result.job, found.sources) & lent)
        recorder.add(_entry(result, record, ids[result.job.key]), modules, used, seen)
    if watch:
        watch.close()
        recorder.add_native_reads(watch)
    notes: list[str] = []
    places = [StoredTraces(workspace.local_store, workspace, notes.append)]
    try:
        if workspace.feeds_history and (shared := workspace.shared_store):
            places.append(StoredTraces(shared, workspace, notes.append))
    except RunnerError as error:
        notes.append(_NOT_UPLOADED.format(error))
    head = Recording(
        record.id,
        record.started,
        record.commit,
        packages.fingerprint(tree.top),
        {},
        (),
        saw_all_opens=bool(watch and watch.is_complete),
    )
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
