"""Keeping a run's traces in the history, and reading them back."""

import os
from collections.abc import Callable
from pathlib import Path

import msgspec

from testrunner import files
from testrunner.app.steps import run_history
from testrunner.app.workspace import Workspace
from testrunner.cli.options import Options
from testrunner.errors import RunnerError
from testrunner.execution.host import Host
from testrunner.history import traces as stored
from testrunner.history.store import Store
from testrunner.impact.by_imports.graph import Graph, facts_of
from testrunner.impact.traces import stored_form, validity
from testrunner.impact.traces.stored_form import Recording, Trace, Traces
from testrunner.model import JobResult, RunRecord
from testrunner.project.file_tree import Tree

# With these, the same arguments run other cases next time.
_STATEFUL = {"--lf", "--last-failed", "--sw", "--stepwise", "--sw-skip", "--stepwise-skip", "--testmon"}
_NOT_UPLOADED = "The upload of the traces failed: {} They are kept in .testrunner/history."


def arguments(options: Options) -> list[str]:
    """All that every job's pytest is told beyond the project's files."""
    filters = [f"{flag}={text}" for flag, text in (("-k", options.keyword), ("-m", options.marker)) if text]
    return [*filters, *options.passthrough, *os.environ.get("PYTEST_ADDOPTS", "").split()]


def outputs(workspace: Workspace, options: Options, tree: Tree) -> list[str]:
    """The paths in the checkout that the runner itself reads or writes, and that no test depends on."""
    given = (options.report_dir, options.junit_xml, options.determine_from, options.plan, options.times)
    places = [path for path in (*given, getattr(options, "output", None)) if path]
    places += [
        workspace.root / name for name in (workspace.config.times_file, workspace.config.store) if name
    ]
    resolved = (Path(place).resolve() for place in places)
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
                self.sets.append(stored_form.expand(msgspec.json.decode(bundle.traces, type=Traces)))
            except (ValueError, RecursionError) as error:
                note(f"Skipped stored traces: {store.url}/{key} is damaged: {error}.")

    def add(self, new: Traces, tidy: bool) -> None:
        content = msgspec.json.encode(stored_form.compact(stored_form.join([new, *self.sets])))
        stored.write(self._store, self._key, stored_form.VERSION, content, self._bundles, tidy)


def import_graph(workspace: Workspace) -> Graph:
    return Graph(facts_of(Tree(workspace.root), workspace.state))


def store(
    workspace: Workspace, options: Options, record: RunRecord, host: Host, graph: Graph, since: float
) -> list[str]:
    """Returns what the user should know. Nothing here changes the verdict."""
    from testrunner.impact.traces.recorder import TraceRecorder, read_job

    told = arguments(options)
    started = [result for result in record.results if result.attempts]
    results = [
        result for result in started if not (result.job.select or result.job.deselect or result.job.rerun)
    ]
    if options.last_failed or _STATEFUL.intersection(told) or not results:
        return ["Recorded no traces: only a module that runs whole gives one."] if started else []
    tree = Tree(workspace.root)
    recorder = TraceRecorder(tree, graph, outputs(workspace, options, tree), since)
    for result in results:
        modules = [tree.path_of(module) for module in result.job.modules]
        seen = read_job(host.artifacts / files.slug(result.job.id))
        recorder.add(_entry(result, record, told), modules, host.borrowing.of(result.job), seen)
    notes: list[str] = []
    places = [StoredTraces(run_history.local_store(workspace), workspace, notes.append)]
    try:
        if workspace.feeds_history and (shared := run_history.shared_store(workspace)):
            places.append(StoredTraces(shared, workspace, notes.append))
    except RunnerError as error:
        notes.append(_NOT_UPLOADED.format(error))
    head = Recording(record.id, record.started, record.commit, validity.packages(tree.top), {}, ())
    known = {
        value: parts for place in places for each in place.sets for value, parts in each.outlines.items()
    }
    new = recorder.finish(head, known, record.cores)
    for place in places:
        is_local = place is places[0]
        try:
            place.add(new, tidy=is_local)
        except RunnerError as error:
            notes.append(
                f"The traces could not be stored: {error}" if is_local else _NOT_UPLOADED.format(error)
            )
    return [_summary(new.recordings[0]), *notes]


def _entry(result: JobResult, record: RunRecord, told: list[str]) -> Trace:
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
    return Trace(validity.trace_id(job, told), flaw, seconds, split)


def _summary(recording: Recording) -> str:
    flawed = [each for each in recording.traces if each.flaw]
    sentence = f"Recorded traces of {len(recording.traces) - len(flawed)} of {len(recording.traces)} jobs."
    return f"{sentence} Not of {flawed[0].id.rpartition(' ')[0]}: {flawed[0].flaw}." if flawed else sentence
