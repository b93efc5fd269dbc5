"""Choosing, for each job, the warmest process from which it still behaves as in a fresh interpreter."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from testrunner.execution.environment import JOB_VARIABLES, Recipe
from testrunner.execution.lazy_imports import HEAVY, LazyImports
from testrunner.execution.preloads import Needs
from testrunner.execution.servers import Chain
from testrunner.model import Job, Survey
from testrunner.worker.protocol import Extension

_MOST_CHAINS = 8
_MOST_DEATHS = 50


@dataclass
class _Demand:
    """What the jobs that share a recipe ask of their server."""

    modules: dict[str, Needs] = field(default_factory=dict)
    processes: int = 0
    unfinished: int = 0
    varying: set[str] = field(default_factory=set)


@dataclass
class _Warming:
    """A chain, and how far its preloading has come."""

    chain: Chain
    bare: bool
    begun: bool = False
    warm: threading.Event = field(
        default_factory=threading.Event
    )  # what the modules import at top level is in
    lazy: dict[str, threading.Event] = field(default_factory=dict)  # each lazy import that was asked for


@dataclass(frozen=True)
class Start:
    chain: Chain | None  # None: a fresh interpreter
    cold: bool = False
    note: str = ""


class Warmth:
    def __init__(self, start_chain: Callable[[Recipe, bool], Chain], lazy: LazyImports) -> None:
        self._start_chain = start_chain
        self._lazy = lazy
        self._survey = Survey(())
        self._demands: dict[Recipe, _Demand] = defaultdict(_Demand)
        self._warming: dict[tuple[Recipe, bool], _Warming] = {}  # the least recently used first
        self._chains: list[Chain] = []
        self._seen: Counter[tuple[Recipe, str]] = Counter()
        self._everywhere: list[str] = []  # what pytest itself imports in every job
        self._deaths = 0
        self._lock = threading.RLock()

    def open(self, recipe: Recipe, *, bare: bool = False) -> _Warming:
        with self._lock:
            key = (recipe, bare or recipe.framework == "script")
            warming = self._warming.pop(key, None)
            if warming is None:
                warming = _Warming(self._start_chain(*key), bare=key[1])
                self._chains.append(warming.chain)
            self._warming[key] = warming
            if len(self._warming) > _MOST_CHAINS:
                oldest = self._warming.pop(next(iter(self._warming)))
                threading.Thread(target=oldest.chain.retire, daemon=True).start()
            return warming

    def surveyed(self, survey: Survey, imports: Mapping[str, int]) -> None:
        self._survey = survey
        self._everywhere = [
            name for name, weight in imports.items() if weight < HEAVY and not survey.late_conftests
        ]

    def expect(self, jobs: Sequence[tuple[Job, Recipe, Mapping[str, Needs]]]) -> None:
        """Replace the demand on each server by that of these jobs."""
        demands: dict[Recipe, _Demand] = defaultdict(_Demand)
        for job, recipe, needs in jobs:
            demand = demands[recipe]
            demand.modules.update(needs)
            ranked = job.settings.distributed or any(need.ranked for need in needs.values())
            demand.processes += 2 if ranked else 1
            demand.unfinished += 1
            demand.varying.update(JOB_VARIABLES if ranked or job.settings.gpus else ())
        with self._lock:
            self._demands = demands
            for warming in self._warming.values():
                warming.warm.wait() if warming.begun else None
                warming.begun, warming.warm = False, threading.Event()

    def needs_of(self, recipe: Recipe) -> Mapping[str, Needs]:
        """Enough of a job's needs to get a fork of the fully preloaded server."""
        return {"": Needs((), (), frozenset(), "", "", False)} if self._demands[recipe].modules else {}

    def start_for(
        self, recipe: Recipe, needs: Mapping[str, Needs], env: Mapping[str, str], timeout: float, cold: str
    ) -> Start:
        """Waits until the server is ready. `cold` says why the job must not see preloaded modules."""
        cold = cold or next((need.cold for need in needs.values() if need.cold), "")
        if self._deaths > _MOST_DEATHS:
            return Start(None, note="its warm server keeps dying")
        worth_a_server = self._demands[recipe].processes > 1
        if not worth_a_server and (recipe, False) not in self._warming:
            return Start(None)
        warming = self.open(recipe)
        note = ""
        if not warming.chain.ready(timeout):
            note = warming.chain.problem
        elif name := warming.chain.clash(env, cold=True):
            note = f"a conftest or plugin reads {name}, which differs between jobs"
        if note and (cold or not worth_a_server):
            return Start(None, note=cold or note)
        if note:  # then a server that has not started pytest can still hold the libraries
            warming = self.open(recipe, bare=True)
            if not warming.chain.ready(timeout):
                return Start(None, note=note)
        if not cold and needs:
            self._warm_up(warming, recipe, timeout)
            for event in self._awaited(warming, needs):
                event.wait()
            if name := warming.chain.clash(env, cold=False):
                cold = f"a preloaded module reads {name}, which differs between jobs"
        return Start(warming.chain, cold=bool(cold) or not needs, note=cold or note)

    def would_wait(self, recipe: Recipe, needs: Mapping[str, Needs]) -> bool:
        warming = self._warming.get((recipe, recipe.framework == "script"))
        if warming is None or not warming.begun:
            return any(self._heavy(module, need) for module, need in needs.items())
        return not all(event.is_set() for event in self._awaited(warming, needs))

    def _heavy(self, module: str, need: Needs) -> list[str]:
        return [*need.lazy, *(name for name, weight in self._lazy.of(module).items() if weight >= HEAVY)]

    def _awaited(self, warming: _Warming, needs: Mapping[str, Needs]) -> list[threading.Event]:
        names = [name for module, need in needs.items() for name in self._heavy(module, need)]
        return [warming.lazy[name] for name in names if name in warming.lazy]

    def _warm_up(self, warming: _Warming, recipe: Recipe, timeout: float) -> None:
        with self._lock:
            first, warming.begun = not warming.begun, True
            modules = {
                module: need for module, need in self._demands[recipe].modules.items() if not need.cold
            }
            if first:
                users = self._lazy.users(modules) + Counter(
                    n for need in modules.values() for n in set(need.lazy)
                )
                heavy = {name for module, need in modules.items() for name in self._heavy(module, need)}
                common = [
                    name for name, count in users.items() if count > 1 or (name in heavy and len(modules) > 1)
                ]
                self._preload_lazily(warming, recipe, common, timeout)
        if first:
            try:
                steps = [step for need in modules.values() for step in need.steps]
                steps += [] if warming.bare else self._everywhere
                pytest = ["pytest"] if warming.bare and recipe.framework == "pytest" else []
                warming.chain.extend(self._extension(warming, recipe, [*pytest, *steps], lazy=False), timeout)
            finally:
                warming.warm.set()
        warming.warm.wait()

    def _extension(self, warming: _Warming, recipe: Recipe, steps: list[str], *, lazy: bool) -> Extension:
        pytest = recipe.framework == "pytest"
        return Extension(
            steps=list(dict.fromkeys(steps)),
            varying=sorted(self._demands[recipe].varying),
            assume=self._survey.assume if pytest else {},
            libraries_only=lazy or (pytest and (warming.bare or self._survey.libraries_only)),
            before_pytest=pytest and warming.bare,
            lazy=lazy,
        )

    def _preload_lazily(self, warming: _Warming, recipe: Recipe, names: list[str], timeout: float) -> None:
        """Extend the chain in the background, while jobs that can do without go on starting."""
        never = {name for need in self._demands[recipe].modules.values() for name in need.never}
        steps = [name for name in names if name not in warming.lazy and not _within(name, never)]
        if not steps:
            return
        done, warm = threading.Event(), warming.warm
        warming.lazy.update(dict.fromkeys(steps, done))

        def extend() -> None:
            try:
                warm.wait()
                warming.chain.extend(self._extension(warming, recipe, steps, lazy=True), timeout)
            finally:
                done.set()

        threading.Thread(target=extend, daemon=True).start()

    def learn(
        self, recipe: Recipe, start: Start, module: str, imports: Mapping[str, int], timeout: float
    ) -> None:
        """Take note of what a forked job had to import for itself."""
        with self._lock:
            demand = self._demands[recipe]
            demand.unfinished -= 1
            warming = next((w for w in self._warming.values() if w.chain is start.chain), None)
            if start.cold or warming is None:
                return
            self._lazy.learn(module, imports)
            self._seen.update((recipe, name) for name in imports)
            # Importing once in the server pays when some jobs still to come would each have done it.
            common = [name for name in imports if self._seen[recipe, name] > 1]
            if demand.unfinished > 3:
                self._preload_lazily(warming, recipe, common, timeout)

    def died(self, chain: Chain) -> None:
        with self._lock:
            for key, warming in list(self._warming.items()):
                if warming.chain is chain:
                    del self._warming[key]
                    self._deaths += 1
        chain.retire()

    def abandon(self) -> None:
        """Stop every wait for a server."""
        for chain in list(self._chains):
            chain.abandoned = True

    def kill(self) -> None:
        for chain in self._chains:
            chain.kill()

    def close(self) -> None:
        self.kill()
        self._lazy.save()
        for chain in self._chains:
            chain.close()


def _within(name: str, packages: set[str]) -> bool:
    return any(f"{name}.".startswith(f"{package}.") for package in packages)
