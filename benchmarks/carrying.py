"""Carrying a recording to an earlier commit by function name, so that one recording serves many commits."""

from collections import defaultdict

from msgspec import Raw, json
from msgspec.structs import replace

from testrunner.impact import changed_files
from testrunner.impact.by_traces.program import union
from testrunner.impact.lint_settings import essence
from testrunner.impact.outlines.outline import outline
from testrunner.impact.outlines.parts import Outline, Part, Role
from testrunner.impact.traces.states import state_of
from testrunner.impact.traces.stored_form import Recording, Traces
from testrunner.project.file_tree import Tree
from testrunner.project.import_resolver import ImportResolver

Lines = dict[int, int]  # a function's first line -> jobs


class Carrier:
    def __init__(self) -> None:
        self._outlines: dict[str, Outline] = {}  # by fingerprint. They are made anew, with the present rules
        self._encoded: dict[str, Raw] = {}

    def carry(self, traces: Traces, tree: Tree, lent: set[str]) -> Traces:
        """`lent` are the submodules that test modules import in `tree`."""
        recordings = tuple(self._recording(each, tree, lent) for each in traces.recordings)
        used = {each.files[path] for each in recordings for path in each.loaded}
        return replace(traces, recordings=recordings, outlines={key: self._encoded[key] for key in used})

    def _learn(self, fingerprint: str, source: bytes) -> None:
        self._outlines[fingerprint] = outline(source) or ()
        self._encoded[fingerprint] = Raw(json.encode(self._outlines[fingerprint]))

    def _recording(self, recording: Recording, tree: Tree, lent: set[str]) -> Recording:
        files = tree.tracked
        loaded = {path: jobs for path, jobs in recording.loaded.items() if path in files}
        unknown = [path for path in loaded if recording.files[path] not in self._outlines]
        for path, source in changed_files.contents_at(tree, recording.commit, unknown).items():
            self._learn(recording.files[path], source)
        for path in loaded:
            if files[path] not in self._outlines:
                self._learn(files[path], tree.read(path))
        ran, inspected = (
            {path: {line: int(jobs, 16) for line, jobs in table.get(path, {}).items()} for path in loaded}
            for table in (recording.ran, recording.inspected)
        )
        unseen = defaultdict(list)
        for path in (path for path in loaded if files[path] != recording.files[path]):
            then, now = (_bodies(self._outlines[each[path]]) for each in (recording.files, files))
            ran[path], inspected[path] = _moved(ran[path], then, now), _moved(inspected[path], then, now)
            anything, known = union(ran[path].values()), {part.full_name for part in then}
            for part in (part for part in now if part.full_name not in known):
                if part.owner or "test" in path:
                    ran[path] |= dict.fromkeys([part.line, *dict(part.layers)], anything)
                else:
                    unseen[part.name].append((path, part))
        for name, jobs in self._callers(set(unseen), tree, loaded, ran).items():
            for path, part in unseen[name]:
                ran[path] |= dict.fromkeys([part.line, *dict(part.layers)], jobs)
        later = recording.files.keys() - files.keys()  # nothing can have led a job to these yet
        return replace(
            recording,
            files=dict(files),
            loaded=loaded,
            ran=_in_hex(ran),
            inspected=_in_hex(inspected),
            touched={
                access: (state_of(tree, access, ()), jobs)
                for access, (_, jobs) in recording.touched.items()
                if access.partition(":")[2] not in later
            },
            essences={path: essence(tree, path) for path in recording.essences},
            borrowed={name: jobs for name, jobs in recording.borrowed.items() if name in lent},
        )

    def _callers(self, names: set[str], tree: Tree, loaded: dict, ran: dict[str, Lines]) -> dict[str, int]:
        """For each name, the jobs that ran code which uses it."""
        callers, ours = dict.fromkeys(names, 0), {"", *ImportResolver(tree.sources).tops}
        for path in loaded if names else ():
            for part in self._outlines[tree.tracked[path]]:
                uses = part.uses
                imported = (name for package, name in uses.imported if package in ours)
                for name in names.intersection([*uses.variables, *uses.attributes, *imported]):
                    is_body = part.role is Role.BODY
                    callers[name] |= ran[path].get(part.line, 0) if is_body else int(loaded[path], 16)
        return callers


def _bodies(parts: Outline) -> list[Part]:
    return [part for part in parts if part.role is Role.BODY]


def _moved(lines: Lines, then: list[Part], now: list[Part]) -> Lines:
    """Nested functions go by their position. Where their number differs, they count as what holds them."""
    moved: Lines = defaultdict(int)
    for old, new in (
        (old, new) for old in then for new in now if old.names == new.names and old.owner == new.owner
    ):
        moved[new.line] |= (
            whole := union(jobs for line, jobs in lines.items() if old.line <= line <= old.end)
        )
        for position, (line, _) in enumerate(new.layers[1:], 1):
            moved[line] |= (
                lines.get(old.layers[position][0], 0) if len(old.layers) == len(new.layers) else whole
            )
    return moved


def _in_hex(table: dict[str, Lines]) -> dict[str, dict[int, str]]:
    return {
        path: {line: f"{jobs:x}" for line, jobs in lines.items() if jobs} for path, lines in table.items()
    }
