"""The arguments and variables with which a job starts."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from testrunner.model import Framework, Settings, Value

# OpenMP, torch, MKL, OpenBLAS and numexpr all obey the first, unless one of the others overrides it.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class Invocation(Value, frozen=True):
    """What the command line says about every job."""

    targets: tuple[str, ...] = ()  # paths from the root to collect in place of pytest's defaults
    passthrough: tuple[str, ...] = ()
    keyword: str = ""
    marker: str = ""
    no_capture: bool = False
    pdb: bool = False
    trace: bool = False
    coverage: bool = False
    pytest_cov: bool = False  # the survey found that pytest's own options ask for coverage
    hash_seed: int = 1

    @property
    def interactive(self) -> bool:
        return self.no_capture or self.pdb


@dataclass(frozen=True)
class Recipe:
    """All that is fixed when an interpreter starts. Jobs with equal recipes can share a server."""

    framework: Framework
    cwd: str
    args: tuple[str, ...]  # for pytest
    env: tuple[tuple[str, str], ...]
    setup: tuple[str, ...]
    instruments: tuple[str, ...]


def recipe(settings: Settings, invocation: Invocation, cores: int, environ: Mapping[str, str]) -> Recipe:
    env = dict(settings.env)
    if not any(name in env or name in environ for name in _THREAD_VARIABLES):
        alone = settings.serial and not settings.distributed
        env["OMP_NUM_THREADS"] = str(max(cores, settings.cpus) if alone else settings.cpus)
    args = pytest_arguments(settings, invocation) if settings.framework == "pytest" else []
    wanted = {
        "trace": invocation.trace,
        "coverage": invocation.coverage and settings.coverage,
        "no coverage": invocation.pytest_cov and not settings.coverage,
    }
    instruments = tuple(name for name, on in wanted.items() if on)
    env_items = tuple(sorted(env.items()))
    return Recipe(settings.framework, settings.cwd, tuple(args), env_items, settings.setup, instruments)


def script_arguments(settings: Settings, invocation: Invocation) -> list[str]:
    kept = [arg for arg in invocation.passthrough if arg.partition("=")[0] not in settings.drop_args]
    return [*settings.args, *kept]


def pytest_arguments(settings: Settings, invocation: Invocation) -> list[str]:
    given = script_arguments(settings, invocation)
    args = ["-x" if arg in ("-f", "--failfast") else arg for arg in given]
    args += ["-k", invocation.keyword] if invocation.keyword else []
    args += ["-m", invocation.marker] if invocation.marker else []
    return [*args, *["-s"] * invocation.no_capture, *["--pdb"] * invocation.pdb]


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


def gpu_variables(gpus: Sequence[str], environ: Mapping[str, str]) -> dict[str, str]:
    """ROCm obeys CUDA's variable too, unless its own is set."""
    names = ["CUDA_VISIBLE_DEVICES", *(["HIP_VISIBLE_DEVICES"] if "HIP_VISIBLE_DEVICES" in environ else [])]
    return dict.fromkeys(names, ",".join(gpus)) if gpus else {}


def visible_gpus(count: int, environ: Mapping[str, str]) -> tuple[str, ...]:
    """The names of the `count` devices that torch saw, which an inherited list has already narrowed."""
    inherited = environ.get("HIP_VISIBLE_DEVICES", environ.get("CUDA_VISIBLE_DEVICES"))
    names = (
        map(str, range(count)) if inherited is None else filter(None, map(str.strip, inherited.split(",")))
    )
    return tuple(names)[:count]
