"""Deciding which jobs of one recording must run, because something that they ran, loaded or read differs."""

from collections.abc import Sequence
from functools import cached_property
from posixpath import basename, dirname

from testrunner.impact.by_traces.edits import Versions
from testrunner.impact.by_traces.name_links import NameLinks
from testrunner.impact.by_traces.program import Program
from testrunner.impact.by_traces.reach import Reach
from testrunner.impact.file_kinds import Kind, example_folder
from testrunner.impact.lint_settings import essence
from testrunner.impact.question import Question
from testrunner.impact.reasons import Ground
from testrunner.impact.traces.stored_form import Knowledge, Recording, Role
from testrunner.project.file_tree import state_of
from testrunner.project.import_resolver import INIT, dotted, stem

_VERBS = {"read": "it read", "listed": "it listed", "looked": "it looked for"}
_LARGEST_SETTINGS = 2**20


class TraceRules:
    def __init__(self, question: Question, recording: Recording, versions: Versions) -> None:
        self.recording = recording
        self._question = question
        self._program = Program(recording, versions, question.modules)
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

    def explains(self, path: str) -> bool:
        """Whether some job was seen to use this file, or to list the folder that it was added to."""
        touched = self.recording.touched
        listed = path not in self.recording.files and f"listed:{dirname(path) or '.'}" in touched
        return (
            listed
            or path in self.recording.loaded
            or f"read:{path}" in touched
            or f"looked:{path}" in touched
        )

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
        assumed = int(self.recording.assumed.get(path, "0"), 16) if surely else 0
        return self._program.loaders(path) & ~assumed

    def reach(self, wanted: int, changed: Sequence[str], knowledge: Knowledge) -> Reach:
        """Find which of the jobs in the bit mask `wanted` must run, and why."""
        question, program, pinned = self._question, self._program, knowledge.states
        reach = Reach(program, wanted, self._supports_tests)
        reach.follow(sorted(dict(self.recording.switches.items() ^ knowledge.switches.items())))
        if any(path.endswith(".py") for path in self.differing):
            for name, jobs in self.recording.borrowed.items():
                if name not in question.lent:
                    reach.select(
                        int(jobs, 16), Ground.USES, (f"{name}, which no test module imports any more",)
                    )
        listed_only = [] if question.merge_base else sorted(set(changed) - {*self.differing})
        live = {*changed, *(dirname(path) or "." for path in changed)}
        for access, (then, jobs) in self.recording.touched.items():
            how, _, path = access.partition(":")
            now = (
                pinned[access]
                if access in pinned and path not in live
                else state_of(question.tree, access, question.outputs)
            )
            if (now != then or (path in listed_only and how == "read")) and not question.ignores(path):
                reach.select(int(jobs, 16), Ground.READ, (f"{_VERBS[how]} {path}",))
        for path in listed_only:  # listed as changed, but there is no older version to compare with
            reach.select(program.loaders(path), Ground.LOADS, (f"{path} is listed",))
        for path in sorted(
            {*self.differing, *listed_only, *(p for p in changed if p not in question.tree.tracked)}
        ):
            if question.kind(path) is Kind.DATA and not self.explains(path):
                self._select_example_users(reach, path)
            if question.kind(path) is not Kind.PYTHON:
                self._select_jobs_naming(reach, path)
            elif path not in self.recording.files:
                self._select_new_file_importers(reach, path)
            if question.has_session_hooks(path) and (
                path not in self.recording.loaded or self.edited_meaning(path)
            ):
                reach.select(~program.loaders(path), Ground.LOADS, (f"{path}, whose hooks act on all tests",))
        return reach

    def _select_jobs_naming(self, reach: Reach, path: str) -> None:
        """Select the jobs that load code which names the file. Native code can open it without a trace."""
        question = self._question
        near = question.graph.naming(path, loosely=True) if question.kind(path) is Kind.DATA else ()
        for file in (*question.graph.naming(path, loosely=False), *filter(question.is_among_tests, near)):
            reach.select(self._program.loaders(file), Ground.READ, (f"{path}, named in {file}",))

    def _select_example_users(self, reach: Reach, path: str) -> None:
        """For a data file in a folder such as `examples/`, select every job that uses or names the folder."""
        if not (folder := example_folder(path, self._question.tree.prefix)):
            return
        chain = (f"{path}, as it uses {folder}",)
        naming_files = self._question.graph.naming(path, loosely=True)
        for file in (*naming_files, *(file for file in self.recording.loaded if file.startswith(folder))):
            reach.select(self._program.loaders(file), Ground.READ, chain)
        for access, (_, jobs) in self.recording.touched.items():
            how, _, file = access.partition(":")
            if f"{file}/".startswith(folder) or (
                how == "read" and self._data_has(file, basename(folder[:-1]))
            ):
                reach.select(int(jobs, 16), Ground.READ, chain)

    def _data_has(self, path: str, word: str) -> bool:
        """Whether `path` is a data file, small enough to hold settings, that contains `word`."""
        tree = self._question.tree
        file = tree.top / path
        is_small = path in tree.tracked and file.is_file() and file.stat().st_size < _LARGEST_SETTINGS
        return is_small and self._question.kind(path) is Kind.DATA and word.encode() in tree.read(path)

    def _select_new_file_importers(self, reach: Reach, path: str) -> None:
        """Select the jobs in which a new Python file may satisfy an import that failed or found another."""
        program, chain = self._program, (f"{path} is new",)
        if basename(path) in (INIT, "conftest.py"):
            folder = path.removesuffix(basename(path))
            for file in self.recording.loaded:
                reach.select(program.loaders(file) if file.startswith(folder) else 0, Ground.LOADS, chain)
        for module, jobs in self.recording.missing.items():
            if f".{module}." in f".{dotted(path)}.":
                reach.select(int(jobs, 16), Ground.LOADS, (*chain, f"its import of {module} failed before"))
        for site in program.mentioning(stem(path)):
            if site.part.role is Role.IMPORT:
                imports_it = path in NameLinks(program).targets(site.path, site.part)
            else:
                imports_it = f"@{stem(path)}" in site.part.uses.split()
            if imports_it:
                reach.select(program.runners(site), Ground.LOADS, (*chain, f"{site.path}:{site.part.line}"))

    def _supports_tests(self, path: str) -> bool:
        """Whether the file is a test, conftest or plugin, whose top-level names pytest uses implicitly."""
        return self._question.is_among_tests(path) or any(
            part.name.startswith("pytest_")
            or (part.role is Role.IMPORT and part.calls.split()[0] == "pytest")
            for part in self._program.new(path)
        )
