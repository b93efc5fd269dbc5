"""Following a changed top-level name to the code that uses it, and so to the jobs that ran that code.

Throughout, `jobs` is a bit mask of jobs, and a `chain` lists the steps from the change, to show as a reason.
"""

from collections import deque
from collections.abc import Collection
from typing import NamedTuple

from testrunner.impact.by_traces import registries
from testrunner.impact.by_traces.classes import Classes
from testrunner.impact.by_traces.data_words import DataWords
from testrunner.impact.by_traces.implicit_uses import ImplicitUses
from testrunner.impact.by_traces.members import Members
from testrunner.impact.by_traces.name_links import NameLinks
from testrunner.impact.by_traces.program import Program, Site
from testrunner.impact.outlines.parts import Part, Role
from testrunner.impact.question import Question
from testrunner.impact.reasons import Ground
from testrunner.impact.traces.stored_form import jobs_in, members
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


class NameSearch:
    """`reasons` maps a selected job's position in the recording to why it runs."""

    def __init__(
        self, question: Question, program: Program, wanted: int, of_libraries: Collection[str]
    ) -> None:
        """`of_libraries` is as for `Members`."""
        self.reasons: dict[int, str] = {}
        self.disturbed: set[str] = set()  # files whose top-level code changed or uses a changed name
        self.queue: deque[ChangedName] = deque()
        self.links, self.classes = NameLinks(program), Classes(program)
        self.data = DataWords(question.tree, program.recording)
        self.members = Members(program, self.classes, self.data, of_libraries)
        self.implicit = ImplicitUses(question, program, self.links)
        self._program, self._undecided = program, wanted
        self._done: dict[object, int] = {}

    def finish(self) -> None:
        while self.queue and self._undecided:
            self._follow_name(self.queue.popleft())

    def select(self, jobs: int, ground: Ground, chain: Chain) -> None:
        if jobs := jobs & self._undecided:
            self._undecided &= ~jobs
            self.reasons.update(dict.fromkeys(members(jobs), ground.because(*chain)))

    def first_time(self, key: object, jobs: int) -> int:
        """Mark `key` as handled for `jobs`, and return the jobs for which it had not been handled yet."""
        jobs &= ~self._done.get(key, 0)
        self._done[key] = self._done.get(key, 0) | jobs
        return jobs

    def rebind(self, path: str, part: Part, jobs: int, chain: Chain, swapped: bool) -> None:
        """Follow a top-level statement whose result may differ: queue its names, or select all of `jobs`."""
        if not part.only_binds or self.implicit.may_be_used(path, part):
            self.select(jobs, Ground.LOADS, chain)
            return
        if part.role is not Role.IMPORT:
            self.disturbed.add(path)
        if part.role is Role.DEFINITION:
            self.select(jobs & self._program.inspectors(path, part), Ground.USES, (*chain, "its signature"))
            self._register(part.makers, part.given, jobs, chain)
        jobs = self._narrowed(path, part, jobs, chain)
        self.queue += (ChangedName(path, n, False, jobs, chain, swapped) for n in part.globals if n != "*")
        for head in [Site(path, -1, part)] if part.role is Role.CLASS else self.classes.around(path, part):
            self._subclass(head, jobs, chain)

    def _narrowed(self, path: str, part: Part, jobs: int, chain: Chain) -> int:
        """Those of the jobs that can tell this part from the rest of its class."""
        is_decorated = part.role is Role.DEFINITION and part.makers
        if not part.owner or is_decorated or not jobs & self._undecided:
            return jobs
        users = self.members.users(path, part)
        for heir in self.members.exposed_heirs(path, part) if users != -1 else ():
            self.follow_use(heir, jobs, chain)
        return jobs & users

    def _subclass(self, head: Site, jobs: int, chain: Chain) -> None:
        """Follow a changed class to the code that can find it through its bases or decorators."""
        if not self.first_time((head.path, head.part), jobs):
            return
        makers = registries.makers(self._program, self.classes, head)
        if makers is None:
            self.select(jobs, Ground.LOADS, (*chain, "a library's base class"))
        else:
            self._register(makers, head.part.given, jobs, chain)
        for site in self._program.users("__subclasses__"):
            self.follow_use(site, jobs, chain)

    def _register(self, makers: Collection[str], given: Collection[str], jobs: int, chain: Chain) -> None:
        program = self._program
        for maker in makers:
            if self.first_time(f"@{maker}", jobs) & self._undecided:
                readers = registries.readers(program, self.classes, maker, jobs)
                if readers is None:
                    self.select(jobs, Ground.LOADS, (*chain, f"@{maker}"))
                for table, site in readers or ():
                    self.follow_use(site, jobs, (*chain, f"@{maker}", table))
        for name in given:
            for site in program.binding(name) if self.first_time(name, jobs) else ():
                self.queue.append(ChangedName(site.path, site.part.globals[0], False, jobs, (*chain, name)))

    def _follow_name(self, change: ChangedName) -> None:
        path, name, gone, _, chain, swapped = change
        recording = self._program.recording
        if not (jobs := self.first_time((path, name, gone, swapped), change.jobs) & self._undecided):
            return
        self.select(jobs & jobs_in(recording.exposed, path), Ground.USES, (*chain, "a library"))
        in_strings = self._program.loaders(path) & jobs_in(recording.names, name)
        self.select(jobs & in_strings, Ground.USES, (*chain, "code in a string"))
        self.select(jobs & self.data.readers(name, stem(path)), Ground.USES, (*chain, "a data file"))
        for site in self._program.mentioning(name):
            settled = site.part.role is Role.BODY and not jobs & self._undecided & self._program.runners(site)
            if not settled and self._depends(site, change):
                self.follow_use(site, jobs, chain, fails=gone, swapped=swapped)
            elif site.part.role is Role.DEFINITION and self.links.gets(site, site.part.needs, path, name):
                self._follow_annotation(site, change._replace(jobs=jobs))
        for site in self.links.star_importers(path, name):
            reached = jobs & self._program.loaders(site.path)
            if self.implicit.may_be_used(site.path, site.part):
                self.select(reached, Ground.USES, (*chain, label(site.path, site.part)))
            self.queue.append(ChangedName(site.path, name, gone, reached, chain, swapped))
        if name == "__all__" and self.links.computes_exports(path):
            for site in self.links.star_imports_of(path):
                self.select(
                    jobs & self._program.loaders(site.path),
                    Ground.LOADS,
                    (*chain, label(site.path, site.part)),
                )
        for package in self.links.lazy_packages(path):
            self.queue.append(change._replace(path=package, jobs=jobs))
        if jobs := self.first_time(("whole", path), jobs):
            for site, holding in self.links.holders(path):
                self.follow_use(site, jobs & holding, chain)

    def _depends(self, site: Site, change: ChangedName) -> bool:
        part, (path, name, gone, *_) = site.part, change
        if part.role is Role.IMPORT:
            return part.symbol == name and path in self.links.origins(site.path, part)
        if part.role is Role.EXPORT:
            return gone and (site.path, part.name) == (path, name)
        if part.role is Role.BODY and (site.path, *part.globals) == (path, name):
            return True  # a job that ran the function or a method depends on it, however it got hold of it
        return self.links.gets(site, part.uses, path, name)

    def _follow_annotation(self, site: Site, change: ChangedName) -> None:
        if change.gone or change.swapped:
            self.follow_use(site, change.jobs, change.chain, fails=change.gone, swapped=change.swapped)
        else:
            inspectors = self._program.inspectors(site.path, site.part)
            self.select(change.jobs & inspectors, Ground.USES, (*change.chain, label(site.path, site.part)))

    def follow_use(
        self, site: Site, jobs: int, chain: Chain, fails: bool = False, swapped: bool = False
    ) -> None:
        """Follow an unchanged part that uses something changed. With `fails`, that thing is gone."""
        if not (jobs := jobs & self._program.runners(site)):
            return
        chain = (*chain, label(site.path, site.part))
        if site.part.role is Role.BODY:
            self.select(jobs, Ground.USES, chain)
        elif fails or (swapped and site.part.role is not Role.IMPORT):
            self.select(jobs, Ground.LOADS, chain)
        elif self.first_time((site.path, site.part.line, site.position, swapped), jobs):
            self.rebind(site.path, site.part, jobs, chain, swapped)


def label(path: str, part: Part) -> str:
    name = part.full_name if part.name != "*" else f"from {part.module} import *"
    return (
        f"{path}:{part.line} {'docstring of ' * (part.role is Role.DOCSTRING and bool(name))}{name}".rstrip()
    )
