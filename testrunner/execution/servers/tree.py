"""The tree of warm servers as a value: where a job belongs in it, and what it should grow next.

Each branch takes one step that all of its jobs would take next: starting pytest, loading a conftest, or one
import of the project's code. Libraries are added to a branch for whichever of its jobs want them.
"""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from testrunner.execution.servers.interpreter import Server
from testrunner.protocol.imports import package_of
from testrunner.protocol.requests import SLOT_VARIABLES, Loaded, Preload

HEAVY = 30  # an import that brings in this many modules is worth waiting for
USUAL_PYTEST = Preload("pytest", "")  # with the conftests that all of the run's arguments share
_MAIN_SHARE = 0.8  # a step is a branch's main one if this share of its processes take it next


@dataclass(frozen=True)
class Needs:
    """What a server could import for one job."""

    folder: str  # the deepest folder that holds all of the job's modules, with a slash at its end
    conftests: tuple[str, ...] = ()  # the folders above the module that have a conftest, outermost first
    prefix: tuple[Preload, ...] = ()  # exactly what importing the module does first, in order
    own_modules: tuple[str, ...] = ()  # the module's dotted name, and the empty packages above it
    libraries: tuple[str, ...] = ()  # a guess at what else it imports. A wrong one costs only time


@dataclass(eq=False)
class Branch:
    step: Preload | None
    parent: "Branch | None" = None
    before_pytest: bool = False
    imports_early: bool = True  # libraries may be imported ahead of the project's code that imports them
    servers: list[Server] = field(default_factory=list)  # each has more libraries than the one before
    children: dict[Preload, "Branch"] = field(default_factory=dict)
    problem: str = ""  # why it has no server
    avoid: dict[Preload, set[str]] = field(default_factory=dict)  # the labels that a child must not inherit
    slow: set[Preload] = field(default_factory=set)  # steps after which a job took long to collect
    size: int = 0  # the largest number of processes that have been planned for this branch
    main: Preload | None = None  # the step that most of those processes take next
    asked: set[str] = field(default_factory=set)
    imported: set[str] = field(default_factory=set)
    libraries: set[str] = field(default_factory=set)
    conftests: set[str] = field(default_factory=set)
    early_hook: str = ""
    refused: set[str] = field(default_factory=set)  # library steps that must not be taken here
    safe: set[str] = field(default_factory=set)  # library steps that went well before a later one was refused
    rescued: dict[str, None] = field(default_factory=dict)  # libraries that a refused step had imported
    # Libraries that finished jobs imported late -> whether the remaining jobs should wait for the preload.
    extra: dict[str, bool] = field(default_factory=dict)

    def hear(self, questions: Iterable[str], loaded: Loaded) -> None:
        self.asked.update(questions)
        self.imported.update(loaded.imported)
        self.libraries.update(loaded.libraries)
        self.conftests.update(loaded.conftests)
        self.early_hook = self.early_hook or loaded.early_hook

    def add_child(self, step: Preload, server: Server) -> "Branch":
        child = self.children[step] = Branch(step, self, servers=[server])
        child.imports_early = self.imports_early and step not in self.avoid
        child.hear(self.imported, Loaded(imported=[*self.imported], conftests=[*self.conftests]))
        if step.kind == "conftest":
            child.conftests.add(step.name)  # also where pytest's options say not to load it
        return child

    def next_step(self, needs: Needs | None) -> Preload | None:
        if needs is None:
            return USUAL_PYTEST if self.before_pytest else None
        if self.before_pytest:
            usual = self.children.get(USUAL_PYTEST)
            if usual and usual.servers and not all(needs.folder.startswith(f"{f}/") for f in usual.conftests):
                return Preload("pytest", needs.conftests[-1] if needs.conftests else os.sep)
            return USUAL_PYTEST
        if folder := next((folder for folder in needs.conftests if folder not in self.conftests), None):
            return Preload("conftest", folder)
        for step in () if self.early_hook else needs.prefix:
            is_library = not step.home and package_of(step.name) in self.libraries
            if step.name not in self.imported and not is_library:
                return step
        return None

    def way_of(self, needs: Needs | None) -> list["Branch"]:
        """This branch and those below it that the job would pass through. Only the last may lack a server."""
        step = self.next_step(needs) if self.servers else None
        child = self.children.get(step) if step else None
        return [self, *(child.way_of(needs) if child else ())]

    def server_for(self, step: Preload | None) -> Server:
        """Return the newest server that has taken none of the steps that `step` must avoid."""
        avoid = self.avoid.get(step, ()) if step else ()
        return next(server for server in reversed(self.servers) if server.labels.isdisjoint(avoid))

    def remake_without(self, step: Preload, label: str) -> bool:
        """Plan `step` again on a server without the library `label`. Returns whether there is one."""
        if label not in self.servers[0].labels:
            self.avoid.setdefault(step, set()).add(label)
            self.children.pop(step, None)
            return True
        return bool(self.parent and self.step and self.parent.remake_without(self.step, label))


