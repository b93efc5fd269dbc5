"""The stored form of traces, and how those of several runs are joined.

A set of jobs is a bit mask over `Recording.traces`, written in hex where it is stored.
"""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from testrunner.model import Value

VERSION = 2  # version 2 only adds fields to version 1
MAX_RECORDINGS = 200  # the jobs of older ones lose their traces, and so run and get new ones

Mask = Annotated[str, Meta(pattern="^[0-9a-f]+$")]


class Role(IntEnum):
    BODY = 0  # of a function or method, with all that is nested in it: it acts only when it is called
    DEFINITION = 1  # the rest of a `def`: decorators, signature and defaults
    CLASS = 2  # the head of a class
    IMPORT = 3  # of one name
    EXPORT = 4  # one name in `__all__`
    STATEMENT = 5  # any other that runs on import
    DOCSTRING = 6


class Part(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A unit of a Python file, such as a function body. `outlines/used_names.py` explains `uses`."""

    role: Role
    name: str  # what it binds, as `f` or `Class.method`; several are joined by spaces
    digest: int  # ignores comments and formatting
    line: int
    uses: str = ""
    end: int = 0  # the last line of a body
    only_binds: bool = True  # apart from `calls`, running it only binds its names and cannot fail
    calls: str = ""  # decorators that may do more than wrap; bases; an import's origin; `f` in `x = f()`
    given: str = ""  # the other names in those calls: `app` and `TABLE` in `@app.route(TABLE)`
    needs: str = ""  # the words in its annotations, which matter only in that they must exist
    conditional: bool = False  # it stands in an `if`, a `try` or the like
    # For a body with nested functions: (first line, digest) of the body and of each, without inner bodies.
    layers: tuple[tuple[int, int], ...] = ()


Outline = tuple[Part, ...]


class Trace(Value, frozen=True):
    """One job's entry in a recording."""

    id: str  # the job's key and a digest of how it was run; empty once a newer trace replaces it
    flaw: str = ""  # why the job cannot be skipped on this trace
    seconds: float = 0.0
    piece: tuple[str, int, int] = ("", 1, 1)  # the plan that split the module, which piece, and of how many


class Recording(Value, frozen=True):
    """What the jobs of one run touched, and the state of the checkout then."""

    id: str
    time: float
    commit: str
    packages: str  # digest of the interpreter's version and the installed packages
    files: dict[str, str]  # path -> fingerprint; stored as the difference from the recording before it
    traces: tuple[Trace, ...]
    loaded: dict[str, Mask] = {}  # Python file -> jobs
    assumed: dict[str, Mask] = {}  # Python file -> jobs counted in `loaded` only by the import graph
    exposed: dict[str, Mask] = {}  # Python file -> jobs in which a library imported it
    ran: dict[str, dict[int, Mask]] = {}  # Python file -> index of a body in its outline -> jobs
    names: dict[str, Mask] = {}  # name -> jobs that used it in a doctest, `exec` or `python -c`
    missing: dict[str, Mask] = {}  # module name -> jobs in which importing it failed
    touched: dict[str, tuple[str, Mask]] = {}  # `how:path` -> its fingerprint, jobs
    switches: dict[str, bool] = {}  # each set environment variable that the code names -> whether it is on
    nested: dict[str, dict[int, Mask]] = {}  # Python file -> first line of one of its `layers` -> jobs
    plain: dict[str, tuple[str, ...]] = {}  # Python file -> its classes that no base class or hook tracks
    borrowed: dict[str, Mask] = {}  # module name -> jobs that use it, while only other tests import it
    essences: dict[str, str] = {}  # path of a pyproject.toml -> its digest without the linter tables
    version: int = 1  # of the outlines that its indexes and lines refer to

    def outline_key(self, path: str) -> str:
        return outline_key(self.files.get(path, ""), self.version)


class Traces(Value, frozen=True):
    version: int = VERSION
    recordings: tuple[Recording, ...] = ()  # newest first
    outlines: dict[str, Outline] = {}  # by `outline_key`


class Knowledge(Value, frozen=True):
    """All that selection reads beyond the checkout's own files, and that could differ between shards."""

    traces: Traces = Traces()
    packages: str = ""
    states: dict[str, str] = {}  # `how:path` -> fingerprint, for the untracked paths in the traces
    switches: dict[str, bool] = {}  # the current values of `Recording.switches`
    notes: tuple[str, ...] = ()


def outline_key(fingerprint: str, version: int = VERSION) -> str:
    return fingerprint if version == 1 else f"{fingerprint}/{version}"


def members(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


def join(sets: Iterable[Traces]) -> Traces:
    """Merge sets of traces, keeping each job's newest trace, or all the pieces of its newest split."""
    outlines: dict[str, Outline] = {}
    recordings: dict[str, Recording] = {}
    for traces in sets:
        outlines.update(traces.outlines)
        recordings.update({recording.id: recording for recording in traces.recordings})
    newest: dict[str, str] = {}  # trace id -> the plan of its newest pieces
    seen: set[tuple[str, int]] = set()
    kept = []
    for recording in sorted(recordings.values(), key=lambda each: (each.time, each.id), reverse=True):
        live = []
        for trace in recording.traces:
            plan, index, _ = trace.piece
            current = trace.id and newest.setdefault(trace.id, plan) == plan and (trace.id, index) not in seen
            live.append(trace if current else Trace(""))
            seen.update([(trace.id, index)] if current else [])
        if any(trace.id for trace in live):
            kept.append(replace(recording, traces=tuple(live)))
    del kept[MAX_RECORDINGS:]
    needed = {recording.outline_key(path) for recording in kept for path in recording.loaded}
    return Traces(
        VERSION, tuple(kept), {value: parts for value, parts in outlines.items() if value in needed}
    )


def compact(traces: Traces) -> Traces:
    """Reduce each recording's `files` to its difference from the one before. `expand` undoes this."""
    recordings = []
    before: dict[str, str] = {}
    for recording in traces.recordings:
        difference = dict.fromkeys(before.keys() - recording.files.keys(), "") | dict(
            recording.files.items() - before.items()
        )
        recordings.append(replace(recording, files=dict(sorted(difference.items()))))
        before = recording.files
    return replace(traces, recordings=tuple(recordings))


def expand(traces: Traces) -> Traces:
    recordings = []
    files: dict[str, str] = {}
    for recording in traces.recordings:
        files = {path: value for path, value in (files | recording.files).items() if value}
        recordings.append(replace(recording, files=files))
    return replace(traces, recordings=tuple(recordings))
