"""The files of the checkout as they are now, each with a fingerprint of its content.

Here and in `impact/`, a path is POSIX and starts at the repository's top, which may lie above the project.
"""

import hashlib
import os
import stat
import tempfile
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from testrunner.project import git

ABSENT, FOLDER, PRESENT = "", "folder", "present"
_LENGTH = 16  # of a fingerprint, in hex digits
_LINK_MODE, _PROGRAM_MODE, _SUBMODULE_MODE = "120000", "100755", "160000"
_UNTRACKED = ("ls-files", "--others", "--exclude-standard")
PROGRAM = "x"  # ends the fingerprint of an executable file
_CLUTTER = {"__pycache__", ".git", ".testrunner", ".pytest_cache", ".hypothesis", ".DS_Store"}


def digest(data: bytes) -> str:
    """Return the start of git's blob id for this content. For most files git's index already has it."""
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data), usedforsecurity=False).hexdigest()[:_LENGTH]


def is_clutter(path: str) -> bool:
    """Whether running tests or tools leaves such a file behind."""
    steps = path.split("/")
    return not _CLUTTER.isdisjoint(steps) or steps[-1].startswith(".coverage.") or steps[-1] == ".coverage"


def is_within(path: str, places: Collection[str]) -> bool:
    return any(path == place or path.startswith(f"{place}/") for place in places)


