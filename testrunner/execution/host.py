"""What this machine keeps for its jobs: a scratch folder and warm servers. It holds nothing of any one run."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from testrunner.execution import recipes
from testrunner.execution.attempt import launch_modes
from testrunner.execution.attempt.supervisor import Supervisor
from testrunner.execution.recipes import Invocation, Recipe
from testrunner.execution.resources.nvidia import Devices
from testrunner.execution.scratch import Scratch
from testrunner.execution.servers.kept import KeptServers
from testrunner.execution.servers.pool import Fork, ServerPool
from testrunner.execution.servers.warm_spawn import WarmSpawn
from testrunner.execution.tasks import Progress, Stop
from testrunner.model import Settings
from testrunner.protocol.journal import Survey
from testrunner.protocol.requests import Order


class Host:
    def __init__(
        self, root: Path, cores: int, environ: Mapping[str, str] = os.environ, kept: KeptServers | None = None
    ) -> None:
        """Call `close` when done."""
        self.root, self.cores, self.environ = root, cores, environ
        self.scratch = Scratch()
        self.servers = ServerPool(root, self.scratch, environ, kept)
        self.warm_spawn = WarmSpawn(root, self.scratch, self.servers)

    @cached_property
    def devices(self) -> Devices:
        return Devices(self.environ)

    def recipe(self, settings: Settings, invocation: Invocation, survey: Survey | None = None) -> Recipe:
        args = recipes.pytest_arguments(settings, invocation, self.root, survey)
        return recipes.recipe(settings, invocation, args, self.cores, self.environ)

    def warm_up(self, invocation: Invocation) -> None:
        """Start the first server, and do not wait for it."""
        if launch_modes.may_fork(invocation.defaults):
            self.servers.open(self.recipe(invocation.defaults, invocation), invocation.defaults.timeout)

    def start(
        self,
        order: Order,
        settings: Settings,
        recipe: Recipe,
        fork: Fork | None,
        report: Callable[[Progress], None] = lambda _: None,
        stop: Stop | None = None,
    ) -> Supervisor:
        """Start the processes of an order, forked or fresh. Hand the result to `watch`."""
        if recipe.framework == "pytest":
            order = replace(order, args=list(recipe.args))
        ranks = launch_modes.for_ranks(order, settings)
        if fork:
            processes = [fork.server.interpreter.fork(fork.server, rank) for rank in ranks]
        else:
            boot, env = recipe.boot(self.root, self.scratch), recipe.variables(self.environ)
            processes = launch_modes.start_fresh(ranks, settings, boot, self.root / recipe.cwd, env)
        files, under_mpi = [rank.files for rank in ranks], launch_modes.under_mpi(settings)
        return Supervisor(processes, files, settings.timeout, report, stop or Stop(), under_mpi=under_mpi)

    def watch(self, supervisor: Supervisor, fork: Fork | None) -> None:
        """Return when none of the processes is left."""
        supervisor.watch()
        if (
            fork
            and not supervisor.stop.requested
            and not all(process.pid for process in supervisor.processes)
        ):
            supervisor.server_died = True
            self.servers.died(fork.preloader)

    def abandon(self) -> None:
        """Stop every wait for a warm server."""
        self.servers.abandon()
        self.warm_spawn.interrupt()

    def close(self) -> None:
        self.servers.kill()
        self.warm_spawn.close()
        self.servers.close()
        self.scratch.remove()
