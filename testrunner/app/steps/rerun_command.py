"""The shell command that runs one failed case again."""

import os
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from testrunner.app.options import Options
from testrunner.masking import Masker
from testrunner.model import CaseResult, Job
from testrunner.protocol.secret_values import PLACEHOLDER


def rerun_command(
    root: Path, options: Options, repeat_args: Sequence[str], masker: Masker
) -> Callable[[Job, CaseResult], str]:
    name = os.path.basename(sys.argv[0])
    program = {"__main__.py": ["python", "-m", "testrunner"], "run_tests.py": ["python", sys.argv[0]]}.get(
        name, [name]
    )
    flags = ["-pt"] * options.pytest + (
        [options.spelled("--isolation"), options.isolation] if options.isolation else []
    )
    flags += [options.spelled("--timeout"), f"{options.timeout:g}"] if options.timeout else []
    passthrough = [*options.passthrough, *(arg for arg in repeat_args if arg not in options.passthrough)]
    typed = options.typed if options.starts_here else 0  # after `--`, their paths would start at the root
    if passthrough[typed:]:
        passthrough.insert(typed, "--")

    def command(job: Job, case: CaseResult) -> str:
        path, separator, rest = case.id.partition("::")
        selector = Path(os.path.relpath(root / path)).as_posix() + separator + rest
        backend = [options.spelled("--backend"), job.settings.backend] if job.settings.backend else []
        own = shlex.join([*program, selector, *backend, *flags])
        return " ".join([own, *(_quoted(argument, masker) for argument in passthrough)])

    return command


def _quoted(argument: str, masker: Masker) -> str:
    """Quote an argument for the shell, with a secret written as `"$NAME"` so that the command still works."""
    hidden = masker.with_placeholders(argument)
    if hidden == argument or PLACEHOLDER.sub(lambda match: os.environ.get(match[1], ""), hidden) != argument:
        return shlex.quote(masker.value(argument))
    parts = enumerate(PLACEHOLDER.split(hidden))  # every second one is the name of a variable
    return "".join(
        f'"${part}"' if place % 2 else shlex.quote(masker.value(part)) for place, part in parts if part
    )
