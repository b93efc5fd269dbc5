"""The stored form of traces, and how those of several runs are joined.

A set of jobs is a bit mask over `Recording.traces`, written in hex where it is stored.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, TypeVar

from msgspec import Meta, Raw, json
from msgspec.structs import replace

from testrunner.model import Value

VERSION = 3
MAX_RECORDINGS = 200  # the jobs of older ones lose their traces, and so run and get new ones

OUTDATED = "an earlier release recorded it"

Mask = Annotated[str, Meta(pattern="^[0-9a-f]+$")]
Key = TypeVar("Key", str, int)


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
    fetched: dict[str, Mask] = {}  # Python file -> jobs whose own code got it from `import_module`
    ran: dict[str, dict[int, Mask]] = {}  # Python file -> a function's first line -> jobs
    inspected: dict[str, dict[int, Mask]] = {}  # the same for the jobs that read its signature
    names: dict[str, Mask] = {}  # name -> jobs that used it in a doctest, `exec` or `python -c`
    documented: dict[str, Mask] = {}  # name -> jobs that asked `inspect` for such an object's docstring
    missing: dict[str, Mask] = {}  # module name -> jobs in which importing it failed
    borrowed: dict[str, Mask] = {}  # module name -> jobs that use it, while only other tests import it
    touched: dict[str, tuple[str, Mask]] = {}  # `how:path` -> its fingerprint, jobs
    saw_all_opens: bool = False  # `touched` has what native code and other programs opened, too
    plain: dict[str, tuple[str, ...]] = {}  # Python file -> its classes that no base class or hook tracks
    inherited: tuple[str, ...] = ()  # the members that those classes have from torch's
    foreign: tuple[str, ...] = ()  # the top-level names of the installed modules that the jobs loaded
    libraries: tuple[str, ...] = ()  # keys of `Traces.looked_for`
    essences: dict[str, str] = {}  # path of a pyproject.toml -> its digest without the linter tables


# The fields of `Recording` that map a file or a name to jobs.
MASK_FIELDS = ("loaded", "assumed", "exposed", "fetched", "names", "documented", "missing", "borrowed")


class Traces(Value, frozen=True):
    version: int = VERSION
    recordings: tuple[Recording, ...] = ()  # newest first
    outlines: dict[str, Raw] = {}  # the JSON of each `Outline`, by its file's fingerprint
    # A digest of the libraries that a run loaded -> the attributes that they look for, joined by spaces.
    looked_for: dict[str, str] = {}


class Outside(Value, frozen=True):
    """What a job without a trace may depend on, although no change to the checkout shows it."""

    variables: tuple[str, ...] = ()  # digests of the names and prefixes of those that are set
    packages: tuple[str, ...] = ()  # those that are imported from a working copy outside the repository
    ignored_modules: dict[str, str] = {}  # a package's folder -> a module in it that git ignores


class Knowledge(Value, frozen=True):
    """All that selection reads beyond the checkout's own files, and that could differ between shards."""

    traces: Traces = Traces()
    packages: str = ""
    states: dict[str, str] = {}  # `how:path` -> fingerprint, for the untracked paths in the traces
    outside: Outside | None = None  # None where no other shard has to agree, so it is looked up if needed
    notes: tuple[str, ...] = ()


class _EarlierRecording(Value, frozen=True):
    """As much of versions 1 and 2 as still has a use."""

    id: str
    time: float
    commit: str
    traces: tuple[Trace, ...]


class EarlierTraces(Value, frozen=True):
    """Versions 1 and 2 lack variables and native reads, so their traces are kept only to say that."""

    recordings: tuple[_EarlierRecording, ...] = ()

    def upgraded(self) -> Traces:
        recordings = (
            Recording(
                each.id, each.time, each.commit, "", {}, tuple(replace(t, flaw=OUTDATED) for t in each.traces)
            )
            for each in self.recordings
        )
        return Traces(VERSION, tuple(recordings))


def decode(data: Raw, version: int) -> Traces:
    if version < VERSION:
        return json.decode(data, type=EarlierTraces).upgraded()
    return expand(json.decode(data, type=Traces))


def jobs_in(masks: Mapping[Key, Mask], key: Key) -> int:
    return int(masks.get(key, "0"), 16)


def in_hex(masks: Mapping[Key, int]) -> dict[Key, Mask]:
    return {key: f"{masks[key]:x}" for key in sorted(masks)}


def members(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


def join(sets: Iterable[Traces]) -> Traces:
    """Merge sets of traces, keeping each job's newest trace, or all the pieces of its newest split."""
    outlines: dict[str, Raw] = {}
    looked_for: dict[str, str] = {}
    recordings: dict[str, Recording] = {}
    for traces in sets:
        outlines.update(traces.outlines)
        looked_for.update(traces.looked_for)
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
    needed = {recording.files.get(path) for recording in kept for path in recording.loaded}
    needed.update(key for recording in kept for key in recording.libraries)
    return Traces(
        VERSION,
        tuple(kept),
        {value: parts for value, parts in outlines.items() if value in needed},
        {key: names for key, names in looked_for.items() if key in needed},
    )


def difference(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str]:
    """The fingerprints that are new in `after`, by path. An empty one means that the file is gone."""
    return dict.fromkeys(before.keys() - after.keys(), "") | dict(after.items() - before.items())


def patched(before: dict[str, str], changes: dict[str, str]) -> dict[str, str]:
    """The reverse of `difference`."""
    return {path: value for path, value in (before | changes).items() if value}


def compact(traces: Traces) -> Traces:
    """Reduce each recording's `files` to its difference from the one before. `expand` undoes this."""
    recordings = []
    before: dict[str, str] = {}
    for recording in traces.recordings:
        changes = difference(before, recording.files)
        recordings.append(replace(recording, files=dict(sorted(changes.items()))))
        before = recording.files
    return replace(traces, recordings=tuple(recordings))


def expand(traces: Traces) -> Traces:
    recordings = []
    files: dict[str, str] = {}
    for recording in traces.recordings:
        files = patched(files, recording.files)
        recordings.append(replace(recording, files=files))
    return replace(traces, recordings=tuple(recordings))
