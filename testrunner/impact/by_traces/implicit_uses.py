"""Which top-level names Python or pytest may use without any code naming them."""

import sys
from posixpath import basename

from testrunner.impact.by_traces.name_links import NameLinks
from testrunner.impact.by_traces.program import Program
from testrunner.impact.outlines.parts import Part, Role
from testrunner.impact.question import Question

_BY_PYTHON = {"__getattr__", "__dir__", "__path__", "__doc__", "__class__", "__lazy_modules__"}
_BY_PYTEST = ("pytest", "collect_ignore", "setup_module", "teardown_module", "setUpModule", "tearDownModule")
_WITHOUT_FIXTURES = {*sys.stdlib_module_names, "pytest", "torch", "numpy"}


class ImplicitUses:
    def __init__(self, question: Question, program: Program, links: NameLinks) -> None:
        self._question, self._program, self._links = question, program, links

    def may_be_used(self, path: str, part: Part) -> bool:
        if self._has_cases(path):
            return True
        if part.role is Role.EXPORT or part.owner:
            return False
        if any(
            name in _BY_PYTHON or (name.startswith(_BY_PYTEST) and name != "pytest") for name in part.names
        ):
            return True
        return self._is_plugin(path) and self._may_be_fixture(path, part)

    def _has_cases(self, path: str) -> bool:
        """With `--doctest-modules` every file is a test module, but pytest uses none of its names."""
        question, parts = self._question, self._program.new
        is_collected = path in question.test_modules
        return question.is_test_file(path) or (
            is_collected and any(p.name.lower().startswith("test") for p in parts(path))
        )

    def _is_plugin(self, path: str) -> bool:
        return basename(path) == "conftest.py" or any(
            part.name.startswith("pytest_") or part.module == "pytest" for part in self._program.new(path)
        )

    def _may_be_fixture(self, path: str, part: Part) -> bool:
        if part.role is not Role.IMPORT:
            return bool(part.makers) or (part.role is Role.STATEMENT and part.name.islower())
        if not part.symbol or part.symbol[0].isupper() or part.module.partition(".")[0] in _WITHOUT_FIXTURES:
            return False
        if self._links.submodules(path, part):
            return False
        origins = self._links.origins(path, part)
        made = [each for file in origins for each in self._program.new(file) if each.full_name == part.symbol]
        return not made or any(each.makers or each.role in (Role.IMPORT, Role.STATEMENT) for each in made)
