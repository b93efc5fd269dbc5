"""Choosing and clearing the folder for a run's reports."""

import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from testrunner.errors import UsageError
from testrunner.files import remove_output
from testrunner.reporting import logs

_KEPT = 10
_IN_USE_SECONDS = 24 * 3600
_OURS = ("run.json", "junit.xml", "report.html")


def prepare(state: Path, run_id: str, given: Path | None, junit_files: Sequence[Path | None]) -> Path:
    """Create the folder and delete earlier reports, which could be mistaken for those of a command that wrote none."""
    folder = given or state / "reports" / run_id
    try:
        (folder / "logs").mkdir(parents=True, exist_ok=True)
        for name in _OURS:
            remove_output(folder / name)
        logs.remove(folder)
        for path in folder.glob("coverage/testrunner.*"):
            path.unlink()
        shutil.rmtree(folder / "coverage" / "reports", ignore_errors=True)
    except OSError as error:
        raise UsageError(
            f"cannot use {folder} for reports: {error.strerror}. Give another --report-dir."
        ) from error
    for junit_xml in filter(None, junit_files):
        with suppress(OSError):  # writing it will fail too, with the reason
            remove_output(junit_xml)
    if given is None:
        for old in sorted(folder.parent.iterdir())[:-_KEPT]:
            if _finished(old):
                shutil.rmtree(old, ignore_errors=True)
    return folder


def _finished(folder: Path) -> bool:
    try:
        return (folder / "run.json").exists() or time.time() - folder.stat().st_mtime > _IN_USE_SECONDS
    except OSError:  # another run has just removed it
        return False
