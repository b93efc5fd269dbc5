"""Random edits, installs and kills beside a warm server: each verdict must be that of a cold full run."""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import suites

# Each number between `<` and `>` can be edited without a change in size. An odd one makes some test fail.
FILES = {
    "pyproject.toml": '[tool.pytest.ini_options]\npythonpath = ["."]\naddopts = ["--level=<2>"]\n',
    ".gitignore": "local/\nout/\n",
    "shop/__init__.py": "from . import prices\n",
    "shop/prices.py": (
        "import scales\nTAX = <2>\n\ndef net():\n    return <2>\n\ndef gross():\n    return TAX + net()\n\n"
        "def weight():\n    return scales.unit() + scales.AT_IMPORT\n"
    ),
    "shop/stock.py": "class Shelf:\n    size = <2>\n\n    def count(self, extra=<2>):\n        return extra\n",
    "shop/late.py": "def value():\n    return <2>\n",
    "data/size.txt": "<2>",
    "data/rows/first.txt": "<2>",
    "local/ignored.txt": "<2>",
    "conftest.py": (
        "import os, pytest\nMODE = int(os.environ['BY_CONFTEST'])\n\n"
        "def pytest_addoption(parser):\n    parser.addoption('--level', type=int)\n\n"
        "@pytest.fixture(scope='session')\ndef base():\n    return <2> + 2 * MODE\n\n"
        "@pytest.fixture\ndef mode():\n    return MODE\n"
    ),
    "tests/inner/conftest.py": "import pytest\n\n@pytest.fixture\ndef inner():\n    return <2>\n",
    "../site-packages/scales.py": (
        "import os\nAT_IMPORT = int(os.environ['BY_LIBRARY'])\n\ndef unit():\n    return <2>\n"
    ),
}
TESTS = {  # module -> its arguments, and a number that must be even
    "test_net": ("", "shop.prices.net()"),
    "test_gross": ("", "shop.prices.gross()"),
    "test_weight": ("", "shop.prices.weight()"),
    "test_size": ("", "shop.stock.Shelf.size"),
    "test_count": ("", "shop.stock.Shelf().count()"),
    "test_late": ("", "importlib.import_module('shop.' + 'late').value()"),
    "test_data": ("", "int(Path('data/size.txt').read_text())"),
    "test_rows": ("", "sum(int(path.read_text()) for path in Path('data/rows').iterdir())"),
    "test_ignored": ("", "int(Path('local/ignored.txt').read_text())"),
    "test_base": ("base", "base"),
    "test_mode": ("mode", "mode"),
    "test_level": ("request", "request.config.getoption('level')"),
    "test_variable": ("", "int(os.environ['BY_TEST'])"),
    "test_writer": ("", "Path('written.txt').write_text(str(os.getpid())) * 2"),
    "inner/test_inner": ("inner", "inner + <2>"),
}
MODULE = """\
import importlib, os, time, shop.stock
from pathlib import Path

def test_it({arguments}):
    number = {number}
    if os.path.exists(gate := f"../gate-{{Path(__file__).stem}}"):
        os.rename(gate, "../reached")
        while os.path.exists("../reached"):
            time.sleep(0.005)
    assert number % 2 == 0
"""
VARIABLES = ("BY_TEST", "BY_CONFTEST", "BY_LIBRARY")
RED = ("failed", "errored", "crashed", "timed out")


