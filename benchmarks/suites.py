"""Real suites from PyPI, the environment that runs them, and timing of whole commands."""

import os
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
WORK = Path(os.environ.get("BENCHMARK_DIR") or Path(tempfile.gettempdir(), "testrunner-benchmarks"))
PACKAGES = """
    pytest pytest-xdist rstest scipy scikit-learn expecttest linear_operator==0.6.2
    django pytest-django dj-database-url pytz psycopg[binary]
    wheel setuptools_scm hatchling hatch-vcs flit_core poetry-core
"""


@dataclass(frozen=True)
class Suite:
    requirement: str
    paths: str
    torch: bool = False
    install: bool = False  # its tests import the installed package
    files: dict[str, str] = field(default_factory=dict)  # those of a made-up suite, which has no requirement


def sharing_a_fixture(further_setup: str) -> Suite:
    """24 modules of three short cases, which all use one session fixture that takes 2.5 s."""
    conftest = f"""\
import threading, time, pytest

@pytest.fixture(scope="session")
def model():
    time.sleep(2.5)
    {further_setup}
    yield list(range(100_000))
"""
    cases = "".join(
        f"def test_{n}(model):\n    time.sleep(0.1)\n    assert model[{n}] == {n}\n" for n in range(3)
    )
    modules = {f"test_{number}.py": f"import time\n{cases}" for number in range(24)}
    return Suite("", "", files={"pytest.ini": "", "conftest.py": conftest, **modules})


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
# Suites with costly session set-up. With DATABASE_URL set, Django REST framework uses that database.
SESSION_SUITES = {
    "drf": Suite("djangorestframework==3.18.4", ""),
    "fixture": sharing_a_fixture("pass"),
    "threaded-fixture": sharing_a_fixture(
        "threading.Thread(target=threading.Event().wait, daemon=True).start()"
    ),
}
ALL_SUITES = SUITES | SESSION_SUITES


def python() -> Path:
    """The interpreter of an environment with this checkout, its peers and the suites' dependencies."""
    interpreter, ready = WORK / "env/bin/python", WORK / "env/ready"
    if not ready.exists():
        subprocess.run([sys.executable, "-m", "venv", WORK / "env"], check=True)
        subprocess.run(
            [
                interpreter,
                "-m",
                "pip",
                "install",
                "-q",
                *PACKAGES.split(),
                "-e",
                f"{REPOSITORY}[example,stats]",
            ],
            check=True,
        )
        ready.touch()
    return interpreter


def checkout(name: str) -> Path:
    """The unpacked source of a suite. Copy it before changing it."""
    suite, folder = ALL_SUITES[name], WORK / name
    for file, text in suite.files.items() if not folder.exists() else ():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(text)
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
    fixed = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTEST_ADDOPTS": "-p no:django"}
    return {**kept, "PATH": path, **fixed, **extra}


def offline(command: list) -> list[str]:
    """The command, in a network namespace that has nothing but loopback."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", *as_root, "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *map(str, command)]


def timed(command: list, cwd: Path, **env: str) -> tuple[float, subprocess.CompletedProcess]:
    env |= {"PYTEST_ADDOPTS": ""} if cwd == WORK / "drf" else {}  # only this suite loads pytest-django
    start = time.perf_counter()
    done = subprocess.run(offline(command), cwd=cwd, env=environment(**env), capture_output=True, text=True)
    return time.perf_counter() - start, done


def print_table(header: list[str], rows: list[list]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
