"""Selecting jobs by change: reading the traces and changed files, and explaining what `impact/` decides."""

from collections import Counter

import msgspec
from msgspec.structs import replace

from testrunner import files
from testrunner.app.options import Options
from testrunner.app.steps import stored_traces
from testrunner.app.workspace import Workspace
from testrunner.errors import RunnerError
from testrunner.history.store import StoreError
from testrunner.impact import changed_files
from testrunner.impact.by_imports import blind_spots
from testrunner.impact.decisions import Decider, Decision
from testrunner.impact.file_kinds import Kind
from testrunner.impact.question import Question
from testrunner.impact.reasons import Ground
from testrunner.impact.traces import stored_form
from testrunner.impact.traces.states import state_of
from testrunner.impact.traces.stored_form import EarlierTraces, Knowledge
from testrunner.model import Evidence, Omission, Plan, Selection, Value
from testrunner.project import packages
from testrunner.project.file_tree import is_clutter, is_within
from testrunner.project.source_index import SourceIndex
from testrunner.protocol.observations import VARIABLE
from testrunner.record import RunRecord

_MOST_NAMED = 20  # changed files


class _EarlierKnowledge(Value, frozen=True):
    traces: EarlierTraces = EarlierTraces()


def gather(workspace: Workspace, options: Options, *, shared: bool, use_store: bool) -> Evidence:
    """Find the merge base and load the traces. With `shared`, nothing comes from the local history."""
    if options.changed_since:
        workspace.require_git("--changed-since")
    tree = workspace.tree
    base = changed_files.merge_base(tree, options.changed_since) if options.changed_since else ""
    notes: list[str] = []
    sets = [] if shared else stored_traces.StoredTraces(workspace.local_store, workspace, notes.append).sets
    try:
        if use_store and (store := workspace.shared_store):
            sets += stored_traces.StoredTraces(store, workspace, notes.append).sets
    except StoreError as error:
        if shared:
            raise
        notes.append(f"Selecting without the shared traces: {error}")
    traces, outputs = stored_form.join(sets), workspace.outputs_in(tree, options)
    accesses = {access for recording in traces.recordings for access in recording.touched} if shared else ()
    loose = sorted(
        access
        for access in accesses
        if access.startswith(VARIABLE) or access.partition(":")[2] not in tree.tracked
    )
    knowledge = Knowledge(
        stored_form.compact(traces),
        packages.fingerprint(tree.top) if traces.recordings else "",
        {access: state_of(tree, access, outputs) for access in loose},
        blind_spots.look_outside(tree) if shared else None,
        tuple(notes),
    )
    return Evidence(base, msgspec.json.encode(knowledge))


def apply(
    workspace: Workspace,
    options: Options,
    selection: Selection,
    sources: SourceIndex,
    evidence: Evidence,
) -> Selection:
    """The jobs that the changes can affect, with a reason for each job kept or left out."""
    knowledge = knowledge_in(evidence)
    question = _question(workspace, options, selection, sources, evidence.merge_base)
    decider = Decider(question, knowledge)
    notes = (*selection.notes, *knowledge.notes, *_outdated(knowledge), _changes(question, options))
    if why := decider.why_everything():
        reasons = {job.key: Ground.EVERYTHING.because(why) for job in selection.jobs}
        return replace(selection, reasons=reasons, notes=(*notes, f"Everything runs: {why}."))
    decisions = decider.decisions()
    notes += (_summary(question, decisions, options.audit),)
    skipped = {key: decision.reason for key, decision in decisions.items() if not decision.runs}
    reasons = {key: decision.reason for key, decision in decisions.items() if decision.runs}
    if options.audit:
        reasons |= {key: Ground.AUDIT.because(reason) for key, reason in skipped.items()}
        return replace(selection, reasons=reasons, notes=notes)
    jobs = tuple(job for job in selection.jobs if job.key in reasons)
    omissions = (Omission(key, "impact", reason) for key, reason in skipped.items())
    return Selection(jobs, (*selection.omissions, *omissions), reasons, notes)


def _outdated(knowledge: Knowledge) -> list[str]:
    traces = (trace for recording in knowledge.traces.recordings for trace in recording.traces)
    if not any(trace.id and trace.flaw == stored_form.OUTDATED for trace in traces):
        return []
    return [
        "Some traces are from an earlier release, and lack variables and native reads. Record again to use them."
    ]


def knowledge_in(evidence: Evidence) -> Knowledge:
    try:
        if not evidence.traces.startswith(b"{"):  # a plan or pin of an earlier release
            return Knowledge(
                msgspec.msgpack.decode(evidence.traces, type=_EarlierKnowledge).traces.upgraded()
            )
        knowledge = msgspec.json.decode(evidence.traces, type=Knowledge)
    except msgspec.DecodeError as error:
        raise RunnerError(
            f"the traces that the shards share cannot be read: {error}. Give all shards the same testrunner."
        ) from error
    return replace(knowledge, traces=stored_form.expand(knowledge.traces))


def _question(
    workspace: Workspace, options: Options, selection: Selection, sources: SourceIndex, base: str
) -> Question:
    tree = workspace.tree
    if options.determine_from:
        paths = changed_files.parse_list(
            files.read_text(options.determine_from, "the --determine-from list"), tree
        )
        paths += changed_files.former_names(tree, paths)
    else:
        paths = changed_files.since(tree, base)
    outputs = workspace.outputs_in(tree, options)
    # Drop caches and the runner's own output files, which would make an empty diff look like a change.
    paths = [
        path
        for path in paths
        if not is_clutter(path) and (path in tree.tracked or not is_within(path, outputs))
    ]
    paths += sorted(set(tree.through_links(paths)).difference(paths))
    ignore, arguments = workspace.config.ignore_changes, options.pytest_arguments()
    return Question(tree, selection.jobs, sources, paths, base, ignore, arguments, outputs)


def _changes(question: Question, options: Options) -> str:
    base = question.merge_base[:10]
    since = f" since {options.changed_since} (merge base {base})" if base else ""
    paths = sorted(set(question.changed))
    more = f" and {len(paths) - _MOST_NAMED:,} more" if len(paths) > _MOST_NAMED else ""
    return f"Changed{since}: {', '.join(paths[:_MOST_NAMED]) or 'nothing'}{more}."


def _summary(question: Question, decisions: dict[str, Decision], audit: bool) -> str:
    """Return the summary for the user: how many jobs are skipped, by traces and by the import graph."""
    counted = [path for path in question.changed if not question.ignores(path)]
    if not counted:
        subject = "Every changed file is ignored"
    elif all(question.kind(path) is Kind.DOCUMENTATION for path in counted):
        subject = "Only documentation changed"
    else:
        subject = f"{len(counted)} {'file' if len(counted) == 1 else 'files'} changed"
    skipped = Counter(decision.traced for decision in decisions.values() if not decision.runs)
    basis = f": {skipped[True]} by their traces, {skipped[False]} by the import graph" if skipped else ""
    verb = "would skip" if audit else "skips"
    untraced = sum(not decision.traced for decision in decisions.values() if decision.runs)
    hint = f" {untraced} of those that run have no valid trace; --record makes them." if untraced else ""
    return f"{subject}. Selection {verb} {skipped.total()} of {len(decisions)} jobs{basis}.{hint}"


def audit(plan: Plan, record: RunRecord) -> list[str]:
    """Return the notes for --audit: each failure in a job that selection would have skipped."""
    spared = [each for each in record.results if plan.reasons.get(each.job.key, "").startswith(Ground.AUDIT)]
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
