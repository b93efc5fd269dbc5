"""The submodules that a test module uses without importing them, because in one pytest process another has."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate

from testrunner.model import Job, Source


class Borrowing:
    def __init__(self, selected: Sequence[str], sources: Mapping[str, Source]) -> None:
        self._selected = selected
        self._sources = sources

    @cached_property
    def lent(self) -> set[str]:
        steps = {step for module in self._selected for step in self._sources[module].imports}
        return {name for step in steps for name in _submodules(step)}

    def of(self, job: Job) -> list[str]:
        """Parents first."""
        named = self.named_by(job)
        return sorted(named & self.lent) if named else []

    def named_by(self, job: Job) -> set[str]:
        """The dotted names in its text that may be submodules, and that it does not import."""
        sources = [self._sources[module] for module in job.modules]
        named = {name for source in sources for chain in source.reaches for name in _submodules(chain)}
        return named.difference(*(_submodules(step) for source in sources for step in source.imports))


def _submodules(step: str) -> Iterator[str]:
    """What `a.b:c,d` may import below its package: `a.b`, `a.b.c` and `a.b.d`."""
    module, _, names = step.partition(":")
    yield from list(accumulate(module.split("."), "{}.{}".format))[1:]
    yield from (f"{module}.{name}" for name in names.split(",") if name)
