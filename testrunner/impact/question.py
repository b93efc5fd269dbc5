"""The input of selection by change: the jobs, the changed files, and what is known about each file."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from testrunner.impact.by_imports.graph import Graph
from testrunner.impact.file_kinds import Kind, kind_of
from testrunner.impact.lint_settings import without_linters
from testrunner.model import Job
from testrunner.project import globs, implicit_submodules
from testrunner.project.file_tree import Tree, is_within
from testrunner.project.import_resolver import INIT, ImportResolver, folders_above
from testrunner.project.source_index import SourceIndex

_TEST_FILE = re.compile(r"(^|/)(test_[^/]*|[^/]*_test|tests)\.py$")
_TEST_FOLDER = re.compile(r"(^|/)tests?/")
# Such a hook acts on all tests, even from a conftest in another folder.
_SESSION_HOOK = re.compile(rb"def pytest_(collection_\w+|itemcollected|configure|session\w+|addoption)\b")


@dataclass(frozen=True)
class Question:
    tree: Tree
    jobs: Sequence[Job]
    sources: SourceIndex
    changed: Sequence[str]
    merge_base: str = ""  # empty under --determine-from
    ignore: tuple[str, ...] = ()
    arguments: Sequence[str] = ()  # what every job's pytest gets
    outputs: Sequence[str] = ()  # files and folders that the runner itself reads or writes
    needs_traces: bool = False  # nothing else shows what has changed, so a job without one runs

    def ignores(self, path: str) -> bool:
        return is_within(path, self.outputs) or self.matches(self.ignore, path)

    def matches(self, patterns: tuple[str, ...], path: str) -> bool:
        """Whether one of the globs, which start at the project's root, matches `path`."""
        relative = posixpath.relpath(f"/{path}", f"/{self.tree.prefix}") if patterns else ""
        return any(globs.matcher(pattern)(relative) for pattern in patterns)

    def paths_of(self, job: Job) -> list[str]:
        return [self.tree.path_of(module) for module in job.modules]

    def is_declared(self, path: str) -> bool:
        """Whether it is a test module, or some rule lists it under `inputs`."""
        return path in self.test_modules or any(self.matches(inputs, path) for inputs in self._inputs)

    def kind(self, path: str) -> Kind:
        in_package = any(folder + INIT in self.tree.sources for folder in folders_above(path)[1:])
        return kind_of(path, self.tree.prefix, in_package or bool(_TEST_FOLDER.search(path)))

    def is_test_file(self, path: str) -> bool:
        """Whether it is a test module, and not a source file that is collected for its doctests."""
        signs = path in self.test_modules, _TEST_FILE.search(path), self.is_among_tests(path)
        return sum(map(bool, signs)) > 1

    def is_among_tests(self, path: str) -> bool:
        folder, name = posixpath.split(path)
        in_test_folder = _TEST_FOLDER.search(path.removeprefix(self.tree.prefix))
        return name == "conftest.py" or folder in self._test_folders or bool(in_test_folder)

    def has_session_hooks(self, path: str) -> bool:
        is_ours = path.startswith(self.tree.prefix) and posixpath.basename(path) == "conftest.py"
        return is_ours and bool(_SESSION_HOOK.search(self.tree.read(path)))

    def configuration_naming(self, path: str) -> str:
        """A build or CI file that mentions `path`, and so may make something of it before the tests run."""
        name = re.compile(rb"(?<![\w.-])%b\b" % re.escape(posixpath.basename(path).encode(errors="replace")))
        files = (file for file, text in self.configuration.items() if name.search(text))
        return next(
            (f for f in files if name.search(without_linters(self.tree, f) or self.configuration[f])), ""
        )

    @cached_property
    def configuration(self) -> dict[str, bytes]:
        others = (
            path
            for path in sorted(self.tree.tracked)
            if kind_of(path, self.tree.prefix, False) is Kind.CONFIGURATION
        )
        return {path: self.tree.read(path) for path in others}

    @cached_property
    def gone(self) -> list[str]:
        return [path for path in self.changed if path.endswith(".py") and path not in self.tree.sources]

    @cached_property
    def modules(self) -> ImportResolver:
        return ImportResolver([*self.tree.sources, *self.gone])

    def modules_beside(self, libraries: Iterable[str]) -> ImportResolver:
        """As `modules`, but `import torch` does not mean a package's own torch.py if torch is among these."""
        clashing = self.modules.tops.intersection(libraries)
        return ImportResolver(self.modules.paths, clashing) if clashing else self.modules

    @cached_property
    def graph(self) -> Graph:
        further = [path for path in self.test_modules if path not in self.tree.sources]
        return Graph(self.sources.references(self.tree, further), self.gone)

    @cached_property
    def lent(self) -> set[str]:
        """The submodules that some test module imports, and that other tests may therefore use unimported."""
        return implicit_submodules.imported_by(self.jobs, self.sources)

    @cached_property
    def test_modules(self) -> set[str]:
        return {path for job in self.jobs for path in self.paths_of(job)}

    @cached_property
    def _test_folders(self) -> set[str]:
        """The folders with test files. In a package, `test_helpers.py` counts only if it is collected."""
        named = {path: posixpath.dirname(path) for path in self.tree.sources if _TEST_FILE.search(path)}
        return {
            folder
            for path, folder in named.items()
            if path in self.test_modules or posixpath.join(folder, INIT) not in self.tree.sources
        }

    @cached_property
    def _inputs(self) -> set[tuple[str, ...]]:
        return {job.settings.inputs for job in self.jobs}
