"""Which jobs can notice a change to one member of a class."""

import re
from collections.abc import Collection

from testrunner.impact.by_traces.classes import Classes
from testrunner.impact.by_traces.data_words import DataWords
from testrunner.impact.by_traces.program import Program, Site, union
from testrunner.impact.outlines.parts import Part, Role, Sign
from testrunner.impact.traces.stored_form import jobs_in

# Python, pytest and libraries find these by their form: `__len__`, `_repr_html_`, `test_it`, `SECRET_KEY`.
_CONVENTIONAL = re.compile(r"_.*_|(test|setup|teardown|pytest).*|[A-Z].*")


class Members:
    def __init__(
        self, program: Program, classes: Classes, data: DataWords, of_libraries: Collection[str]
    ) -> None:
        """`of_libraries` are the names that the loaded libraries look for in objects."""
        self._program, self._classes, self._data, self._of_libraries = program, classes, data, of_libraries

    def users(self, path: str, member: Part) -> int:
        """The jobs whose code names the member, or gets at it without its name. -1 stands for all."""
        program, heads = self._program, self._classes.around(path, member)
        if not heads or not all(map(self._classes.is_self_contained, heads)) or len(member.names) != 1:
            return -1
        name = member.name
        naming = [site for site in program.mentioning(name) if self._names(site, path, name)]
        if (
            _CONVENTIONAL.fullmatch(name)
            or name in self._of_libraries
            or any(map(self._is_required, program.mentioning(name)))
            or _is_abstract(member)
            or (member.role is Role.STATEMENT and not naming)  # so it is there for a library
            or jobs_in(program.recording.exposed, path)
        ):
            return -1
        building = (
            site
            for site in program.showing(Sign.BUILT_NAMES)
            if name.startswith(site.part.uses.affixes) or name.endswith(site.part.uses.affixes)
        )
        sites = (*naming, *building, *program.showing(Sign.MEMBERS), *program.bodies(path, member))
        return (
            union(map(program.runners, sites))
            | jobs_in(program.recording.names, name)
            | self._data.readers(name)
        )

    def exposed_heirs(self, path: str, member: Part) -> list[Site]:
        """The subclasses that also derive from a library's class, which may use the member."""
        heirs = (
            heir for head in self._classes.around(path, member) for heir in self._classes.heirs(head)[1:]
        )
        return [heir for heir in heirs if not self._classes.is_self_contained(heir)]

    def _names(self, site: Site, path: str, name: str) -> bool:
        part = site.part
        if part.role is Role.STATEMENT and name in part.names:
            # A library may fill this field from the member.
            return not all(map(self._classes.is_self_contained, self._classes.around(site.path, part)))
        in_the_class = site.path == path and part.role is not Role.BODY and name in part.uses.variables
        as_keyword = name in part.uses.words and part.role is not Role.CLASS
        return in_the_class or as_keyword or self._program.has_attribute(part.uses, name)

    def _is_required(self, site: Site) -> bool:
        """Whether it is an abstract method or part of a protocol, so that it matters whether a class has it."""
        heads = self._classes.around(site.path, site.part) if site.part.role is not Role.BODY else ()
        return _is_abstract(site.part) or any("Protocol" in head.part.bases for head in heads)


def _is_abstract(part: Part) -> bool:
    names = (*part.uses.variables, *(name for _, name in part.uses.imported))
    return part.role is Role.DEFINITION and any(name.startswith("abstract") for name in names)
