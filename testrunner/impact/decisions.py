"""Deciding whether the changes can affect each job: by its trace where that is valid, else by imports."""

from collections.abc import Sequence
from itertools import filterfalse
from typing import NamedTuple

from testrunner.impact.by_imports.rules import ImportRules
from testrunner.impact.by_traces.edits import Versions
from testrunner.impact.by_traces.name_search import NameSearch
from testrunner.impact.by_traces.rules import TraceRules
from testrunner.impact.file_kinds import Kind
from testrunner.impact.question import Question
from testrunner.impact.reasons import Ground
from testrunner.impact.traces.combining import fuse
from testrunner.impact.traces.stored_form import Knowledge, Trace
from testrunner.impact.traces.validity import trace_ids
from testrunner.model import Job


class Decision(NamedTuple):
    runs: bool
    reason: str
    traced: bool = False  # the decision rests on a valid trace


class _TraceEntry(NamedTuple):
    """The trace of a job or of one piece, with its recording's rules and its position in that recording."""

    rules: TraceRules
    position: int
    trace: Trace


class Decider:
    def __init__(self, question: Question, knowledge: Knowledge) -> None:
        self._question, self._knowledge = question, knowledge
        self._changed = [path for path in question.changed if not question.ignores(path)]
        self._by_imports = ImportRules(question, self._changed, knowledge.outside)
        versions = Versions(question.tree, knowledge.traces.outlines)
        self._recordings = [
            TraceRules(question, each, versions) for each in fuse(knowledge.traces.recordings)
        ]
        entries: dict[str, list[_TraceEntry]] = {}
        for rules in self._recordings:
            for position, trace in enumerate(rules.recording.traces):
                entries.setdefault(trace.id, []).append(_TraceEntry(rules, position, trace))
        ids = trace_ids(question.jobs, question.arguments)
        self._entries = {key: entries.get(name, []) for key, name in ids.items()}
        self._stale_files: dict[TraceRules, str] = {}

    def why_everything(self) -> str:
        """The reason that no job can be skipped, if there is one."""
        if not self._question.changed:
            if self._question.merge_base:
                return "nothing differs from the merge base, as on the base branch itself"
            return "the list of changed files is empty, as when the command that makes it fails"
        for path in self._changed:
            is_linting = any(rules.differs_in_linting(path) for rules in self._recordings)
            if not is_linting and (reason := self._unknown(path)):
                return reason
        python = (path for path in self._changed if self._question.kind(path) is Kind.PYTHON)
        return next(filter(None, map(self._by_imports.unknown, filterfalse(self._is_traced, python))), "")

    def decisions(self) -> dict[str, Decision]:
        """Decide for each job whether it runs. The result is keyed by `Job.key`."""
        reaches = self._reaches()
        checks = self._import_checks({path for reach in reaches.values() for path in reach.disturbed})
        decisions = {}
        for job in self._question.jobs:
            found = (reaches[each.rules].reasons.get(each.position) for each in self._entries[job.key])
            decisions[job.key] = self._decide(job, next(filter(None, found), ""), checks.get(job.key, ""))
        return decisions

    def _decide(self, job: Job, by_trace: str, import_check: str) -> Decision:
        question, entries = self._question, self._entries[job.key]
        if (question.tree.top / question.paths_of(job)[0]).is_dir():
            return Decision(True, Ground.LOADS.because(f"{job.module} has a conftest that fails"))
        flaw = self._flaw(entries)
        own = (path for path in question.paths_of(job) for each in entries if each.rules.edited_meaning(path))
        reason = (
            next(map(Ground.OWN.because, own), "")
            or by_trace
            or self._by_inputs(job)
            or (self._without_trace(job, flaw) if flaw else "")
            or import_check
            or (Ground.ALWAYS.because() if job.settings.always_run else "")
        )
        if reason:
            return Decision(True, reason, not flaw)
        if flaw:
            return Decision(False, f"nothing that it imports or names has changed ({flaw})")
        commit = entries[0].rules.recording.commit
        trace = f"its trace at {commit[:10]}" if commit else "its trace"
        return Decision(False, f"nothing that it ran, loaded or read has changed since {trace}", True)

    def _by_inputs(self, job: Job) -> str:
        if not job.settings.inputs:
            return ""
        stale = (path for entry in self._entries[job.key] for path in entry.rules.differing)
        inputs = (p for p in (*self._changed, *stale) if self._question.matches(job.settings.inputs, p))
        return next((Ground.READ.because(f"{path} is among its inputs") for path in inputs), "")

    def _without_trace(self, job: Job, flaw: str) -> str:
        if self._question.needs_traces:
            return Ground.NEW.because(*[flaw] * bool(self._entries[job.key]))
        if reason := self._by_imports.reason(job):
            return f"{reason} ({flaw})"
        question = self._question
        data = (
            path
            for path in self._changed
            if question.kind(path) is Kind.CONFIGURATION
            or (question.kind(path) is Kind.DATA and not question.is_declared(path))
        )
        return next((Ground.READ.because(f"it may read {path} ({flaw})") for path in data), "")

    def _flaw(self, entries: Sequence[_TraceEntry]) -> str:
        """Why these traces are not enough to skip their job, or "" if they are."""
        if not entries:
            return "it has no trace"
        if len(entries) != entries[0].trace.piece[2]:
            return "only some of its pieces have a trace"
        for rules, _, trace in entries:
            if trace.flaw:
                return f"its trace is not used: {trace.flaw}"
            if rules.recording.packages != self._knowledge.packages:
                return "the installed packages differ from those of its trace"
            if rules not in self._stale_files:
                stale = filterfalse(rules.differs_in_linting, rules.differing)
                self._stale_files[rules] = next(filter(self._unknown, stale), "")
            if self._stale_files[rules]:
                return f"{self._stale_files[rules]} has changed since its trace"
        return ""

    def _unknown(self, path: str) -> str:
        """Why a change to this file may affect any job, or "". `ImportRules.unknown` covers Python files."""
        question, kind = self._question, self._question.kind(path)
        if kind is Kind.CONFIGURATION:
            return f"{path} changed, which can affect any test"
        if kind in (Kind.PYTHON, Kind.DOCUMENTATION) or question.is_declared(path):
            return ""
        is_folder = (question.tree.top / path).is_dir()  # a submodule, or a link
        if kind is Kind.NATIVE or is_folder or not self._is_traced(path):
            return f"{path} changed, and nothing shows which tests depend on it"
        user = question.configuration_naming(path)
        return f"{path} changed, and {user} may use it" if user else ""

    def _is_traced(self, path: str) -> bool:
        explaining = [rules.explains(path) for rules in self._recordings if rules.recording.files]
        return bool(explaining) and (any if path.endswith(".py") else all)(explaining)

    def _reaches(self) -> dict[TraceRules, NameSearch]:
        """Search each recording for affected jobs. A flawed trace can select its job, but not skip it."""
        wanted: dict[TraceRules, int] = {}
        for entries in self._entries.values():
            for rules, position, _ in entries:
                wanted[rules] = wanted.get(rules, 0) | 1 << position
        return {rules: rules.reach(jobs, self._changed, self._knowledge) for rules, jobs in wanted.items()}

    def _import_checks(self, disturbed: set[str]) -> dict[str, str]:
        """Pick the quickest job that loads each file, so that a broken import is seen. Maps key to reason."""
        entries = [(entry, key) for key, entries in self._entries.items() for entry in entries]
        entries.sort(key=lambda each: (bool(each[0].trace.flaw), each[0].trace.seconds, each[1]))
        checks: dict[str, str] = {}
        for path in sorted(disturbed):
            loading = [
                (entry, key)
                for surely in (True, False)
                for entry, key in entries
                if entry.rules.loaders(path, surely=surely) >> entry.position & 1
            ]
            if loading and not any(self._has_imported(entry, path) for entry, _ in loading):
                checks.setdefault(loading[0][1], Ground.CANARY.because(path))
        return checks

    def _has_imported(self, entry: _TraceEntry, path: str) -> bool:
        """Whether this job has passed with the file and all its other code as they are now."""
        rules = entry.rules
        jobs = rules.loaders(path, surely=True) & ~rules.with_edits
        return bool(jobs >> entry.position & 1) and not self._flaw([entry])
