"""Following the edits made since a recording to the jobs that they can affect.

A changed function body selects the jobs that ran it. A changed top-level statement that only binds names is
followed to the code that uses those names. Any other top-level change selects every job that loads the file.
Throughout, `jobs` is a bit mask of jobs, and a `chain` lists the steps from the change, to show as a reason.
"""

from collections import deque
from collections.abc import Collection, Iterator
from typing import NamedTuple

from testrunner.impact.by_traces import registries
from testrunner.impact.by_traces.classes import Classes
from testrunner.impact.by_traces.data_words import DataWords
from testrunner.impact.by_traces.edits import DECORATED, Edit, built_on, entries, makes_alike
from testrunner.impact.by_traces.implicit_uses import ImplicitUses
from testrunner.impact.by_traces.import_order import ImportOrder, certain_imports
from testrunner.impact.by_traces.import_watchers import ImportWatchers
from testrunner.impact.by_traces.members import Members
from testrunner.impact.by_traces.name_links import NameLinks
from testrunner.impact.by_traces.program import Program, Site, jobs_in, union
from testrunner.impact.outlines.parts import Part, Role, Sign
from testrunner.impact.question import Question
from testrunner.impact.reasons import Ground
from testrunner.impact.traces.stored_form import members
from testrunner.project.import_resolver import stem

Chain = tuple[str, ...]


class ChangedName(NamedTuple):
    """A top-level name of a file that may have a different value, or be gone, in these jobs."""

    path: str
    name: str
    gone: bool
    jobs: int
    chain: Chain
    swapped: bool = False  # its import has a different origin, so top-level code that uses it may fail


