"""The content of a checkout as a listing that two machines can compare, whatever their paths and commits."""

import hashlib
import os
import tempfile
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from testrunner.errors import RunnerError
from testrunner.project import git

# What running tests leaves behind, in a project that has not told git to ignore it.
_LITTER = (
    *("__pycache__/", ".testrunner/", "*.egg-info/", "dask-scratch-space/"),
    *(".coverage", ".coverage.*", "coverage.xml", "slurm-*.out"),
)
_UNTRACKED = ("ls-files", "--others", "--exclude-standard", *(f"--exclude={name}" for name in _LITTER))
_SUBMODULE = "160000"


def listing(root: Path, also: Iterable[bytes] = (), outputs: Collection[bytes] = ()) -> dict[bytes, str]:
    """Each file that git does not ignore, and each of `also` that exists, with git's id for its content."""
    in_repository = git.ask(root, "rev-parse", "--git-dir") and not git.ask(root, "check-ignore", ".")
    known = _in_repository(root, ":/") if in_repository else dict.fromkeys(_in_folder(root), "")
    files = dict.fromkeys(also, "") | {os.fsencode(path): blob for path, blob in known.items()}
    left_out = tuple(output + b"/" for output in outputs)
    wanted = (path for path in files if not (path + b"/").startswith(left_out))
    return {path: blob for path in wanted if (blob := files[path] or _blob(root / os.fsdecode(path)))}


def _in_repository(folder: Path, scope: str) -> dict[str, str]:
    """The id is empty where the index does not vouch for the file."""
    files, nested = {}, []
    for line in git.paths(folder, "ls-files", "--stage", "-v", "--", scope):
        facts, _, path = line.partition("\t")
        tag, mode, blob, _ = facts.split()
        if mode == _SUBMODULE:
            nested.append(f"{path}/")
        else:
            files[path] = blob if tag == "H" else ""  # other tags: assumed unchanged, sparse or unmerged
    for path in git.paths(folder, *_UNTRACKED, "--modified", "--", scope):
        if path.endswith("/"):
            nested.append(path)
        else:
            files[path] = ""
    for path in nested:
        if (folder / path / ".git").exists():
            files |= {path + name: blob for name, blob in _in_repository(folder / path, ".").items()}
    return files


def _in_folder(root: Path) -> list[str]:
    """Outside a repository, as in a container image, an empty one lets git apply the ignore files."""
    with tempfile.TemporaryDirectory() as empty:
        git.run(Path(empty), "init", "--bare", "--template=")
        names = git.run(root, f"--git-dir={empty}", "--work-tree=.", *_UNTRACKED, "-z").split(b"\0")
    return [os.fsdecode(name) for name in names if name]


def _blob(path: Path) -> str:
    """Nothing for what is missing, or is neither a file nor a link."""
    try:
        if path.is_symlink():
            target = os.fsencode(os.readlink(path))
            return hashlib.sha1(b"blob %d\0%b" % (len(target), target)).hexdigest()
        if not path.is_file():
            return ""
        with path.open("rb") as stream:
            header = b"blob %d\0" % path.stat().st_size
            return hashlib.file_digest(stream, lambda: hashlib.sha1(header)).hexdigest()
    except OSError as error:
        raise RunnerError(f"cannot read {path}: {error.strerror}. Make it readable, or ignore it.") from error


def differences(runner: Mapping[bytes, str], worker: Mapping[bytes, str]) -> list[str]:
    def fate(path: bytes) -> str:
        return (
            "is missing" if path not in worker else "differs" if path in runner else "is only on the worker"
        )

    paths = sorted(path for path in {*runner, *worker} if runner.get(path) != worker.get(path))
    return [f"{path.decode(errors='replace')} {fate(path)}" for path in paths]
