"""The shell command that runs one failed case again."""

import os
import shlex
import sys
from collections.abc import Callable
from pathlib import Path

from testrunner.cli.options import Options
from testrunner.model import CaseResult, Job


def rerun_command(root: Path, options: Options) -> Callable[[Job, CaseResult], str]:
    name = os.path.basename(sys.argv[0])
    program = {"__main__.py": ["python", "-m", "testrunner"], "run_tests.py": ["python", sys.argv[0]]}.get(
        name, [name]
    )
    flags = ["-pt"] * options.pytest + (["--isolation", options.isolation] if options.isolation else [])
    flags += ["--timeout", f"{options.timeout:g}"] if options.timeout else []
    passthrough = ["--", *options.passthrough] if options.passthrough else []

    def command(job: Job, case: CaseResult) -> str:
        path, separator, rest = case.id.partition("::")
        selector = Path(os.path.relpath(root / path)).as_posix() + separator + rest
        backend = ["--backend", job.settings.backend] if job.settings.backend else []
        return shlex.join([*program, selector, *backend, *flags, *passthrough])

    return command
