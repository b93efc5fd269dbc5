"""Gathering the project's word on splitting: from flags, pytest's options, timing files and ordering marks."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from testrunner.app.workspace import Workspace
from testrunner.cli.options import Options
from testrunner.model import Job, Survey
from testrunner.planning.splitting import Permission
from testrunner.project import git
from testrunner.protocol.case_ids import ORDERING_MARKS

PYTEST_SPLIT_FILE = ".test_durations"
# pytest-split's file starts with a node id: as the key of an object, or in a pair in its older list.
_PYTEST_SPLIT_START = re.compile(rb'(?:\xef\xbb\xbf)?\s*(?:\{|\[\s*\[)\s*"[^"]*::')
_ORDERING_MARK = re.compile(rb"\bmark\.(?:%s)\b" % "|".join(ORDERING_MARKS).encode())


def permission(workspace: Workspace, options: Options, survey: Survey) -> Permission:
    """Our own -n and --dist outrank those among pytest's options, as typed ones do in pytest."""
    return Permission(
        workers=survey.xdist_workers if options.numprocesses is None else options.numprocesses != 0,
        dist=options.dist or survey.xdist_dist,
        durations=_has_durations(workspace, options),
    )


def _has_durations(workspace: Workspace, options: Options) -> bool:
    """A file that no flag names counts only if it is committed, since only then do all shards have it."""
    if options.times and _is_from_pytest_split(options.times):
        return True
    root = workspace.root
    return any(
        _is_from_pytest_split(root / name)
        and (not workspace.checkout.commit or git.ask(root, "ls-tree", "HEAD", "--", name))
        for name in (PYTEST_SPLIT_FILE, workspace.config.times_file)
    )


def _is_from_pytest_split(path: Path) -> bool:
    with suppress(OSError):  # whoever reads the timings reports it
        if path.is_file():  # a look into a pipe would use up its start
            with path.open("rb") as stream:
                return bool(_PYTEST_SPLIT_START.match(stream.read(4096)))
    return False


def module_text(root: Path, module: str) -> bytes:
    try:
        return (root / module).read_bytes() if module.endswith(".py") else b""
    except OSError:  # its job will report that
        return b""


def without_ordered(root: Path, jobs: Sequence[Job], least: float) -> tuple[Job, ...]:
    """Plan no pieces for a module of at least `least` seconds whose text shows an ordering mark.

    This only keeps the shards balanced. A job that collects such a mark stays whole whatever was planned.
    """
    return tuple(
        replace(job, splittable=False)
        if job.splittable and job.estimate >= least and _ORDERING_MARK.search(module_text(root, job.module))
        else job
        for job in jobs
    )
