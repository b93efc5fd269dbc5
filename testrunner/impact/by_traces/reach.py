"""Following the edits made since a recording to the jobs that they can affect.

A changed function body selects the jobs that ran it. A changed top-level statement that only binds names is
followed to the code that uses those names. Any other top-level change selects every job that loads the file.
Throughout, `jobs` is a bit mask of jobs, and a `chain` lists the steps from the change, to show as a reason.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from posixpath import basename
from typing import NamedTuple

from testrunner.impact.by_traces import registries
from testrunner.impact.by_traces.edits import DECORATED, Edit, built_on, entries, makes_alike
from testrunner.impact.by_traces.import_order import ImportOrder, certain_imports
from testrunner.impact.by_traces.name_links import NameLinks
from testrunner.impact.by_traces.program import Program, Site
from testrunner.impact.outlines.used_names import DOCS
from testrunner.impact.reasons import Ground
from testrunner.impact.traces.stored_form import Part, Role, members
from testrunner.project.import_resolver import INIT, stem

Chain = tuple[str, ...]
_IMPLICITLY_USED = {"__getattr__", "__dir__", "__path__", "__all__", "__doc__", "__class__"}
_IMPORT_WATCHES = ("modules", "__import__", "meta_path", "importtime")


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

    def __init__(self, program: Program, wanted: int, supports_tests: Callable[[str], bool]) -> None:
        self.reasons: dict[int, str] = {}
        self.disturbed: set[str] = set()  # files whose top-level code changed or uses a changed name
        self._program, self._links = program, NameLinks(program)
        self._loading = ImportOrder(program, self._links)
        self._undecided = wanted
        self._supports_tests = supports_tests
        self._queue: deque[ChangedName] = deque()
        self._done: dict[object, int] = {}

    def follow(self, switches: Iterable[str]) -> None:
        """Select the jobs affected by the edits, and by the changed environment variables in `switches`."""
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
        for name in switches:
            for site in program.saying(f".{name}"):
                self._follow_use(site, -1, (f"the variable {name}",))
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
            for site in program.saying(f".{part.name.rpartition('.')[2]}"):
                self._follow_use(site, jobs, (_label(path, part),))
        bound = self._links.names_in(path, public=False) if removed else set()
        exported = {part.name for part in edit.new if part.role is Role.EXPORT}
        for part in removed:
            chain = (f"{_label(path, part)}, as it was",)
            if part.role is Role.IMPORT:
                self._remove_import(path, part, jobs, chain)
            self._follow_part(path, part, jobs, chain)
            for name in part.name.split() if part.role is not Role.DOCSTRING else ():
                if name.isidentifier() and name not in (exported if part.role is Role.EXPORT else bound):
                    self._queue.append(ChangedName(path, name, True, jobs, chain))
                elif "." in name and not any(name in each.name.split() for each in edit.new):
                    for site in program.users(name.rpartition(".")[2]):
                        if site.part.role is not Role.BODY:
                            self._follow_use(site, jobs, chain, fails=True)

    def _follow_part(self, path: str, part: Part, jobs: int, chain: Chain) -> None:
        self.disturbed.add(path)
        if part.calls == "__future__ annotations":
            self._reannotate(path, jobs, chain)
        if part.role is Role.IMPORT and not self._loading.only_adds_a_name(path, part):
            self.select(jobs & self._import_watchers, Ground.USES, (*chain, "code that watches imports"))
        if part.role is Role.DOCSTRING:
            owner = part.name.rpartition(".")[2]
            for site in self._program.saying(DOCS):
                names_it = bool(owner) and f"{owner} " in f"{site.part.uses} "
                if site.part.role is Role.BODY or site.path == path or names_it:
                    self._follow_use(site, jobs, chain)
        elif basename(path) == INIT and part.role is Role.STATEMENT:
            self.select(jobs, Ground.LOADS, chain)
        else:
            old, new = self._program.old(path), self._program.new(path)
            swapped = not (makes_alike(old, part) and makes_alike(new, part))
            for dependent in built_on(old, new, part) if swapped and part.role is not Role.IMPORT else ():
                self.select(jobs, Ground.LOADS, (*chain, _label(path, dependent)))
            self._rebind(path, part, jobs, chain, swapped and part.role is Role.IMPORT)

    def _reannotate(self, path: str, jobs: int, chain: Chain) -> None:
        """Handle an added or removed `from __future__ import annotations`, which changes every annotation."""
        if not self._program.loaders(path):
            return
        for part in self._program.new(path):
            if part.role in DECORATED or (part.role is Role.STATEMENT and part.only_binds):
                self._rebind(path, part, jobs, chain, False)

    @cached_property
    def _import_watchers(self) -> int:
        """The jobs that may check which modules get imported, as a test of start-up time does."""
        program, jobs = self._program, 0
        for name in _IMPORT_WATCHES:
            jobs |= int(program.recording.names.get(name, "0"), 16)
            # `NameLinks.holders` already covers the code that uses `sys.modules`.
            for site in program.mentioning(name) if name != "modules" else ():
                jobs |= program.runners(site) if self._supports_tests(site.path) else 0
        return jobs

    def _rebind(self, path: str, part: Part, jobs: int, chain: Chain, swapped: bool) -> None:
        """Follow a top-level statement whose result may differ: queue its names, or select all of `jobs`."""
        used_implicitly = part.role is not Role.EXPORT and not _IMPLICITLY_USED.isdisjoint(part.name.split())
        if not part.only_binds or used_implicitly or self._supports_tests(path):
            self.select(jobs, Ground.LOADS, chain)
            return
        if part.role is not Role.IMPORT:
            self.disturbed.add(path)
        for name in part.name.split():
            if name != "*":
                self._queue.append(ChangedName(path, name.partition(".")[0], False, jobs, chain, swapped))
        if part.role is Role.DEFINITION:
            self._register(part.calls.split(), part.given, jobs, chain)
        if part.role is Role.CLASS:
            self._subclass(path, part, jobs, chain)
        elif "." in part.name:
            owner = part.name.split()[0].rpartition(".")[0]
            for head in self._program.new(path):
                if (head.role, head.name) == (Role.CLASS, owner):
                    self._subclass(path, head, jobs, chain)

    def _subclass(self, path: str, head: Part, jobs: int, chain: Chain) -> None:
        """Follow a changed class to the code that can find it through its bases or decorators."""
        if not self._first_time((path, head), jobs):
            return
        makers = registries.makers(self._program, path, head)
        if makers is None:
            self.select(jobs, Ground.LOADS, (*chain, "a library's base class"))
        else:
            self._register(makers, head.given, jobs, chain)
        for site in self._program.users("__subclasses__"):
            self._follow_use(site, jobs, chain)

    def _register(self, makers: list[str], given: str, jobs: int, chain: Chain) -> None:
        program = self._program
        for maker in makers:
            if self._first_time(f"@{maker}", jobs) & self._undecided:
                readers = registries.readers(program, maker, jobs)
                if readers is None:
                    self.select(jobs, Ground.LOADS, (*chain, f"@{maker}"))
                for table, site in readers or ():
                    self._follow_use(site, jobs, (*chain, f"@{maker}", table))
        for name in given.split():
            for site in program.binding(name) if self._first_time(name, jobs) else ():
                holder = site.part.name.partition(".")[0]
                self._queue.append(ChangedName(site.path, holder, False, jobs, (*chain, name)))

    def _add_import(self, path: str, part: Part, jobs: int, chain: Chain) -> None:
        program, links = self._program, self._links
        origins, submodules = links.origins(path, part), links.submodules(path, part)
        if not origins and not submodules:
            self.select(jobs & ~self._loading.proven_importers(part), Ground.LOADS, chain)
            return
        for target in (*origins, *submodules):
            for file in (*program.modules.packages_above(target), target):
                self._load(file, jobs, chain)
        symbol = part.calls.partition(" ")[2]
        if self._loading.closes_a_cycle(path, part):
            self.select(jobs, Ground.LOADS, (*chain, "an import cycle"))
        if symbol and not submodules:
            names = {name for origin in origins for name in links.names_in(origin, public=symbol == "*")}
            if symbol not in {"*", *names} or any(self._loading.may_lack(o, symbol, path) for o in origins):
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
        used = any(part.name in f"{each.uses} {each.needs}".split() for each in program.old(path))
        for_its_effect = not used or ("." in part.calls.partition(" ")[0] and " " not in part.calls)
        if not targets and for_its_effect and part.calls not in {each.calls for each in remaining}:
            # The import may have been there for a side effect, such as patching or registering something.
            self.select(jobs & ~self._loading.proven_importers(part), Ground.LOADS, chain)

    def _follow_name(self, change: ChangedName) -> None:
        path, name, gone, _, chain, swapped = change
        recording = self._program.recording
        if not (jobs := self._first_time((path, name, gone, swapped), change.jobs) & self._undecided):
            return
        self.select(jobs & int(recording.exposed.get(path, "0"), 16), Ground.USES, (*chain, "a library"))
        in_strings = self._program.loaders(path) & int(recording.names.get(name, "0"), 16)
        self.select(jobs & in_strings, Ground.USES, (*chain, "code in a string"))
        for site in self._program.mentioning(name):
            settled = site.part.role is Role.BODY and not jobs & self._undecided & self._program.runners(site)
            if not settled and self._depends(site, change):
                self._follow_use(site, jobs, chain, fails=gone, swapped=swapped)
        for site in self._links.star_importers(path, name):
            reached = jobs & self._program.loaders(site.path)
            if self._supports_tests(site.path):
                self.select(reached, Ground.USES, (*chain, _label(site.path, site.part)))
            self._queue.append(ChangedName(site.path, name, gone, reached, chain, swapped))
        if jobs := self._first_time(("whole", path), jobs):
            for site in self._links.holders(path):
                self._follow_use(site, jobs, chain)

    def _depends(self, site: Site, change: ChangedName) -> bool:
        part, (path, name, gone, *_) = site.part, change
        if part.role is Role.IMPORT:
            return part.calls.endswith(f" {name}") and path in self._links.origins(site.path, part)
        if part.role is Role.EXPORT:
            return gone and (site.path, part.name) == (path, name)
        if part.role is Role.BODY and (site.path, part.name.partition(".")[0]) == (path, name):
            return True  # a job that ran the function or a method depends on it, however it got hold of it
        needs = part.needs if gone or change.swapped else ""
        return self._links.gets(site, f"{part.uses} {needs}".split(), path, name)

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
        elif self._first_time((*site[:2], swapped), jobs):
            self._rebind(site.path, site.part, jobs, chain, swapped)


def _changed_code(program: Program, path: str, edit: Edit) -> Iterator[tuple[int, str]]:
    """Yield the jobs that ran each changed function, with its location. Nested functions count separately."""
    for index, line in edit.bodies.items():
        site = Site(path, index, program.old(path)[index])
        for then, now in edit.nested.get(index, {}).items():
            yield program.nested_runners(path, then), f"{path}:{now} a function in {site.part.name}"
        if index not in edit.nested:
            yield program.runners(site), f"{path}:{line} {site.part.name}"


def _label(path: str, part: Part) -> str:
    name = part.name.rstrip(".") if part.name != "*" else f"from {part.calls.split()[0]} import *"
    return (
        f"{path}:{part.line} {'docstring of ' * (part.role is Role.DOCSTRING and bool(name))}{name}".rstrip()
    )
