"""Each command on a tiny project, a usual one and one of ten times that size, beside plain pytest and xdist."""

import argparse
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import suites

SIZES = (3, 60, 600)  # modules
CASES = 20
SOURCE = "def double(x):\n    return x * 2\n"
TEST = """import pytest
from shop import part_{0}

@pytest.mark.parametrize("x", range({1}))
def test_double(x):
    assert part_{0}.double(x) == x + x
"""
ONE = "tests/test_0.py"
# In this order, since later ones need what earlier ones leave. The second --changed has nothing to run.
BEFORE_EDIT = (
    "pytest -q",
    "pytest -q -n 2 --dist worksteal",
    "testrunner",
    "pytest -q --testrunner",
    "testrunner -c",
    "testrunner --record",
    "testrunner diagnose",
    f"testrunner {ONE}",
    f"testrunner {ONE} --repeat 50",
    f"testrunner diagnose {ONE}::test_double[1] --budget 5s",
    "testrunner --dry-run",
    "testrunner --collect-only -q",
    "testrunner plan --shards 2 -o ../plan.json",
    "testrunner --plan ../plan.json --shard 1 2 --report-dir ../shards/1",
    "testrunner --plan ../plan.json --shard 2 2 --report-dir ../shards/2",
    "testrunner merge ../shards",
    "testrunner stats slowest",
    "testrunner stats flaky",
    "testrunner --export-past-test-times ../times.json",
    "testrunner completion --candidates tests/",
    "testrunner --changed",
    "testrunner --changed",
)
AFTER_EDIT = (
    f"testrunner why {ONE} --changed-since HEAD",
    "testrunner --changed-since HEAD",
    "testrunner --changed",
)


def write_project(folder: Path, modules: int) -> None:
    files = {"pytest.ini": "", ".gitignore": "__pycache__\n.coverage\nhtmlcov\n", "shop/__init__.py": ""}
    for number in range(modules):
        files |= {f"shop/part_{number}.py": SOURCE, f"tests/test_{number}.py": TEST.format(number, CASES)}
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    git = "git -c user.name=bench -c user.email=bench@example.org"
    subprocess.run(
        f"git init -qb main && git add . && {git} commit -qm start", shell=True, cwd=folder, check=True
    )


def seconds_of(command: str, folder: Path) -> float:
    seconds, done = suites.timed([suites.python(), "-m", *shlex.split(command)], folder)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return seconds


def measure(modules: int) -> Iterator[float]:
    with tempfile.TemporaryDirectory() as scratch:
        write_project(folder := Path(scratch, "project"), modules)
        seconds_of("pytest -q", folder)  # writes the bytecode
        yield from (seconds_of(command, folder) for command in BEFORE_EDIT)
        (folder / "shop/part_0.py").write_text(SOURCE.replace("x * 2", "2 * x + 0"))
        yield from (seconds_of(command, folder) for command in AFTER_EDIT)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=SIZES, help="numbers of modules")
    sizes = parser.parse_args(argv).sizes
    columns = [[f"{seconds:.2f} s" for seconds in measure(size)] for size in sizes]
    names = [*(f"`{each}`" for each in BEFORE_EDIT), *(f"after an edit, `{each}`" for each in AFTER_EDIT)]
    suites.print_table(
        ["command", *(f"{size} modules" for size in sizes)],
        list(map(list, zip(names, *columns, strict=True))),
    )
