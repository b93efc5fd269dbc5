"""Whether the project allows splitting, judging by our flags, pytest's options and pytest-split's file."""

import re
from contextlib import suppress
from pathlib import Path

from testrunner.app.options import Options
from testrunner.app.workspace import Workspace
from testrunner.planning.splitting import Permission
from testrunner.project import git
from testrunner.protocol.journal import Survey

PYTEST_SPLIT_FILE = ".test_durations"
# pytest-split's file starts with a node id: as the key of an object, or in a pair in its older list.
_PYTEST_SPLIT_START = re.compile(rb'(?:\xef\xbb\xbf)?\s*(?:\{|\[\s*\[)\s*"[^"]*::')


def permission(workspace: Workspace, options: Options, survey: Survey) -> Permission:
    """The -n and --dist on our command line override those in pytest's options, such as `addopts`."""
    return Permission(
        workers=survey.xdist_workers if options.numprocesses is None else options.numprocesses != 0,
        dist=options.dist or survey.xdist_dist,
        durations=_has_durations(workspace, options),
    )


def _has_durations(workspace: Workspace, options: Options) -> bool:
    """Whether there is a pytest-split file. Without --times it must be committed, so all shards see it."""
    if options.times and _is_from_pytest_split(options.times):
        return True
    root = workspace.root
    return any(
        _is_from_pytest_split(root / name)
        and (not workspace.checkout.commit or git.ask(root, "ls-tree", "HEAD", "--", name))
        for name in (PYTEST_SPLIT_FILE, workspace.config.times_file)
    )


def _is_from_pytest_split(path: Path) -> bool:
    with suppress(OSError):  # the code that reads the timings reports the error
        if path.is_file():  # reading from a pipe would consume its first bytes
            with path.open("rb") as stream:
                return bool(_PYTEST_SPLIT_START.match(stream.read(4096)))
    return False
