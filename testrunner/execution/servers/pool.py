"""Choosing, for each job, the warmest process from which it still behaves as in a fresh interpreter."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from testrunner.execution.attempt.environment import Recipe
from testrunner.execution.servers.hints import Needs
from testrunner.execution.servers.interpreter import Server
from testrunner.execution.servers.lazy_imports import LazyImports
from testrunner.execution.servers.preloader import Demand, Preloader
from testrunner.execution.servers.tree import HEAVY, Branch, PendingJob
from testrunner.model import Job, Survey
from testrunner.protocol.requests import JOB_VARIABLES, package_of

_MOST_INTERPRETERS = 8
_MOST_DEATHS = 50


@dataclass(frozen=True)
class Fork:
    """Where a job forks from."""

    preloader: Preloader
    branch: Branch
    server: Server


@dataclass(frozen=True)
class Start:
    fork: Fork | None  # None: a fresh interpreter
    note: str = ""  # why it is no warmer


class ServerPool:
    def __init__(self, start_preloader: Callable[[Recipe], Preloader], lazy: LazyImports, cores: int) -> None:
        self._cores = cores
        self._start_preloader = start_preloader
        self._lazy = lazy
        self._assume: dict[str, str] = {}
        self._everywhere: dict[str, int] = {}  # what pytest itself imports in every job
        self._demands: dict[Recipe, Demand] = {}
        self._open: dict[Recipe, Preloader] = {}  # the least recently used first
        self._started: list[Preloader] = []
        self._anticipating: Preloader | None = None
        self._deaths = 0
        self._lock = threading.RLock()

    def open(self, recipe: Recipe) -> Preloader:
        with self._lock:
            preloader = self._open.pop(recipe, None)
            if preloader is None:
                preloader = self._start_preloader(recipe)
                self._started.append(preloader)
                if recipe in self._demands:
                    preloader.expect(self._demands[recipe])
            self._open[recipe] = preloader
            if len(self._open) > _MOST_INTERPRETERS:
                self._open.pop(next(iter(self._open))).interpreter.retire()
            return preloader

    def anticipate(self, recipe: Recipe, likely: Sequence[Needs], timeout: float) -> None:
        """Start on the libraries that most of these modules name. The project's own imports wait for the plan."""
        counts = Counter(package for needs in likely for package in set(map(package_of, needs.libraries)))
        members = {}
        for number, needs in enumerate(likely):
            common = tuple(step for step in needs.libraries if 2 * counts[package_of(step)] > len(likely))
            members[f"guess {number}"] = PendingJob(
                Needs(needs.folder, needs.conftests, libraries=common), 1, {}
            )
        self._anticipating = self.open(recipe)
        self._anticipating.expect(Demand(members, timeout=timeout))

    def surveyed(self, survey: Survey, imports: Mapping[str, int]) -> None:
        if survey.assume and self._anticipating:  # its libraries have not seen these variables
            self._anticipating.forget_libraries()
        self._assume = survey.assume
        self._everywhere = {name: size for name, size in imports.items() if size < HEAVY}

    def expect(self, jobs: Sequence[tuple[Job, Recipe, Needs]]) -> None:
        """Replace the demand on the servers by that of these jobs."""
        demands: dict[Recipe, Demand] = defaultdict(Demand)
        seconds = sum(job.estimate for job, _, _ in jobs)
        for job, recipe, needs in jobs:
            demand, is_pytest = demands[recipe], recipe.framework == "pytest"
            ranked = job.settings.distributed or needs.ranked
            # A module with a selector is first listed, and one that is longer than a core's share is split.
            again = job.select or job.deselect or (job.splittable and self._cores * job.estimate > seconds)
            learned = {**(self._everywhere if is_pytest else {}), **self._lazy.of(job.module)}
            demand.members[job.id] = PendingJob(needs, 2 if ranked or again else 1, learned)
            demand.varying.update(JOB_VARIABLES if ranked or job.settings.gpus else ())
            demand.assume = self._assume if is_pytest else {}
            demand.timeout = max(demand.timeout, job.settings.timeout)
        with self._lock:
            self._demands = dict(demands)
            for recipe, preloader in self._open.items():
                if recipe in demands:
                    preloader.expect(demands[recipe])

    def start_for(
        self, recipe: Recipe, job: str, needs: Needs | None, env: Mapping[str, str], avoid: Collection[str]
    ) -> Start:
        """Waits until the server is ready. `avoid` has the labels of steps that it must not have taken."""
        with self._lock:
            members = self._demands.get(recipe, Demand()).members.values()
            if self._deaths > _MOST_DEATHS:
                return Start(None, "its warm server keeps dying")
            if recipe not in self._open and sum(member.processes for member in members) < 2:
                return Start(None)
            preloader = self.open(recipe)
        server, branch, note = preloader.server_for(job, needs, env, avoid)
        preloader.started(job)
        return Start(Fork(preloader, branch, server), note)

    def would_wait(self, recipe: Recipe, job: str) -> bool:
        preloader = self._open.get(recipe)
        return preloader is not None and preloader.would_wait(job)

    def learn(
        self, fork: Fork, module: str, needs: Needs, imports: Mapping[str, int], seconds: float
    ) -> None:
        """Take note of what a forked job had to import for itself, and of how long it took to collect."""
        self._lazy.learn(module, imports)
        fork.preloader.learn(fork.branch, needs, imports, seconds)

    def foresee(self, recipe: Recipe, job: str, imports: Sequence[str]) -> None:
        if preloader := self._open.get(recipe):
            preloader.foresee(job, dict.fromkeys(imports, HEAVY))

    def died(self, preloader: Preloader) -> None:
        with self._lock:
            self._deaths += preloader in self._open.values()
            self._open = {key: other for key, other in self._open.items() if other is not preloader}
        preloader.interpreter.retire()

    def abandon(self) -> None:
        """Stop every wait for a server."""
        for preloader in list(self._started):
            preloader.interpreter.abandoned = True

    def kill(self) -> None:
        for preloader in self._started:
            preloader.interpreter.kill()

    def close(self) -> None:
        self.kill()
        self._lazy.save()
        for preloader in self._started:
            preloader.interpreter.close()
