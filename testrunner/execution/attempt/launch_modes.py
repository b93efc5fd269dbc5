"""How each launch mode starts the processes of a job: one process, ranks that we start, or ranks under mpiexec."""

import os
from dataclasses import replace
from pathlib import Path

from testrunner import system
from testrunner.execution.attempt import launcher, rendezvous
from testrunner.execution.attempt.launcher import Process
from testrunner.model import Settings
from testrunner.protocol.requests import Boot, Order


def distributed_variables(settings: Settings, folder: str, port: int) -> dict[str, str]:
    temp = os.path.join(folder, "dist")
    by_file = settings.init_method == "file"
    variables = {
        "WORLD_SIZE": str(settings.world_size),
        "INIT_METHOD": f"file://{os.path.join(temp, 'shared_init_file')}" if by_file else "env://",
        "TEMP_DIR": temp,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    if settings.backend:
        variables |= {"BACKEND": settings.backend, "TEST_REPORT_SOURCE_OVERRIDE": f"dist-{settings.backend}"}
    if launched_ranks(settings):
        variables["LOCAL_WORLD_SIZE"] = str(settings.world_size)
    return variables


def under_mpi(settings: Settings) -> bool:
    return settings.launch == "mpiexec" or settings.backend == "mpi"


def launched_ranks(settings: Settings) -> int:
    """How many ranks the runner starts itself; 0 where the job is one ordinary process."""
    return (settings.world_size or 1) if settings.launch == "ranks" or under_mpi(settings) else 0


def rank_variables(order: Order, settings: Settings, rank: int = 0) -> dict[str, str]:
    launched = settings.launch == "ranks" and not under_mpi(settings)
    return {**order.env, "RANK": str(rank), "LOCAL_RANK": str(rank)} if launched else order.env


def for_ranks(order: Order, settings: Settings) -> list[Order]:
    """Return one order for each process, and create the folders that PyTorch's distributed tests expect."""
    if temp := order.env.get("TEMP_DIR"):
        for name in ("barrier", "test_dir"):
            os.makedirs(os.path.join(temp, name))
    count = launched_ranks(settings) or 1
    return [
        replace(order, rank=rank, ranks=count, env=rank_variables(order, settings, rank))
        for rank in range(count)
    ]


def may_fork(settings: Settings) -> bool:
    return system.CAN_FORK_WARM and settings.isolation == "fork" and not under_mpi(settings)


def start_fresh(
    ranks: list[Order], settings: Settings, boot: Boot, cwd: Path, env: dict[str, str]
) -> list[Process]:
    """One new interpreter for each order, or one mpiexec that starts them all."""
    if not under_mpi(settings):
        return [
            launcher.start(replace(boot, order=each), cwd, env | each.env, each.files.log) for each in ranks
        ]
    first = ranks[0]
    # The allocation is hidden only from mpiexec. Tests see it.
    order = replace(first, env=rendezvous.allocation_variables(env) | first.env)
    rank = launcher.python_command(replace(boot, order=order, under_mpi=True))
    boot = replace(boot, command=[*rendezvous.mpiexec(), "-n", str(len(ranks)), *rank])
    env = rendezvous.open_mpi_variables(first.folder) | rendezvous.on_this_machine(env | first.env)
    return [launcher.start(boot, cwd, env, first.files.launcher_log)]
