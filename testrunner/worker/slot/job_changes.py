"""Passing to a slot's teardown what its jobs have added to the objects that the teardown uses.

A fixture may gather what cases create, to delete or to check it at the end. Each job has only its own copy of that
list, so it leaves its additions in a file of the slot's, which no other job reads.
"""

import io
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from testrunner.protocol.journal import Journal
from testrunner.worker.server.module_snapshots import ABSENT
from testrunner.worker.slot.watched_objects import Edit, WatchedObjects


class JobChanges:
    def __init__(self, path: str) -> None:
        self._path = path
        self._objects = WatchedObjects()
        self._edits: list[Edit] = []

    @contextmanager
    def aside(self, roots: Iterable[object]) -> Iterator[None]:
        """What changes in the block is not the job's doing. Afterwards, what `roots` can reach is watched too."""
        self._edits += self._objects.take()
        yield
        self._objects.take()
        self._objects.add(roots)

    def save(self) -> bool:
        """Returns False if the job has added something to a list or set that cannot be passed on."""
        self._objects.flush_files()
        entries = []
        for edit in [*self._edits, *self._objects.take()]:
            is_entry = isinstance(edit.holder, dict | type)
            if edit.new is not ABSENT:
                is_count = type(edit.new) is type(edit.old) is int
                value = edit.new - edit.old if is_count else edit.new if is_entry else edit.added
                stream = io.BytesIO()
                pickler = pickle.Pickler(stream)
                pickler.persistent_id = self._known  # type: ignore[method-assign]
                try:
                    pickler.dump((id(edit.holder), edit.key, is_count, value))
                    entries.append(pickle.dumps(stream.getvalue()))
                except Exception:  # pickling may raise anything
                    if not is_entry:
                        return False
        if entries:
            Journal.append(self._path, b"".join(entries))
        return True

    def _known(self, value: object) -> int | None:
        return id(value) if id(value) in self._objects.holders else None


def merge(path: str, roots: Iterable[object], done: set[int]) -> None:
    """In the slot: make the jobs' changes to what `roots` can reach. `done` has the places of those already made."""
    holders = WatchedObjects(roots).holders
    with suppress(FileNotFoundError, EOFError), open(path, "rb") as stream:
        while True:
            place, unpickler = stream.tell(), pickle.Unpickler(io.BytesIO(pickle.load(stream)))
            unpickler.persistent_load = holders.get  # type: ignore[method-assign]
            identity, *change = unpickler.load()
            if identity in holders and place not in done:
                done.add(place)
                _edit(holders[identity], *change).apply()


def _edit(holder: Any, key: Any, is_count: bool, value: Any) -> Edit:
    if not isinstance(holder, dict | type):
        return Edit(holder, key, [], value)
    present = (vars(holder) if isinstance(holder, type) else holder).get(key)
    return Edit(holder, key, present, present + value if is_count and type(present) is int else value)
