"""The project's classes by name: what each derives from, and whether a library may look into it."""

import builtins
import sys
from collections.abc import Callable, Iterable, Iterator

from testrunner.impact.by_traces.program import Program, Site
from testrunner.impact.outlines.parts import Outline, Part, Role

_EMPTY_BASES = {"object", "ABC", "Generic"}


class Classes:
    def __init__(self, program: Program) -> None:
        self._program = program
        added = (Site(path, -1, part) for path, edit in program.edits.items() if edit for part in edit.added)
        self._added = [site for site in added if site.part.role is Role.CLASS]

    def named(self, name: str) -> list[Site]:
        sites = (*self._program.binding(name), *self._added)
        return [site for site in sites if (site.part.role, site.part.name) == (Role.CLASS, name)]

    def around(self, path: str, member: Part) -> list[Site]:
        """The head of the class in which this part stands."""
        heads = self.named(member.owner[-1]) if member.owner else ()
        return [head for head in heads if (head.path, head.part.owner) == (path, member.owner[:-1])]

    def lineage(self, head: Site) -> list[Site]:
        """The class, and those of the project from which it may derive."""
        return _closure(
            head, lambda site: (s for base in site.part.bases for s in self._own_bases(site, base))
        )

    def heirs(self, head: Site) -> list[Site]:
        """The class, and those of the project that may derive from it."""

        def direct(site: Site) -> Iterator[Site]:
            for name in self._aliases(site.part.name):
                yield from (
                    s for s in (*self._program.mentioning(name), *self._added) if name in s.part.bases
                )

        return _closure(head, direct)

    def library_bases(self, head: Site) -> list[str]:
        return [base for base in head.part.bases if not self._own_bases(head, base)]

    def is_self_contained(self, head: Site) -> bool:
        """Whether no decorator, metaclass or base class of a library gives its members a meaning."""
        return not any(
            site.part.makers
            or site.part.decorators
            or site.part.owner
            or any(
                b not in _EMPTY_BASES and self._packages(site, b) != {"torch"}
                for b in self.library_bases(site)
            )
            for site in self.lineage(head)
        )

    def keeps_no_track(self, head: Site, base: str) -> bool:
        """Whether this base class of a library is known not to keep track of its subclasses."""
        program, packages = self._program, self._packages(head, base)
        if packages <= {"torch", *sys.stdlib_module_names} and (packages or hasattr(builtins, base)):
            return True
        is_unchanged = head.part.digest in (part.digest for part in program.old(head.path))
        return (is_unchanged and self._was_plain(head)) or self._has_plain_sibling(head, base)

    def _own_bases(self, head: Site, base: str) -> list[Site]:
        if not all(map(self._program.is_ours, self._packages(head, base))):
            return []
        symbols = {part.symbol for part in _bindings(self._program.new(head.path), base)} - {""}
        sites = (site for name in symbols or [base] for site in self.named(name))
        return [site for site in sites if (site.path, site.part) != (head.path, head.part)]

    def _aliases(self, name: str) -> set[str]:
        return {
            name,
            *(site.part.name for site in self._program.mentioning(name) if site.part.symbol == name),
        }

    def _packages(self, head: Site, base: str) -> set[str]:
        imports = _bindings(self._program.new(head.path), base) if base in head.part.uses.variables else ()
        modules = (part.module.partition(".")[0] for part in imports if part.role is Role.IMPORT)
        return {*head.part.uses.packages_with(base), *modules}

    def _was_plain(self, head: Site) -> bool:
        return head.part.full_name in self._program.recording.plain.get(head.path, ())

    def _has_plain_sibling(self, head: Site, base: str) -> bool:
        """Whether the tracer saw another subclass of the same base, and nothing tracked that one."""
        program = self._program
        match _bindings(program.new(head.path), base) if base in head.part.uses.variables else ():
            case [Part(role=Role.IMPORT, module=module, symbol=symbol)]:
                return any(
                    alias.name in part.bases and self._was_plain(Site(path, -1, part))
                    for path, _, alias in program.mentioning(symbol)
                    if (alias.module, alias.symbol) == (module, symbol)
                    and _bindings(program.old(path), alias.name) == [alias]
                    for part in program.old(path)
                )
        return False


def _bindings(parts: Outline, name: str) -> list[Part]:
    return [
        p for p in parts if name in p.names and not p.owner and p.role not in (Role.EXPORT, Role.DOCSTRING)
    ]


def _closure(first: Site, neighbours: Callable[[Site], Iterable[Site]]) -> list[Site]:
    found, seen = [first], {(first.path, first.part.full_name)}
    for site in found:  # which grows
        for each in neighbours(site):
            if (each.path, each.part.full_name) not in seen:
                seen.add((each.path, each.part.full_name))
                found.append(each)
    return found
