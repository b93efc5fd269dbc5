"""The temporary folder in which this machine's processes write their results, and noticing that it is full."""

import errno
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from testrunner.errors import RunnerError
from testrunner.files import slug
from testrunner.janitor import Janitor
from testrunner.model import Job
from testrunner.protocol import temp_folders
from testrunner.protocol.journal import Outcome
from testrunner.record import CaseResult

_ENOUGH = 2**16  # bytes; a process that found no room may have freed a little as it ended


class Scratch:
    """A private temporary folder. Call `remove` when done; a janitor does that if the runner is killed."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="testrunner-")).resolve()
        self._janitor = Janitor(self.path)
        self.artifacts = self.path / "artifacts"  # coverage data and traces, in a folder for each job
        self.artifacts.mkdir()
        (self.path / temp_folders.UNKEPT).mkdir()
        self._numbers = itertools.count()

    def new_path(self, suffix: str = "") -> Path:
        return self.path / f"{next(self._numbers)}{suffix}"

    def artifacts_of(self, job: Job) -> Path:
        return self.artifacts / slug(job.id)

    def claim_of(self, job: Job, attempt: int) -> str:
        return str(self.path / f"{slug(job.id)}.claim{attempt}")

    @contextmanager
    def folder(self) -> Iterator[str]:
        """Create a folder for the files of one attempt, and remove it afterwards."""
        folder = self.new_path()
        try:
            folder.mkdir()
            yield str(folder)
        except OSError as error:
            raise RunnerError(
                f"cannot run a job: {error}. Check the free space in {self.path.parent}."
            ) from error
        finally:
            temp_folders.remove(folder)

    def remove_tmp_paths(self, name: str) -> None:
        for folder in (self.path / temp_folders.UNKEPT).glob(f"{name}*"):
            temp_folders.remove(folder)

    def remove(self) -> None:
        temp_folders.release(self.path)
        temp_folders.remove(self.path)
        self._janitor.dismiss()


def cause_of(results: Sequence[CaseResult], scratch: Path) -> RunnerError | None:
    """Return a "folder is full" error if a case crashed or errored and the scratch folder has no room.

    The runner has to check, because a process that cannot write its journal cannot report that.
    """
    broke_down = any(result.outcome in (Outcome.CRASHED, Outcome.ERRORED) for result in results)
    return lack_of_room(scratch) if broke_down else None


def lack_of_room(scratch: Path) -> RunnerError | None:
    """Return an error if the folder is full. It tries a write, as free space ignores quotas and inodes."""
    try:
        with tempfile.TemporaryFile(dir=scratch) as probe:
            probe.write(bytes(_ENOUGH))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return RunnerError(
                f"the temporary folder {scratch.parent} is full: {error.strerror}. "
                "Free some space, or point TMPDIR elsewhere."
            )
    return None
