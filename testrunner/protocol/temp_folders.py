"""The folders for `tmp_path`: one for each process, inside one for the run that is kept as pytest would.

The run's folder is `pytest-of-USER/pytest-N` with its `.lock`, as in pytest, so that each tool counts and spares the
other's. The first job that needs it makes it, and leaves a note for the other jobs and for the runner.
"""

import json
import os
import re
import shutil
import stat
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from testrunner import system

NOTE = "kept-temp.json"  # in the run's scratch folder
UNKEPT = "tmp"  # also there: it stands in for the run's folder if pytest is set to keep none
_LOCK = ".lock"
_LOCK_SECONDS = 3 * 86400  # pytest treats an older lock as left by a killed session


def run_folder(note: str, keep: int, basetemp: str = "") -> Path:
    """`basetemp` is pytest's option of that name, and takes the place of `pytest-of-USER`."""
    root = Path(basetemp).resolve() if basetemp else _users_folder()
    root.mkdir(parents=True, exist_ok=True)
    with open(note, "a+", encoding="utf-8") as stream:
        if system.POSIX:
            os.lockf(stream.fileno(), os.F_LOCK, 0)
        stream.seek(0)
        for line in stream.readlines():
            if (folder := Path(json.loads(line)[0])).parent == root:
                return folder
        folder = _make_numbered(root)
        stream.write(json.dumps([str(folder), keep]) + "\n")
        return folder


def _users_folder() -> Path:
    user = "unknown"
    with suppress(ImportError, OSError, KeyError):
        import getpass

        user = getpass.getuser()
    root = (
        Path(os.environ.get("PYTEST_DEBUG_TEMPROOT") or tempfile.gettempdir()).resolve() / f"pytest-of-{user}"
    )
    root.mkdir(mode=0o700, exist_ok=True)
    status = root.lstat()
    if system.POSIX and (status.st_uid != os.getuid() or not stat.S_ISDIR(status.st_mode)):
        raise PermissionError(f"{root} is not this user's own folder")
    return root


def _numbered(root: Path) -> dict[int, Path]:
    return {
        int(found[1]): path for path in root.iterdir() if (found := re.fullmatch(r"pytest-(\d+)", path.name))
    }


def _make_numbered(root: Path) -> Path:
    while True:
        folder = root / f"pytest-{max(_numbered(root), default=-1) + 1}"
        with suppress(FileExistsError):  # another session took the number
            folder.mkdir(mode=0o700)
            break
    (folder / _LOCK).touch()
    with suppress(OSError):
        (root / "pytest-current").unlink(missing_ok=True)
        (root / "pytest-current").symlink_to(folder)
    return folder


def release(scratch: Path) -> None:
    """For the runner, once its jobs have ended: unlock the run's folder, and remove those that are now too old."""
    with suppress(OSError, ValueError):  # without a note, no job asked for a folder
        for line in (scratch / NOTE).read_text("utf-8").splitlines():
            name, keep = json.loads(line)
            folder = Path(name)
            (folder / _LOCK).unlink()
            with suppress(OSError):
                folder.rmdir()  # the policy "failed" leaves it empty after a green run
            folders = _numbered(folder.parent)
            last_to_go = max(folders, default=0) - keep
            for number, old in folders.items():
                if number <= last_to_go and not _is_locked(old):
                    remove(old)


def _is_locked(folder: Path) -> bool:
    try:
        return time.time() - (folder / _LOCK).stat().st_mtime < _LOCK_SECONDS
    except FileNotFoundError:
        return False


def remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if folder.exists() and not folder.is_symlink():  # a test left a folder without write permission
        for parent, names, _ in os.walk(folder):
            for path in (Path(parent, name) for name in names):
                if not path.is_symlink():
                    path.chmod(0o700)
        shutil.rmtree(folder, ignore_errors=True)
