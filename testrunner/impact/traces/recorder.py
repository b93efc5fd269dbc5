"""Turning what the tracer left for each job into one recording."""

import marshal
import os
import sys
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from posixpath import dirname

from msgspec import Raw
from msgspec.structs import replace

from testrunner import system
from testrunner.impact.by_imports.graph import Graph
from testrunner.impact.file_kinds import Kind, kind_of
from testrunner.impact.lint_settings import essence
from testrunner.impact.outlines.outline import encoded_outline
from testrunner.impact.traces import library_names, validity
from testrunner.impact.traces.open_watch import OpenWatch, opened_during
from testrunner.impact.traces.states import KEPT, UNSTABLE, state_of
from testrunner.impact.traces.stored_form import MASK_FIELDS, VERSION, Recording, Trace, Traces, in_hex
from testrunner.project.file_tree import Tree, digest, is_clutter, is_within
from testrunner.project.import_resolver import folders_above, stem
from testrunner.protocol.observations import LISTED, LOOKED, READ, STARTED, VARIABLE, Observations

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
        self._masks: dict[str, dict[str, int]] = {field: {} for field in MASK_FIELDS}
        self.loaded = self._masks["loaded"]
        self._inherited: set[str] = set()
        self._foreign: set[str] = set()
        self.library_files: set[tuple[str, str]] = set()
        self._inspected: dict[str, dict[int, int]] = defaultdict(dict)
        self._periods: list[set[tuple[float, float]]] = []
        self._opens: set[tuple[str, float]] = set()
        self.written: set[str] = set()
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
                self.loaded[path] = self.loaded.get(path, 0) | bit
        self._inherited |= seen.inherited
        self._foreign |= seen.foreign
        self.library_files |= seen.library_files
        self._periods.append(seen.periods)
        self._opens |= seen.opens
        self.written.update(path for path, _ in seen.written)
        for by_file, functions in ((self._lines, seen.ran), (self._inspected, seen.inspected)):
            for path, line in functions:
                if path in files:
                    by_file[path][line] = by_file[path].get(line, 0) | bit
        accesses = {
            (how, path) for how, path, users in seen.accesses if not users or files.intersection(users)
        }
        touched = set(self._inputs(accesses, seen.written))
        touched.update(f"{READ}:{path}" for path in (*files, *modules) if path not in self.loaded)
        for key in touched:
            self._touched[key] = self._touched.get(key, 0) | bit
        for field, keys in {
            "names": seen.names,
            "documented": seen.documented,
            "missing": seen.missing,
            "borrowed": borrowed,
            "assumed": files - surely,
            "exposed": seen.exposed & files,
            "fetched": seen.fetched,
        }.items():
            masks = self._masks[field]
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

    def _inputs(self, accesses: set[tuple[str, str]], written: set[tuple[str, bool]]) -> Iterator[str]:
        """What the job has made is no input, and neither is the content of a cache that it keeps up to date."""
        own = {(path, is_new) for path, is_new in written if path not in self._tree.tracked}
        made, kept = ({path for path, is_new in own if is_new == wanted} for wanted in (True, False))
        for how, path in accesses:
            is_made = made and not made.isdisjoint([path, *(folder[:-1] for folder in folders_above(path))])
            # A module outside the repository that is this young is a test's temporary file.
            is_temporary = path.startswith("../") and self._changed_meanwhile(path)
            if how == VARIABLE or not (how == STARTED or is_made or is_temporary):
                yield f"{KEPT if path in kept and how in (READ, LOOKED) else how}:{path}"

    def add_native_reads(self, watch: OpenWatch) -> None:
        """Call after the last `add`. Native code may also have listed the folder in which it opened a file."""
        openings = [
            each
            for each in watch.unexplained(self._opens)
            if kind_of(each.path, self._tree.prefix, True) is not Kind.CONFIGURATION
            and not (
                is_clutter(each.path) or is_within(each.path, self._outputs) or "/.git" in f"/{each.path}"
            )
            and (each.path in self._tree.tracked or not self._changed_meanwhile(each.path))
        ]
        for position, periods in enumerate(self._periods):
            for path in opened_during(periods, openings):
                for key in (f"{READ}:{path}", f"{LISTED}:{dirname(path) or '.'}"):
                    self._touched[key] = self._touched.get(key, 0) | 1 << position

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

    def finish(self, head: Recording, known: Sequence[Traces], cores: int) -> Traces:
        """Complete `head`, which describes the run, with the jobs' traces. What `known` has is reused."""
        tree = self._tree
        files = {**tree.tracked, **tree.sources, **{path: tree.fingerprint(path) for path in self.loaded}}
        outlines = {value: text for each in known for value, text in each.outlines.items()}
        missing = {files[path]: path for path in self.loaded if files[path] not in outlines}
        made = _outline_all(tree, missing, cores)
        outlines |= {
            value: text for value, text in made.items() if not self._changed_meanwhile(missing[value])
        }
        libraries, looked_for = self._library_names(head, known)
        plain: dict[str, tuple[str, ...]] = {}
        for path, name in sorted({each[:2] for each in self._plain if self._seekers.isdisjoint(each[2])}):
            plain[path] = (*plain.get(path, ()), name)
        for path, jobs in self.loaded.items():
            for pattern in validity.variable_patterns(bytes(outlines.get(files[path], b""))):
                key = f"{VARIABLE}:{pattern}"
                self._touched[key] = self._touched.get(key, 0) | jobs
            if files[path] not in outlines or self._changed_meanwhile(path):
                flaw = f"{path} changed during the traced run, or cannot be parsed"
                self._traces = [
                    replace(t, flaw=flaw) if jobs >> i & 1 else t for i, t in enumerate(self._traces)
                ]
        recording = replace(
            head,
            files=files,
            traces=tuple(self._traces),
            **{field: in_hex(masks) for field, masks in self._masks.items()},
            libraries=(libraries,),
            foreign=tuple(sorted(self._foreign - sys.stdlib_module_names)),
            inherited=tuple(sorted(self._inherited)),
            ran={path: in_hex(lines) for path, lines in self._lines.items()},
            inspected={path: in_hex(lines) for path, lines in self._inspected.items()},
            plain=plain,
            essences={path: value for path in tree.tracked if (value := essence(tree, path))},
            touched={key: (self._state(key), f"{jobs:x}") for key, jobs in sorted(self._touched.items())},
        )
        return Traces(VERSION, (recording,), outlines, {libraries: looked_for})

    def _library_names(self, head: Recording, known: Sequence[Traces]) -> tuple[str, str]:
        """A key and its value for `Traces.looked_for`."""
        key = digest(repr((head.packages, sorted(self.library_files))).encode())
        earlier = (each.looked_for[key] for each in known if key in each.looked_for)
        return key, next(earlier, "") or " ".join(sorted(library_names.looked_for(self.library_files)))

    def _state(self, key: str) -> str:
        how, _, path = key.partition(":")
        unstable = (
            how in (READ, LOOKED) and (self._tree.top / path).is_file() and self._changed_meanwhile(path)
        )
        return UNSTABLE if unstable else state_of(self._tree, key, self._outputs)

    def _changed_meanwhile(self, path: str) -> bool:
        try:
            return self._since <= os.stat(f"{self._tree.top}/{path}").st_mtime <= time.time()
        except OSError:
            return True


def _outline_all(tree: Tree, paths: dict[str, str], cores: int) -> dict[str, Raw]:
    sources = [tree.read(path) for path in paths.values()]
    workers = min(cores, len(sources) // _FILES_FOR_EACH_CORE)
    if workers > 1 and system.LINUX:
        from concurrent.futures import ProcessPoolExecutor
        from multiprocessing import get_context  # other methods would run the caller's script again

        with ProcessPoolExecutor(workers, get_context("fork")) as pool:
            outlines = list(pool.map(encoded_outline, sources, chunksize=8))
    else:
        outlines = list(map(encoded_outline, sources))
    return {value: Raw(text) for value, text in zip(paths, outlines, strict=True) if text}