@dataclass(frozen=True, eq=False)
class PendingJob:
    """A job that has not started."""

    needs: Needs
    processes: int
    late: Mapping[str, int]  # the libraries that its cases import, with how many modules each brings in


@dataclass
class Demand:
    """What the jobs that share a recipe ask of their servers."""

    jobs: dict[str, PendingJob] = field(default_factory=dict)  # by id, the earliest first
    varying: Collection[str] = SLOT_VARIABLES  # the variables that differ between them
    assume: dict[str, str] = field(default_factory=dict)  # the variables that pytest's hooks will set
    doubtful: set[str] = field(default_factory=set)  # as in `Extension`
    timeout: float = 0.0
    is_guess: bool = False  # the survey has not named the modules yet


@dataclass(frozen=True, eq=False)
class Work:
    """One request to extend a branch. Without a child or libraries, it only asks about `questions`."""

    branch: Branch
    child: Preload | None = None
    libraries: tuple[str, ...] = ()
    questions: tuple[str, ...] = ()
    waiting: Collection[str] = ()  # the jobs that should not start before it is done
    for_most: bool = False  # most jobs wait for it, so there is little else to run meanwhile


PendingJobs = Mapping[str, PendingJob]


def with_unusual_libraries(jobs: PendingJobs) -> set[str]:
    """The jobs that are likely to import a large library, other than those which most jobs name."""
    named = {
        key: set(map(package_of, job.needs.libraries)) - sys.stdlib_module_names for key, job in jobs.items()
    }
    counts = Counter(package for packages in named.values() for package in packages)
    return {
        key
        for key, job in jobs.items()
        if any(size >= HEAVY for size in job.late.values())
        or any(2 * counts[package] < len(jobs) for package in named[key])
    }


