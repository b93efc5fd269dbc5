"""Deciding whether the changes can affect each job: by its trace where that is valid, else by imports."""

from collections.abc import Sequence
from typing import NamedTuple

from testrunner.impact.context import trace_id
from testrunner.impact.edits import Versions
from testrunner.impact.kinds import Kind
from testrunner.impact.question import Question
from testrunner.impact.reasons import Ground
from testrunner.impact.static import Static
from testrunner.impact.trace import Trace, Traces
from testrunner.impact.traced import Traced
from testrunner.model import Job, Value


class Knowledge(Value, frozen=True):
    """All that selection reads beyond the checkout's own files, and that could differ between shards."""

    traces: Traces = Traces()
    packages: str = ""
    states: dict[str, str] = {}  # for the accesses in the traces that git does not vouch for
    notes: tuple[str, ...] = ()


class Verdict(NamedTuple):
    runs: bool
    reason: str
    traced: bool = False  # a valid trace was the basis


class Entry(NamedTuple):
    """Where a job's trace, or one piece's, is."""

    traced: Traced
    position: int
    trace: Trace


class Judge:
    def __init__(self, question: Question, knowledge: Knowledge) -> None:
        self._question, self._knowledge = question, knowledge
        self._changed = [path for path in question.changed if not question.ignores(path)]
        self._static = Static(question, self._changed)
        versions = Versions(question.tree, knowledge.traces.outlines)
        self._recordings = [Traced(question, each, versions) for each in knowledge.traces.recordings]
        entries: dict[str, list[Entry]] = {}
        for traced in self._recordings:
            for position, trace in enumerate(traced.recording.traces):
                entries.setdefault(trace.id, []).append(Entry(traced, position, trace))
        self._entries = {job.key: entries.get(trace_id(job, question.arguments), []) for job in question.jobs}
        self._drift: dict[Traced, str] = {}

    def why_everything(self) -> str:
        """The reason that no job can be skipped, if there is one."""
        if not self._question.changed:
            if self._question.merge_base:
                return "nothing differs from the merge base, as on the base branch itself"
            return "the list of changed files is empty, as when the command that makes it fails"
        for path in self._changed:
            if reason := self._unknown(path):
                return reason
        untraced = (
            path
            for path in self._changed
            if self._question.kind(path) is Kind.PYTHON and not self._is_traced(path)
        )
        return next(filter(None, map(self._static.unknown, untraced)), "")

    def verdicts(self) -> dict[str, Verdict]:
        """By job key."""
        found = self._by_traces()
        canaries = self._canaries()
        return {
            job.key: self._verdict(job, found.get(job.key, ""), canaries.get(job.key, ""))
            for job in self._question.jobs
        }

    def _verdict(self, job: Job, by_trace: str, canary: str) -> Verdict:
        question, entries = self._question, self._entries[job.key]
        if (question.tree.top / question.paths_of(job)[0]).is_dir():
            return Verdict(True, Ground.LOADS.because(f"{job.module} has a conftest that fails"))
        flaw = self._flaw(entries)
        differing = (
            [*self._changed, *(path for entry in entries for path in entry.traced.differing)]
            if job.settings.inputs
            else []
        )
        inputs = (path for path in differing if question.matches(job.settings.inputs, path))
        reason = (
            next(
                (
                    Ground.OWN.because(p)
                    for p in question.paths_of(job)
                    for e in entries
                    if e.traced.edited_meaning(p)
                ),
                "",
            )
            or by_trace
            or next((Ground.READ.because(f"{path} is among its inputs") for path in inputs), "")
            or (self._without_trace(job, flaw) if flaw else "")
            or canary
            or (Ground.ALWAYS.because() if job.settings.always_run else "")
        )
        if reason:
            return Verdict(True, reason, not flaw)
        if flaw:
            return Verdict(False, f"nothing that it imports or names has changed ({flaw})")
        commit = entries[0].traced.recording.commit
        trace = f"its trace at {commit[:10]}" if commit else "its trace"
        return Verdict(False, f"nothing that it ran, loaded or read has changed since {trace}", True)

    def _without_trace(self, job: Job, flaw: str) -> str:
        if reason := self._static.reason(job):
            return f"{reason} ({flaw})"
        question = self._question
        data = (
            path
            for path in self._changed
            if question.kind(path) is Kind.DATA and not question.is_declared(path)
        )
        return next((Ground.READ.because(f"it may read {path} ({flaw})") for path in data), "")

    def _flaw(self, entries: Sequence[Entry]) -> str:
        """Why these traces cannot be the only basis for skipping their job."""
        if not entries:
            return "it has no trace"
        if len(entries) != entries[0].trace.piece[2]:
            return "only some of its pieces have a trace"
        for traced, _, trace in entries:
            if trace.flaw:
                return f"its trace is not used: {trace.flaw}"
            if traced.recording.packages != self._knowledge.packages:
                return "the installed packages differ from those of its trace"
            if traced not in self._drift:
                self._drift[traced] = next(filter(self._unknown, traced.differing), "")
            if self._drift[traced]:
                return f"{self._drift[traced]} has changed since its trace"
        return ""

    def _unknown(self, path: str) -> str:
        """Why a change to this file may affect any job, unless it is Python code."""
        question, kind = self._question, self._question.kind(path)
        if kind is Kind.CONFIGURATION:
            return f"{path} changed, which can affect any test"
        if kind in (Kind.PYTHON, Kind.DOCUMENTATION) or question.is_declared(path):
            return ""
        if kind is Kind.NATIVE or not self._is_traced(path):
            return f"{path} changed, and nothing shows which tests depend on it"
        user = question.configuration_naming(path)
        return f"{path} changed, and {user} may use it" if user else ""

    def _is_traced(self, path: str) -> bool:
        return any(traced.explains(path) for traced in self._recordings)

    def _by_traces(self) -> dict[str, str]:
        """A flawed trace cannot clear a job, but what it does show still counts."""
        keys: dict[Traced, dict[int, str]] = {}
        for key, entries in self._entries.items():
            for traced, position, _ in entries:
                keys.setdefault(traced, {})[position] = key
        return {
            named[position]: reason
            for traced, named in keys.items()
            for position, reason in traced.reasons(
                sum(1 << each for each in named), self._changed, self._knowledge.states
            ).items()
        }

    def _canaries(self) -> dict[str, str]:
        """However harmless a top-level change looks, the quickest job that loads the file runs."""
        loaders = {traced: traced.canaries() for traced in self._recordings}
        quickest: dict[str, tuple[bool, float, str]] = {}
        for key, entries in self._entries.items():
            for traced, position, trace in entries:
                for path, jobs in loaders[traced].items():
                    if jobs >> position & 1:
                        candidate = (bool(trace.flaw), trace.seconds, key)
                        quickest[path] = min(quickest.get(path, candidate), candidate)
        return {key: Ground.CANARY.because(path) for path, (_, _, key) in sorted(quickest.items())}
