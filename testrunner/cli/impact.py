"""Selecting jobs by change: gathering the evidence, asking the question, and wording the answer."""

from collections import Counter
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import msgspec
from msgspec.structs import replace

from testrunner import files
from testrunner.cli import memory, tracing
from testrunner.cli.options import Options
from testrunner.cli.workspace import Workspace
from testrunner.errors import RunnerError
from testrunner.history.store import StoreError
from testrunner.impact import changed, context, trace
from testrunner.impact.kinds import Kind
from testrunner.impact.question import Question
from testrunner.impact.reasons import Ground
from testrunner.impact.trace import Knowledge
from testrunner.impact.tree import Tree, is_clutter, is_within, state_of
from testrunner.impact.verdicts import Judge, Verdict
from testrunner.model import Evidence, Omission, Selection, Source

_tree = cache(Tree)


@cache
def _listed(path: Path) -> str:
    """Standard input can be read only once."""
    return files.read_text(path, "the --determine-from list")


def gather(workspace: Workspace, options: Options, *, shared: bool) -> Evidence:
    tree = _tree(workspace.root)
    base = changed.merge_base(tree, options.changed_since) if options.changed_since else ""
    notes: list[str] = []
    sets = [] if shared else tracing.Shelf(memory.local_store(workspace), workspace, notes.append).sets
    try:
        if store := memory.shared_store(workspace):
            sets += tracing.Shelf(store, workspace, notes.append).sets
    except StoreError as error:
        if shared:
            raise
        notes.append(f"Selecting without the shared traces: {error}")
    traces, outputs = trace.join(sets), tracing.outputs(workspace, options, tree)
    accesses = {access for recording in traces.recordings for access in recording.touched} if shared else ()
    loose = sorted(access for access in accesses if access.partition(":")[2] not in tree.tracked)
    knowledge = Knowledge(
        trace.compact(traces),
        context.packages(tree.top) if traces.recordings else "",
        {access: state_of(tree, access, outputs) for access in loose},
        context.switches(traces.outlines.values()),
        tuple(notes),
    )
    return Evidence(base, msgspec.msgpack.encode(knowledge))


def apply(
    workspace: Workspace,
    options: Options,
    selection: Selection,
    sources: Mapping[str, Source],
    evidence: Evidence,
) -> Selection:
    knowledge = _knowledge(evidence)
    question = _question(workspace, options, selection, sources, evidence.merge_base)
    judge = Judge(question, knowledge)
    notes = (*selection.notes, *knowledge.notes)
    if why := judge.why_everything():
        reasons = {job.key: Ground.EVERYTHING.because(why) for job in selection.jobs}
        return replace(selection, reasons=reasons, notes=(*notes, f"Everything runs: {why}."))
    verdicts = judge.verdicts()
    notes += (_account(question, verdicts, options.audit),)
    skipped = {key: verdict.reason for key, verdict in verdicts.items() if not verdict.runs}
    reasons = {key: verdict.reason for key, verdict in verdicts.items() if verdict.runs}
    if options.audit:
        reasons |= {key: Ground.AUDIT.because(reason) for key, reason in skipped.items()}
        return replace(selection, reasons=reasons, notes=notes)
    jobs = tuple(job for job in selection.jobs if job.key in reasons)
    omissions = (Omission(key, "impact", reason) for key, reason in skipped.items())
    return Selection(jobs, (*selection.omissions, *omissions), reasons, notes)


def _knowledge(evidence: Evidence) -> Knowledge:
    try:
        knowledge = msgspec.msgpack.decode(evidence.traces, type=Knowledge)
    except msgspec.DecodeError as error:
        raise RunnerError(
            f"the traces that the shards share cannot be read: {error}. Give all shards the same testrunner."
        ) from error
    return replace(knowledge, traces=trace.expand(knowledge.traces))


def _question(
    workspace: Workspace, options: Options, selection: Selection, sources: Mapping[str, Source], base: str
) -> Question:
    tree = _tree(workspace.root)
    if options.determine_from:
        paths = changed.parse_list(_listed(options.determine_from), tree)
        paths += changed.former_names(tree, paths)
    else:
        paths = changed.since(tree, base)
    outputs = tracing.outputs(workspace, options, tree)
    # What running tests leaves behind is no change, so it cannot make an empty diff look like a real one.
    paths = [
        path
        for path in paths
        if not is_clutter(path) and (path in tree.tracked or not is_within(path, outputs))
    ]
    ignore, arguments = workspace.config.ignore_changes, tracing.arguments(options)
    return Question(tree, workspace.state, selection.jobs, sources, paths, base, ignore, arguments, outputs)


def _account(question: Question, verdicts: dict[str, Verdict], audit: bool) -> str:
    """How much is skipped, and on what basis."""
    counted = [path for path in question.changed if not question.ignores(path)]
    if not counted:
        subject = "Every changed file is ignored"
    elif all(question.kind(path) is Kind.DOCUMENTATION for path in counted):
        subject = "Only documentation changed"
    else:
        subject = f"{len(counted)} {'file' if len(counted) == 1 else 'files'} changed"
    skipped = Counter(verdict.traced for verdict in verdicts.values() if not verdict.runs)
    basis = f": {skipped[True]} by their traces, {skipped[False]} by the import graph" if skipped else ""
    verb = "would skip" if audit else "skips"
    untraced = sum(not verdict.traced for verdict in verdicts.values() if verdict.runs)
    hint = f" {untraced} of those that run have no valid trace; --record makes them." if untraced else ""
    return f"{subject}. Selection {verb} {skipped.total()} of {len(verdicts)} jobs{basis}.{hint}"