class Tree:
    def __init__(self, root: Path, *, in_git: bool = True, top: str = "") -> None:
        """With `in_git=False`, the folder is treated as if it were in no repository. Paths then start at `top`."""
        found = git.ask(root, "rev-parse", "--show-toplevel") if in_git else ""
        self.in_git = bool(found)
        self.top = Path(found or top or root).resolve()
        self.prefix = "".join(f"{step}/" for step in root.resolve().relative_to(self.top).parts)
        self._submodules: list[str] = []
        self._links: list[str] = []
        self._overlooked: dict[str, str] = {}  # the files that git assumes unchanged, with its fingerprints
        self._digests: dict[str, str] = {}

    def path_of(self, module: str) -> str:
        return os.path.normpath(self.prefix + module).replace(os.sep, "/")

    @cached_property
    def tracked(self) -> dict[str, str]:
        """Fingerprints of the files that git tracks; of all files, where there is no repository."""
        if not self.in_git:
            return {path: self.content(path) for path in self._walk()}
        files = {}
        for entry in git.paths(self.top, "ls-files", "--stage", "-v"):
            header, _, path = entry.partition("\t")
            tag, mode, blob, _ = header.split()
            # Other tags than H stand for files that git does not look at, such as those assumed unchanged.
            is_vouched = tag == "H" and not (mode == _LINK_MODE and (self.top / path).is_file())
            indexed = blob[:_LENGTH] + PROGRAM * (mode == _PROGRAM_MODE)
            files[path] = indexed if is_vouched else self.content(path)
            if tag != "H" and mode != _LINK_MODE:
                self._overlooked[path] = indexed
            self._links += [path] * (mode == _LINK_MODE)
            self._submodules += [path] * (mode == _SUBMODULE_MODE)
        for path in git.paths(self.top, "ls-files", "--modified"):
            files[path] = self.content(path)
        return {path: value for path, value in files.items() if value != ABSENT}

    def overlooked(self) -> list[str]:
        """The files that differ from git's index, although they are marked `assume-unchanged` or the like."""
        files = self.tracked
        return [path for path, value in self._overlooked.items() if files.get(path, value) != value]

    def through_links(self, paths: Collection[str]) -> list[str]:
        """The other names that these files have by way of symbolic links."""
        names = []
        for link in self._links if self.tracked else ():
            target = Path(os.path.relpath(os.path.realpath(self.top / link), self.top)).as_posix()
            names += [link + path.removeprefix(target) for path in paths if is_within(path, [target])]
        return names

    def unignored(self) -> dict[str, str]:
        """Return fingerprints of the files that git does not ignore, in submodules too, without modes."""
        if self.in_git:
            files, others = dict(self.tracked), git.paths(self.top, *_UNTRACKED)
        else:  # as in a container image. An empty repository lets git apply the ignore files
            with tempfile.TemporaryDirectory() as empty:
                git.run(Path(empty), "init", "--bare", "--template=")
                listing = git.run(self.top, f"--git-dir={empty}", "--work-tree=.", *_UNTRACKED, "-z")
            files, others = {}, [os.fsdecode(name) for name in listing.split(b"\0") if name]
        files |= {path.rstrip("/"): self.content(path) for path in others if not is_clutter(path)}
        nested = [path[:-1] for path in others if path.endswith("/")]  # repositories that are no submodules
        for folder in files.keys() & {*self._submodules, *nested}:
            del files[folder]
            if (self.top / folder / ".git").exists():
                files |= {
                    f"{folder}/{path}": value for path, value in Tree(self.top / folder).unignored().items()
                }
        links = (path for path in files if os.path.islink(self.top / path))  # their targets may be ignored
        files |= {path: digest(os.fsencode(os.readlink(self.top / path))) for path in links}
        return {path: value.removesuffix(PROGRAM) for path, value in files.items()}

    @cached_property
    def untracked(self) -> list[str]:
        """The files that git would track. Installed packages are left out."""
        found = git.paths(self.top, *_UNTRACKED) if self.in_git else []
        return [path for path in found if "/site-packages/" not in path and not is_clutter(path)]

    @cached_property
    def sources(self) -> dict[str, str]:
        """Fingerprints of the Python files that git tracks or would track."""
        return {
            **{path: value for path, value in self.tracked.items() if path.endswith(".py")},
            **{path: self.content(path) for path in self.untracked if path.endswith(".py")},
        }

    def fingerprint(self, path: str) -> str:
        return self.tracked.get(path) or self.content(path)

    def content(self, path: str) -> str:
        """Return the fingerprint of the file as it is on disk, without asking git."""
        if path not in self._digests:
            self._digests[path] = self._look_at(path)
        return self._digests[path]

    def _look_at(self, path: str) -> str:
        return self._hash(self.top / path)

    def presence(self, path: str) -> str:
        return PRESENT if os.path.exists(self.top / path) else ABSENT

    def names_in(self, path: str) -> list[str] | None:
        try:
            return os.listdir(self.top / path)
        except (OSError, ValueError):
            return None

    def listing(self, path: str, ignoring: Collection[str] = ()) -> str:
        if (names := self.names_in(path)) is None:
            return ABSENT
        folder = "" if path == "." else f"{path}/"
        kept = sorted(name for name in names if not is_clutter(name) and folder + name not in ignoring)
        return digest(os.fsencode("/".join(kept)))

    def read(self, path: str) -> bytes:
        try:
            return (self.top / path).read_bytes()
        except OSError:
            return b""

    @staticmethod
    def _hash(path: Path) -> str:
        try:
            if not path.is_file():
                return FOLDER if path.is_dir() else ABSENT
            with path.open("rb") as stream:
                status = path.stat()
                start = hashlib.sha1(b"blob %d\0" % status.st_size, usedforsecurity=False)
                value = hashlib.file_digest(stream, lambda: start).hexdigest()[:_LENGTH]
                return value + PROGRAM * bool(status.st_mode & stat.S_IXUSR)
        except (OSError, ValueError):
            return ABSENT

    def _walk(self) -> list[str]:
        found = []
        for folder, subfolders, names in os.walk(self.top):
            if "pyvenv.cfg" in names and folder != str(self.top):
                subfolders.clear()
                continue
            subfolders[:] = [name for name in subfolders if name not in _CLUTTER]
            start = Path(folder).relative_to(self.top)
            found += [(start / name).as_posix() for name in names]
        return [path for path in found if not is_clutter(path)]