class Checkout:
    """The project as marked-up text, which is written out after each step."""

    def __init__(self, home: Path, chance: random.Random) -> None:
        self.root, self.chance, self.version = home / "project", chance, 1
        self.files = FILES | {
            f"tests/{name}.py": MODULE.format(arguments=arguments, number=number)
            for name, (arguments, number) in TESTS.items()
        }
        self.variables = dict.fromkeys(VARIABLES, "2")
        self.green: list[tuple[dict, dict]] = [(dict(self.files), dict(self.variables))]
        self._written: dict[str, str] = {}
        (home / "tmp").mkdir()

    def write(self) -> None:
        """A file keeps its time, as it does when two saves fall in one second."""
        for name in self._written.keys() - self.files.keys():
            (self.root / name).unlink()
        for name, text in self.files.items() - self._written.items():
            (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
            is_renamed = self.chance.random() < 0.5  # as many editors save
            draft = path.with_name(f".{path.name}.tmp") if is_renamed else path
            earlier = path.stat() if name in self._written and "site-packages" not in name else None
            draft.write_text(re.sub(r"<(\d)>", r"\1", text))
            if earlier:
                os.utime(draft, ns=(earlier.st_atime_ns, earlier.st_mtime_ns))
            draft.rename(path)
            for bytecode in path.parent.glob("__pycache__/*") if "site-packages" in name else ():
                bytecode.unlink()  # as pip does
        self._written = dict(self.files)

    def digit(self) -> str:
        return self.chance.choice("02468" * 3 + "13579")

    def edit(self, wanted: str) -> None:
        name = self.chance.choice(
            [n for n, text in self.files.items() if "<" in text and re.search(wanted, n)]
        )
        places = [found.start(1) for found in re.finditer(r"<(\d)>", self.files[name])]
        if places:
            text, place = self.files[name], self.chance.choice(places)
            self.files[name] = text[:place] + self.digit() + text[place + 1 :]

    def install(self) -> None:
        self.edit("site-packages")
        for old in self.root.parent.glob("site-packages/*.dist-info"):
            old.rmdir()
        self.version += 1
        (self.root.parent / f"site-packages/scales-{self.version}.dist-info").mkdir()

    def toggle(self, name: str, text: str) -> None:
        if self.files.pop(name, None) is None:
            self.files[name] = text

    def rename(self) -> None:
        old = self.chance.choice([name for name in self.files if re.search(r"test_\w+\.py|late", name)])
        self.files[old.replace("_x.py", ".py") if "_x.py" in old else old.replace(".py", "_x.py")] = (
            self.files.pop(old)
        )

    def go_back(self) -> None:
        self.files, self.variables = map(dict, self.chance.choice(self.green[-5:]))

    def break_syntax(self) -> None:
        self.files[
            self.chance.choice([name for name in self.files if re.fullmatch(r"[^.].*\.py", name)])
        ] += "("

    def environment(self) -> dict[str, str]:
        kept = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("TESTRUNNER_", "PYTEST_"))
        }
        kept.pop("PYTHONDONTWRITEBYTECODE", None)
        home = self.root.parent
        fixed = {
            "PYTHONPATH": f"{home}/site-packages",
            "TMPDIR": f"{home}/tmp",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        }
        return kept | fixed | self.variables

    def cold_failures(self) -> set[str]:
        """What plain pytest finds in a copy that has no bytecode. "." means that it cannot start."""
        with tempfile.TemporaryDirectory(dir=self.root.parent.parent) as home:
            for name in ("project", "site-packages"):
                ignored = shutil.ignore_patterns("__pycache__", ".testrunner")
                shutil.copytree(self.root.parent / name, Path(home, name), ignore=ignored)
            command = [sys.executable, "-m", "pytest", "-q", "--tb=no", "--continue-on-collection-errors"]
            env = self.environment() | {"PYTHONPATH": f"{home}/site-packages"}
            done = subprocess.run(command, cwd=Path(home, "project"), env=env, capture_output=True, text=True)
        return set(re.findall(r"(?m)^(?:FAILED|ERROR) ([\w/.]+)", done.stdout)) or (
            {"."} if done.returncode else set()
        )

    def start(self, *flags: str) -> subprocess.Popen:
        shutil.rmtree(self.root / ".testrunner/reports", ignore_errors=True)
        command = [sys.executable, suites.REPOSITORY / "run_tests.py", "--keep-going", "-j", "2", *flags]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=self.root, env=self.environment(), **output)

    def results(self) -> list[dict]:
        records = self.root.glob(".testrunner/reports/*/run.json")
        return [result for path in records for result in json.loads(path.read_text())["results"]]

    def servers(self) -> list[psutil.Process]:
        """Those that our commands have left: the daemon, and each kept server with its keeper."""
        home, found = f"{self.root.parent}/tmp/testrunner-", []
        for process in psutil.process_iter(["cmdline"]):
            found += [process] * any(word.startswith(home) for word in process.info["cmdline"] or ())
        return found

    def kill_a_server(self) -> None:
        for process in self.chance.sample(servers := self.servers(), min(1, len(servers))):
            with suppress(psutil.Error):
                process.kill()

    def edit_during_a_run(self) -> None:
        """The test has read its number by then. Half of the edits are undone before the run ends."""
        gate, reached = self.root.parent / "gate-test_net", self.root.parent / "reached"
        self.edit("prices")
        self.write()
        gate.touch()
        run = self.start("--changed", "--run-all")
        while run.poll() is None and not reached.exists():
            time.sleep(0.005)
        before = dict(self.files)
        self.edit("prices|stock|data")
        self.write()
        if self.chance.random() < 0.5:
            time.sleep(0.1)
            self.files = before
            self.write()
        for path in (gate, reached):
            path.unlink(missing_ok=True)
        run.communicate()

    def step(self, is_red: bool) -> str:
        new_test = MODULE.format(arguments="", number=f"<{self.digit()}>")
        steps = {
            "source": lambda: self.edit("shop/"),
            "test": lambda: self.edit("test_"),
            "data": lambda: self.edit(r"\.txt"),
            "conftest": lambda: self.edit("conftest"),
            "configuration": lambda: self.edit("pyproject"),
            "variable": lambda: self.variables.update({self.chance.choice(VARIABLES): self.digit()}),
            "install": self.install,
            "edit of a library": lambda: self.edit("site-packages"),
            "new or deleted test": lambda: self.toggle("tests/test_new.py", new_test),
            "new or deleted data": lambda: self.toggle("data/rows/more.txt", f"<{self.digit()}>"),
            "module that hides a library": lambda: self.toggle("scales.py", "unit, AT_IMPORT = int, <3>"),
            "rename": self.rename,
            "syntax error": self.break_syntax,
            "undo": self.go_back,
            "edit during a run": self.edit_during_a_run,
            "killed server": self.kill_a_server,
            "nothing": lambda: None,
        }
        name = (
            "undo" if is_red and self.chance.random() < 0.7 else self.chance.choice([*steps, *["source"] * 4])
        )
        steps[name]()
        self.write()
        return name


