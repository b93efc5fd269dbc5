"""How the files of a recorded program use each other's names: by imports, aliases and `import *`."""

import re
from functools import cached_property

from testrunner.impact.by_traces.program import Program, Site
from testrunner.impact.outlines.used_names import GLOBALS, MODULES
from testrunner.impact.traces.stored_form import Part, Role
from testrunner.project.import_resolver import stem


class NameLinks:
    def __init__(self, program: Program) -> None:
        self._program, self._modules = program, program.modules
        self._aliases: dict[str, set[str]] = {}
        self._exports: dict[str, set[str]] = {}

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
        """Whether code with these words reads `name` from `path`, as a variable, attribute or string.

        Code that receives the module as a value does not count. `holders` finds the code that passes it.
        """
        if site.path == path and name in words:
            return True
        if not self._program.names_attribute(words, name):
            return False
        words = [word for word in words if not word.startswith("!")]  # a `!` word only repeats another word
        if GLOBALS in words or ("@" in words and path in self._modules.packages_above(site.path)):
            return True
        if site.part.role is Role.BODY and not any(word.endswith(f":{name}") for word in words):
            # A module's attribute would be spelled `top:name`, so `items.reverse()` is not `nx.reverse`.
            imported = {part.name for part in self._program.old(site.path) if part.role is Role.IMPORT}
            words = [word for word in words if word not in imported]
        return not self._known_as(path).isdisjoint(re.split(r"[@.:]", word)[-1] for word in words)

    def holders(self, path: str) -> list[Site]:
        """The parts that may use any name of the file, through `sys.modules` or by passing it on."""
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
        """The `import *` statements that would import `name` from this file, before or after the change."""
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
