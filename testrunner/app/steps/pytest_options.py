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
from testrunner.execution import questions
from testrunner.execution.host import Host
from testrunner.execution.recipes import Invocation
from testrunner.files import read_cache, write_cache
from testrunner.model import Settings
from testrunner.protocol.case_ids import module_of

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
    "--lfnf": 1,
}

# These options of pytest's mean the same in every folder.
_TAKE_NO_PATH = (
    *("-p", "-r", "-W", "--tb", "--color", "--capture", "--deselect", "--durations", "--durations-min"),
    *("--maxfail", "--lfnf", "--last-failed-no-failures", "--log-level", "--log-cli-level"),
)


def resolve(workspace: Workspace, options: Options) -> None:
    """Move `options.pytest_options` into its `passthrough` and its `selectors`."""
    groups, path = options.pytest_options, workspace.state / "cache" / _CACHE
    values = (read_cache(path, dict[str, int]) or {}) | _USUAL
    if any(words and flag not in values for flag, *words in groups):
        answers = _ask(workspace, options)
        # Where a flag took all its words, it may take more another time.
        write_cache(path, values | {flag: count for flag, count in answers.items() if count <= 1})
        values |= answers
    typed, in_subfolder = [], Path.cwd() != workspace.root.resolve()
    for flag, *words in groups:
        count = values.get(flag, len(words))
        options.starts_here |= in_subfolder and _may_name_a_path(flag, words[:count])
        typed += [flag, *words[:count]]
        options.selectors = [*options.selectors, *words[count:]]
    options.passthrough, options.typed, options.pytest_options = (
        [*typed, *options.passthrough],
        len(typed),
        [],
    )


def _may_name_a_path(flag: str, values: list[str]) -> bool:
    name = flag.partition("=")[0] if flag.startswith("--") else flag[:2]
    has_value = values or flag != name
    return bool(has_value) and name not in _TAKE_NO_PATH


def _ask(workspace: Workspace, options: Options) -> dict[str, int]:
    """How many values each flag took. Nothing if pytest refuses them, which the survey then reports."""
    groups = options.pytest_options
    paths = [path for path in (*options.selectors, *options.include) if os.path.exists(module_of(path))]
    here = os.path.relpath(Path.cwd(), workspace.root)  # paths lead pytest to the conftests that add options
    invocation = Invocation(
        Settings(cwd=here, isolation="spawn"),
        passthrough=(*paths, *chain(*groups)),
        is_whole_project=here != "." and not paths,
    )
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
