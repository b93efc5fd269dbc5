"""Turning what the tracer left for each job into one recording."""

import marshal
import os
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from testrunner.impact import context
from testrunner.impact.graph import Graph
from testrunner.impact.modules import folders_above, stem
from testrunner.impact.outline import outline
from testrunner.impact.trace import VERSION, Outline, Recording, Role, Trace, Traces
from testrunner.impact.tree import Tree, state_of

_STARTED = "started"  # the access that names an untraced program, not a file
_UNSTABLE = "unstable"  # a fingerprint that no file has
_FILES_FOR_EACH_CORE = 50  # with fewer, starting processes costs more than it saves


@dataclass
class Seen:
    """The union of what one job's processes saw. `worker/tracer.py` explains the fields."""

    ran: dict[str, set[int]] = field(default_factory=dict)
    loaded: set[str] = field(default_factory=set)
    used: set[str] = field(default_factory=set)
    exposed: set[str] = field(default_factory=set)
    imports: set[tuple[str, str]] = field(default_factory=set)
    accesses: set[tuple[str, str, tuple[str, ...]]] = field(default_factory=set)
    names: set[str] = field(default_factory=set)
    missing: set[str] = field(default_factory=set)
    preloaded: set[str] = field(default_factory=set)
    foreign: set[str] = field(default_factory=set)
    gap: str = ""

    def add(self, dump: dict[str, Any]) -> None:
        for path, lines in dump.pop("ran").items():
            self.ran.setdefault(path, set()).update(lines)
            self.loaded.add(path)
        self.gap = dump.pop("gap") or self.gap
        for name, values in dump.items():
            getattr(self, name).update(values)


def read_job(folder: Path) -> Seen:
    seen = Seen()
    markers = list(folder.glob("*.started"))
    if not markers:
        seen.gap = "it was not traced"
    for marker in markers:
        try:
            seen.add(marshal.loads(marker.with_suffix(".trace").read_bytes()))
        except (OSError, EOFError, ValueError):
            seen.gap = "one of its processes ended without leaving a trace"
    return seen


