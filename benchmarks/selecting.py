"""What the selection benchmarks share: a git copy of a suite, the runner's commands in it, and saved steps."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from benchmarks import suites
from testrunner.app.steps import stored_traces
from testrunner.app.workspace import Workspace
from testrunner.impact.traces import stored_form
from testrunner.impact.traces.combining import fuse
from testrunner.project.config import Config

WORK = suites.WORK / "selection"
# Put before every command, as in STEP_PREFIX="nice -n 19", on a machine that is shared.
PREFIX = shlex.split(os.environ.get("STEP_PREFIX", ""))
_CANNOT_START = "pytest cannot start here"  # the change broke the root conftest, so the whole run is red
# A job's weight is its processor time, which other work on the machine does not stretch.
_STOPWATCH = """
import os, time

def pytest_sessionfinish(session):
    with open(os.path.join(os.path.dirname(__file__), "seconds"), "a") as log:
        for item in getattr(session, "items", [])[:1]:
            print(os.path.relpath(item.path, session.config.invocation_params.dir), time.process_time(), file=log)
"""


@dataclass(frozen=True)
class Copy:
    """A checkout that a benchmark may change. `paths` are the tests to run; none means all."""

    root: Path
    paths: tuple[str, ...] = ()
    python: Path | None = None  # the default is that of `suites`
    addopts: str = "-p no:django"  # no plugin is loaded by itself

    def git(self, *args: str) -> str:
        identity = ["-c", "user.name=Benchmark", "-c", "user.email=benchmark@example.invalid"]
        done = subprocess.run(["git", *identity, *args], cwd=self.root, check=True, capture_output=True)
        return done.stdout.decode(errors="replace").strip()

    def execute(self, command: list, **env: str) -> subprocess.CompletedProcess:
        # The copy's own code must win over any installed one.
        path = os.pathsep.join(
            filter(None, [str(self.root / "src"), str(self.root), env.pop("PYTHONPATH", "")])
        )
        environment = suites.environment(
            PYTEST_DISABLE_PLUGIN_AUTOLOAD="1", PYTHONPATH=path, PYTEST_ADDOPTS=self.addopts, **env
        )
        command = [*PREFIX, *suites.offline(command)]
        return subprocess.run(command, cwd=self.root, env=environment, capture_output=True, text=True)

    def runner(self, *args: object, **env: str) -> subprocess.CompletedProcess:
        command = [self.python or suites.python(), suites.REPOSITORY / "run_tests.py", *args]
        done = self.execute(command, **env)
        if done.returncode not in (0, 1, 5) and _CANNOT_START not in done.stderr:
            sys.exit(
                f"testrunner {' '.join(map(str, args))} failed in {self.root}:\n{done.stdout}{done.stderr}"
            )
        return done

    def run(self, *args: object) -> dict[str, tuple[bool, float]]:
        """For each module that ran: whether it failed, and its processor seconds."""
        report, watch = (self.root.with_name(f"{self.root.name}-{use}") for use in ("report", "watch"))
        watch.mkdir(exist_ok=True)
        (watch / "stopwatch.py").write_text(_STOPWATCH)
        (watch / "seconds").write_text("")
        done = self.runner(*args, "--report-dir", report, PYTHONPATH=str(watch), PYTEST_PLUGINS="stopwatch")
        if _CANNOT_START in done.stderr:
            return {}
        seconds = dict(line.rsplit(" ", 1) for line in (watch / "seconds").read_text().splitlines())
        failures = {"failed", "errored", "crashed", "timed out"}
        return {
            result["job"]["module"]: (
                any(case["outcome"] in failures for case in result["cases"]),
                float(seconds.get(result["job"]["module"], 0)),
            )
            for result in json.loads((report / "run.json").read_text())["results"]
            if result.get("attempts")
        }

    def select(self, base: str, *args: str) -> dict[str, str]:
        """The modules that the changes since `base` select, each with its reason, in starting order."""
        done = self.runner(*self.paths, *args, "--changed-since", base, "--dry-run", "--json")
        if done.returncode:
            return {".": _CANNOT_START}
        return {job["module"]: job["reason"] for job in json.loads(done.stdout)["jobs"]}


def copy_of(name: str, purpose: str) -> Copy:
    """A suite as a git repository with one commit, made on first use and otherwise restored."""
    copy = Copy(WORK / f"{purpose}-{name}", tuple(suites.SUITES[name].paths.split()))
    if not (copy.root / ".git").exists():
        clutter = shutil.ignore_patterns("__pycache__", ".testrunner", ".git", ".*_cache", ".coverage*")
        shutil.copytree(suites.checkout(name), copy.root, ignore=clutter, dirs_exist_ok=True)
        copy.git("init", "-q", "-b", "main")
        (copy.root / ".git/info/exclude").write_text("__pycache__/\n.*_cache/\n.testmondata*\n")
        copy.git("add", "-A")
        copy.git("commit", "-q", "-m", "Import the suite")
    copy.git("checkout", "-q", "--", ".")
    return copy


def traces_in(copy: Copy, history_key: str | None = None) -> stored_form.Traces:
    """Valid for any environment."""
    workspace = Workspace(copy.root, Config(history_key=history_key))
    traces = stored_form.join(stored_traces.StoredTraces(workspace.local_store, workspace, print).sets)
    recordings = fuse(replace(each, packages="") for each in traces.recordings)
    return replace(traces, recordings=tuple(recordings))


def cpu_seconds() -> float:
    """Of all the commands that have ended so far."""
    return os.times().children_user + os.times().children_system


class Steps:
    """Results that are saved one by one, so that a long benchmark resumes where it stopped."""

    def __init__(self, name: str) -> None:
        self._path = WORK / f"{name}.json"
        self.done: dict = json.loads(self._path.read_text()) if self._path.exists() else {}

    def get(self, key: str, compute):
        if key not in self.done:
            self.done[key] = compute()
            self._path.with_suffix(".tmp").write_text(json.dumps(self.done))
            self._path.with_suffix(".tmp").replace(self._path)
        return self.done[key]
