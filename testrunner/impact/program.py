"""The code that one recording saw, as a thing to ask questions of: who defines, imports or ran what."""

import builtins
import re
import sys
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from typing import NamedTuple

from testrunner.impact.edits import Edit, Versions
from testrunner.impact.modules import Modules, stem
from testrunner.impact.trace import Outline, Part, Recording, Role

# Importing these does nothing, so the runner can ask them whether a name exists.
_PLAIN_MODULES = {
    *("__future__", "abc", "bisect", "collections", "collections.abc", "contextlib"),
    *("copy", "dataclasses", "datetime", "decimal", "enum", "fractions"),
    *("functools", "heapq", "io", "itertools", "math", "numbers"),
    *("operator", "os", "os.path", "pathlib", "random", "re"),
    *("string", "textwrap", "types", "typing", "warnings"),
}
_HOOKS = ("__new__", "__init__", "__call__", "__init_subclass__")


class Site(NamedTuple):
    """A part of a file as it was recorded."""

    path: str
    index: int  # type: ignore[assignment]
    part: Part


class Program:
    def __init__(self, recording: Recording, versions: Versions, modules: Modules) -> None:
        self.recording = recording
        self.versions = versions
        self.modules = modules
        self._aliases: dict[str, set[str]] = {}
        self._exports: dict[str, set[str]] = {}
        self.edits: dict[str, Edit | None] = {
            path: versions.edit(path, recording.files.get(path, ""))
            for path in sorted(recording.loaded)
            if recording.files.get(path) != versions.tree.fingerprint(path)
        }

    def loaders(self, path: str) -> int:
        return int(self.recording.loaded.get(path, "0"), 16)

    def runners(self, site: Site) -> int:
        return int(self.recording.ran.get(site.path, {}).get(site.index, "0"), 16)

    def old(self, path: str) -> Outline:
        return self.versions.recorded.get(self.recording.files.get(path, ""), ())

    def new(self, path: str) -> Outline:
        return self.versions.now(path) or ()

    def sites(self, path: str) -> Iterator[Site]:
        return (Site(path, index, part) for index, part in enumerate(self.old(path)))

    def mentioning(self, name: str) -> Iterator[Site]:
        """The parts that may hold a word ending in `name`, less those that have changed since."""
        for value, indexes in self.versions.mentioning(name).items():
            for path in self._paths.get(value, ()):
                parts, edit = self.old(path), self.edits.get(path)
                yield from (Site(path, i, parts[i]) for i in indexes if not (edit and i in edit.removed))

    @cached_property
    def _paths(self) -> dict[str, list[str]]:
        paths: dict[str, list[str]] = {}
        for path in sorted(self.recording.loaded):
            paths.setdefault(self.recording.files.get(path, ""), []).append(path)
        return paths

    def is_ours(self, top: str) -> bool:
        return not top or top in self.modules.tops

    def names_attribute(self, part: Part, name: str) -> bool:
        words = (word.partition(":") for word in part.uses.split() if word.endswith(name))
        return any(
            top == f".{name}" or (rest == name and self.is_ours(top.lstrip("!"))) for top, _, rest in words
        )

    def may_get(self, part: Part, path: str, name: str) -> bool:
        """Whether a part may get `name` from the module `path`, as an attribute or by a string."""
        words = part.uses.split()
        if f".{name}" in words:
            return True
        steps = {word.lstrip("@").rpartition(":")[2] for word in words}
        return self.names_attribute(part, name) and not steps.isdisjoint(self._known_as(path))

    def _known_as(self, path: str) -> set[str]:
        if path not in self._aliases:
            imports = (site for site in self.mentioning(stem(path)) if site.part.role is Role.IMPORT)
            whole = (
                site.part.name
                for site in imports
                if path in (self.submodules if " " in site.part.calls else self.origins)(site.path, site.part)
            )
            self._aliases[path] = {stem(path), *whole}
        return self._aliases[path]

    def exports(self, path: str, name: str) -> bool:
        """Whether `import *` from the file gave or gives this name, if the file has it."""
        if path not in self._exports:
            parts = (*self.old(path), *self.new(path))
            computed = any(part.role is not Role.EXPORT and "__all__" in part.uses.split() for part in parts)
            self._exports[path] = {"*"} if computed else {p.name for p in parts if p.role is Role.EXPORT}
        listed = self._exports[path]
        return name != "__all__" and (name in listed or "*" in listed if listed else not name.startswith("_"))

    def saying(self, word: str) -> list[Site]:
        return [site for site in self.mentioning(word) if word in site.part.uses.split()]

    def is_variable(self, name: str) -> bool:
        """Whether some statement binds the name, in a module or a class."""
        return any(_binds(site.part, name) for site in self.mentioning(name))

    def users(self, name: str) -> Iterator[Site]:
        """The parts of any file that use a variable or attribute of this name, other than to bind it."""
        for site in self.mentioning(name):
            uses = name in site.part.uses.split() or self.names_attribute(site.part, name)
            if uses and not _binds(site.part, name):
                yield site

    def origins(self, path: str, part: Part) -> list[str]:
        """The project's files that an import names."""
        return self.modules.exactly(part.calls.split()[0], path)

    def submodules(self, path: str, part: Part) -> list[str]:
        """The files that `from package import name` may load as `name`."""
        origin, _, symbol = part.calls.partition(" ")
        return (
            self.modules.exactly(f"{origin}{'' if origin.endswith('.') else '.'}{symbol}", path)
            if symbol
            else []
        )

    def targets(self, path: str, part: Part) -> list[str]:
        return [*self.origins(path, part), *self.submodules(path, part)]

    def star_importers(self, path: str) -> list[Site]:
        return self._stars.get(path, [])

    @cached_property
    def _stars(self) -> dict[str, list[Site]]:
        stars: dict[str, list[Site]] = {}
        for site in self.mentioning(" *"):
            for origin in self.origins(site.path, site.part) if site.part.role is Role.IMPORT else ():
                stars.setdefault(origin, []).append(site)
        return stars

    def names_in(
        self, path: str, *, public: bool, now: bool = True, seen: frozenset[str] = frozenset()
    ) -> set[str]:
        """The names that a file binds or, if `public`, gives to `import *`."""
        parts = self.new(path) if now else self.old(path)
        exports = {part.name for part in parts if part.role is Role.EXPORT}
        if public and exports:
            return exports - {"__all__"}
        names = set()
        for part in parts:
            if part.name == "*":
                for origin in set(self.origins(path, part)) - seen:
                    names |= self.names_in(origin, public=True, now=now, seen=seen | {path})
            elif part.role not in (Role.EXPORT, Role.DOCSTRING):
                names.update(name for name in part.name.split() if "." not in name)
        return names

    def imports_back(self, start: str, path: str) -> bool:
        """Whether loading `start` may need `path`, other than through the packages that hold `path`."""
        seen, queue = {start, *self.modules.packages_above(path)}, [start]
        while queue:
            file = queue.pop()
            targets = {
                t for part in self.new(file) if part.role is Role.IMPORT for t in self.targets(file, part)
            }
            if path in targets:
                return True
            queue += targets - seen
            seen |= targets
        return False

    def other_loaders(self, target: str, path: str) -> int:
        """The jobs in which a file other than `path` still imports `target`."""
        jobs = 0
        for site in self.mentioning(stem(target)):
            if (
                site.part.role is Role.IMPORT
                and site.path != path
                and target in self.targets(site.path, site.part)
            ):
                jobs |= self.loaders(site.path)
        return jobs

    def proven_importers(self, part: Part) -> int:
        """The jobs in which this import of a library is known to work and to do nothing new."""
        origin, _, symbol = part.calls.partition(" ")
        if origin in _PLAIN_MODULES:
            return -1 if not symbol or hasattr(import_module(origin), symbol) else 0
        jobs = 0
        for site in self.mentioning(symbol or origin):
            same = site.part.role is Role.IMPORT and site.part.calls == part.calls
            if same or (
                symbol and f"{origin}:{symbol}" in site.part.uses.split() and site.part.role is not Role.BODY
            ):
                jobs |= self.loaders(site.path)
        return jobs

    def ancestry(self, path: str, head: Part) -> list[Site] | None:
        """The heads of a class and its bases. None where a library's base may keep track of its heirs."""
        found, queue = [], [Site(path, -1, head)]
        seen = set()
        while queue:
            found.append(site := queue.pop())
            for base in site.part.calls.split():
                if base.startswith("@") or (site.path, base) in seen:
                    continue
                seen.add((site.path, base))
                if self._is_plain_base(site, base):
                    continue
                heads = [each for each in self._heads(base) if each[::2] != site[::2]]
                if not heads:
                    return None
                queue += heads
        return found

    def _heads(self, name: str) -> list[Site]:
        sites = list(self.mentioning(name))
        sites += [Site(path, -1, part) for path, edit in self.edits.items() if edit for part in edit.added]
        return [
            site
            for site in sites
            if site.part.role is Role.CLASS and site.part.name.rpartition(".")[2] == name
        ]

    def _is_plain_base(self, site: Site, base: str) -> bool:
        tops = [word.partition(":")[0] for word in site.part.uses.split() if word.endswith(f":{base}")]
        tops += [
            re.split(r"[. ]", part.calls)[0]
            for part in self.new(site.path)
            if (part.role, part.name) == (Role.IMPORT, base)
        ]
        if not tops:
            return hasattr(builtins, base)
        return all(top == "torch" or top in sys.stdlib_module_names for top in tops)

    def machinery(self, name: str, jobs: int) -> list[Site]:
        """The bodies that calling `name` may have run on import, and so ran in all of `jobs`."""
        found: list[Site] = []
        seen, queue = {name}, [name]
        while queue:
            name = queue.pop()
            for site in self.mentioning(name):
                owner, _, own = site.part.name.rpartition(".")
                called = name in (own, f"{owner} {own}") or (owner == name and own in _HOOKS)
                if called and site.part.role is Role.BODY and not jobs & ~self.runners(site):
                    found.append(site)
                    words = (
                        {re.split(r"[.:=!]", word)[-1] for word in site.part.uses.split()} - seen - {*_HOOKS}
                    )
                    queue += words
                    seen |= words
        return found


def _binds(part: Part, name: str) -> bool:
    return part.role is Role.STATEMENT and part.name.rpartition(".")[2] == name
