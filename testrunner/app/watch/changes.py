"""What has changed in the project, and whether that calls for a run. The file watcher only says when to look."""

import os
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from posixpath import dirname

import watchfiles

from testrunner.app.watch.outcome import RunOutcome
from testrunner.impact.file_kinds import Kind, kind_of
from testrunner.project import packages, stamps
from testrunner.project.file_tree import is_within
from testrunner.project.local_tree import LocalTree
from testrunner.protocol.observations import LISTED, READ, VARIABLE

PACKAGES = "the installed packages"  # in place of a path
_QUIET_MS = 5  # a save is over when nothing has happened for this long
_INSTALL_PAUSE = 0.5
_MOST_ACCESSES = 100_000  # of earlier runs that are still watched


class Changes:
    def __init__(
        self,
        root: Path,
        cache: Path,
        outputs: Callable[[LocalTree], Collection[str]],
        wake: Callable[[], None],
    ) -> None:
        """`wake` is called from another thread when something may have changed. Call `close` when done."""
        self._root, self._cache, self._wake = root, cache, wake
        self._tree = LocalTree(root, cache)
        self._outputs = outputs(self._tree)
        self._accesses: frozenset[str] = frozenset()
        self._written: set[str] = set()
        self._was_for_data = False  # the last run was due to data that had changed during the one before
        self._watched: set[str] = set()
        self._stop = threading.Event()
        self._threads: list[threading.Thread] = []
        self._files = self._look()

    def _look(self) -> dict[str, str]:
        tree = self._tree = LocalTree(self._root, self._cache)
        used = {each.partition(":")[2] for each in self._accesses if not each.startswith((VARIABLE, LISTED))}
        files = {path: tree.fingerprint(path) for path in used} | tree.tracked
        listed = {each.partition(":")[2] for each in self._accesses if each.startswith(LISTED)}
        listed -= {".", *tree.folders}
        files |= {f"{folder}/": tree.listing(folder, self._written) for folder in listed}
        folders = {*tree.folders, *listed, *map(dirname, used)}
        self._watch({os.path.join(tree.top, folder) for folder in folders}.union(packages.install_folders()))
        kept = {path: value for path, value in files.items() if not is_within(path, self._outputs)}
        return kept | {PACKAGES: _installed()}

    def take(self) -> list[str]:
        """What has changed since the last call. This waits for an install to end."""
        earlier, self._files = self._files, self._look()
        installed = earlier[PACKAGES]
        while installed != (installed := self._files[PACKAGES]):
            time.sleep(_INSTALL_PAUSE)
            self._files = self._look()
        return _differing(earlier, self._files)

    def outdate_the_run(self) -> bool:
        """Whether someone has saved code since `take`. A new file may be a test's, so it waits for the run's end."""
        paths = _differing(self._files, self._look())
        return any(path in self._files and self._is_code(path) for path in paths)

    def after_run(self, outcome: RunOutcome) -> list[str]:
        """As `take`, without what the tests have written."""
        self._written |= outcome.written
        earlier, paths, known = self._files, self.take(), self._accesses
        self._accesses = outcome.accesses | (known if len(known) < _MOST_ACCESSES else frozenset())
        if self._accesses != known:
            self._files = self._look() | self._files
        # No trace shows what native code writes, so such a file may start one further run, but never two.
        edited = (path for path in paths if self._is_edited_data(path, is_new=not earlier.get(path)))
        data = [] if self._was_for_data else list(edited)
        code = list(filter(self._is_code, paths))
        self._was_for_data = bool(data) and not code
        return sorted({*code, *data})

    def _is_code(self, path: str) -> bool:
        kind = kind_of(path, self._tree.prefix, True)
        return path == PACKAGES or (kind in (Kind.PYTHON, Kind.CONFIGURATION) and path not in self._written)

    def _is_edited_data(self, path: str, *, is_new: bool) -> bool:
        """A new file that the run has opened too is taken for its own."""
        was_read, was_listed = (
            each in self._accesses for each in (f"{READ}:{path}", f"{LISTED}:{dirname(path) or '.'}")
        )
        return path not in self._written and (
            was_listed and not was_read if is_new else was_read or was_listed
        )

    def _watch(self, folders: set[str]) -> None:
        """Each folder is watched by itself, which leaves out environments and what git ignores."""
        folders = set(filter(os.path.isdir, folders))
        if folders != self._watched:
            self._stop.set()
            self._watched, self._stop = folders, threading.Event()
            thread = threading.Thread(target=self._listen, args=(folders, self._stop))
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
            thread.start()

    def _listen(self, folders: set[str], stop: threading.Event) -> None:
        for must_poll in (None, True):  # the system has a limit on watches
            with suppress(OSError, RuntimeError):
                batches = watchfiles.watch(
                    *folders,
                    recursive=False,
                    watch_filter=None,
                    step=_QUIET_MS,
                    stop_event=stop,
                    rust_timeout=100,
                    yield_on_timeout=True,
                    force_polling=must_poll,
                    ignore_permission_denied=True,
                )
                for number, batch in enumerate(batches):
                    if batch or not number:  # the first look covers what happened before the watch began
                        self._wake()
                return
        self._watched = set()  # one of the folders is gone
        self._wake()

    def close(self) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()


def _differing(then: dict[str, str], now: dict[str, str]) -> list[str]:
    return sorted({path for path, _ in then.items() ^ now.items() if then.get(path, "") != now.get(path, "")})


def _installed() -> str:
    entries = (entry for folder in packages.install_folders() for entry in os.scandir(folder))
    return str(sum(stamps.stamp(entry.path) for entry in entries if entry.name.endswith("-info")))
