"""A snapshot of the project's files that needs no git, and that can tell later what has been touched since."""

import os
import stat
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from enum import IntEnum
from glob import escape, glob
from importlib.util import cache_from_source
from pathlib import Path
from posixpath import basename, dirname, join, normpath
from typing import Any

import msgspec
from typing_extensions import override

from testrunner.errors import UsageError
from testrunner.files import read_cache, write_cache
from testrunner.model import Value
from testrunner.project.file_tree import ABSENT, FOLDER, Tree, digest, is_clutter
from testrunner.project.stamps import CLOCK_SLACK, GONE, stamp, stamp_of
from testrunner.protocol.origins import repository_top

MOST_FILES = 200_000
_LARGEST_HASHED = 8 * 2**20  # the fingerprint of a larger file is its stamp
_YOUNG = 2.0  # seconds in which a further write may keep the stamp, on a file system with coarse times
_CACHE = f"files-1-py{sys.version_info.minor}.msgpack"
_ALWAYS_IGNORED = (
    *(
        "node_modules/",
        ".tox/",
        ".nox/",
        ".hg/",
        ".svn/",
        ".jj/",
        ".idea/",
        ".*_cache/",
        ".ipynb_checkpoints/",
    ),
    *("*~", ".*.sw[a-p]", ".#*", "4913", "*___jb_???___"),  # what editors keep beside a file
)


class _Entry(IntEnum):
    IGNORED = 0
    FILE = 1
    FOLDER = 2


class _Folder(Value, frozen=True, array_like=True):
    stamp: int  # GONE while it is too young to vouch for the entries
    rules: int  # a hash of the stamps of the .gitignore files in and above it
    entries: dict[str, _Entry]


class _Stored(Value, frozen=True):
    folders: dict[str, _Folder] = {}
    files: dict[str, tuple[int, str, bool]] = {}  # each one's stamp and fingerprint, and whether it was young