def plan(branch: Branch, jobs: PendingJobs) -> Iterator[Work]:
    """Yield the preloading that is worth doing in and below this branch, the most urgent first."""

    def weight(keys: Iterable[str]) -> int:
        return sum(jobs[key].processes for key in keys)

    total = weight(jobs)
    if total < 2 or not branch.servers:
        return
    branch.size = max(branch.size, total)
    groups = _by_next_step(branch, jobs)
    left = jobs.keys() - {key for keys in groups.values() for key in keys} if branch.before_pytest else jobs
    if questions := _questions(jobs, left, branch.asked):
        yield Work(branch, questions=questions, waiting=jobs, for_most=True)
        return
    branch.main = main = branch.main or next(
        (s for s, keys in groups.items() if weight(keys) >= _MAIN_SHARE * branch.size), None
    )
    main = main if main in groups else None
    # Each branch imports later libraries again, so add a side branch only where several processes gain.
    groups = {
        step: keys
        for step, keys in groups.items()
        if step in (main, *branch.children)
        or (weight(keys) > 1 and (step.kind == "pytest" or step in branch.slow))
    }
    child_of = {key: step for step, keys in groups.items() for key in keys}
    in_main = set(groups[main] if main else ())
    # torch comes before the project's first import, so that it is not lost if that proves unsafe. It comes
    # after a conftest, which may well set a variable that torch reads.
    comes_first = main and main.kind == "project" and main not in branch.children and branch.imports_early

    first = {step: None for step in branch.rescued if _is_lacking(branch, step)}
    later: list[Work] = []
    for kind, steps, users in _wanted_libraries(branch, jobs, left):
        others = users - in_main
        children = {child_of.get(key) for key in users}
        is_left_to_a_child = len(children) == 1 and None not in children
        # A library that is imported before the children are made is imported only once.
        is_early = (comes_first or not is_left_to_a_child) if kind == "named" else len(children) > 1
        if is_early and 2 * weight(users) >= total:
            first |= dict.fromkeys(steps)
        elif weight(others) > 1 and not is_left_to_a_child:
            later.append(Work(branch, libraries=steps, waiting=() if kind == "light" else others))
    if first:
        yield Work(branch, libraries=tuple(first), waiting=jobs, for_most=True)

    def below(step: Preload) -> Iterator[Work]:
        theirs = {key: jobs[key] for key in groups[step]}
        if step in branch.children:
            yield from plan(branch.children[step], theirs)
        else:
            questions = _questions(theirs, theirs, branch.imported)
            yield Work(branch, step, questions=questions, waiting=theirs, for_most=step == main)

    if main:
        yield from below(main)
    for step in (step for step in groups if step != main):
        yield from (work for work in later if not set(work.waiting).isdisjoint(groups[step]))
        later = [work for work in later if set(work.waiting).isdisjoint(groups[step])]
        yield from below(step)
    yield from later
    if extra := tuple(step for step in branch.extra if _is_lacking(branch, step)):
        waiting = jobs.keys() - child_of.keys() if any(branch.extra[step] for step in extra) else ()
        yield Work(branch, libraries=extra, waiting=waiting)


def _by_next_step(branch: Branch, jobs: PendingJobs) -> dict[Preload, list[str]]:
    groups = defaultdict(list)
    for key, job in jobs.items():
        step = branch.next_step(job.needs)
        if step and not (step in branch.children and branch.children[step].problem):
            groups[step].append(key)
    return groups


def _questions(jobs: PendingJobs, keys: Iterable[str], known: set[str]) -> tuple[str, ...]:
    """Return the imports to ask a server about: is each one a library, and is it already imported?"""
    names = {step.name for key in keys for step in jobs[key].needs.prefix}
    names.update(step for key in keys for step in jobs[key].needs.libraries)
    return tuple(names - known)


def _is_lacking(branch: Branch, step: str) -> bool:
    taken = Preload("libraries", step).label in branch.servers[-1].labels
    return not taken and step not in branch.imported and step not in branch.refused


def _wanted_libraries(
    branch: Branch, jobs: PendingJobs, keys: Collection[str]
) -> Iterator[tuple[str, tuple[str, ...], set[str]]]:
    """Yield groups of library imports as (kind, steps, the jobs that want them), the light group first.

    "named" is a package that the source imports. "heavy" is one large library that cases import as they
    run, and "light" is all the small ones that several jobs import that way.
    """
    steps: dict[tuple[str, str], dict[str, None]] = defaultdict(dict)
    users: dict[tuple[str, str], set[str]] = defaultdict(set)
    light: dict[str, int] = defaultdict(int)
    for key, job in jobs.items():
        named = [step for step in job.needs.libraries if package_of(step) in branch.libraries]
        wanted = [(("named", package_of(step)), step) for step in named]
        wanted += [
            (("heavy", name) if size >= HEAVY else ("light", ""), name) for name, size in job.late.items()
        ]
        for group, step in wanted if key in keys else ():
            light[step] += 1
            if _is_lacking(branch, step) and (group[0] != "light" or light[step] > 1):
                steps[group][step] = None
                users[group].add(key)
    for group in sorted(steps, key=lambda group: (group[0] != "light", len(users[group]) < 3)):
        yield group[0], tuple(steps[group]), users[group]
