"""The arguments and variables with which an interpreter starts, for a job or for the server of many."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from testrunner.execution.scratch import Scratch
from testrunner.model import Framework, Settings, Value
from testrunner.protocol.journal import Survey
from testrunner.protocol.requests import THREADS, Boot, as_argument

# OpenMP, torch, MKL, OpenBLAS and numexpr all obey the first, unless one of the others overrides it.
_THREAD_VARIABLES = (THREADS, "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


class Invocation(Value, frozen=True):
    """What the command line and the configuration say about every job."""

    defaults: Settings = Settings()  # the settings of a job that no rule matches
    targets: tuple[str, ...] = ()  # paths from the root to collect in place of pytest's defaults
    passthrough: tuple[str, ...] = ()
    typed: int = 0  # how many of them came before `--`, and so must be known to pytest
    is_whole_project: bool = False  # pytest's default tests are the root's, though it starts in a subfolder
    keyword: str = ""
    marker: str = ""
    no_capture: bool = False
    pdb: bool = False
    trace: bool = False
    coverage: bool = False
    pytest_cov: bool = False  # the survey found that pytest's own options ask for coverage
    hash_seed: int = 1
    notes_generators: bool = False  # as in `Order`
    memory: int | None = None  # the bytes that the run may use on each machine, if not all that are free

    def timed(self, settings: Settings) -> Settings:
        """Return the settings, with the timeout removed under --pdb."""
        return replace(settings, timeout=float("inf")) if self.pdb else settings

    @property
    def observes(self) -> bool:
        """Whether jobs leave traces or coverage data."""
        return self.trace or self.coverage or self.pytest_cov


@dataclass(frozen=True)
class Recipe:
    """All that is fixed when an interpreter starts. Jobs with equal recipes can share a server."""

    framework: Framework
    cwd: str
    args: tuple[str, ...]  # for pytest
    env: tuple[tuple[str, str], ...]
    setup: tuple[str, ...]
    instruments: tuple[str, ...]
    interactive: bool
    hash_seed: int | None  # None where the user has set one

    def boot(self, root: Path, scratch: Scratch) -> Boot:
        return Boot(
            root=str(root),
            scratch=str(scratch.path),
            serves=self.framework,
            hidden_env=[] if self.hash_seed is None else ["PYTHONHASHSEED"],
            interactive=self.interactive,
            instruments=list(self.instruments),
            artifacts=str(scratch.artifacts),
        )

    def variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        seed = {} if self.hash_seed is None else {"PYTHONHASHSEED": str(self.hash_seed)}
        return {**environ, **dict(self.env), **seed}


def recipe(
    settings: Settings,
    invocation: Invocation,
    pytest_args: Sequence[str],
    cores: int,
    environ: Mapping[str, str],
) -> Recipe:
    env = dict(settings.env)
    if not any(name in env or name in environ for name in _THREAD_VARIABLES):
        alone = settings.serial and not settings.distributed
        env[THREADS] = str(max(cores, settings.cpus) if alone else settings.cpus)
    wanted = {
        "trace": invocation.trace,
        "coverage": invocation.coverage and settings.coverage,
        "no coverage": invocation.pytest_cov and not settings.coverage,
    }
    is_seeded = env.get("PYTHONHASHSEED", environ.get("PYTHONHASHSEED", "")).isdigit()
    return Recipe(
        framework=settings.framework,
        cwd=settings.cwd,
        args=tuple(pytest_args) if settings.framework == "pytest" else (),
        env=tuple(sorted(env.items())),
        setup=settings.setup,
        instruments=tuple(name for name, on in wanted.items() if on),
        interactive=invocation.no_capture or invocation.pdb,
        hash_seed=None if is_seeded else invocation.hash_seed,
    )


def script_arguments(settings: Settings, invocation: Invocation) -> list[str]:
    kept = [arg for arg in invocation.passthrough if arg.partition("=")[0] not in settings.drop_args]
    return [*settings.args, *kept]


def pytest_arguments(
    settings: Settings, invocation: Invocation, root: Path, survey: Survey | None
) -> list[str]:
    given = script_arguments(settings, invocation)
    args = ["-x" if arg in ("-f", "--failfast") else arg for arg in given]
    args += ["-k", invocation.keyword] if invocation.keyword else []
    args += ["-m", invocation.marker] if invocation.marker else []
    args += [*["-s"] * invocation.no_capture, *["--pdb"] * invocation.pdb]
    targets = [str(root / target) for target in invocation.targets]
    if invocation.is_whole_project and not targets:
        args += ["-ptestrunner.worker.plugin.whole_project", f"--testrunner-project={root}"]
    if survey and settings.cwd != invocation.defaults.cwd:  # pytest's defaults depend on where it starts
        args, targets = (
            [f"--rootdir={survey.rootdir}", *(arg for arg in args if arg not in survey.positionals)],
            list(survey.targets),
        )
    return [*args, *(as_argument(target, str(root / settings.cwd)) for target in targets)]
