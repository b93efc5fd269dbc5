"""Passing to a slot's teardown what its jobs have added to the objects that the teardown uses.

A fixture may gather what cases create, to delete or to check it at the end. Each job has only its own copy of that
list, so it leaves its additions in a file of the slot's, which later jobs do not see.
"""

import os
import pickle
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import CellType
from typing import Any, NamedTuple

from testrunner.protocol.journal import Journal
from testrunner.protocol.unmocked import real
from testrunner.worker.server.module_snapshots import ABSENT
from testrunner.worker.slot.watched_objects import ChangedEntry, WatchedObjects

_SUFFIX = ".changes"
_RESTING = 10  # times as long as saving took, so that a huge list costs its job a tenth at most


class JobChanges:
    """A pytest plugin for a job."""

    def __init__(self, folder: str) -> None:
        """`folder` is the slot's."""
        self.path = os.path.join(folder, f"{real.clock():020.6f}{_SUFFIX}")
        self._saved = pickle.dumps([])
        self._next_save = 0.0
        self._objects = WatchedObjects()
        self._edits: list[ChangedEntry] = []
        self._has_hidden_changes = False

    @contextmanager
    def aside(self, roots: Iterable[object]) -> Iterator[None]:
        """What changes in the block is not the job's doing. Afterwards, what `roots` can reach is watched too."""
        self._has_hidden_changes |= self._objects.has_hidden_changes()
        self._edits += self._objects.take()
        yield
        self._objects.take()
        self._objects.add(roots)

    def save(self) -> bool:
        """Returns False if the job has made a change that cannot be added to those of other jobs. That is left out."""
        start, additions = real.clock(), []
        edits = (*self._edits, *self._objects.edits())
        for edit in edits:
            with suppress(Exception):  # pickling may raise anything
                additions.append(pickle.dumps(_addition(edit, id(edit.holder) in self._objects.attributes)))
        self._next_save = real.clock() + _RESTING * (real.clock() - start)
        if (data := pickle.dumps(additions)) != self._saved:
            self._saved = data
            Journal.append(draft := f"{self.path}.draft", data)
            real.replace(draft, self.path)
        return len(additions) == len(edits) and not self._has_hidden_changes

    def pytest_runtest_logfinish(self) -> None:
        """A later case may crash."""
        if self._objects.holders and real.clock() >= self._next_save:
            self.save()


def _addition(edit: ChangedEntry, is_attribute: bool) -> tuple[int, object, object]:
    """The identity of what has changed, the key, and what to add there."""
    is_cell = type(edit.holder) is CellType
    if not (is_cell or isinstance(edit.holder, dict | type)):
        if edit.reversed().added:
            raise ValueError("the next job would find the removed item again")
        return id(edit.holder), None, edit.added
    old, new = (*edit.old, *edit.new) if is_cell else (edit.old, edit.new)
    if type(old) in (int, float) and type(new) in (int, float):
        return id(edit.holder), edit.key, _Increase(new - old)
    if new is ABSENT or not ((old is ABSENT and not is_attribute) or type(new) is bool):
        raise ValueError("the next job would replace the same value")
    return id(edit.holder), edit.key, new


class _Increase(NamedTuple):
    amount: float


def merge(folder: str, roots: Iterable[object], done: set[tuple[str, int]], own_file: str = "") -> None:
    """Make the jobs' changes to what `roots` can reach. `done` has those already made, as has `own_file`."""
    holders = WatchedObjects(roots).holders
    for path in sorted(set(Path(folder).glob(f"*{_SUFFIX}")) - {Path(own_file)}):
        for place, addition in enumerate(pickle.loads(path.read_bytes())):
            identity, key, value = pickle.loads(addition)
            if identity in holders and (path.name, place) not in done:
                done.add((path.name, place))
                _add(holders[identity], key, value)


def _add(holder: Any, key: Any, value: Any) -> None:
    if type(holder) is CellType:
        holder.cell_contents = _sum(holder.cell_contents, value)
    elif isinstance(holder, dict | type):
        present = (vars(holder) if isinstance(holder, type) else holder).get(key)
        ChangedEntry(holder, key, present, _sum(present, value)).apply()
    else:
        ChangedEntry(holder, key, [], value).apply()


def _sum(present: Any, value: Any) -> Any:
    """Two jobs may each have begun the same entry, as in a `defaultdict(list)` or a `Counter`."""
    if isinstance(value, _Increase):
        return present + value.amount
    if type(present) is not type(value):
        return value
    if isinstance(value, dict):
        return present | {key: _sum(present.get(key), each) for key, each in value.items()}
    if type(value) is set:
        return present | value
    return present + value if type(value) in (list, int, float) else value
