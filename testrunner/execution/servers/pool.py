"""The warm servers of one machine, and the choice of the one that a job forks from."""

import threading
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from testrunner.execution.recipes import Recipe
from testrunner.execution.scratch import Scratch
from testrunner.execution.servers.interpreter import Interpreter, Server
from testrunner.execution.servers.kept import KeptServers, Wanted
from testrunner.execution.servers.preloader import Preloader
from testrunner.execution.servers.tree import Branch, Demand, Needs
from testrunner.protocol.requests import Boot

_MOST_RECIPES = 8
_MOST_DEATHS = 50


@dataclass(frozen=True)
class Fork:
    """Where a job forks from."""

    preloader: Preloader
    branch: Branch
    server: Server
    note: str  # why the job could not use a server that has imported more


class ServerPool:
    def __init__(
        self, root: Path, scratch: Scratch, environ: Mapping[str, str], kept: KeptServers | None = None
    ) -> None:
        self.trouble = ""  # why the pool has stopped using servers, if it has
        self._root, self._scratch, self._environ = root, scratch, environ
        self._kept = kept
        self._demands: dict[Recipe, Demand] = {}
        self._open: dict[Recipe, Preloader] = {}  # the least recently used first
        self._interpreters: list[Interpreter] = []
        self._remarks: deque[str] = deque()
        self._deaths = 0
        self._lock = threading.RLock()

    def start_interpreter(self, boot: Boot, cwd: Path, env: Mapping[str, str]) -> Interpreter:
        """Start an interpreter that is killed when the pool closes."""
        self._interpreters.append(
            interpreter := Interpreter.start(boot, cwd, env, str(self._scratch.new_path(".log")))
        )
        return interpreter

    def open(self, recipe: Recipe, timeout: float) -> Preloader:
        with self._lock:
            preloader = self._open.pop(recipe, None)
            if preloader is None:
                launch, log = self._launch(recipe), str(self._scratch.new_path(".log"))
                if self._kept and (interpreter := self._kept.relaunch(*launch, recipe.args, log)):
                    self._interpreters.append(interpreter)
                else:
                    interpreter = self.start_interpreter(*launch)
                args = list(recipe.args) if recipe.framework == "pytest" else None
                preloader = Preloader(interpreter, args, timeout, self._remarks.append)
                if recipe in self._demands:
                    preloader.expect(self._demands[recipe])
            self._open[recipe] = preloader
            if len(self._open) > _MOST_RECIPES:
                self._open.pop(next(iter(self._open))).interpreter.retire()
            return preloader

    def _launch(self, recipe: Recipe) -> tuple[Boot, Path, dict[str, str]]:
        return (
            recipe.boot(self._root, self._scratch),
            self._root / recipe.cwd,
            recipe.variables(self._environ),
        )

    def keep_for_later(self, recipe: Recipe, libraries: Sequence[str], set_variables: dict[str, str]) -> None:
        """Have a server with these libraries made once the run is over, if servers are being kept."""
        if self._kept:
            servers = self._open[recipe].interpreter.servers if recipe in self._open else []
            labels = (label.partition(" ") for server in servers for label in sorted(server.labels))
            preloaded = (step for kind, _, step in labels if kind == "libraries")
            steps = list(dict.fromkeys([*libraries, *preloaded]))
            self._kept.want(Wanted(*self._launch(recipe), recipe.args, steps, set_variables))

    def still_hold(self) -> bool:
        """Whether all servers come from kept ones, which would be taken again now."""
        kept = self._kept
        return bool(kept and all(kept.still_holds(*self._launch(recipe)) for recipe in self._open))

    def find(self, recipe: Recipe) -> Preloader | None:
        return self._open.get(recipe)

    def expect(self, demands: Mapping[Recipe, Demand]) -> None:
        """Replace what is asked of the servers."""
        with self._lock:
            self._demands = dict(demands)
            for recipe in self._open.keys() & demands.keys():
                self._open[recipe].expect(demands[recipe])

    def forget_guesses(self) -> None:
        with self._lock:
            for recipe in self._open.keys() & self._demands.keys():
                if self._demands[recipe].is_guess:
                    self._open[recipe].forget_libraries()

    def fork_for(
        self,
        recipe: Recipe,
        job: str = "",
        needs: Needs | None = None,
        env: Mapping[str, str] = {},
        avoid: Collection[str] = (),
        *,
        bare: bool = False,
    ) -> Fork | None:
        """Wait for the best server without the steps in `avoid`. None if the job should be spawned.

        A `bare` server has imported no library ahead, so that nothing can make its fork start again.
        """
        with self._lock:
            demand = self._demands.get(recipe, Demand())
            is_at_hand = recipe in self._open or (self._kept and self._kept.has(*self._launch(recipe)))
            if self.trouble or not (is_at_hand or sum(j.processes for j in list(demand.jobs.values())) > 1):
                return None
            preloader = self.open(recipe, demand.timeout)
        if found := preloader.server_for(job, needs, env, avoid, bare=bare):
            return Fork(preloader, *found)
        with self._lock:  # a kept server has imported what the job must import itself
            assert self._kept
            self._kept.has_misled(*self._launch(recipe))
            if self._open.get(recipe) is preloader:
                del self._open[recipe]
                self.open(recipe, demand.timeout)
        return self.fork_for(recipe, job, needs, env, avoid, bare=bare)

    def take_remarks(self) -> list[str]:
        """Return the messages for the user that have come up since the last call."""
        with self._lock:
            return [self._remarks.popleft() for _ in range(len(self._remarks))]

    def died(self, preloader: Preloader) -> None:
        with self._lock:
            self._remarks.append("a warm server died, and is being replaced")
            self._deaths += preloader in self._open.values()
            self.trouble = "its warm server keeps dying" if self._deaths > _MOST_DEATHS else ""
            self._open = {key: other for key, other in self._open.items() if other is not preloader}
        preloader.interpreter.retire()

    def abandon(self) -> None:
        """Stop every wait for a server."""
        for interpreter in list(self._interpreters):
            interpreter.abandoned = True

    def kill(self) -> None:
        """Start ending the servers, so that `close` need not wait for them."""
        for interpreter in list(self._interpreters):
            interpreter.kill()

    def close(self) -> None:
        for interpreter in self._interpreters:
            interpreter.close()
