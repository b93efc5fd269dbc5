"""The submodules that a test module uses without importing them, because in one pytest process another has."""

from collections.abc import Mapping, Sequence
from functools import cached_property

from testrunner.model import Job, Source
from testrunner.worker.plugin.implicit_submodules import submodules


class Borrowing:
    def __init__(self, selected: Sequence[str], sources: Mapping[str, Source]) -> None:
        self._selected = selected
        self._sources = sources
        self.used: set[str] = set()  # jobs have found these among the imports of the whole project

    @cached_property
    def lent(self) -> set[str]:
        steps = {step for module in self._selected for step in self._sources[module].imports}
        return {name for step in steps for name in submodules(step)}

    def notes(self) -> list[str]:
        if not self.used:
            return []
        names, them = ", ".join(sorted(self.used)), "it" if len(self.used) == 1 else "them"
        return [
            f"Tests use {names} without importing {them}, which works only because other test modules do."
        ]

    def of(self, job: Job) -> list[str]:
        """Those that the job may have borrowed."""
        named = self.named_by(job)
        return sorted(named & (self.lent | self.used)) if named else []

    def named_by(self, job: Job) -> set[str]:
        """The dotted names in its text that may be submodules, and that it does not import."""
        sources = [self._sources[module] for module in job.modules]
        named = {name for source in sources for chain in source.reaches for name in submodules(chain)}
        return named.difference(*(submodules(step) for source in sources for step in source.imports))
