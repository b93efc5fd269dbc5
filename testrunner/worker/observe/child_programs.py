"""What starting another program means for a trace: whether the program is traced too, and what it is given."""

import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import wraps
from io import FileIO
from os import fsdecode
from os.path import basename, dirname, join
from typing import Any

VARIABLE = "TESTRUNNER_TRACE"  # gives child processes the project's root and the job's folder
HOOK = join(dirname(__file__), "trace_hook")

_jobs: list[str] = []  # those that this process has worked for
_ASKS_VERSION = {"describe", "rev-parse", "rev-list", "show", "branch"}


def has_hook(env: Mapping[str, str]) -> bool:
    return VARIABLE in env and env.get("PYTHONPATH", "").split(os.pathsep)[0] == HOOK


def pass_the_hook_on(job: str) -> None:
    """Have each Python that this process starts traced for `job`, which is a value for `VARIABLE`."""
    _jobs.append(job)
    os.environ.update(_with_hook(os.environ, job))
    subprocess: Any = sys.modules.get("subprocess")
    if subprocess is None or hasattr(plain := subprocess.Popen.__init__, "__wrapped__"):
        return

    @wraps(plain)
    def start(popen: object, args: Any, *others: Any, **keywords: Any) -> None:
        with suppress(Exception):  # Popen will say what is wrong with its arguments
            env = os.environ if keywords.get("env") is None else keywords["env"]
            if not (others or has_hook(env)) and Child(args, env, keywords.get("cwd")).is_python():
                # The hook takes itself out again, so that the child finds the variables that it was given.
                keywords["env"] = {**env, **_with_hook(env, f"{_jobs[-1]}\nown variables")}
        plain(popen, args, *others, **keywords)

    subprocess.Popen.__init__ = start


def _with_hook(env: Mapping[str, str], job: str) -> dict[str, str]:
    folders = [folder for folder in env.get("PYTHONPATH", "").split(os.pathsep) if folder != HOOK]
    return {
        VARIABLE: job,
        "PYTHONPATH": os.pathsep.join([HOOK, *folders] if env.get("PYTHONPATH") else [HOOK]),
    }


class Child:
    def __init__(self, args: Any, env: Any, cwd: Any) -> None:
        arguments = [args] if isinstance(args, str | bytes | os.PathLike) else args
        self._env = os.environ if env is None else env
        self.cwd = fsdecode(cwd or ".")
        self.program = fsdecode(arguments[0])
        self._words = [word.strip("'\";") for each in arguments[1:] for word in fsdecode(each).split()]

    @property
    def paths(self) -> list[str]:
        """Whatever in the arguments may name a file."""
        return [join(self.cwd, name) for word in self._words if (name := word.rpartition("=")[2])]

    @property
    def only_asks_the_version(self) -> bool:
        """Whether this is a command such as `git describe`, which many packages run on import."""
        return basename(self.program) == "git" and not _ASKS_VERSION.isdisjoint(self._words[:2])

    def is_python(self) -> bool:
        """Whether it is an interpreter, or a script whose first line names one."""
        if basename(self.program).startswith("python"):
            return True
        folders = [self.cwd] if dirname(self.program) else self._env.get("PATH", os.defpath).split(os.pathsep)
        for folder in folders:
            try:
                with FileIO(join(folder, self.program)) as stream:
                    line = stream.read(256).partition(b"\n")[0]
            except OSError:
                continue
            return line.startswith(b"#!") and b"python" in line
        return False

    def may_start_python(self) -> bool:
        return any(basename(word).startswith(("python", "pytest")) for word in self._words)

    def loads_the_hook(self) -> bool:
        for word in self._words:
            if word in ("-c", "-m") or word.endswith(".py"):
                break
            if word[:1] == "-" and word[1:].isalpha() and set(word) & set("IES"):
                return False
        return has_hook(self._env)
