"""Real suites from PyPI, the environment that runs them, and timing of whole commands."""

import os
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
WORK = Path(os.environ.get("BENCHMARK_DIR") or Path(tempfile.gettempdir(), "testrunner-benchmarks"))
PACKAGES = """
    pytest pytest-xdist rstest scipy scikit-learn expecttest linear_operator==0.6.2
    wheel setuptools_scm hatchling hatch-vcs flit_core poetry-core
"""


@dataclass(frozen=True)
class Suite:
    requirement: str
    paths: str
    torch: bool = False
    install: bool = False  # its tests import the installed package


SUITES = {
    "linear_operator": Suite(
        "linear_operator==0.6.2",
        "test/functions test/utils test/test_settings.py "
        + " ".join(f"test/operators/test_{n}_linear_operator.py" for n in ("cat", "chol", "dense", "diag")),
        torch=True,
    ),
    "gpytorch": Suite(
        "gpytorch==1.15.2",
        "test/constraints test/distributions test/functions test/means test/mlls test/priors test/utils "
        "test/kernels/test_matern52_kernel_grad.py test/examples/test_svgp_gp_regression.py",
        torch=True,
    ),
    "networkx": Suite("networkx==3.6.1", "networkx/classes networkx/generators"),
    "ignite": Suite("pytorch-ignite==0.5.5", "tests/ignite/metrics/regression", torch=True),
    "click": Suite("click==8.5.1", "", install=True),
}


def python() -> Path:
    """The interpreter of an environment with this checkout, its peers and the suites' dependencies."""
    interpreter, ready = WORK / "env/bin/python", WORK / "env/ready"
    if not ready.exists():
        subprocess.run([sys.executable, "-m", "venv", WORK / "env"], check=True)
        subprocess.run(
            [interpreter, "-m", "pip", "install", "-q", *PACKAGES.split(), "-e", f"{REPOSITORY}[example]"],
            check=True,
        )
        ready.touch()
    return interpreter


def checkout(name: str) -> Path:
    """The unpacked source of a suite. Copy it before changing it."""
    suite, folder = SUITES[name], WORK / name
    if not folder.exists():
        pip = [python(), "-m", "pip", "-q"]
        with tempfile.TemporaryDirectory(dir=WORK) as download:
            source_only = [
                "--no-deps",
                "--no-binary",
                ":all:",
                "--no-build-isolation",
                "--ignore-requires-python",
            ]
            subprocess.run([*pip, "download", *source_only, "-d", download, suite.requirement], check=True)
            with tarfile.open(next(Path(download).iterdir())) as archive:
                archive.extractall(download, filter="data")
            next(path for path in Path(download).iterdir() if path.is_dir()).rename(folder)
        if suite.install:
            subprocess.run([*pip, "install", "--no-build-isolation", folder], check=True)
    return folder


def environment(**extra: str) -> dict[str, str]:
    """The same for every contestant: one thread each, cached bytecode, buffered output."""
    dropped = ("PYTHONDONTWRITEBYTECODE", "PYTHONUNBUFFERED")
    kept = {name: value for name, value in os.environ.items() if name not in dropped}
    path = os.pathsep.join([str(WORK / "env/bin"), os.environ["PATH"]])
    return {**kept, "PATH": path, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **extra}


def offline(command: list) -> list[str]:
    """The command, in a network namespace that has nothing but loopback."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", *as_root, "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *map(str, command)]


def timed(command: list, cwd: Path, **env: str) -> tuple[float, subprocess.CompletedProcess]:
    start = time.perf_counter()
    done = subprocess.run(offline(command), cwd=cwd, env=environment(**env), capture_output=True, text=True)
    return time.perf_counter() - start, done


def print_table(header: list[str], rows: list[list]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
