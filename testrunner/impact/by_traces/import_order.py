"""Which files an import statement loads, and in which order."""

import sys
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from importlib import import_module
from itertools import takewhile

from testrunner.impact.by_traces.name_links import NameLinks
from testrunner.impact.by_traces.program import Program
from testrunner.impact.outlines.parts import Part, Role
from testrunner.project.import_resolver import INIT, stem

# Importing any other standard module has no effect, so the runner may import it to check that a name exists.
_WITH_EFFECTS = {"antigravity", "this", "readline", "rlcompleter", "pdb", "site", "idlelib", "turtle", "test"}


class ImportOrder:
    def __init__(self, program: Program, links: NameLinks) -> None:
        self._program, self._links = program, links
        self._above = cache(program.modules.packages_above)
        self._imported_by = cache(lambda path: self._loads(path, *program.new(path)))
        self._surely_imported_by = cache(lambda path: self._loads(path, *certain_imports(program.new(path))))

    def closes_a_cycle(self, path: str, part: Part) -> bool:
        """Whether a new import loads a file that may need `path`, which is then only half loaded."""
        if path.endswith(INIT) and not self._above(path):
            return False  # all jobs enter the package here, so the one that checks the import shows any fault
        program, started = self._program, {path, *self._above(path)}
        earlier = certain_imports(takewhile(lambda each: each is not part, program.new(path)))
        started |= _closure(self._loads(path, *earlier), self._surely_imported_by, started)
        files = self._loads(path, part) - started
        # A new submodule's imports are checked separately, but it may make existing files load earlier.
        new = {file for file in files if self._is_new_in(path, file)}
        files |= {further for file in new for further in self._imported_by(file) - {*self._above(file)}}
        return any(self._leads_to(file, path) for file in files - new - started)

    def may_lack(self, origin: str, name: str, path: str) -> bool:
        """Whether `origin` may be half loaded, with `name` still undefined, when `path` imports from it."""
        if origin not in self._above(path):
            return not self._is_new_in(path, origin) and self._leads_to(origin, path)
        for part in self._program.new(origin):  # a package starts loading before any of its modules
            if not part.only_binds or any(
                f == path or self._leads_to(f, path) for f in self._loads(origin, part)
            ):
                break
            if (
                name in part.names
                and name != "*"
                and not part.owner
                and part.role not in (Role.DOCSTRING, Role.EXPORT)
            ):
                return part.conditional
        return True

    def other_loaders(self, target: str, path: str) -> int:
        """The jobs in which `target` is imported by a file other than `path` that `target` does not load."""
        jobs = 0
        for site in self._program.mentioning(stem(target)):
            is_certain = site.part.role is Role.IMPORT and not site.part.conditional
            if (
                is_certain
                and site.path not in (path, target)
                and target in self._links.targets(site.path, site.part)
            ):
                loaders = self._program.loaders(site.path)
                jobs |= loaders if loaders & ~jobs and not self._leads_to(target, site.path) else 0
        return jobs

    def is_imported_already(self, path: str, part: Part) -> bool:
        """Whether the file imports from the same module with and without this import."""
        versions = self._program.old(path), self._program.new(path)
        return all(any(each.module == part.module for each in certain_imports(parts)) for parts in versions)

    def loads_nothing_new(self, path: str, part: Part) -> bool:
        """Whether loading the file loads the same modules with and without this import."""
        program, files = self._program, self._links.origins(path, part)
        is_lazy = any(each.full_name == "__getattr__" for file in files for each in program.new(file))
        if is_lazy or not (files or _is_harmless(part.module)) or self._links.submodules(path, part):
            return False
        if part.module == "__future__" or self.is_imported_already(path, part):
            return True
        new = {each.digest for each in program.new(path)}
        kept = certain_imports(each for each in program.old(path) if each.digest in new)
        anyway = _closure(self._loads(path, *kept) | {*self._above(path)}, self._surely_imported_by, {path})
        if files:
            return anyway.issuperset(files)
        return any(
            each.module == part.module for file in anyway for each in certain_imports(program.new(file))
        )

    def proven_importers(self, part: Part, *, is_removed: bool = False) -> int:
        """The jobs in which this import of a library is known to load nothing new. -1 means all jobs."""
        origin, symbol = part.module, part.symbol
        may_be_missed = is_removed and "." in origin  # others may use `xml.dom` through `xml`
        if _is_harmless(origin) and not may_be_missed:
            with suppress(ImportError, Warning), warnings.catch_warnings(action="error"):
                return -1 if hasattr(import_module(origin), symbol or "__name__") else 0
            return 0
        may_be_module = symbol.islower()
        jobs = 0
        for site in self._program.mentioning(symbol if may_be_module else origin):
            other = site.part
            same = other.module == origin and (other.symbol == symbol or not may_be_module)
            used = other.role is not Role.BODY and (origin, symbol) in other.uses.imported
            if (same or used) and not other.conditional:
                jobs |= self._program.loaders(site.path)
        return jobs

    def _is_new_in(self, package: str, path: str) -> bool:
        return package in self._above(path) and not self._program.loaders(path)

    def _loads(self, path: str, *parts: Part) -> set[str]:
        """The files that these statements may load: the modules they import, and the packages above those."""
        imports = (part for part in parts if part.role is Role.IMPORT)
        targets = {target for part in imports for target in self._links.targets(path, part)}
        packages = {init for target in targets for init in self._above(target)}
        return targets | (packages - {path, *self._above(path)})

    def _leads_to(self, start: str, path: str) -> bool:
        """Whether loading `start` may need `path`, other than through the packages that hold `path`."""
        return path in _closure(self._imported_by(start), self._imported_by, {*self._above(path)})


def _is_harmless(module: str) -> bool:
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names and package not in _WITH_EFFECTS and "__main__" not in module


def _closure(files: set[str], imported_by: Callable[[str], set[str]], excluded: set[str]) -> set[str]:
    found = files - excluded
    queue = list(found)
    while queue:
        further = imported_by(queue.pop()) - found - excluded
        found |= further
        queue += further
    return found


def certain_imports(parts: Iterable[Part]) -> list[Part]:
    return [part for part in parts if part.role is Role.IMPORT and not part.conditional]
