"""Working out from source text what a server should import for its jobs, and which jobs must start cold."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from testrunner.model import Source, Survey
from testrunner.worker.protocol import package_of

_TEST_FILE = re.compile(r"(^|/)(test[^/]*|[^/]*_test|conftest)\.py$")


@dataclass(frozen=True)
class Needs:
    """What one module, with its conftests and the helpers beside it, asks of a server."""

    steps: tuple[str, ...]
    lazy: tuple[str, ...]
    never: frozenset[str]  # packages that it imports only after preparing the ground
    prepares_for: frozenset[str]  # those among them that the module itself names, and loads no other way
    cold: str  # why it cannot use preloaded modules at all
    anchor: str  # a folder whose conftest has to be imported before anything is preloaded
    ranked: bool


class Preloads:
    def __init__(self, root: Path, sources: Mapping[str, Source], survey: Survey) -> None:
        self._sources = sources
        self._late_conftests = set(survey.late_conftests)
        self._is_file = cache(lambda path: os.path.isfile(os.path.join(root, path)))
        self.needs = cache(self._needs)

    def _needs(self, module: str) -> Needs:
        folders = list(reversed(list(_folders_above(module))))
        conftests = [path for folder in folders if (path := f"{folder}conftest.py") in self._late_conftests]
        files: dict[str, Source] = {}
        steps = [step for path in conftests for step in self._steps(path, files)]
        prepared = [path for path, source in files.items() if source.tampers]
        steps += self._steps(module, files)
        cold = [
            f"{path} {source.tampers}"
            for path, source in files.items()
            if source.tampers and path not in prepared
        ]
        own_late = files[module].late_imports if module in files else ()
        return Needs(
            steps=tuple(dict.fromkeys(steps)),
            lazy=tuple(name for source in files.values() for name in source.lazy_imports),
            never=frozenset(name for source in files.values() for name in source.late_imports),
            prepares_for=frozenset(map(package_of, own_late)).difference(map(package_of, steps)),
            cold=cold[0] if cold else "",
            anchor=os.path.dirname(conftests[-1]) if prepared else "",
            ranked=any(source.ranked for source in files.values()),
        )

    def _steps(self, path: str, seen: dict[str, Source]) -> Iterator[str]:
        """Test code itself is never preloaded: pytest must import it. What it imports is."""
        if path in seen or not path.endswith(".py") or len(seen) > 200:
            return
        seen[path] = source = self._sources[path]
        folders = list(_folders_above(path))
        depth = next(
            (i for i, f in enumerate(folders) if not self._is_file(f"{f}__init__.py")), len(folders) - 1
        )
        if depth and not folders[depth - 1].split("/")[-2].startswith("test"):
            yield folders[depth - 1].split("/")[-2]  # the package that holds these tests
        for step in source.imports:
            dotted = step.lstrip(".")
            level = len(step) - len(dotted)
            base = folders[min(level - 1, len(folders) - 1)] if level else folders[depth]
            local = list(self._files(base, dotted))
            if not level and not local:
                base, local = "", list(self._files("", dotted))
            beside_tests = level or (local and not depth and base)
            if beside_tests or any(_TEST_FILE.search(file) for file in local):
                for file in local:
                    yield from self._steps(file, seen)
            else:
                yield step

    def _files(self, base: str, step: str) -> Iterator[str]:
        module, _, names = step.partition(":")
        stem = f"{base}{module.replace('.', '/')}".rstrip("/")
        for candidate in [stem, *(f"{stem}/{name}".lstrip("/") for name in names.split(",") if name)]:
            yield from filter(self._is_file, (f"{candidate}.py", f"{candidate}/__init__.py"))


def _folders_above(path: str) -> Iterator[str]:
    """From the file's own folder up to the root, each as a prefix: `a/b/`, `a/` and the empty one."""
    while path:
        path = path.rpartition("/")[0]
        yield f"{path}/" if path else ""