class Reach:
    """The search for affected jobs. `reasons` maps a selected job's position in the recording to why."""

    def __init__(
        self, question: Question, program: Program, wanted: int, of_libraries: Collection[str]
    ) -> None:
        """`of_libraries` is as for `Members`."""
        self.reasons: dict[int, str] = {}
        self.disturbed: set[str] = set()  # files whose top-level code changed or uses a changed name
        self._question, self._program, self._links = question, program, NameLinks(program)
        self._classes, self._data = Classes(program), DataWords(question.tree, program.recording)
        self._members = Members(program, self._classes, self._data, of_libraries)
        self._loading = ImportOrder(program, self._links)
        self._implicit = ImplicitUses(question, program, self._links)
        self._watchers = ImportWatchers(question, program)
        self._undecided = wanted
        self._queue: deque[ChangedName] = deque()
        self._done: dict[object, int] = {}

    def follow(self) -> None:
        """Select the jobs that the edits affect."""
        program = self._program
        for path, edit in program.edits.items():
            for jobs, place in _changed_code(program, path, edit) if edit else ():
                self.select(jobs, Ground.RAN, (place,))
        for path, edit in program.edits.items():
            if edit is None:
                chain = (f"{path} is gone or does not compile",)
                self.select(program.loaders(path), Ground.LOADS, chain)
            else:
                self._follow_edit(path, edit, program.loaders(path))
        while self._queue and self._undecided:
            self._follow_name(self._queue.popleft())

    def select(self, jobs: int, ground: Ground, chain: Chain) -> None:
        if jobs := jobs & self._undecided:
            self._undecided &= ~jobs
            self.reasons.update(dict.fromkeys(members(jobs), ground.because(*chain)))

    def _first_time(self, key: object, jobs: int) -> int:
        """Mark `key` as handled for `jobs`, and return the jobs for which it had not been handled yet."""
        jobs &= ~self._done.get(key, 0)
        self._done[key] = self._done.get(key, 0) | jobs
        return jobs

    def _follow_edit(self, path: str, edit: Edit, jobs: int) -> None:
        program = self._program
        removed = [program.old(path)[index] for index in sorted(edit.removed)]
        had, has = (
            any(part.role is Role.EXPORT for part in parts) for parts in (program.old(path), edit.new)
        )
        if had != has and path in program.recording.loaded:
            self.select(jobs, Ground.LOADS, (f"{path} __all__",))
        for part in edit.added:
            chain = (_label(path, part),)
            if part.role is Role.IMPORT:
                self._add_import(path, part, jobs, chain)
            self._follow_part(path, part, jobs, chain)
        for part in entries(program.old(path), edit.new):
            for site in program.mentioning(part.name):
                if part.name in site.part.uses.attributes:  # as a key of the table that it may be in
                    self._follow_use(site, jobs, (_label(path, part),))
        bound = self._links.names_in(path, public=False) if removed else set()
        exported = {part.name for part in edit.new if part.role is Role.EXPORT}
        for part in removed:
            chain = (f"{_label(path, part)}, as it was",)
            if part.role is Role.IMPORT:
                self._remove_import(path, part, jobs, chain)
            self._follow_part(path, part, jobs, chain)
            for name in part.names if part.role is not Role.DOCSTRING else ():
                if not part.owner and name not in {"*", *(exported if part.role is Role.EXPORT else bound)}:
                    self._queue.append(ChangedName(path, name, True, jobs, chain))
                elif part.owner and not any(name in p.names and p.owner == part.owner for p in edit.new):
                    for site in program.users(name):
                        uses = site.part.uses
                        is_about_it = uses.spells(part.owner[-1]) or program.has_attribute(
                            uses, part.owner[-1]
                        )
                        if site.part.role is not Role.BODY and (is_about_it or name in uses.variables):
                            self._follow_use(site, jobs, chain, fails=True)

    def _follow_part(self, path: str, part: Part, jobs: int, chain: Chain) -> None:
        self.disturbed.add(path)
        if part.role is Role.DOCSTRING:
            self._follow_docstring(path, part, jobs, chain)
            return
        if (part.module, part.symbol) == ("__future__", "annotations"):
            self._reannotate(path, jobs, chain)
        if part.role is Role.IMPORT and not self._loading.loads_nothing_new(path, part):
            self.select(jobs & self._watchers.of(part), Ground.USES, (*chain, "code that watches imports"))
        old, new = self._program.old(path), self._program.new(path)
        swapped = not (makes_alike(old, part) and makes_alike(new, part))
        for dependent in built_on(old, new, part) if swapped and part.role is not Role.IMPORT else ():
            self.select(jobs, Ground.LOADS, (*chain, _label(path, dependent)))
        self._rebind(path, part, jobs, chain, swapped and part.role is Role.IMPORT)

    def _follow_docstring(self, path: str, part: Part, jobs: int, chain: Chain) -> None:
        """Libraries build schemas and help texts from the docstrings of what they are given."""
        program, subject = self._program, (stem(path), *part.owner, *part.names)[-1]
        if part.full_name and not any(each.full_name == part.full_name for each in program.old(path)):
            return  # what it describes is new, and is followed as such
        names = (part.full_name or subject, f"*.{subject}", *part.owner)
        readers = union(jobs_in(program.recording.documented, name) for name in names)
        readers |= program.inspectors(path, part) if part.names else 0
        readers |= jobs_in(program.recording.names, "__doc__") | self._data.readers("__doc__")
        self.select(jobs & readers, Ground.USES, (*chain, "code that reads it"))
        for site in program.showing(Sign.DOCSTRINGS):
            names_it = subject in site.part.uses.variables or program.has_attribute(site.part.uses, subject)
            if site.part.role is Role.BODY or site.path == path or names_it:
                self._follow_use(site, jobs, chain)
        for each in program.new(path):
            if (each.role, each.full_name) == (Role.DEFINITION, part.full_name) and each.makers:
                self._rebind(path, each, jobs, chain, False)
        for head in self._classes.around(path, part):
            if not self._classes.is_self_contained(head):
                self._rebind(path, head.part, jobs, chain, False)
        for heir in self._members.exposed_heirs(path, part):
            for site in (heir, *program.users(heir.part.name)):
                if site.part.role is Role.BODY or self._question.is_among_tests(site.path):
                    self.select(jobs & program.runners(site), Ground.USES, (*chain, _label(*site[::2])))
        if not part.full_name:
            self.select(jobs & jobs_in(program.recording.exposed, path), Ground.USES, (*chain, "a library"))

    def _reannotate(self, path: str, jobs: int, chain: Chain) -> None:
        """Handle an added or removed `from __future__ import annotations`, which changes every annotation."""
        if not self._program.loaders(path):
            return
        for part in self._program.new(path):
            if part.role in DECORATED or (part.role is Role.STATEMENT and part.only_binds):
                self._rebind(path, part, jobs, chain, False)

    def _rebind(self, path: str, part: Part, jobs: int, chain: Chain, swapped: bool) -> None:
        """Follow a top-level statement whose result may differ: queue its names, or select all of `jobs`."""
        if not part.only_binds or self._implicit.may_be_used(path, part):
            self.select(jobs, Ground.LOADS, chain)
            return
        if part.role is not Role.IMPORT:
            self.disturbed.add(path)
        if part.role is Role.DEFINITION:
            self.select(jobs & self._program.inspectors(path, part), Ground.USES, (*chain, "its signature"))
            self._register(part.makers, part.given, jobs, chain)
        jobs = self._narrowed(path, part, jobs, chain)
        self._queue += (ChangedName(path, n, False, jobs, chain, swapped) for n in part.globals if n != "*")
        for head in [Site(path, -1, part)] if part.role is Role.CLASS else self._classes.around(path, part):
            self._subclass(head, jobs, chain)

    def _narrowed(self, path: str, part: Part, jobs: int, chain: Chain) -> int:
        """Those of the jobs that can tell this part from the rest of its class."""
        is_decorated = part.role is Role.DEFINITION and part.makers
        if not part.owner or is_decorated or not jobs & self._undecided:
            return jobs
        users = self._members.users(path, part)
        for heir in self._members.exposed_heirs(path, part) if users != -1 else ():
            self._follow_use(heir, jobs, chain)
        return jobs & users

    def _subclass(self, head: Site, jobs: int, chain: Chain) -> None:
        """Follow a changed class to the code that can find it through its bases or decorators."""
        if not self._first_time((head.path, head.part), jobs):
            return
        makers = registries.makers(self._program, self._classes, head)
        if makers is None:
            self.select(jobs, Ground.LOADS, (*chain, "a library's base class"))
        else:
            self._register(makers, head.part.given, jobs, chain)
        for site in self._program.users("__subclasses__"):
            self._follow_use(site, jobs, chain)

    def _register(self, makers: Collection[str], given: Collection[str], jobs: int, chain: Chain) -> None:
        program = self._program
        for maker in makers:
            if self._first_time(f"@{maker}", jobs) & self._undecided:
                readers = registries.readers(program, self._classes, maker, jobs)
                if readers is None:
                    self.select(jobs, Ground.LOADS, (*chain, f"@{maker}"))
                for table, site in readers or ():
                    self._follow_use(site, jobs, (*chain, f"@{maker}", table))
        for name in given:
            for site in program.binding(name) if self._first_time(name, jobs) else ():
                self._queue.append(ChangedName(site.path, site.part.globals[0], False, jobs, (*chain, name)))

    def _add_import(self, path: str, part: Part, jobs: int, chain: Chain) -> None:
        program, links = self._program, self._links
        origins, submodules = links.origins(path, part), links.submodules(path, part)
        if not origins and not submodules:
            self.select(jobs & ~self._loading.proven_importers(part), Ground.LOADS, chain)
            return
        for target in (*origins, *submodules):
            for file in (*program.modules.packages_above(target), target):
                self._load(file, jobs, chain)
        symbol = part.symbol
        if self._loading.closes_a_cycle(path, part):
            self.select(jobs, Ground.LOADS, (*chain, "an import cycle"))
        if symbol and not submodules:
            names = {name for origin in origins for name in links.names_in(origin, public=symbol == "*")}
            is_early = any(self._loading.may_lack(origin, symbol, path) for origin in origins)
            if symbol not in {"*", *names} or (
                is_early and not self._loading.is_imported_already(path, part)
            ):
                self.select(jobs, Ground.LOADS, chain)
            elif symbol == "*":
                self._queue += (ChangedName(path, name, False, jobs, chain) for name in sorted(names))

    def _load(self, path: str, jobs: int, chain: Chain) -> None:
        """Treat all the top-level code of `path` as added, for the jobs that did not load it before."""
        program = self._program
        if not (jobs := self._first_time(("load", path), jobs & ~program.loaders(path))):
            return
        parts = program.versions.now(path)
        if parts is None:
            self.select(jobs, Ground.LOADS, (*chain, path))
            return
        self._follow_edit(
            path, Edit(parts, {}, frozenset(), tuple(p for p in parts if p.role is not Role.BODY)), jobs
        )
        for package in program.modules.packages_above(path)[-1:]:
            self._queue.append(ChangedName(package, stem(path), False, jobs, chain))

    def _remove_import(self, path: str, part: Part, jobs: int, chain: Chain) -> None:
        program, links = self._program, self._links
        remaining = certain_imports(program.new(path))
        kept = {target for each in remaining for target in links.targets(path, each)}
        targets = links.targets(path, part)
        for target in sorted(set(targets) - kept - {*program.modules.packages_above(path)}):
            self.select(jobs & ~self._loading.other_loaders(target, path), Ground.LOADS, (*chain, target))
        if part.name == "*":
            names = {name for origin in targets for name in links.names_in(origin, public=True, now=False)}
            self._queue += (ChangedName(path, name, True, jobs, chain) for name in sorted(names))
        used = any(part.name in (*each.uses.variables, *each.needs.variables) for each in program.old(path))
        for_its_effect = not used or ("." in part.module and not part.symbol)
        stays = any((each.module, each.symbol) == (part.module, part.symbol) for each in remaining)
        if not targets and for_its_effect and not stays:
            # The import may have been there for a side effect, such as patching or registering something.
            self.select(jobs & ~self._loading.proven_importers(part), Ground.LOADS, chain)

    def _follow_name(self, change: ChangedName) -> None:
        path, name, gone, _, chain, swapped = change
        recording = self._program.recording
        if not (jobs := self._first_time((path, name, gone, swapped), change.jobs) & self._undecided):
            return
        self.select(jobs & jobs_in(recording.exposed, path), Ground.USES, (*chain, "a library"))
        in_strings = self._program.loaders(path) & jobs_in(recording.names, name)
        self.select(jobs & in_strings, Ground.USES, (*chain, "code in a string"))
        self.select(jobs & self._data.readers(name, stem(path)), Ground.USES, (*chain, "a data file"))
        for site in self._program.mentioning(name):
            settled = site.part.role is Role.BODY and not jobs & self._undecided & self._program.runners(site)
            if not settled and self._depends(site, change):
                self._follow_use(site, jobs, chain, fails=gone, swapped=swapped)
            elif site.part.role is Role.DEFINITION and self._links.gets(site, site.part.needs, path, name):
                self._follow_annotation(site, change._replace(jobs=jobs))
        for site in self._links.star_importers(path, name):
            reached = jobs & self._program.loaders(site.path)
            if self._implicit.may_be_used(site.path, site.part):
                self.select(reached, Ground.USES, (*chain, _label(site.path, site.part)))
            self._queue.append(ChangedName(site.path, name, gone, reached, chain, swapped))
        if name == "__all__" and self._links.computes_exports(path):
            for site in self._links.star_imports_of(path):
                self.select(
                    jobs & self._program.loaders(site.path), Ground.LOADS, (*chain, _label(*site[::2]))
                )
        for package in self._links.lazy_packages(path):
            self._queue.append(change._replace(path=package, jobs=jobs))
        if jobs := self._first_time(("whole", path), jobs):
            for site, holding in self._links.holders(path):
                self._follow_use(site, jobs & holding, chain)

    def _depends(self, site: Site, change: ChangedName) -> bool:
        part, (path, name, gone, *_) = site.part, change
        if part.role is Role.IMPORT:
            return part.symbol == name and path in self._links.origins(site.path, part)
        if part.role is Role.EXPORT:
            return gone and (site.path, part.name) == (path, name)
        if part.role is Role.BODY and (site.path, *part.globals) == (path, name):
            return True  # a job that ran the function or a method depends on it, however it got hold of it
        return self._links.gets(site, part.uses, path, name)

    def _follow_annotation(self, site: Site, change: ChangedName) -> None:
        if change.gone or change.swapped:
            self._follow_use(site, change.jobs, change.chain, fails=change.gone, swapped=change.swapped)
        else:
            inspectors = self._program.inspectors(site.path, site.part)
            self.select(change.jobs & inspectors, Ground.USES, (*change.chain, _label(site.path, site.part)))

    def _follow_use(
        self, site: Site, jobs: int, chain: Chain, fails: bool = False, swapped: bool = False
    ) -> None:
        """Follow an unchanged part that uses something changed. With `fails`, that thing is gone."""
        if not (jobs := jobs & self._program.runners(site)):
            return
        chain = (*chain, _label(site.path, site.part))
        if site.part.role is Role.BODY:
            self.select(jobs, Ground.USES, chain)
        elif fails or (swapped and site.part.role is not Role.IMPORT):
            self.select(jobs, Ground.LOADS, chain)
        elif self._first_time((site.path, site.part.line, site.position, swapped), jobs):
            self._rebind(site.path, site.part, jobs, chain, swapped)


def _changed_code(program: Program, path: str, edit: Edit) -> Iterator[tuple[int, str]]:
    """Yield the jobs that ran each changed function, with its location. Nested functions count separately."""
    for index, line in edit.bodies.items():
        site = Site(path, index, program.old(path)[index])
        for then, now in edit.nested.get(index, {}).items():
            yield program.runners_at(path, then), f"{path}:{now} a function in {site.part.full_name}"
        if index not in edit.nested:
            yield program.runners(site), f"{path}:{line} {site.part.full_name}"


def _label(path: str, part: Part) -> str:
    name = part.full_name if part.name != "*" else f"from {part.module} import *"
    return (
        f"{path}:{part.line} {'docstring of ' * (part.role is Role.DOCSTRING and bool(name))}{name}".rstrip()
    )
