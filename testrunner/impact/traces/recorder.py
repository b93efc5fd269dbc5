"""Turning what the tracer left for each job into one recording."""

import marshal
import os
import time
from bisect import bisect, bisect_left
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from operator import or_
from pathlib import Path

from msgspec.structs import replace

from testrunner.impact.by_imports.graph import Graph
from testrunner.impact.lint_settings import essence
from testrunner.impact.outlines.outline import outline
from testrunner.impact.traces import validity
from testrunner.impact.traces.stored_form import VERSION, Outline, Recording, Role, Trace, Traces, outline_key
from testrunner.project.file_tree import Tree, state_of
from testrunner.project.import_resolver import folders_above, stem
from testrunner.protocol.observations import READ, STARTED, Observations

_UNSTABLE = "unstable"  # a fingerprint that no file has
_FILES_FOR_EACH_CORE = 50  # with fewer, starting processes costs more than it saves


def read_job(folder: Path, controller: Path | None = None) -> Observations:
    """Join what the job's processes saw, and what the controller saw while it started the session for all jobs."""
    seen = Observations()
    markers = list(folder.glob("*.started"))
    if not markers:
        seen.gaps.add("it was not traced")
    for marker in [*markers, *(controller.glob("*.started") if controller else ())]:
        try:
            for taken in marshal.loads(marker.with_suffix(".trace").read_bytes()):
                seen.add(taken)
        except (OSError, EOFError, ValueError):
            seen.gaps.add("one of its processes ended without leaving a trace")
    seen.accesses.update((READ, path, ()) for path in seen.unrun - seen.loaded)
    seen.loaded.update(path for path, _ in seen.ran)
    return seen


