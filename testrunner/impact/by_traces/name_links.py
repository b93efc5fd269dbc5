"""How the files of a recorded program use each other's names: by imports, aliases and `import *`."""

from functools import cache, cached_property

from testrunner.impact.by_traces.program import Program, Site, union
from testrunner.impact.outlines.parts import Part, Role, Sign, Uses
from testrunner.impact.traces.stored_form import jobs_in
from testrunner.project.import_resolver import INIT, stem
from testrunner.protocol.observations import ANY_FILE


class NameLinks:
    def __init__(self, program: Program) -> None:
        self._program, self._modules = program, program.modules
        self._aliases: dict[str, set[str]] = {}
        self._imported_in = cache(lambda path: {p.name for p in program.old(path) if p.role is Role.IMPORT})
        self._exports: dict[str, set[str]] = {}

    def origins(self, path: str, part: Part) -> list[str]:
        """The project's files that an import names."""
        return self._modules.exactly(part.module, path)

    def submodules(self, path: str, part: Part) -> list[str]:
        """The files that `from package import name` may load as `name`."""
        joint = "" if part.module.endswith(".") else "."
        return self._modules.exactly(f"{part.module}{joint}{part.symbol}", path) if part.symbol else []

    def targets(self, path: str, part: Part) -> list[str]:
        return [*self.origins(path, part), *self.submodules(path, part)]

    def gets(self, site: Site, uses: Uses, path: str, name: str) -> bool:
        """Whether the code reads `name` from `path`, as a variable, attribute or string.

        Code that receives the module as a value does not count. `holders` finds the code that passes it.
        """
        if site.path == path and uses.spells(name):
            return True
        if not self._program.has_attribute(uses, name):
            return False
        is_from_above = Sign.OWN_PACKAGE in uses.signs and path in self._modules.packages_above(site.path)
        if Sign.OWN_GLOBALS in uses.signs or is_from_above:
            return True
        names = [
            *uses.attributes,
            *uses.passed,
            *uses.modules,
            *(attribute for _, attribute in uses.imported),
        ]
        # `nx.reverse` would be among `imported`. So in `items.reverse()` it does not matter that `nx` is used too.
        if site.part.role is not Role.BODY or uses.packages_with(name):
            names += uses.variables
        else:
            names += set(uses.variables) - self._imported_in(site.path)
        return not self._known_as(path).isdisjoint(names)

    def holders(self, path: str) -> list[tuple[Site, int]]:
        """The parts that may use any name of the file, each with the jobs in which it may. -1 stands for all."""
        program, files = self._program, (path, *self._modules.packages_above(path))
        own = (site for site in program.showing(Sign.OWN_GLOBALS) if site.path == path)
        aliases = sorted({alias for file in files for alias in self._known_as(file)})
        passing = (s for alias in aliases for s in program.mentioning(alias) if alias in s.part.uses.passed)
        fetchers = union(jobs_in(program.recording.fetched, file) for file in (*files, ANY_FILE))
        looking_up = [
            *((site, -1) for site in (*program.showing(Sign.ANY_MODULE), *own)),
            *((site, fetchers) for site in program.showing(Sign.COMPUTED_IMPORT)),
        ]
        return [
            *(each for each in looking_up if not self._is_lazy_loader(each[0])),
            *((s, -1) for s in passing),
        ]

    def lazy_packages(self, path: str) -> list[str]:
        """The packages above the file whose `__getattr__` may hand its names on."""
        sites = (*self._program.showing(Sign.ANY_MODULE), *self._program.showing(Sign.COMPUTED_IMPORT))
        loaders = {site.path for site in sites if self._is_lazy_loader(site)}
        return sorted(loaders.intersection(self._modules.packages_above(path)))

    def _is_lazy_loader(self, site: Site) -> bool:
        """Whether it is a package's `__getattr__` that imports relative to the package."""
        is_relative = {"__name__", "__package__"}.intersection(site.part.uses.variables)
        return site.part.full_name == "__getattr__" and site.path.endswith(INIT) and bool(is_relative)

    def _known_as(self, path: str) -> set[str]:
        """The variables, in any file, that imports bind to this module."""
        if path not in self._aliases:
            names, queue = {stem(path)}, [stem(path)]
            while queue:
                name = queue.pop()
                for site in self._program.mentioning(name):
                    part = site.part
                    is_alias = (part.symbol or part.module.rpartition(".")[2]) == name
                    if is_alias and part.name not in {*names, part.module.partition(".")[0]}:
                        names.add(part.name)
                        queue.append(part.name)
            self._aliases[path] = names
        return self._aliases[path]

    def star_importers(self, path: str, name: str) -> list[Site]:
        """The `import *` statements that would import `name` from this file, before or after the change."""
        if path not in self._exports:
            parts = (*self._program.old(path), *self._program.new(path))
            self._exports[path] = (
                {"*"} if self.computes_exports(path) else {p.name for p in parts if p.role is Role.EXPORT}
            )
        listed = self._exports[path]
        is_given = name in listed or "*" in listed if listed else not name.startswith("_")
        return self.star_imports_of(path) if is_given and name != "__all__" else []

    def star_imports_of(self, path: str) -> list[Site]:
        return self._stars.get(path, [])

    def computes_exports(self, path: str) -> bool:
        parts = (*self._program.old(path), *self._program.new(path))
        return any(p.role is Role.STATEMENT and "__all__" in p.uses.variables for p in parts)

    @cached_property
    def _stars(self) -> dict[str, list[Site]]:
        stars: dict[str, list[Site]] = {}
        for site in self._program.mentioning("*"):
            for origin in self.origins(site.path, site.part) if site.part.symbol == "*" else ():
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
                names.update(() if part.owner else part.names)
        return names
