"""Queries on the code that one recording saw: which parts define or use a name, and which jobs ran them."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from testrunner.impact.by_traces.edits import Edit, Versions
from testrunner.impact.traces.stored_form import Outline, Part, Recording, Role
from testrunner.project.import_resolver import ImportResolver


class Site(NamedTuple):
    """A recorded part, with its file and its index in that file's outline."""

    path: str
    position: int
    part: Part


class Program:
    def __init__(self, recording: Recording, versions: Versions, modules: ImportResolver) -> None:
        self.recording = recording
        self.versions = versions
        self.modules = modules
        self._mentioning: dict[str, list[Site]] = {}
        self._saying: dict[str, list[Site]] = {}
        self.edits: dict[str, Edit | None] = {
            path: versions.edit(path, recording.outline_key(path))
            for path in sorted(recording.loaded)
            if recording.files.get(path) != versions.tree.fingerprint(path)
        }

    def loaders(self, path: str) -> int:
        return int(self.recording.loaded.get(path, "0"), 16)

    def runners(self, site: Site) -> int:
        """The bit mask of the jobs in which this part ran."""
        if site.part.role is not Role.BODY:
            return self.loaders(site.path)
        return int(self.recording.ran.get(site.path, {}).get(site.position, "0"), 16)

    def nested_runners(self, path: str, line: int) -> int:
        return int(self.recording.nested.get(path, {}).get(line, "0"), 16)

    def run_by_all(self, jobs: int) -> list[Site]:
        return [
            Site(path, position, self.old(path)[position])
            for path, bodies in self.recording.ran.items()
            for position, runners in bodies.items()
            if not jobs & ~int(runners, 16)
        ]

    def old(self, path: str) -> Outline:
        return self.versions.recorded.get(self.recording.outline_key(path), ())

    def new(self, path: str) -> Outline:
        return self.versions.now(path) or ()

    def is_ours(self, top: str) -> bool:
        return not top or top in self.modules.tops

    def mentioning(self, name: str) -> list[Site]:
        """The recorded parts with a word that ends in `name`, except top-level parts that have changed."""
        if name not in self._mentioning:
            sites = self._mentioning[name] = []
            for value, positions in self.versions.mentioning(name).items():
                for path in self._paths.get(value, ()):
                    parts, edit = self.old(path), self.edits.get(path)
                    sites += [Site(path, i, parts[i]) for i in positions if not (edit and i in edit.removed)]
        return self._mentioning[name]

    def saying(self, word: str) -> list[Site]:
        """The recorded parts whose `uses` hold exactly this word."""
        if word not in self._saying:
            self._saying[word] = [site for site in self.mentioning(word) if word in site.part.uses.split()]
        return self._saying[word]

    def binding(self, name: str) -> Iterator[Site]:
        """The parts that define the name in a module or a class, other than by importing it."""
        return (site for site in self.mentioning(name) if _defines(site.part, name))

    def users(self, name: str) -> Iterator[Site]:
        """The parts of any file that use a variable or attribute of this name, other than to bind it."""
        for site in self.mentioning(name):
            words = site.part.uses.split()
            if (name in words or self.names_attribute(words, name)) and not _defines(site.part, name):
                yield site

    def names_attribute(self, words: list[str], name: str) -> bool:
        """Whether `words` use `name` as an attribute of anything other than an imported library."""
        tops = (word.removesuffix(f":{name}") for word in words if word.endswith(f":{name}"))
        return f".{name}" in words or any(self.is_ours(top.lstrip("!")) for top in tops)

    @cached_property
    def _paths(self) -> dict[str, list[str]]:
        paths: dict[str, list[str]] = {}
        for path in sorted(self.recording.loaded):
            paths.setdefault(self.recording.outline_key(path), []).append(path)
        return paths


def _defines(part: Part, name: str) -> bool:
    return part.role in (Role.STATEMENT, Role.DEFINITION, Role.CLASS) and part.name.rpartition(".")[2] == name