class TraceRecorder:
    """Builds a recording job by job. For each file, function or name it keeps a bit mask of the jobs."""

    def __init__(self, tree: Tree, graph: Graph, outputs: Collection[str], since: float) -> None:
        self._tree, self._graph, self._outputs, self._since = tree, graph, outputs, since
        self._traces: list[Trace] = []
        self._loaded: dict[str, int] = {}
        self._assumed: dict[str, int] = {}
        self._exposed: dict[str, int] = {}
        self._names: dict[str, int] = {}
        self._missing: dict[str, int] = {}
        self._borrowed: dict[str, int] = {}
        self._touched: dict[str, int] = {}
        self._plain: set[tuple[str, str, tuple[str, ...]]] = set()
        self._seekers: set[str] = set()  # libraries whose code names `__subclasses__`
        self._lines: dict[str, dict[int, int]] = defaultdict(dict)
        self._packages = {stem(path) for path in tree.sources if self._is_top_level(path)}

    def _is_top_level(self, path: str) -> bool:
        """Whether this is a top-level package or module, which an installed copy could replace."""
        folder = path.removesuffix("/__init__.py").rpartition("/")[0]
        return not self._graph.modules.packages_above(path) and (
            path.endswith("/__init__.py")
            or f"{folder}/".lstrip("/").removeprefix(self._tree.prefix) in ("", "src/")
        )

    def add(self, trace: Trace, modules: Sequence[str], borrowed: Sequence[str], seen: Observations) -> None:
        bit = 1 << len(self._traces)
        conftests = {f"{folder}conftest.py" for module in modules for folder in folders_above(module)}
        imports: dict[str, set[str]] = {}
        for importer, imported in seen.imports:
            imports.setdefault(importer, set()).add(imported)
        surely = self._own_files(seen.used | (conftests & seen.loaded), imports, set())
        files = self._own_files(surely, imports, seen.preloaded)
        self._plain |= seen.plain
        self._seekers |= seen.seekers
        for path in files:
            if path.endswith(".py"):
                self._loaded[path] = self._loaded.get(path, 0) | bit
        for path, line in seen.ran:
            if path in files:
                lines = self._lines[path]
                lines[line] = lines.get(line, 0) | bit
        accesses = {
            (how, path) for how, path, users in seen.accesses if not users or files.intersection(users)
        }
        touched = {f"{how}:{path}" for how, path in accesses if how != STARTED}
        touched.update(f"read:{path}" for path in (*files, *modules) if path not in self._loaded)
        for masks, keys in (
            (self._touched, touched),
            (self._names, seen.names),
            (self._missing, seen.missing),
            (self._borrowed, borrowed),
            (self._assumed, files - surely),
            (self._exposed, seen.exposed & files),
        ):
            for key in keys:
                masks[key] = masks.get(key, 0) | bit
        flaws = [
            trace.flaw,
            *sorted(
                f"it started {name}, which could not be traced" for how, name in accesses if how == STARTED
            ),
            *sorted(seen.gaps),
            *(
                f"it imports {name} from outside the checkout"
                for name in sorted(seen.foreign & self._packages)
            ),
        ]
        self._traces.append(replace(trace, flaw=next(filter(None, flaws), "")))

    def _own_files(self, fresh: set[str], imports: Mapping[str, set[str]], assumable: set[str]) -> set[str]:
        """The files that a job would have loaded without a warm server, starting from those in `fresh`.

        A server sees only the first import of a file, so the import graph fills in for `assumable` files.
        """
        files: set[str] = set()
        while fresh:
            if others := assumable - files - fresh:
                fresh = fresh | self._graph.reached_from(fresh & assumable, within=others)
            files |= fresh
            fresh = set().union(*(imports.get(path, ()) for path in fresh)) - files
        return files

    def finish(self, head: Recording, known: Mapping[str, Outline], cores: int) -> Traces:
        """Complete `head`, which describes the run, with the jobs' traces. Outlines in `known` are reused."""
        tree = self._tree
        files = {**tree.tracked, **tree.sources, **{path: tree.fingerprint(path) for path in self._loaded}}
        keys = {path: outline_key(files[path]) for path in self._loaded}
        missing = {key: path for path, key in keys.items() if key not in known}
        outlines = {**known, **_outline_all(tree, missing, cores)}
        parts = {path: outlines.get(key, ()) for path, key in keys.items()}
        plain: dict[str, tuple[str, ...]] = {}
        for path, name in sorted({each[:2] for each in self._plain if self._seekers.isdisjoint(each[2])}):
            plain[path] = (*plain.get(path, ()), name)
        for path, jobs in self._loaded.items():
            if keys[path] not in outlines or self._changed_meanwhile(path):
                flaw = f"{path} changed during the traced run, or cannot be parsed"
                self._traces = [
                    replace(t, flaw=flaw) if jobs >> i & 1 else t for i, t in enumerate(self._traces)
                ]
        recording = replace(
            head,
            files=files,
            traces=tuple(self._traces),
            switches=validity.switches(parts.values()),
            loaded=_in_hex(self._loaded),
            assumed=_in_hex(self._assumed),
            exposed=_in_hex(self._exposed),
            names=_in_hex(self._names),
            missing=_in_hex(self._missing),
            borrowed=_in_hex(self._borrowed),
            ran={path: ran for path in parts if (ran := _bodies_run(parts[path], self._lines[path]))},
            nested={path: ran for path in parts if (ran := _layers_run(parts[path], self._lines[path]))},
            plain=plain,
            essences={path: value for path in tree.tracked if (value := essence(tree, path))},
            version=VERSION,
            touched={key: (self._state(key), f"{jobs:x}") for key, jobs in sorted(self._touched.items())},
        )
        return Traces(VERSION, (recording,), outlines)

    def _state(self, key: str) -> str:
        path = key.partition(":")[2]
        unstable = (self._tree.top / path).is_file() and self._changed_meanwhile(path)
        return _UNSTABLE if unstable else state_of(self._tree, key, self._outputs)

    def _changed_meanwhile(self, path: str) -> bool:
        try:
            return self._since <= os.stat(f"{self._tree.top}/{path}").st_mtime <= time.time()
        except OSError:
            return True


def _in_hex(masks: dict[str, int]) -> dict[str, str]:
    return {key: f"{masks[key]:x}" for key in sorted(masks)}


def _bodies_run(parts: Outline, lines: dict[int, int]) -> dict[int, str]:
    """Map each body's index to the jobs that ran it or a function nested in it, given the jobs by line."""
    starts, masks = sorted(lines), {}
    for index, part in enumerate(parts if lines else ()):
        if part.role is Role.BODY and (
            inside := starts[bisect_left(starts, part.line) : bisect(starts, part.end)]
        ):
            masks[index] = f"{reduce(or_, (lines[line] for line in inside)):x}"
    return masks


def _layers_run(parts: Outline, lines: dict[int, int]) -> dict[int, str]:
    return {line: f"{lines[line]:x}" for part in parts for line, _ in part.layers[1:] if line in lines}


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
