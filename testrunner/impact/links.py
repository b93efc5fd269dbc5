"""How the files of a recorded program get at each other's names: imports, aliases and `import *`."""

import re
from functools import cached_property
from importlib import import_module

from testrunner.impact.mentions import GLOBALS, MODULES
from testrunner.impact.modules import stem
from testrunner.impact.program import Program, Site
from testrunner.impact.trace import Part, Role

# Importing these does nothing, so the runner can ask them whether a name exists.
_PLAIN_MODULES = {
    *("__future__", "abc", "bisect", "collections", "collections.abc", "contextlib", "copy", "dataclasses"),
    *("datetime", "decimal", "enum", "fractions", "functools", "heapq", "inspect", "io", "itertools", "json"),
    *("math", "numbers", "operator", "os", "os.path", "pathlib", "random", "re", "shutil", "string"),
    *("subprocess", "sys", "textwrap", "threading", "time", "types", "typing", "warnings", "weakref"),
}


class Links:
    def __init__(self, program: Program) -> None:
        self._program, self._modules = program, program.modules
        self._aliases: dict[str, set[str]] = {}
        self._exports: dict[str, set[str]] = {}
        self._imports: dict[str, set[str]] = {}

    def origins(self, path: str, part: Part) -> list[str]:
        """The project's files that an import names."""
        return self._modules.exactly(part.calls.split()[0], path)

    def submodules(self, path: str, part: Part) -> list[str]:
        """The files that `from package import name` may load as `name`."""
        origin, _, symbol = part.calls.partition(" ")
        joint = "" if origin.endswith(".") else "."
        return self._modules.exactly(f"{origin}{joint}{symbol}", path) if symbol else []

    def targets(self, path: str, part: Part) -> list[str]:
        return [*self.origins(path, part), *self.submodules(path, part)]

    def gets(self, site: Site, words: list[str], path: str, name: str) -> bool:
        """Whether code with these words gets `name` from the file: as a variable, an attribute or by a string.

        Code that is handed the module does not count. What handed it over is among the `holders`.
        """
        if site.path == path and name in words:
            return True
        words = [word for word in words if not word.startswith("!")]  # each repeats another
        if not self._program.names_attribute(words, name):
            return False
        if GLOBALS in words or ("@" in words and path in self._modules.packages_above(site.path)):
            return True
        if site.part.role is Role.BODY and not any(word.endswith(f":{name}") for word in words):
            # An attribute of what the file imports has the form `top:name`, so `items.reverse()` is no `nx.reverse`.
            imported = {part.name for part in self._program.old(site.path) if part.role is Role.IMPORT}
            words = [word for word in words if word not in imported]
        return not self._known_as(path).isdisjoint(re.split(r"[@.:]", word)[-1] for word in words)

    def holders(self, path: str) -> list[Site]:
        """The parts that may use anything in the file without naming it."""
        program = self._program
        found = [*program.saying(MODULES), *(site for site in program.saying(GLOBALS) if site.path == path)]
        for file in (path, *self._modules.packages_above(path)):
            found += [site for alias in sorted(self._known_as(file)) for site in program.saying(f"={alias}")]
        return found

    def _known_as(self, path: str) -> set[str]:
        """The variables, in any file, that imports bind to this module."""
        if path not in self._aliases:
            names, queue = {stem(path)}, [stem(path)]
            while queue:
                name = queue.pop()
                for site in self._program.mentioning(name):
                    part = site.part
                    is_alias = part.role is Role.IMPORT and re.split(r"[. ]", part.calls)[-1] == name
                    if is_alias and part.name not in {*names, part.calls.partition(".")[0]}:
                        names.add(part.name)
                        queue.append(part.name)
            self._aliases[path] = names
        return self._aliases[path]

    def star_importers(self, path: str, name: str) -> list[Site]:
        """The `import *` statements that gave or give this name of the file, if it has it."""
        if path not in self._exports:
            parts = (*self._program.old(path), *self._program.new(path))
            computed = any(part.role is not Role.EXPORT and "__all__" in part.uses.split() for part in parts)
            self._exports[path] = {"*"} if computed else {p.name for p in parts if p.role is Role.EXPORT}
        listed = self._exports[path]
        is_given = name in listed or "*" in listed if listed else not name.startswith("_")
        return self._stars.get(path, []) if is_given and name != "__all__" else []

    @cached_property
    def _stars(self) -> dict[str, list[Site]]:
        stars: dict[str, list[Site]] = {}
        for site in self._program.mentioning(" *"):
            for origin in self.origins(site.path, site.part) if site.part.role is Role.IMPORT else ():
                stars.setdefault(origin, []).append(site)
        return stars

    def names_in(
        self, path: str, *, public: bool, now: bool = True, seen: frozenset[str] = frozenset()
    ) -> set[str]:
        """The names that a file binds or, if `public`, gives to `import *`."""
        parts = self._program.new(path) if now else self._program.old(path)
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

    def leads_to(self, start: str, path: str) -> bool:
        """Whether loading `start` may need `path`, other than through the packages that hold `path`."""
        seen, queue = {start, *self._modules.packages_above(path)}, [start]
        while queue:
            targets = self._imported_by(queue.pop())
            if path in targets:
                return True
            queue += targets - seen
            seen |= targets
        return False

    def _loads(self, path: str, part: Part) -> set[str]:
        """The files that a statement may start to load: those that it imports, and the packages on the way."""
        above = self._modules.packages_above
        targets = self.targets(path, part) if part.role is Role.IMPORT else []
        return {*targets, *({init for target in targets for init in above(target)} - {path, *above(path)})}

    def _imported_by(self, path: str) -> set[str]:
        if path not in self._imports:
            self._imports[path] = {
                file for part in self._program.new(path) for file in self._loads(path, part)
            }
        return self._imports[path]

    def closes_a_cycle(self, path: str, part: Part) -> bool:
        """Whether a new import loads a file that may need `path`, which is then only half loaded."""
        program, above = self._program, self._modules.packages_above
        before = {file for each in program.old(path) for file in self._loads(path, each)}
        files = self._loads(path, part) - before - {path, *above(path)}
        # The imports of a new module of this package are judged by themselves, but not those that it brings forward.
        new = {file for file in files if path in above(file) and not program.loaders(file)}
        files |= {further for file in new for further in self._imported_by(file) - {*above(file)}}
        return any(self.leads_to(file, path) for file in files - new)

    def may_lack(self, origin: str, name: str, path: str) -> bool:
        """Whether `origin` may be loading still, and without this name yet, when `path` imports from it."""
        above = self._modules.packages_above  # a package starts loading before any of its modules
        if origin not in above(path):
            return (path not in above(origin) or bool(self._program.loaders(origin))) and self.leads_to(
                origin, path
            )
        for part in self._program.new(origin):
            if not part.inert or any(f == path or self.leads_to(f, path) for f in self._loads(origin, part)):
                break
            if part.name == name != "*" and part.role not in (Role.DOCSTRING, Role.EXPORT):
                return part.conditional
        return True

    def borrowers(self, target: str) -> int:
        """The jobs that used a submodule, though no code of theirs imports it."""
        program = self._program
        jobs = program.loaders(target) if self._modules.packages_above(target) else 0
        for site in program.mentioning(stem(target)):
            imports = site.path != target and target in self._loads(site.path, site.part)
            if imports or f"@{stem(target)}" in site.part.uses.split():
                jobs &= ~program.runners(site)
        return jobs

    def other_loaders(self, target: str, path: str) -> int:
        """The jobs in which `target` is still imported, by a file that is neither `path` nor loaded for it."""
        jobs = 0
        for site in self._program.mentioning(stem(target)):
            is_certain = site.part.role is Role.IMPORT and not site.part.conditional
            if (
                is_certain
                and site.path not in (path, target)
                and target in self.targets(site.path, site.part)
            ):
                loaders = self._program.loaders(site.path)
                jobs |= loaders if loaders & ~jobs and not self.leads_to(target, site.path) else 0
        return jobs

    def only_adds_a_name(self, path: str, part: Part) -> bool:
        """Whether the file loads the same modules with and without this import."""
        origin = part.calls.partition(" ")[0]
        if not (origin in _PLAIN_MODULES or self.origins(path, part)) or self.submodules(path, part):
            return False
        versions = (self._program.old(path), self._program.new(path))
        imports = ([p for p in parts if p.role is Role.IMPORT and not p.conditional] for parts in versions)
        is_lazy = any(
            p.name == "__getattr__" for file in self.origins(path, part) for p in self._program.new(file)
        )
        return not is_lazy and all(
            any(p.calls.partition(" ")[0] == origin for p in parts) for parts in imports
        )

    def proven_importers(self, part: Part) -> int:
        """The jobs in which this import of a library is known to load nothing new."""
        origin, _, symbol = part.calls.partition(" ")
        if origin in _PLAIN_MODULES:
            return -1 if not symbol or hasattr(import_module(origin), symbol) else 0
        may_be_module = symbol.islower()
        jobs = 0
        for site in self._program.mentioning(symbol if may_be_module else origin):
            other = site.part
            same = other.calls == part.calls or (
                other.calls.partition(" ")[0] == origin and not may_be_module
            )
            used = other.role is not Role.BODY and f"{origin}:{symbol}" in other.uses.split()
            if ((same and other.role is Role.IMPORT) or used) and not other.conditional:
                jobs |= self._program.loaders(site.path)
        return jobs
