"""A tiny project on disk, and the real command run in it."""

import os
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec
import psutil

from testrunner.record import RunRecord

REPOSITORY = Path(__file__).resolve().parents[2]
RUN_TESTS = REPOSITORY / "run_tests.py"
INHERITED = (
    "TESTRUNNER_",
    "PYTEST_",
    "GITHUB_",
    "CIRCLE_",
    "BUILDKITE",
    "CI_",
    "JENKINS_",
    "SLURM_",
    "AWS_",
    "COVERAGE_",
)


def environment(**extra):
    """The caller's environment without what CI or an outer run would leak into the project under test."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(INHERITED)
        and not name.endswith("_THREADS")
        and name not in ("PYTHONDONTWRITEBYTECODE", "CI")
    }
    fixed = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "AWS_EC2_METADATA_DISABLED": "true",
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "GIT_CONFIG_GLOBAL": os.devnull,
        **{f"GIT_{who}_NAME": "Test" for who in ("AUTHOR", "COMMITTER")},
        **{f"GIT_{who}_EMAIL": "test@example.invalid" for who in ("AUTHOR", "COMMITTER")},
    }
    return {name: value for name, value in {**kept, **fixed, **extra}.items() if value is not None}


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return value


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@dataclass
class Run:
    code: int
    stdout: str
    stderr: str
    report: Path

    @property
    def output(self):
        return self.stdout + self.stderr

    @cached_property
    def record(self):
        assert (self.report / "run.json").exists(), self.output
        return msgspec.json.decode((self.report / "run.json").read_bytes(), type=RunRecord)

    @property
    def cases(self):
        """Results by case id, followed by `@variant` where there is one. No case may appear twice."""
        named = [
            (f"{case.id}@{job.variant}" if job.variant else case.id, case)
            for job, case in self.record.cases()
        ]
        assert len(named) == len(dict(named))
        return dict(named)

    @property
    def outcomes(self):
        return {name: case.outcome.value for name, case in self.cases.items()}

    @property
    def by_name(self):
        """Outcomes by the last part of each id."""
        return {name.rpartition("::")[2]: outcome for name, outcome in self.outcomes.items()}

    def attempts_of(self, module):
        return next(result.attempts for result in self.record.results if result.job.module == module)

    @property
    def modules(self):
        return {module for result in self.record.results for module in result.job.modules}

    @property
    def attempts(self):
        return [attempt for result in self.record.results for attempt in result.attempts]


class Project:
    def __init__(self, root):
        self.root = root
        self.root.mkdir(parents=True, exist_ok=True)
        self._runs = 0

    def write(self, files):
        for name, text in files.items():
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return self

    def git(self, *args):
        done = subprocess.run(
            ["git", *args], cwd=self.root, env=environment(), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def shell(self, command, **env):
        return subprocess.run(
            command, shell=True, cwd=self.root, env=environment(**env), capture_output=True, text=True
        )

    def commit(self, message="change"):
        if not (self.root / ".git").exists():
            self.git("init", "-q", "-b", "main")
            (self.root / ".git/info").mkdir(exist_ok=True)
            (self.root / ".git/info/exclude").write_text("__pycache__/\n")
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", message)
        return self.git("rev-parse", "HEAD")

    def clone(self, root):
        self.git("clone", "-q", ".", str(root))
        return Project(root)

    def start(self, *args, env=None, cwd="", **popen):
        """Start the command without waiting. Returns the process and the report folder of a run."""
        self._runs += 1
        report = self.root.parent / f"{self.root.name}-report-{self._runs}"
        args = [str(arg) for arg in args]
        if "--report-dir" in args:
            report = self.root / cwd / args[args.index("--report-dir") + 1]
        elif not args or args[0] not in ("watch", "diagnose", "plan", "merge", "why", "stats", "completion"):
            args = ["--report-dir", str(report), *args]
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        process = subprocess.Popen(
            [sys.executable, str(RUN_TESTS), *args],
            cwd=self.root / cwd,
            env=environment(**(env or {})),
            encoding="utf-8",
            errors="replace",
            **{**streams, **popen},
        )
        return process, report

    def run(self, *args, stdin="", **settings):
        return self.finish(*self.start(*args, **settings), stdin=stdin)

    @staticmethod
    def finish(process, report, stdin=""):
        try:
            stdout, stderr = process.communicate(stdin, timeout=240)
        finally:
            process.kill()
        return Run(process.returncode, stdout, stderr, report)
