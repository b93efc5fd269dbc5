"""Queries on the code that one recording saw: which parts define or use a name, and which jobs ran them."""

from bisect import bisect, bisect_left
from collections.abc import Iterable, Iterator
from functools import cache, cached_property, reduce
from operator import or_
from typing import NamedTuple

from testrunner.impact.by_traces.edits import Edit, Versions
from testrunner.impact.outlines.parts import Outline, Part, Role, Sign, Uses
from testrunner.impact.traces.stored_form import Recording, jobs_in
from testrunner.project.import_resolver import ImportResolver


class Site(NamedTuple):
    """A recorded part, with its file and its index in that file's outline."""

    path: str
    position: int
    part: Part


def union(masks: Iterable[int]) -> int:
    return reduce(or_, masks, 0)


class Program:
    def __init__(self, recording: Recording, versions: Versions, modules: ImportResolver) -> None:
        self.recording = recording
        self.versions = versions
        self.modules = modules
        self.mentioning, self.showing = cache(self._mentioning), cache(self._showing)
        self._lines = cache(lambda path: sorted(recording.ran.get(path, ())))
        self._runners: dict[tuple[str, int], int] = {}
        self.edits: dict[str, Edit | None] = {
            path: versions.edit(path, recording.files.get(path, ""))
            for path in sorted(recording.loaded)
            if recording.files.get(path) != versions.tree.fingerprint(path)
        }

    def loaders(self, path: str) -> int:
        return jobs_in(self.recording.loaded, path)

    def runners(self, site: Site) -> int:
        """The jobs in which this part ran. For a body, a function nested in it is enough."""
        path, _, part = site
        if part.role is not Role.BODY:
            return self.loaders(path)
        if (path, part.line) not in self._runners:
            lines = self._lines(path)
            inside = lines[bisect_left(lines, part.line) : bisect(lines, part.end)]
            self._runners[path, part.line] = union(self.runners_at(path, line) for line in inside)
        return self._runners[path, part.line]

    def runners_at(self, path: str, line: int) -> int:
        return jobs_in(self.recording.ran.get(path, {}), line)

    def bodies(self, path: str, function: Part) -> list[Site]:
        """The recorded bodies of the function that this part belongs to."""
        key = (Role.BODY, function.owner, function.names)
        return [Site(path, i, p) for i, p in enumerate(self.old(path)) if (p.role, p.owner, p.names) == key]

    def inspectors(self, path: str, function: Part) -> int:
        """The jobs in which something read the function's signature."""
        inspected = self.recording.inspected.get(path, {})
        return union(jobs_in(inspected, body.part.line) for body in self.bodies(path, function))

    def run_by_all(self, jobs: int) -> list[Site]:
        paths = (
            path
            for path, lines in self.recording.ran.items()
            if any(not jobs & ~int(m, 16) for m in lines.values())
        )
        sites = (Site(path, i, part) for path in paths for i, part in enumerate(self.old(path)))
        return [site for site in sites if site.part.role is Role.BODY and not jobs & ~self.runners(site)]

    def old(self, path: str) -> Outline:
        return self.versions.then(self.recording.files.get(path, "")) or ()

    def new(self, path: str) -> Outline:
        return self.versions.now(path) or ()

    def is_ours(self, package: str) -> bool:
        return not package or package in self.modules.tops

    def _mentioning(self, name: str) -> list[Site]:
        """The recorded parts that may have this name anywhere, except top-level parts that have changed."""
        sites = []
        for value, positions in self.versions.mentioning(name).items():
            for path in self._paths.get(value, ()):
                parts, edit = self.old(path), self.edits.get(path)
                sites += [Site(path, i, parts[i]) for i in positions if not (edit and i in edit.removed)]
        return sites

    def _showing(self, sign: Sign) -> list[Site]:
        return [site for site in self.mentioning(sign) if sign in site.part.uses.signs]

    def binding(self, name: str) -> Iterator[Site]:
        """The parts that define the name in a module or a class, other than by importing it."""
        return (site for site in self.mentioning(name) if _defines(site.part, name))

    def users(self, name: str) -> Iterator[Site]:
        """The parts of any file that use a variable or attribute of this name, other than to bind it."""
        for site in self.mentioning(name):
            uses = site.part.uses
            if (name in uses.variables or self.has_attribute(uses, name)) and not _defines(site.part, name):
                yield site

    def has_attribute(self, uses: Uses, name: str) -> bool:
        """Whether the code uses `name` as an attribute of anything other than an imported library."""
        return name in uses.attributes or any(map(self.is_ours, uses.packages_with(name)))

    @cached_property
    def _paths(self) -> dict[str, list[str]]:
        paths: dict[str, list[str]] = {}
        for path in sorted(self.recording.loaded):
            paths.setdefault(self.recording.files.get(path, ""), []).append(path)
        return paths


def _defines(part: Part, name: str) -> bool:
    return part.role in (Role.STATEMENT, Role.DEFINITION, Role.CLASS) and name in part.names
