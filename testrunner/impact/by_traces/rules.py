"""Deciding which jobs of one recording must run, because something that they ran, loaded or read differs."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from posixpath import basename, dirname

from testrunner.impact.by_traces.edits import Versions
from testrunner.impact.by_traces.name_links import NameLinks
from testrunner.impact.by_traces.name_search import NameSearch
from testrunner.impact.by_traces.program import Program, union
from testrunner.impact.by_traces.reach import Reach
from testrunner.impact.file_kinds import Kind
from testrunner.impact.lint_settings import essence
from testrunner.impact.outlines.parts import Role
from testrunner.impact.question import Question
from testrunner.impact.reasons import Ground
from testrunner.impact.traces.states import KEPT, state_of
from testrunner.impact.traces.stored_form import Knowledge, Recording, jobs_in
from testrunner.project.import_resolver import INIT, dotted, folders_above, stem
from testrunner.protocol.observations import LISTED, LOOKED, READ, VARIABLE

_ACCESSES = {
    READ: "it read",
    LISTED: "it listed",
    LOOKED: "it looked for",
    KEPT: "it keeps",
    VARIABLE: "it read",
}


class TraceRules:
    def __init__(self, question: Question, recording: Recording, versions: Versions) -> None:
        self.recording = recording
        self._question = question
        self._program = Program(recording, versions, question.modules_beside(recording.foreign))
        for path in list(filter(question.ignores, self._program.edits)):
            del self._program.edits[path]

    @cached_property
    def differing(self) -> list[str]:
        """The files that differ from the recording, even if they are not among the listed changes."""
        tree, then = self._question.tree, self.recording.files
        paths = {path for path, _ in then.items() ^ (tree.tracked | tree.sources).items()}
        return sorted(
            p for p in paths if then.get(p, "") != tree.fingerprint(p) and not self._question.ignores(p)
        )

    @cached_property
    def _folders(self) -> set[str]:
        """Those that held a file at the time of the recording."""
        return {folder for path in self.recording.files for folder in folders_above(path)}

    @cached_property
    def with_edits(self) -> int:
        """The jobs that loaded a file which differs now."""
        return union(map(self._program.loaders, self._program.edits))

    def explains(self, path: str) -> bool:
        """Whether the traces show all jobs that use this file."""
        recording = self.recording
        if path.endswith(".py"):
            return path in recording.loaded
        is_new = path not in recording.files
        seen = (f"{LISTED}:{dirname(path) or '.'}", f"{LOOKED}:{path}") if is_new else (f"{READ}:{path}",)
        return recording.saw_all_opens or any(access in recording.touched for access in seen)

    def differs_in_linting(self, path: str) -> bool:
        """Whether a `pyproject.toml` differs from the recording only in comments or linter settings."""
        then = self.recording.essences.get(path)
        return bool(then) and path in self.differing and then == essence(self._question.tree, path)

    def edited_meaning(self, path: str) -> bool:
        if path not in self._program.edits:
            return False
        edit = self._program.edits[path]
        return edit is None or bool(edit.bodies or edit.removed or edit.added)

    def loaders(self, path: str, *, surely: bool) -> int:
        assumed = jobs_in(self.recording.assumed, path) if surely else 0
        return self._program.loaders(path) & ~assumed

    def reach(self, wanted: int, changed: Sequence[str], knowledge: Knowledge) -> NameSearch:
        """Find which of the jobs in the bit mask `wanted` must run, and why."""
        question, program, recording = self._question, self._program, self.recording
        names = (knowledge.traces.looked_for.get(key, "").split() for key in recording.libraries)
        search = NameSearch(question, program, wanted, set(recording.inherited).union(*names))
        Reach(question, program, search).follow()
        code_differs = any(path.endswith(".py") for path in self.differing)
        for name, jobs in recording.borrowed.items():
            if code_differs and name not in question.lent:
                search.select(int(jobs, 16), Ground.USES, (f"{name}, which no test module imports any more",))
        listed_only = set() if question.merge_base else set(changed) - {*self.differing}
        self._select_by_accesses(search, changed, listed_only, knowledge.states)
        for path in sorted(listed_only):  # listed as changed, but there is no older version to compare with
            search.select(program.loaders(path), Ground.LOADS, (f"{path} is listed",))
        untracked = (path for path in changed if path not in question.tree.tracked)
        for path in sorted({*self.differing, *listed_only, *untracked}):
            if question.kind(path) is Kind.PYTHON and path not in recording.files:
                self._select_new_file_importers(search, path)
            elif question.kind(path) is not Kind.PYTHON and not (
                recording.saw_all_opens and path in recording.files
            ):
                for file in question.graph.naming(path, loosely=False):  # native code may open it
                    search.select(program.loaders(file), Ground.READ, (f"{path}, named in {file}",))
            if question.has_session_hooks(path) and (
                path not in recording.loaded or self.edited_meaning(path)
            ):
                search.select(
                    ~program.loaders(path), Ground.LOADS, (f"{path}, whose hooks act on all tests",)
                )
        return search

    def _select_by_accesses(
        self, search: NameSearch, changed: Sequence[str], listed_only: set[str], pinned: Mapping[str, str]
    ) -> None:
        question, live = self._question, {*changed, *(dirname(path) or "." for path in changed)}
        for access, (then, jobs) in self.recording.touched.items():
            how, _, path = access.partition(":")
            is_pinned = access in pinned and (how == VARIABLE or path not in live)
            now = pinned[access] if is_pinned else state_of(question.tree, access, question.outputs)
            differs = now != then or (how == READ and path in listed_only)
            if differs and (how == VARIABLE or not question.ignores(path)):
                ground = Ground.VARIABLE if how == VARIABLE else Ground.READ
                search.select(int(jobs, 16), ground, (f"{_ACCESSES[how]} {path}",))

    def _select_new_file_importers(self, search: NameSearch, path: str) -> None:
        """Select the jobs in which a new Python file may satisfy an import that failed or found another."""
        program, chain = self._program, (f"{path} is new",)
        if basename(path) in (INIT, "conftest.py"):
            folder = path.removesuffix(basename(path))
            for file in self.recording.loaded:
                search.select(program.loaders(file) if file.startswith(folder) else 0, Ground.LOADS, chain)
        # A new folder is a new package, even without an __init__.py.
        new = [path, *(folder[:-1] for folder in folders_above(path) if folder not in self._folders)]
        for module, jobs in self.recording.missing.items():
            if any(f".{dotted(each)}".endswith(f".{module}") for each in new):
                search.select(
                    int(jobs, 16), Ground.LOADS, (*chain, f"it looked for the module {module} in vain")
                )
        for site in program.mentioning(stem(path)):
            if site.part.role is Role.IMPORT:
                imports_it = path in NameLinks(program).targets(site.path, site.part)
            else:
                modules, package = site.part.uses.modules, dirname(path.removesuffix(f"/{INIT}"))
                is_near = not program.modules.packages_above(path) or site.path.startswith(f"{package}/")
                imports_it = stem(path) in modules and (is_near or basename(package) in modules)
            if imports_it:
                search.select(program.runners(site), Ground.LOADS, (*chain, f"{site.path}:{site.part.line}"))
