"""Choosing, for each job, the warmest process from which it still behaves as in a fresh interpreter."""

import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from testrunner.execution.batches import HEAVY, Batch, forbidden, plan_batches
from testrunner.execution.environment import JOB_VARIABLES, Recipe
from testrunner.execution.lazy_imports import LazyImports
from testrunner.execution.preloader import Preloader
from testrunner.execution.preloads import Needs
from testrunner.execution.servers import Chain
from testrunner.model import Job, Survey
from testrunner.worker.protocol import Extension, package_of

_MOST_CHAINS = 8
_MOST_DEATHS = 50


@dataclass
class _Demand:
    """What the jobs that share a recipe ask of their server."""

    modules: dict[str, Needs] = field(default_factory=dict)  # those that can use preloading, earliest first
    processes: int = 0
    unfinished: int = 0
    varying: set[str] = field(default_factory=set)
    timeout: float = 0.0
    imported: Counter[str] = field(default_factory=Counter)  # by its finished jobs, for themselves

    @cached_property
    def forbids(self) -> Callable[[str], bool]:
        return forbidden(self.modules)

    @cached_property
    def _packages(self) -> set[str]:
        steps = (step for need in self.modules.values() for step in need.steps)
        return set(map(package_of, steps)) - sys.stdlib_module_names

    def why_cold(self, need: Needs) -> str:
        if names := need.prepares_for & self._packages:
            return need.cold or f"it prepares the ground before it imports {min(names)}, which is preloaded"
        return need.cold


@dataclass(frozen=True)
class Start:
    chain: Chain | None  # None: a fresh interpreter
    cold: bool = False
    note: str = ""


