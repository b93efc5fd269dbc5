"""The processes' logs in a report folder: removing earlier ones, and copying a shard's into a merge's."""

import re
import shutil
from pathlib import Path

from msgspec.structs import replace

from testrunner.record import Attempt, RunRecord

# The names that the dispatcher gives. Any other file in the folder may be the user's own.
_OURS = re.compile(r"logs/[\w.@-]*-[0-9a-f]{8}\.\d+(\.rank\d+)?\.log", re.ASCII)


def remove(report_dir: Path) -> None:
    for path in report_dir.glob("logs/*.log"):
        if _OURS.fullmatch(f"logs/{path.name}"):
            path.unlink(missing_ok=True)


def copy(record: RunRecord, source: Path, target: Path) -> tuple[RunRecord, list[str]]:
    """Copy a shard's logs. Returns its record without those that were not copied, and a note on them."""
    lost = 0

    def copied(attempt: Attempt) -> Attempt:
        nonlocal lost
        if all(_copy(name, source, target) for name in attempt.logs):
            return attempt
        lost += 1
        return replace(attempt, logs=())

    results = tuple(replace(each, attempts=tuple(map(copied, each.attempts))) for each in record.results)
    note = f"The logs of {lost:,} of the attempts in {source} are missing, or could not be copied."
    return replace(record, results=results), [note] * bool(lost)


def _copy(name: str, source: Path, target: Path) -> bool:
    """A shard's folder is untrusted, so neither a name nor a symbolic link may lead out of it."""
    path = source / name
    try:
        if not _OURS.fullmatch(name) or path.parent.is_symlink() or path.is_symlink() or not path.is_file():
            return False
        shutil.copyfile(path, target / name)
    except OSError:
        return False
    return True
