"""Working out the shell command that runs a failed case again, all but the case's own name."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from testrunner.app.options import Options
from testrunner.masking import Masker
from testrunner.protocol.journal import Survey
from testrunner.protocol.secret_values import PLACEHOLDER
from testrunner.record import RerunCommand
from testrunner.reporting import rerun_commands


def rerun_command(root: Path, options: Options, survey: Survey, masker: Masker) -> RerunCommand:
    root = root.resolve()
    here = Path.cwd() if Path.cwd().is_relative_to(root) else root
    variables = {name: value for name in ["PYTEST_ADDOPTS"] if (value := os.environ.get(name))}
    program = _program(root, here)
    # The paths given to `pytest --testrunner` may start at a subfolder, and the case's name replaces them.
    given = [arg for arg in options.passthrough if not (options.controller and arg in survey.positionals)]
    passthrough = [*given, *(arg for arg in survey.repeat_args if arg not in given)]
    typed = options.typed if options.starts_here else 0  # after `--`, their paths would start at the root
    if passthrough[typed:]:
        passthrough.insert(typed, "--")
    assignments = [f"{name}={_quoted(value, masker)}" for name, value in variables.items()]
    return RerunCommand(
        program=" ".join([*assignments, *(_quoted(word, masker) for word in program)]),
        arguments=" ".join(_quoted(word, masker) for word in [*_flags(options), *passthrough]),
        taken_flags=tuple(flag for flag in rerun_commands.CASE_FLAGS if flag in options.project_options),
        folder=here.relative_to(root).as_posix(),
    )


def python_here(root: Path) -> str:
    """This interpreter, as a shell in the current folder would have it."""
    return shlex.quote(_executable(sys.executable, root.resolve(), Path.cwd()))


def _flags(options: Options) -> list[str]:
    """Our own flags that decide whether and how a case runs. -k and -m override those in `addopts`."""
    switches = {"-pt": options.pytest, "--ignore-win-blocklist": options.ignore_win_blocklist}
    values = {
        "--isolation": options.isolation,
        "--timeout": options.timeout and f"{options.timeout:g}",
        "-k": options.keyword,
        "-m": options.marker,
    }
    words = [options.spelled(flag) for flag, is_set in switches.items() if is_set]
    for flag, value in values.items():
        words += [] if value is None else [options.spelled(flag), str(value)]
    return words


def _program(root: Path, here: Path) -> list[str]:
    script = Path(sys.argv[0])
    if script.stem == "testrunner" and script.suffix != ".py":
        return [_executable(sys.argv[0], root, here)]
    python = _executable(sys.executable, root, here)
    is_script = script.suffix == ".py" and script.name != "__main__.py"
    return [python, _path(sys.argv[0], root, here)] if is_script else [python, "-m", "testrunner"]


def _executable(path: str, root: Path, here: Path) -> str:
    """The bare name will do only outside a virtual or conda environment, which a shell may not have activated."""
    is_environment = sys.prefix != sys.base_prefix or Path(sys.prefix, "conda-meta").is_dir()
    name = os.path.basename(path)
    return name if not is_environment and shutil.which(name) == path else _path(path, root, here)


def _path(path: str, root: Path, here: Path) -> str:
    """A path within the project is relative, so that it holds in another checkout too."""
    whole = Path(os.path.abspath(path))
    if not whole.is_relative_to(root):
        return whole.as_posix()
    relative = Path(os.path.relpath(whole, here)).as_posix()
    return relative if "/" in relative else f"./{relative}"


def _quoted(argument: str, masker: Masker) -> str:
    """Quote an argument for the shell, with a secret written as `"$NAME"` so that the command still works."""
    hidden = masker.with_placeholders(argument)
    if hidden == argument or PLACEHOLDER.sub(lambda match: os.environ.get(match[1], ""), hidden) != argument:
        return shlex.quote(masker.value(argument))
    parts = enumerate(PLACEHOLDER.split(hidden))  # every second one is the name of a variable
    return "".join(
        f'"${part}"' if place % 2 else shlex.quote(masker.value(part)) for place, part in parts if part
    )
