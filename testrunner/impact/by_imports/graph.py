"""The import graph, read from source. An import that might happen counts as an edge."""

import re
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from posixpath import basename

from testrunner.project.import_resolver import INIT, ImportResolver
from testrunner.project.scanning import References

_COMPUTED = "a computed import or a child process"


class Graph:
    """A node is a file, or a group of the files that a computed import may load. Groups save edges."""

    def __init__(self, facts: Mapping[str, References], gone: Iterable[str] = ()) -> None:
        """`gone` lists deleted files. They get nodes too, because other files may still import them."""
        self.facts = facts
        self.modules = ImportResolver([*facts, *gone])
        self.imports = {path: self._targets(path) for path in sorted(self.modules.paths)}
        self._groups: dict[str, list[str]] = {}
        self._computed = {path: self._groups_of(path, facts[path]) for path in facts if facts[path].prefixes}

    def _targets(self, path: str) -> set[str]:
        modules = self.modules
        targets = set(modules.packages_above(path))
        for name in self.facts[path].imports.split() if path in self.facts else ():
            targets.update(modules.holding(name, path))
            if name.endswith(".*"):  # a package's `__all__` may list submodules
                for init in modules.exactly(name[:-2] or ".", path):
                    if init.endswith(INIT) and init in self.facts:
                        words = filter(str.isidentifier, self.facts[init].strings.split())
                        targets.update(file for word in words for file in modules.exactly(f".{word}", init))
        return targets

    def _groups_of(self, path: str, facts: References) -> list[str]:
        groups = []
        for prefix in facts.prefixes.split():
            group = f"\0{prefix} {path.rpartition('/')[0] if prefix.startswith('.') else ''}"
            if group not in self._groups:
                self._groups[group] = self.modules.starting(prefix[:-1], path)
            groups.append(group)
        return groups

    def reached_from(
        self, roots: Iterable[str], within: Collection[str] | None = None, computed: bool = True
    ) -> set[str]:
        """The files that loading `roots` may load. If `within` is given, only those files are followed."""
        seen = set(roots)
        queue = list(seen)
        while queue:
            node = queue.pop()
            groups = self._computed.get(node, ()) if computed else ()
            for target in (*self.imports.get(node, ()), *groups, *self._groups.get(node, ())):
                if target not in seen and (within is None or target in within or target in self._groups):
                    seen.add(target)
                    queue.append(target)
        return seen - self._groups.keys()

    @cached_property
    def importers(self) -> dict[str, list[str]]:
        reverse: dict[str, list[str]] = {}
        for edges in (self.imports, self._computed, self._groups):
            for source, targets in edges.items():
                for target in targets:
                    reverse.setdefault(target, []).append(source)
        return reverse

    def reaching(
        self,
        changed: Mapping[str, tuple[str, ...]],
        computed: bool = True,
        further: Mapping[str, list[str]] | None = None,
    ) -> dict[str, tuple[str, ...]]:
        """Map each file that may load a changed file to the shortest chain of imports from the change.

        `changed` gives the start of each chain. `further` maps a file to users that do not import it.
        """
        chains = dict(changed)
        queue = deque(sorted(changed))
        while queue:
            node = queue.popleft()
            for importer in (*self.importers.get(node, ()), *(further or {}).get(node, ())):
                if importer not in chains and (computed or importer not in self._groups):
                    chains[importer] = (*chains[node], _COMPUTED if importer in self._groups else importer)
                    queue.append(importer)
        return chains

    def naming(self, path: str, *, loosely: bool) -> list[str]:
        """The files with a string that names this file. `loosely` adds its folders and globs like `*.csv`."""
        names, patterns = self._strings
        found = list(names.get(basename(path), ()))
        if loosely:
            found += [file for folder in path.split("/")[:-1] for file in names.get(folder, ())]
            for pattern, files in patterns.items():
                found += files if fnmatchcase(basename(path), pattern) else []
        return sorted(set(found))

    @cached_property
    def _strings(self) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        """Two indexes of files: by each string's last path component, and by the globs made from those."""
        names: dict[str, list[str]] = {}
        for path, facts in self.facts.items():
            for word in facts.strings.split():
                names.setdefault(word.rstrip("/").rpartition("/")[2], []).append(path)
        patterns: dict[str, list[str]] = {}
        for name, files in names.items():
            if re.fullmatch(r"(.*[*}%].*)?\.\w+", name):
                patterns.setdefault(re.sub(r"^|\{.*?\}|%\w", "*", name), []).extend(files)
        return names, patterns