def footprint(checkout: Checkout) -> tuple[int, int] | None:
    """The daemon's memory in MB, and its open files."""
    with suppress(psutil.Error, ValueError):
        daemons = (each for each in checkout.servers() if "cli.daemon" in " ".join(each.cmdline()))
        daemon = min(daemons, key=psutil.Process.create_time)
        return daemon.memory_info().rss // 2**20, daemon.num_fds()
    return None


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks random_edits", description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--no-kills", action="store_true", help="keep one daemon, to see whether it grows")
    options = parser.parse_args(argv)
    counts, footprints, wrong, is_red = Counter(), [], 0, False
    with tempfile.TemporaryDirectory() as folder:
        (home := Path(folder).resolve() / "home").mkdir()
        checkout = Checkout(home, random.Random(options.seed))
        if options.no_kills:
            checkout.kill_a_server = lambda: None
        checkout.write()
        try:
            for number in range(options.steps):
                name = checkout.step(is_red)
                flags = ["--changed"] * (checkout.chance.random() < 0.8)
                run = checkout.start("--keep-warm", "1m", *flags)
                expected, output, results = checkout.cold_failures(), run.communicate()[0], checkout.results()
                failed = {r["job"]["module"] for r in results if any(c["outcome"] in RED for c in r["cases"])}
                is_red = bool(expected)
                # Where a file no longer imports, --changed may show only one of the jobs that load it.
                is_same = failed == expected or "." in expected or "ERROR" in output
                if not is_same or bool(run.returncode) != is_red or run.returncode > 2:
                    wrong += 1
                    print(
                        f"step {number} ({name} {flags}): pytest fails {sorted(expected)}, but we say\n{output}"
                    )
                checkout.green += [(dict(checkout.files), dict(checkout.variables))] * (not is_red)
                counts.update({"red": is_red, "jobs run": len(results), "with nothing to run": not results})
                footprints += filter(None, [footprint(checkout)])
        finally:
            checkout.start("--keep-warm", "0", "--dry-run").communicate()
            for process in psutil.wait_procs(checkout.servers(), timeout=10)[1]:
                wrong += 1
                print(f"left running: {process.cmdline()}")
                process.kill()
    print(f"{options.steps} steps, {wrong} wrong: " + ", ".join(f"{n} {what}" for what, n in counts.items()))
    for label, part in (
        ("first", footprints[: len(footprints) // 5]),
        ("last", footprints[-len(footprints) // 5 :]),
    ):
        if part:
            print(
                f"the daemon, {label} fifth: {max(p[0] for p in part)} MB, {max(p[1] for p in part)} open files"
            )
    sys.exit(wrong > 0)
