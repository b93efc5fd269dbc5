"""Finding out which words after pytest's options are their values, and which are selectors.

In `--runslow tests --cov src`, only pytest's parser knows. Asking takes a start of pytest, so
its answers are cached.
"""

import os
from contextlib import closing
from itertools import chain
from pathlib import Path

from testrunner.app.options import Options
from testrunner.app.workspace import Workspace
from testrunner.errors import UsageError
from testrunner.execution import questions
from testrunner.execution.host import Host
from testrunner.execution.recipes import Invocation
from testrunner.files import read_cache, write_cache
from testrunner.model import Settings

_CACHE = "pytest-options.json"
# Too common to ask about. The number is how many values each takes.
_USUAL = {
    "-q": 0,
    "-l": 0,
    "--co": 0,
    "--collect-only": 0,
    "-c": 1,
    "-p": 1,
    "-o": 1,
    "-r": 1,
    "-W": 1,
    "--tb": 1,
}

_NO_PATHS = ("--tb", "--color", "--capture", "--deselect", "--log-level", "--log-cli-level")


def resolve(workspace: Workspace, options: Options) -> None:
    """Move `options.pytest_options` into its `passthrough` and its `selectors`."""
    groups, path = options.pytest_options, workspace.state / "cache" / _CACHE
    values = (read_cache(path, dict[str, int]) or {}) | _USUAL
    if any(words and flag not in values for flag, *words in groups):
        answers = _ask(workspace, options)
        # Where a flag took all its words, it may take more another time.
        write_cache(path, values | {flag: count for flag, count in answers.items() if count <= 1})
        values |= answers
    typed = []
    for flag, *words in groups:
        count = values.get(flag, len(words))
        if Path.cwd() != workspace.root.resolve():
            _refuse_relative_paths(flag, words[:count])
        typed += [flag, *words[:count]]
        options.selectors = [*options.selectors, *words[count:]]
    options.passthrough, options.typed, options.pytest_options = (
        [*typed, *options.passthrough],
        len(typed),
        [],
    )


def _refuse_relative_paths(flag: str, values: list[str]) -> None:
    """pytest runs in the root, so a path that was typed in a subfolder would name another file."""
    name, _, attached = flag.partition("=")
    if name.startswith("--") and name not in _NO_PATHS:
        for value in filter(None, [attached, *values]):
            if not (os.path.isabs(value) or value.replace(".", "", 1).isdigit()):
                raise UsageError(
                    f"The value of {name} may be a relative path, and pytest runs in the project's root. "
                    "Run from the root, give an absolute path, or write the option after `--`."
                )


def _ask(workspace: Workspace, options: Options) -> dict[str, int]:
    """How many values each flag took. Nothing if pytest refuses them, which the survey then reports."""
    groups = options.pytest_options
    paths = [
        path for path in (*options.selectors, *options.include) if os.path.exists(path.partition("::")[0])
    ]
    here = os.path.relpath(Path.cwd(), workspace.root)  # paths lead pytest to the conftests that add options
    invocation = Invocation(Settings(cwd=here, isolation="spawn"), passthrough=(*paths, *chain(*groups)))
    with closing(Host(workspace.root, 1)) as host:
        found = questions.positionals(host, invocation)
    if found is None:
        return {}
    positionals, counts = list(found[len(paths) :]), {}
    for flag, *words in reversed(groups):
        while words and positionals and words[-1] == positionals[-1]:
            del words[-1], positionals[-1]
        counts[flag] = len(words)
    return {flag: counts[flag] for flag, *words in groups if words}
