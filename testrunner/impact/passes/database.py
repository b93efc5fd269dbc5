"""The database of passes. It is a cache: if it is lost or damaged, the jobs run again."""

import sqlite3
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TypeVar

from msgspec import DecodeError, Raw, json, msgpack
from msgspec.structs import replace

from testrunner.impact.traces.stored_form import VERSION, Recording, Traces, difference, patched
from testrunner.model import Value

T = TypeVar("T")
_NAME = f"passes-1-traces-{VERSION}.sqlite"
_KEPT = 200  # recordings, apart from those that have the newest pass of some job
_TABLES = """
    PRAGMA synchronous = OFF;
    CREATE TABLE IF NOT EXISTS recordings (number INTEGER PRIMARY KEY AUTOINCREMENT, head BLOB, body BLOB);
    CREATE TABLE IF NOT EXISTS outlines (fingerprint TEXT PRIMARY KEY, body BLOB);
    CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, body BLOB);
"""
_BASE = "base"  # the fact that holds the files of the first recording


class Head(Value, frozen=True):
    """As much of a recording as it takes to choose among them."""

    packages: str
    passes: frozenset[str]  # the ids of its traces that still count
    files: dict[str, str]  # where they differ from the base. An empty fingerprint means that the file is gone


class Database:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._sql = connection.execute

    def fact(self, name: str, kind: type[T]) -> T | None:
        row = self._sql("SELECT body FROM facts WHERE name = ?", [name]).fetchone()
        return msgpack.decode(row[0], type=kind) if row else None

    def set_fact(self, name: str, value: object) -> None:
        self._sql("REPLACE INTO facts VALUES (?, ?)", [name, msgpack.encode(value)])

    def clear(self) -> None:
        for table in ("recordings", "outlines", "facts"):
            self._sql(f"DELETE FROM {table}")

    def heads(self) -> dict[int, Head]:
        """By the recordings' numbers, the newest first."""
        rows = self._sql("SELECT number, head FROM recordings ORDER BY number DESC")
        return {number: msgpack.decode(head, type=Head) for number, head in rows}

    def difference(self, files: Mapping[str, str]) -> dict[str, str]:
        """These files in the form of `Head.files`."""
        return difference(self.fact(_BASE, dict[str, str]) or {}, files)

    def recording(self, number: int, head: Head) -> Recording:
        files = patched(self.fact(_BASE, dict[str, str]) or {}, head.files)
        (body,) = self._sql("SELECT body FROM recordings WHERE number = ?", [number]).fetchone()
        return replace(msgpack.decode(body, type=Recording), files=files)

    def outlines(self, fingerprints: Iterable[str]) -> dict[str, Raw]:
        query = "SELECT * FROM outlines WHERE fingerprint IN (SELECT value FROM json_each(?))"
        return {value: Raw(body) for value, body in self._sql(query, [_as_json(fingerprints)])}

    def add(self, traces: Traces, known_outlines: Collection[str]) -> None:
        (recording,) = traces.recordings
        if self.fact(_BASE, dict[str, str]) is None:
            self.set_fact(_BASE, recording.files)
        passes = frozenset(trace.id for trace in recording.traces if not trace.flaw)
        head = Head(recording.packages, passes, self.difference(recording.files))
        encoded = [msgpack.encode(head), msgpack.encode(replace(recording, files={}))]
        number = self._sql("INSERT INTO recordings (head, body) VALUES (?, ?)", encoded).lastrowid or 0
        for value in traces.outlines.keys() - known_outlines:
            self._sql("REPLACE INTO outlines VALUES (?, ?)", [value, bytes(traces.outlines[value])])
        if number % (_KEPT // 4) == 0:
            self._prune()

    def _prune(self) -> None:
        seen, needed = set[str](), set[str]()
        for age, (number, head) in enumerate(self.heads().items()):
            if age < _KEPT or (age < 5 * _KEPT and not head.passes <= seen):
                seen |= head.passes
                recording = self.recording(number, head)
                needed.update(recording.files.get(path, "") for path in recording.loaded)
            else:
                self._sql("DELETE FROM recordings WHERE number = ?", [number])
        query = "DELETE FROM outlines WHERE fingerprint NOT IN (SELECT value FROM json_each(?))"
        self._sql(query, [_as_json(needed)])


def _as_json(texts: Iterable[str]) -> str:
    return json.encode(list(texts)).decode()


def exists(folder: Path) -> bool:
    return (folder / _NAME).exists()


class Unusable(Exception):
    """The database could not be read or written. A damaged one has been removed."""


@contextmanager
def opened(folder: Path) -> Iterator[Database]:
    """One transaction, so that two runs at once each see all of the other's changes or none."""
    path = folder / _NAME
    try:
        folder.mkdir(exist_ok=True)
        with closing(sqlite3.connect(path, timeout=30)) as connection, connection:
            connection.executescript(f"{_TABLES} BEGIN IMMEDIATE;")
            yield Database(connection)
    except (sqlite3.OperationalError, OSError, UnicodeError) as error:
        raise Unusable(f"{path}: {error}") from error
    except (sqlite3.DatabaseError, DecodeError) as error:
        path.unlink(missing_ok=True)
        raise Unusable(f"{path} was damaged: {error}") from error