class Recorder:
    """Takes the jobs one by one, and keeps only masks of them."""

    def __init__(self, tree: Tree, graph: Graph, outputs: Collection[str], since: float) -> None:
        self._tree, self._graph, self._outputs, self._since = tree, graph, outputs, since
        self._traces: list[Trace] = []
        self._loaded: dict[str, int] = {}
        self._assumed: dict[str, int] = {}
        self._exposed: dict[str, int] = {}
        self._names: dict[str, int] = {}
        self._missing: dict[str, int] = {}
        self._touched: dict[str, int] = {}
        self._lines: dict[str, dict[int, int]] = {}
        self._packages = {stem(path) for path in tree.sources if self._is_top_level(path)}

    def _is_top_level(self, path: str) -> bool:
        """Whether an installer may have copied this package or module, under its own name."""
        folder = path.removesuffix("/__init__.py").rpartition("/")[0]
        return not self._graph.modules.packages_above(path) and (
            path.endswith("/__init__.py")
            or f"{folder}/".lstrip("/").removeprefix(self._tree.prefix) in ("", "src/")
        )

    def add(self, trace: Trace, modules: Sequence[str], seen: Seen) -> None:
        bit = 1 << len(self._traces)
        files = self._own_files(modules, seen, seen.preloaded)
        for path in files:
            if path.endswith(".py"):
                self._loaded[path] = self._loaded.get(path, 0) | bit
                lines = self._lines.setdefault(path, {})
                for line in seen.ran.get(path, ()):
                    lines[line] = lines.get(line, 0) | bit
        accesses = {
            (how, path) for how, path, users in seen.accesses if not users or files.intersection(users)
        }
        touched = {f"{how}:{path}" for how, path in accesses if how != _STARTED}
        touched.update(f"read:{path}" for path in (*files, *modules) if path not in self._loaded)
        for masks, keys in (
            (self._touched, touched),
            (self._names, seen.names),
            (self._missing, seen.missing),
            (self._assumed, files - self._own_files(modules, seen, set())),
            (self._exposed, seen.exposed & files),
        ):
            for key in keys:
                masks[key] = masks.get(key, 0) | bit
        flaws = [
            trace.flaw,
            *sorted(
                f"it started {name}, which could not be traced" for how, name in accesses if how == _STARTED
            ),
            seen.gap,
            *(
                f"it imports {name} from outside the checkout"
                for name in sorted(seen.foreign & self._packages)
            ),
        ]
        self._traces.append(replace(trace, flaw=next(filter(None, flaws), "")))

    def _own_files(self, modules: Sequence[str], seen: Seen, assumable: set[str]) -> set[str]:
        """A server preloads for many jobs. Each answers for what it would have imported by itself.

        Only the first import of a file is seen there, so the graph stands in for those of `assumable` files.
        """
        conftests = {f"{folder}conftest.py" for module in modules for folder in folders_above(module)}
        files: set[str] = set()
        fresh = seen.used | (conftests & seen.loaded)
        while fresh:
            files |= fresh | self._graph.reached_from(fresh & assumable, within=assumable - files)
            fresh = {imported for importer, imported in seen.imports if importer in files} - files
        return files

    def finish(self, head: Recording, known: Mapping[str, Outline], cores: int) -> Traces:
        """`head` has the fields that describe the run. `known` outlines need not be made again."""
        tree = self._tree
        files = {**tree.tracked, **tree.sources, **{path: tree.fingerprint(path) for path in self._loaded}}
        missing = {files[path]: path for path in self._loaded if files[path] not in known}
        outlines = {**known, **_outline_all(tree, missing, cores)}
        for path, jobs in self._loaded.items():
            if files[path] not in outlines or self._changed_meanwhile(path):
                flaw = f"{path} changed during the traced run, or cannot be parsed"
                self._traces = [
                    replace(t, flaw=flaw) if jobs >> i & 1 else t for i, t in enumerate(self._traces)
                ]
        recording = replace(
            head,
            files=files,
            traces=tuple(self._traces),
            switches=context.switches(outlines.get(files[path], ()) for path in self._loaded),
            loaded=_in_hex(self._loaded),
            assumed=_in_hex(self._assumed),
            exposed=_in_hex(self._exposed),
            names=_in_hex(self._names),
            missing=_in_hex(self._missing),
            ran={
                path: ran
                for path in self._loaded
                if (ran := _bodies_run(outlines.get(files[path], ()), self._lines[path]))
            },
            touched={key: (self._state(key), f"{jobs:x}") for key, jobs in sorted(self._touched.items())},
        )
        return Traces(VERSION, (recording,), outlines)

    def _state(self, key: str) -> str:
        path = key.partition(":")[2]
        unstable = (self._tree.top / path).is_file() and self._changed_meanwhile(path)
        return _UNSTABLE if unstable else state_of(self._tree, key, self._outputs)

    def _changed_meanwhile(self, path: str) -> bool:
        try:
            return self._since <= os.stat(self._tree.top / path).st_mtime <= time.time()
        except OSError:
            return True


def _in_hex(masks: dict[str, int]) -> dict[str, str]:
    return {key: f"{masks[key]:x}" for key in sorted(masks)}


def _bodies_run(parts: Outline, lines: dict[int, int]) -> dict[int, str]:
    """A nested function counts as the body that holds it. A top-level lambda is judged by its statement."""
    bodies = {
        line: index
        for index, part in enumerate(parts)
        if part.role is Role.BODY
        for line in range(part.line, part.end + 1)
    }
    masks: dict[int, int] = {}
    for line, jobs in lines.items():
        if line in bodies:
            masks[bodies[line]] = masks.get(bodies[line], 0) | jobs
    return {index: f"{masks[index]:x}" for index in sorted(masks)}


def _outline_all(tree: Tree, paths: dict[str, str], cores: int) -> dict[str, Outline]:
    sources = [tree.read(path) for path in paths.values()]
    workers = min(cores, len(sources) // _FILES_FOR_EACH_CORE)
    if workers > 1:
        from concurrent.futures import ProcessPoolExecutor

        with ProcessPoolExecutor(workers) as pool:
            outlines = list(pool.map(outline, sources, chunksize=8))
    else:
        outlines = list(map(outline, sources))
    return {value: parts for value, parts in zip(paths, outlines, strict=True) if parts is not None}