class LocalTree(Tree):
    """Its tracked files are those in the project's folder that no .gitignore excludes."""

    def __init__(self, root: Path, cache: Path) -> None:
        super().__init__(root, in_git=False, top=repository_top(str(root)))
        self.taken = time.time()
        self._cache = cache / _CACHE
        self._earlier = read_cache(self._cache, _Stored, msgspec.msgpack.decode) or _Stored()
        self._now = _Stored()
        self._stamps: dict[str, int] = {}  # of each file, when it was first looked at
        self._listings: dict[str, list[str] | None] = {}
        self._ignore_files: dict[str, Any] = {}
        self._base = os.path.join(self.top, "")
        self._seen_in_time: set[str] = set()
        self._is_saved = True
        self.tracked = {path: value for path in self._walk() if (value := self.content(path))}
        for path in self._earlier.files:  # the others that tests have used
            self.content(path)
        self.finish_looking()

    def finish_looking(self) -> None:
        """Call this before any test starts. What is first looked at later may have been touched by then."""
        self._seen_in_time = {*self._stamps, *self._listings}
        self.save()

    def save(self) -> None:
        if not self._is_saved:
            write_cache(self._cache, self._now, msgspec.msgpack.encode)
            self._is_saved = True

    @property
    def folders(self) -> list[str]:
        return list(self._now.folders)

    @override
    def _look_at(self, path: str) -> str:
        try:
            status = os.stat(self._base + path)
        except (OSError, ValueError):
            self._stamps[path] = GONE
            return ABSENT
        if stat.S_ISDIR(status.st_mode):  # traces have the paths that a link leads to, so it must stay
            is_link = os.path.islink(self._base + path)
            return digest(os.fsencode(os.readlink(self._base + path))) if is_link else FOLDER
        self._stamps[path] = now = stamp_of(status)
        then, value, was_young = self._earlier.files.get(path, (GONE, "", False))
        if now != then or was_young:
            earlier, self._is_saved = value, False
            value = self._hash(self.top / path) if status.st_size <= _LARGEST_HASHED else f"stamp {now:x}"
            if path.endswith(".py") and (now, value) != (then, earlier):
                _remove_bytecode(self._base + path, older_than=float("inf") if earlier else status.st_ctime)
        self._now.files[path] = (now, value, self._is_young(status))
        return value

    def _is_young(self, status: os.stat_result) -> bool:
        """Whether a further write could leave the stamp as it is."""
        is_coarse = status.st_ctime_ns % 10**7 == 0
        return status.st_ctime > self.taken - (_YOUNG if is_coarse else CLOCK_SLACK)

    @override
    def _walk(self) -> list[str]:
        above = [self.prefix[:end] for end, letter in enumerate(self.prefix) if letter == "/"]
        *outer, start = ["", *above]
        files: list[str] = []
        pending = [(start, hash(tuple(stamp(join(self._base, f, ".gitignore")) for f in outer)))]
        while pending:
            folder, rules = pending.pop()
            with suppress(OSError):
                listed = self._now.folders[folder] = self._list(folder, rules, is_root=folder == start)
                for name, entry in listed.entries.items():
                    if entry is _Entry.FILE:
                        files.append(f"{folder}/{name}" if folder else name)
                    elif entry is _Entry.FOLDER:
                        pending.append((join(folder, name), listed.rules))
            if len(files) > MOST_FILES:
                raise UsageError(
                    f"the project has over {MOST_FILES:,} files, some in {folder or '.'}. "
                    "Name the folders that hold data sets or results in .gitignore."
                )
        return files

    def _list(self, folder: str, outer_rules: int, *, is_root: bool) -> _Folder:
        status = os.stat(place := self._base + folder)
        rules = hash((outer_rules, stamp(join(place, ".gitignore"))))
        earlier = self._earlier.folders.get(folder)
        known = earlier.entries if earlier and earlier.rules == rules else {}
        if earlier and (earlier.stamp, earlier.rules) == (stamp_of(status), rules):
            return earlier
        with os.scandir(place) as listing:
            found = {each.name: each.is_dir(follow_symlinks=False) for each in listing}
        is_environment = not is_root and ("pyvenv.cfg" in found or "conda-meta" in found)
        entries = {}
        for name, is_folder in sorted(found.items()):
            is_ignored = is_environment or (
                known[name] is _Entry.IGNORED
                if name in known
                else self._ignores(join(folder, name), is_folder)
            )
            entries[name] = _Entry.IGNORED if is_ignored else _Entry.FOLDER if is_folder else _Entry.FILE
        self._is_saved = False
        return _Folder(GONE if self._is_young(status) else stamp_of(status), rules, entries)

    def _ignores(self, path: str, is_folder: bool) -> bool:
        """The nearest .gitignore that has a pattern for the path decides, as in git."""
        from pathspec import GitIgnoreSpec

        if is_clutter(path):
            return True
        folder = path
        while folder:
            if (folder := dirname(folder)) not in self._ignore_files:
                text = self.read(join(folder, ".gitignore")).decode("utf-8-sig", "replace")
                lines = [*(() if folder else _ALWAYS_IGNORED), *filter(_is_pattern, text.splitlines())]
                self._ignore_files[folder] = GitIgnoreSpec.from_lines(lines)
            relative = path.removeprefix(folder).lstrip("/") + "/" * is_folder
            if (verdict := self._ignore_files[folder].check_file(relative).include) is not None:
                return bool(verdict)
        return False

    @override
    def names_in(self, path: str) -> list[str] | None:
        if path not in self._listings:
            walked = self._now.folders.get("" if path == "." else path)
            self._listings[path] = list(walked.entries) if walked else super().names_in(path)
        return self._listings[path]

    def was_touched(self, path: str) -> bool:
        """Whether the file may not have been the same from the snapshot until now."""
        if path in self._seen_in_time and path in self._stamps:
            is_young = path in self._now.files and self._now.files[path][2]
            return stamp(self._base + path) != self._stamps[path] or (is_young and self.differs_now(path))
        walked = self._now.folders.get(dirname(path))
        try:
            status = os.stat(self._base + path)
        except (OSError, ValueError):
            return basename(path) in walked.entries if walked else self.listing_was_touched(dirname(path))
        if stat.S_ISDIR(status.st_mode):
            return bool(walked and basename(path) not in walked.entries and path != ".")
        return status.st_ctime >= self.taken - CLOCK_SLACK

    def differs_now(self, path: str) -> bool:
        return path not in self._seen_in_time or self._hash(self.top / path) != self.content(path)

    def listing_was_touched(self, path: str, ignoring: Collection[str] = ()) -> bool:
        path = path or "."
        if path in self._seen_in_time or ("" if path == "." else path) in self._now.folders:
            then, now = self.names_in(path) or (), Tree.names_in(self, path) or ()
            others = (normpath(join(path, name)) for name in set(then).symmetric_difference(now))
            return not all(is_clutter(each) or each in ignoring for each in others)
        try:
            return os.stat(self._base + path).st_ctime >= self.taken - CLOCK_SLACK
        except (OSError, ValueError):
            return self.was_touched(path)


def remove_stale_bytecode(root: Path, cache: Path) -> None:
    """Taking a snapshot does that. Warm runs follow each other within a second, so they all need it."""
    with suppress(UsageError):
        LocalTree(root, cache)


def _is_pattern(line: str) -> bool:
    """git skips a line that is no valid pattern, where pathspec would refuse the whole file."""
    from pathspec import GitIgnoreSpec

    try:
        return not line.endswith(("\\", "!")) or bool(GitIgnoreSpec.from_lines([line]))
    except ValueError:
        return False


def _remove_bytecode(source: str, *, older_than: float) -> None:
    """Python and pytest check bytecode by the source's size and whole seconds, which a quick edit may keep."""
    folder, name = os.path.split(cache_from_source(source))
    for path in glob(os.path.join(escape(folder), f"{escape(name.partition('.')[0])}.*.pyc")):
        with suppress(OSError):
            if os.stat(path).st_mtime <= older_than:
                os.unlink(path)
