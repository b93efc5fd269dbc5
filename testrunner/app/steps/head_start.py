"""Guessing a few of the run's modules, so that a server can import their libraries while pytest lists the rest."""

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from testrunner.app.workspace import Workspace
from testrunner.cli.options import Options

_SAMPLE = 6
_MOST_FOLDERS = 100
_USUAL_NAME = re.compile(r"test_\w*\.py|\w*_test\.py")


def likely_modules(workspace: Workspace, options: Options, targets: tuple[str, ...]) -> list[str]:
    """None where anything but paths may narrow the run: a wrong guess keeps the server busy for a second."""
    by_name = (options.selectors or options.include) and not targets
    by_change = options.determine_from or options.changed_since or options.last_failed
    by_rule = workspace.config.rule or options.first or options.last or options.plan
    if by_name or by_change or by_rule or options.dry_run or options.cluster is not None:
        return []
    root = workspace.root
    starts = targets or [name for name in ("tests", "test") if (root / name).is_dir()] or ["."]
    found = (path for start in starts for path in _test_files(root / start))
    return [Path(os.path.relpath(path, root)).as_posix() for path in islice(found, _SAMPLE)]


def _test_files(start: Path) -> Iterator[Path]:
    if start.is_file():
        yield start
    for folder, folders, files in islice(os.walk(start), _MOST_FOLDERS):
        folders[:] = [] if "pyvenv.cfg" in files else sorted(name for name in folders if name[0] not in "._")
        yield from (Path(folder, name) for name in sorted(filter(_USUAL_NAME.fullmatch, files)))