class Warmth:
    """A *bare* chain has not started pytest. It serves scripts, and jobs whose conftests are unsafe to fork."""

    def __init__(self, start_chain: Callable[[Recipe, bool], Chain], lazy: LazyImports) -> None:
        self._start_chain = start_chain
        self._lazy = lazy
        self._survey = Survey(())
        self._everywhere: list[str] = []  # what pytest itself imports in every job
        self._demands: dict[Recipe, _Demand] = defaultdict(_Demand)
        self._open: dict[tuple[Recipe, bool], Chain] = {}  # the least recently used first
        self._preloaders: dict[Chain, Preloader] = {}
        self._started: list[Chain] = []
        self._shared = False
        self._deaths = 0
        self._lock = threading.RLock()

    def open(self, recipe: Recipe, *, bare: bool = False) -> Chain:
        with self._lock:
            chain = self._open.pop((recipe, bare), None)
            if chain is None:
                chain = self._start_chain(recipe, bare)
                self._started.append(chain)
            self._open[recipe, bare] = chain
            if len(self._open) > _MOST_CHAINS:
                threading.Thread(target=self._open.pop(next(iter(self._open))).retire, daemon=True).start()
            return chain

    def surveyed(self, survey: Survey, imports: Mapping[str, int]) -> None:
        self._survey = survey
        if not survey.late_conftests:  # else some of the imports are theirs
            self._everywhere = [name for name, weight in imports.items() if weight < HEAVY]

    def expect(self, jobs: Sequence[tuple[Job, Recipe, Mapping[str, Needs]]], shared: bool) -> None:
        """Replace the demand on each server by that of these jobs. If `shared`, only some of them will come."""
        demands: dict[Recipe, _Demand] = defaultdict(_Demand)
        for job, recipe, needs in jobs:
            demand = demands[recipe]
            if not any(need.cold for need in needs.values()):
                demand.modules.update(needs)
            ranked = job.settings.distributed or any(need.ranked for need in needs.values())
            demand.processes += 2 if ranked else 1
            demand.unfinished += 1
            demand.varying.update(JOB_VARIABLES if ranked or job.settings.gpus else ())
            demand.timeout = max(demand.timeout, job.settings.timeout)
        with self._lock:
            self._demands, self._preloaders, self._shared = demands, {}, shared

    def start_for(
        self, recipe: Recipe, needs: Mapping[str, Needs], env: Mapping[str, str], timeout: float, cold: str
    ) -> Start:
        """Waits until the server is ready. `cold` says why the job must not see preloaded modules."""
        cold = cold or next(filter(None, map(self._demands[recipe].why_cold, needs.values())), "")
        bare = recipe.framework == "script"
        worth_a_server = self._demands[recipe].processes > 1 and not cold
        if self._deaths > _MOST_DEATHS:
            return Start(None, note="its warm server keeps dying")
        if not worth_a_server and (bare or (recipe, bare) not in self._open):
            return Start(None, note=cold)
        chain = self.open(recipe, bare=bare)
        if not cold:
            self._preloader(chain, recipe, bare)
        if note := _unfit(chain, env, timeout):
            if not worth_a_server or _unfit(chain := self.open(recipe, bare=True), env, timeout):
                return Start(None, note=cold or note)
            bare = True
        if not cold:
            self._preloader(chain, recipe, bare).wait(list(needs))
            if name := chain.clash(env, cold=False):
                cold = f"a preloaded module reads {name}, which differs between jobs"
        return Start(chain, cold=bool(cold), note=cold or note)

    def _preloader(self, chain: Chain, recipe: Recipe, bare: bool) -> Preloader:
        with self._lock:
            if chain not in self._preloaders:
                demand, pytest = self._demands[recipe], recipe.framework == "pytest"
                template = Extension(
                    steps=[],
                    varying=sorted(demand.varying),
                    assume=self._survey.assume if pytest else {},
                    libraries_only=pytest and (bare or self._survey.libraries_only),
                    before_pytest=pytest and bare,
                    lazy=False,
                )
                everywhere = [] if not pytest else ["testrunner.worker.session"] if bare else self._everywhere
                batches = plan_batches(demand.modules, self._lazy.of, everywhere if demand.modules else [])
                if self._shared:  # what one job alone needs may never be needed here
                    batches[1:] = [batch for batch in batches[1:] if len(batch.users) != 1]
                self._preloaders[chain] = Preloader(chain, template, batches, demand.timeout)
            return self._preloaders[chain]

    def would_wait(self, recipe: Recipe, modules: Sequence[str]) -> bool:
        with self._lock:
            bare = (recipe, True) in self._open
            chain = self._open.get((recipe, bare))
            return chain is not None and self._preloader(chain, recipe, bare).would_wait(modules)

    def learn(self, recipe: Recipe, start: Start, module: str, imports: Mapping[str, int]) -> None:
        """Take note of what a forked job had to import for itself."""
        with self._lock:
            demand = self._demands[recipe]
            demand.unfinished -= 1
            if start.cold or start.chain not in self._preloaders:
                return
            self._lazy.learn(module, imports)
            demand.imported.update(imports.keys())
            # Importing once in the server pays when some of the jobs to come would each have done it.
            common = [name for name in imports if demand.imported[name] > 1 and not demand.forbids(name)]
            if demand.unfinished > 3:
                self._preloaders[start.chain].add([Batch(tuple(common), lazy=True)])

    def foresee(self, recipe: Recipe, modules: Sequence[str], imports: Sequence[str]) -> None:
        with self._lock:
            if chain := self._open.get((recipe, False)):
                steps = tuple(name for name in imports if not self._demands[recipe].forbids(name))
                self._preloader(chain, recipe, False).add([Batch(steps, True, frozenset(modules))])

    def died(self, chain: Chain) -> None:
        with self._lock:
            self._deaths += chain in self._open.values()
            self._open = {key: other for key, other in self._open.items() if other is not chain}
        chain.retire()

    def abandon(self) -> None:
        """Stop every wait for a server."""
        for chain in list(self._started):
            chain.abandoned = True

    def kill(self) -> None:
        for chain in self._started:
            chain.kill()

    def close(self) -> None:
        self.kill()
        self._lazy.save()
        for chain in self._started:
            chain.close()


def _unfit(chain: Chain, env: Mapping[str, str], timeout: float) -> str:
    if not chain.ready(timeout):
        return chain.problem
    name = chain.clash(env, cold=True)
    return f"a conftest or plugin reads {name}, which differs between jobs" if name else ""
