"""Following the edits since a recording to the jobs that can notice them.

A changed body reaches the jobs that ran it. A changed top-level statement that only binds names reaches the
users of those names, and so on through further statements. Any other reaches every job that loads its file.
"""

from collections import deque
from collections.abc import Callable
from posixpath import basename
from typing import NamedTuple

from testrunner.impact.edits import Edit
from testrunner.impact.mentions import DOCS, GLOBALS, MODULES
from testrunner.impact.modules import INIT, stem
from testrunner.impact.program import Program, Site
from testrunner.impact.reasons import Ground
from testrunner.impact.trace import Part, Role, members

Chain = tuple[str, ...]
_ACT_UNNAMED = {"__getattr__", "__dir__", "__path__", "__all__", "__doc__", "__class__"}


class Change(NamedTuple):
    """A top-level name of a file that, in these jobs, may have another value or be gone."""

    path: str
    name: str
    gone: bool
    jobs: int
    chain: Chain


class Reach:
    """`reasons` has an entry for each job that is reached, by its index in the recording."""

    def __init__(self, program: Program, wanted: int, supports_tests: Callable[[str], bool]) -> None:
        self.reasons: dict[int, str] = {}
        self._program = program
        self._open = wanted
        self._supports_tests = supports_tests
        self._queue: deque[Change] = deque()
        self._done: dict[object, int] = {}
        edits = program.edits
        for path, edit in edits.items():
            for index, line in edit.bodies.items() if edit else ():
                site = Site(path, index, program.old(path)[index])
                self.select(program.runners(site), Ground.RAN, (f"{path}:{line} {site.part.name}",))
        for path, edit in edits.items():
            if edit is None:
                self.select(program.loaders(path), Ground.LOADS, (f"{path} is gone or does not compile",))
            else:
                self._start(path, edit, program.loaders(path))
        while self._queue and self._open:
            self._follow(self._queue.popleft())

    def select(self, jobs: int, ground: Ground, chain: Chain) -> None:
        if jobs := jobs & self._open:
            self._open &= ~jobs
            self.reasons.update(dict.fromkeys(members(jobs), ground.because(*chain)))

    def _first_time(self, key: object, jobs: int) -> int:
        """Those of `jobs` for which `key` has not been dealt with."""
        jobs &= ~self._done.get(key, 0)
        self._done[key] = self._done.get(key, 0) | jobs
        return jobs

    def _start(self, path: str, edit: Edit, jobs: int) -> None:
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
            self._edited(path, part, jobs, chain)
        bound = program.names_in(path, public=False) if removed else set()
        exported = {part.name for part in edit.new if part.role is Role.EXPORT}
        for part in removed:
            chain = (f"{_label(path, part)}, as it was",)
            if part.role is Role.IMPORT:
                self._remove_import(path, part, jobs, chain)
            self._edited(path, part, jobs, chain)
            for name in part.name.split() if part.role is not Role.DOCSTRING else ():
                if name.isidentifier() and name not in (exported if part.role is Role.EXPORT else bound):
                    self._queue.append(Change(path, name, True, jobs, chain))

    def _edited(self, path: str, part: Part, jobs: int, chain: Chain) -> None:
        if part.role is Role.DOCSTRING:
            owner = part.name.rpartition(".")[2]
            for site in self._program.saying(DOCS):
                if (
                    site.part.role is Role.BODY
                    or site.path == path
                    or f"{owner} " in f"{site.part.uses} " * bool(owner)
                ):
                    self._touch(site, jobs, chain)
        elif basename(path) == INIT and part.role is Role.STATEMENT:
            self.select(jobs, Ground.LOADS, chain)
        else:
            self._rebind(path, part, jobs, chain)
            if part.role is Role.CLASS:
                self._queue.append(Change(path, "__subclasses__", False, jobs, chain))

    def _rebind(self, path: str, part: Part, jobs: int, chain: Chain) -> None:
        """A statement that runs on import may now do something else."""
        unnamed = part.role is not Role.EXPORT and not _ACT_UNNAMED.isdisjoint(part.name.split())
        if not part.inert or unnamed or self._supports_tests(path):
            self.select(jobs, Ground.LOADS, chain)
            return
        for name in part.name.split():
            if name != "*":
                self._queue.append(Change(path, name.partition(".")[0], False, jobs, chain))
        if part.role is Role.DEFINITION:
            for decorator in part.calls.split():
                self._register(decorator, jobs, chain)
        elif part.role is Role.CLASS or "." in part.name:
            owner = part.name if part.role is Role.CLASS else part.name.split()[0].rpartition(".")[0]
            heads = [
                each for each in self._program.new(path) if (each.role, each.name) == (Role.CLASS, owner)
            ]
            for head in [part] if part.role is Role.CLASS else heads:
                self._subclass(path, head, jobs, chain)

    def _subclass(self, path: str, head: Part, jobs: int, chain: Chain) -> None:
        """Decorators, metaclasses and `__init_subclass__` see a class as it is made."""
        if not self._first_time((path, head), jobs):
            return
        ancestry = self._program.ancestry(path, head)
        if ancestry is None:
            self.select(jobs, Ground.LOADS, (*chain, "a library's base class"))
        for site in ancestry or ():
            for maker in site.part.calls.split():
                if maker.startswith("@"):
                    self._register(maker[1:], jobs, chain)
            hook = f"{site.part.name}.__init_subclass__"
            if any(part.name == hook for part in self._program.new(site.path)):
                self._register(hook, jobs, chain)

    def _register(self, callee: str, jobs: int, chain: Chain) -> None:
        """A decorator may put what it is given in a table, whose users then never name it."""
        if not self._first_time(callee, jobs) & self._open:
            return
        program, chain = self._program, (*chain, f"@{callee}")
        machinery = program.machinery(callee.replace(".", " "), jobs)
        if not machinery:
            self.select(jobs, Ground.LOADS, chain)
        for writer in machinery:
            for word in (word for word in writer.part.uses.split() if word.startswith("!")):
                top, _, name = word.lstrip("!.").rpartition(":")
                is_local = word == f"!{name}" and name not in program.names_in(writer.path, public=False)
                if word == f"!.{name}" and writer.part.name.endswith((".__init__", ".__new__")):
                    is_local = not program.is_variable(name)  # a field of the new object
                if not program.is_ours(top):
                    self.select(jobs, Ground.LOADS, (*chain, f"the state of {top}"))
                elif not is_local and not name.startswith("__"):
                    for site in program.users(name):
                        if site not in machinery or word not in site.part.uses.split():
                            self._touch(site, jobs, (*chain, name))

    def _add_import(self, path: str, part: Part, jobs: int, chain: Chain) -> None:
        program = self._program
        origins, submodules = program.origins(path, part), program.submodules(path, part)
        if not origins and not submodules:
            self.select(jobs & ~program.proven_importers(part), Ground.LOADS, chain)
            return
        for target in (*origins, *submodules):
            for file in (*program.modules.packages_above(target), target):
                self._load(file, jobs, chain)
        symbol = part.calls.partition(" ")[2]
        if symbol and not submodules:
            names = {name for origin in origins for name in program.names_in(origin, public=symbol == "*")}
            half_loaded = any(origin in program.modules.packages_above(path) for origin in origins)
            if (
                half_loaded
                or symbol not in {"*", *names}
                or any(program.imports_back(o, path) for o in origins)
            ):
                self.select(jobs, Ground.LOADS, chain)
            elif symbol == "*":
                self._queue += (Change(path, name, False, jobs, chain) for name in sorted(names))

    def _load(self, path: str, jobs: int, chain: Chain) -> None:
        """These jobs will now import `path`."""
        program = self._program
        if not (jobs := self._first_time(("load", path), jobs & ~program.loaders(path))):
            return
        parts = program.versions.now(path)
        if parts is None:
            self.select(jobs, Ground.LOADS, (*chain, path))
            return
        self._start(
            path, Edit(parts, {}, frozenset(), tuple(p for p in parts if p.role is not Role.BODY)), jobs
        )
        for package in program.modules.packages_above(path)[-1:]:
            self._queue.append(Change(package, stem(path), False, jobs, chain))

    def _remove_import(self, path: str, part: Part, jobs: int, chain: Chain) -> None:
        program = self._program
        remaining = [each for each in program.new(path) if each.role is Role.IMPORT]
        kept = {target for each in remaining for target in program.targets(path, each)}
        targets = program.targets(path, part)
        for target in set(targets) - kept - {*program.modules.packages_above(path)}:
            self.select(jobs & ~program.other_loaders(target, path), Ground.LOADS, (*chain, target))
        if part.name == "*":
            names = {name for origin in targets for name in program.names_in(origin, public=True, now=False)}
            self._queue += (Change(path, name, True, jobs, chain) for name in sorted(names))
        used = any(part.name in each.uses.split() for each in program.old(path))
        for_its_effect = not used or ("." in part.calls.partition(" ")[0] and " " not in part.calls)
        if not targets and for_its_effect and part.calls not in {each.calls for each in remaining}:
            # It may have been there to patch or register something.
            others = 0 if part.calls.startswith("__future__") else program.proven_importers(part)
            self.select(jobs & ~others, Ground.LOADS, chain)

    def _follow(self, change: Change) -> None:
        path, name, gone, _, chain = change
        program = self._program
        if not (jobs := self._first_time(change[:3], change.jobs) & self._open):
            return
        self.select(
            jobs & int(program.recording.exposed.get(path, "0"), 16), Ground.USES, (*chain, "a library")
        )
        self.select(
            jobs & int(program.recording.names.get(name, "0"), 16), Ground.USES, (*chain, "code in a string")
        )
        for site in program.mentioning(name):
            part = site.part
            if part.role is Role.IMPORT:
                imported = part.calls.endswith(f" {name}") and path in program.origins(site.path, part)
                if imported:
                    self._touch(site, jobs, chain, gone)
            elif site.path == path and part.role is Role.BODY and part.name.startswith(f"{name}."):
                self._touch(site, jobs, chain)
            elif site.path == path and part.role is Role.EXPORT:
                if gone and part.name == name:
                    self._touch(site, jobs, chain, gone)
            elif (site.path == path and name in part.uses.split()) or program.may_get(part, path, name):
                self._touch(site, jobs, chain, gone)
        for site in program.star_importers(path) if program.exports(path, name) else ():
            reached = jobs & program.loaders(site.path)
            if self._supports_tests(site.path):
                self.select(reached, Ground.USES, (*chain, _label(site.path, site.part)))
            self._queue.append(Change(site.path, name, gone, reached, chain))
        if jobs := self._first_time(("whole", path), jobs):
            own = (site for site in program.saying(GLOBALS) if site.path == path)
            for site in (*program.saying(f"={stem(path)}"), *program.saying(MODULES), *own):
                self._touch(site, jobs, chain)  # it may use anything in the file, without naming it

    def _touch(self, site: Site, jobs: int, chain: Chain, fails: bool = False) -> None:
        """An unchanged part uses something that changed."""
        chain = (*chain, _label(site.path, site.part))
        if site.part.role is Role.BODY:
            self.select(jobs & self._program.runners(site), Ground.USES, chain)
        elif jobs := jobs & self._program.loaders(site.path):
            if fails:
                self.select(jobs, Ground.LOADS, chain)
            elif self._first_time(site[:2], jobs):
                self._rebind(site.path, site.part, jobs, chain)


def _label(path: str, part: Part) -> str:
    name = part.name.rstrip(".") if part.name != "*" else f"from {part.calls.split()[0]} import *"
    return (
        f"{path}:{part.line} {'docstring of ' * (part.role is Role.DOCSTRING and bool(name))}{name}".rstrip()
    )
