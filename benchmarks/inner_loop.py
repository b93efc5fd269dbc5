"""From saving a source file to the verdict of one small module, beside other watchers and daemons."""

import argparse
import os
import pty
import re
import select
import shutil
import signal
import subprocess
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from statistics import median

import psutil

from benchmarks import suites

PEERS = "pytest-watcher watchdog<7 pytest-testmon pytest-fast cito"
FOLDER = suites.WORK / "watchers/site-packages"  # apart, so that other benchmarks do not load their plugins
SETTLE = 1.2  # seconds between saves, so that no one reads bytecode from the same second
PATIENCE = 12.0
RANKS = {
    "pytest.ini": "[pytest]\npythonpath = .\n",
    "lib.py": "import torch\n\ndef total(value):\n    torch.distributed.all_reduce(value)\n    return value\n",
    "test_ranks.py": "import lib, pytest, torch\n\n@pytest.mark.distributed(world_size=2)\n"
    "def test_total(dist):\n    assert lib.total(torch.ones(1)) == 2\n",
}


@dataclass(frozen=True)
class Case:
    suite: str
    test: str
    source: str
    line: str  # in a function that the test runs. Each save puts a statement before it


CASES = {
    "gpytorch": Case(
        "gpytorch", "test/means/test_zero_mean.py", "gpytorch/means/zero_mean.py", "mean = torch.zeros"
    ),
    "django": Case("drf", "tests/test_status.py", "rest_framework/status.py", "return 100 <= code"),
    "ranks": Case("", "test_ranks.py", "lib.py", "torch.distributed.all_reduce"),
}
# Each contestant's command, and for a watcher the text that ends its run.
CONTESTANTS = {
    "pytest": ("python -m pytest -q {test}", ""),
    "testrunner watch": ("testrunner watch {test}", r"(Passed|Failed) \["),
    "testrunner --keep-warm": ("testrunner --keep-warm 1m {test}", ""),
    "pytest --testrunner --keep-warm": ("python -m pytest -q --testrunner --keep-warm 1m {test}", ""),
    "pytest-watcher with testmon": ("ptw $PWD --now --delay 0 --testmon -q {test}", r" in \d+\.\d+s"),
    "rstest --watch": ("rstest --watch -n 1 {test}", r" in \d+\.\d+s"),
    "pytest-fast": (
        'PYTEST_ADDOPTS="$PYTEST_ADDOPTS {test}" pytest-fast --address fast.sock --workers 1',
        "",
    ),
    "cito": ("cito run --daemon -n 1 {test}", ""),
}


class Contestant:
    def __init__(self, name: str, case: Case) -> None:
        self.folder = suites.WORK / "inner-loop"
        shutil.rmtree(self.folder, ignore_errors=True)
        if case.suite:
            shutil.copytree(
                suites.checkout(case.suite), self.folder, ignore=shutil.ignore_patterns(".testrunner")
            )
        for file, text in {} if case.suite else RANKS.items():
            self.folder.mkdir(exist_ok=True)
            (self.folder / file).write_text(text)
        for path in set(self.folder.glob("test*/**/test_*.py")) - {self.folder / case.test}:
            path.unlink()  # rstest would run them all, whatever it was given
        command, self._ending = CONTESTANTS[name]
        self._command, self._case = command.format(test=case.test), case
        self._env = suites.environment(NO_COLOR="1", INNER_LOOP=str(os.getpid()))
        self._env["PYTEST_ADDOPTS"] = "" if case.suite == "drf" else self._env["PYTEST_ADDOPTS"]
        self._env |= {"PYTHONPATH": str(FOLDER), "PATH": f"{self._env['PATH']}:{FOLDER}/bin"}
        self._env["PYTEST_FAST_WATCH_DIRS"] = f"{case.source.partition('/')[0]},{case.test.partition('/')[0]}"
        self._source = (self.folder / case.source).read_text()
        self._terminal = -1
        if self._ending:
            self._terminal, theirs = pty.openpty()
            streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
            subprocess.Popen(
                self._command, shell=True, cwd=self.folder, env=self._env, start_new_session=True, **streams
            )
            os.close(theirs)

    def save(self, statement: str) -> None:
        (self.folder / self._case.source).write_text(
            self._source.replace(self._case.line, f"{statement}; {self._case.line}", 1)
        )

    def verdict(self) -> bool | None:
        """Whether it says that the module passes. None if it says nothing."""
        if not self._ending:
            quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            command = [
                "timeout",
                str(PATIENCE),
                "sh",
                "-c",
                self._command,
            ]  # Python's own would poll every 50 ms
            return {0: True, 1: False}.get(
                subprocess.run(command, cwd=self.folder, env=self._env, **quiet).returncode
            )
        text, deadline = "", time.monotonic() + PATIENCE
        while not re.search(self._ending, text):
            if not select.select([self._terminal], [], [], max(0, deadline - time.monotonic()))[0]:
                return None
            text += os.read(self._terminal, 2**16).decode(errors="replace")
        return not re.search(r"Failed \[|\d failed", text)

    def rest(self, seconds: float) -> None:
        time.sleep(seconds)
        while self._ending and select.select([self._terminal], [], [], 0)[0]:
            os.read(self._terminal, 2**16)

    def close(self) -> None:
        """End all that it has started, which has our mark in its environment."""
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("INNER_LOOP") == self._env["INNER_LOOP"]:
                    process.send_signal(signal.SIGTERM)
        if self._ending:
            os.close(self._terminal)
        time.sleep(1)


def measure(name: str, case: Case, saves: int) -> list:
    """Every third save breaks the code. Only the others are timed, since failures take longer to print."""
    times, stale = [], 0
    with closing(Contestant(name, case)) as contestant:
        if not contestant.verdict():
            return [name, "does not pass", ""]
        contestant.rest(6)
        for number in range(saves):
            is_broken = number % 3 == 2
            start = time.perf_counter()
            contestant.save(f"_ = 1 / {0 if is_broken else number + 1}")
            if (passes := contestant.verdict()) is None:
                return [name, "no verdict", ""]
            stale += passes == is_broken
            times += [time.perf_counter() - start] * (not is_broken)
            contestant.rest(SETTLE)
    print(name, *(f"{each:.2f}" for each in times), flush=True)
    return [name, f"{median(times):.2f} s", f"{stale} of {saves}"]


def nothing_changed() -> None:
    folder = suites.WORK / "inner-loop"
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(suites.checkout("networkx"), folder, ignore=shutil.ignore_patterns(".testrunner"))
    runs = [suites.timed(["testrunner", "--changed", "--keep-going"], folder) for _ in range(7)]
    suites.print_table(
        ["networkx, --changed", "its last line"], [[f"{s:.2f} s", r.stdout.splitlines()[-1]] for s, r in runs]
    )


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks inner_loop", description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*CASES, "unchanged"], metavar="CASE")
    parser.add_argument("--only", default="", metavar="REGEX", help="of the contestants")
    parser.add_argument("--saves", type=int, default=9)
    options = parser.parse_args(argv)
    if not FOLDER.exists():
        pip = [suites.python(), "-m", "pip", "install", "-qq", "--no-deps", "--target", FOLDER]
        subprocess.run([*pip, *PEERS.split()], check=True)
    for name in options.cases:
        if name == "unchanged":
            nothing_changed()
            continue
        names = [each for each in CONTESTANTS if re.search(options.only, each)]
        rows = [measure(each, CASES[name], options.saves) for each in names]
        suites.print_table([name, "from save to verdict", "stale verdicts"], rows)
