"""Reading from a job's source what a server could import for it."""

import os
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from pathlib import Path

from testrunner.model import Framework, Source
from testrunner.protocol.requests import Preload, package_of

# To find its libraries, the project's own code is read too, but only this much of it. Jobs report the rest.
_MOST_FILES_FOLLOWED = 30


@dataclass(frozen=True)
class Needs:
    folder: str  # the deepest that holds all of the job's modules, with a slash at its end
    conftests: tuple[str, ...] = ()  # the folders above the module that have one, from the top down
    prefix: tuple[Preload, ...] = ()  # exactly what importing the module does first, in order
    own_modules: tuple[str, ...] = ()  # its own name, and the empty packages above it
    libraries: tuple[str, ...] = ()  # a guess at what else it imports. A wrong one costs only time
    lazy: tuple[str, ...] = ()  # a guess at the heavy libraries that its cases import
    ranked: bool = False


class NeedsReader:
    def __init__(self, root: Path, sources: Mapping[str, Source]) -> None:
        self._root = str(root)
        self._sources = sources
        self._followed: set[str] = set()
        self._is_file = cache(lambda path: os.path.isfile(os.path.join(root, path)))
        self._exists = cache(lambda path: os.path.exists(os.path.join(root, path)))
        self._libraries_below = cache(self._follow)
        self.of = cache(self._of_job)

    def _of_job(self, modules: tuple[str, ...], framework: Framework) -> Needs:
        each = [self._of_module(module, framework) for module in modules]
        if len(each) == 1:
            return each[0]
        # pytest decides which module of a batch comes first, so a batch has no prefix.
        libraries = tuple(dict.fromkeys(step for needs in each for step in needs.libraries))
        shared = tuple(folder for folder in each[0].conftests if all(folder in n.conftests for n in each))
        folder = os.path.join(os.path.commonpath([needs.folder for needs in each]), "")
        return Needs(folder, shared, libraries=libraries, ranked=any(needs.ranked for needs in each))

    def _of_module(self, module: str, framework: Framework) -> Needs:
        folders = [*reversed(list(_folders_above(module)))] if framework == "pytest" else []
        conftests = [path for folder in folders if self._is_file(path := f"{folder}conftest.py")]
        files = [*conftests, module]
        needs = Needs(
            folder=os.path.join(self._absolute(os.path.dirname(module)), ""),
            conftests=tuple(self._absolute(os.path.dirname(path)) for path in conftests),
            libraries=tuple(dict.fromkeys(step for path in files for step in self._libraries(path))),
            lazy=tuple(name for path in files for name in self._sources[path].lazy_imports),
            ranked=any(self._sources[path].ranked for path in files),
        )
        return self._with_prefix(needs, module, framework) if module.endswith(".py") else needs

    def _with_prefix(self, needs: Needs, module: str, framework: Framework) -> Needs:
        """Python imports the packages above the module, and then the module runs its first statements."""
        home = self._home(module) if framework == "pytest" else next(_folders_above(module))
        parts = module.removeprefix(home).removesuffix(".py").split("/")
        *packages, name = accumulate(parts, "{}.{}".format)
        empty = [p for p in packages if self._sources[f"{home}{p.replace('.', '/')}/__init__.py"].is_empty]
        steps = [package for package in packages if package not in empty]
        for step in self._sources[module].first_imports if parts[-1] != "__init__" else ():
            imported, _, attribute = _absolute_step(step, parts[:-1]).partition(":")
            if not imported or name in (imported, f"{imported}.{attribute}"):
                break
            steps += [each for each in accumulate(imported.split("."), "{}.{}".format) if each not in empty]
            steps += [f"{imported}:{attribute}"] if attribute else []
        prefix = (
            Preload("project", step, self._absolute(home) if self._is_in(home, package_of(step)) else "")
            for step in dict.fromkeys(steps)
        )
        return replace(needs, prefix=tuple(prefix), own_modules=(*empty, name))

    def _absolute(self, folder: str) -> str:
        return os.path.normpath(os.path.join(self._root, folder))

    def _is_in(self, folder: str, name: str) -> bool:
        return self._is_file(f"{folder}{name}.py") or self._exists(f"{folder}{name}")

    def _home(self, path: str) -> str:
        """The folder that pytest puts on `sys.path` for this file: the nearest that is no package."""
        for folder in _folders_above(path):
            if not (folder[:-1].rpartition("/")[2].isidentifier() and self._is_file(f"{folder}__init__.py")):
                return folder
        return ""

    def _libraries(self, path: str) -> Iterator[str]:
        for step, files in self._imports(path):
            yield from (each for file in files for each in self._libraries_below(file)) if files else [step]

    def _follow(self, start: str) -> tuple[str, ...]:
        found: dict[str, None] = {}
        pending, seen = deque([start]), {start}
        while pending:
            path = pending.popleft()
            if path in self._followed or len(self._followed) < _MOST_FILES_FOLLOWED:
                self._followed.add(path)
                for step, files in self._imports(path):
                    found.update({} if files else {step: None})
                    pending += [file for file in files if file not in seen]
                    seen.update(files)
        return tuple(found)

    def _imports(self, path: str) -> Iterator[tuple[str, list[str]]]:
        """Each import of the file, with the project's files that it may stand for."""
        home = self._home(path)
        for written in self._sources[path].imports:
            if step := _absolute_step(written, path.removeprefix(home).split("/")[:-1]):
                base = next((b for b in (home, "", "src/") if self._is_in(b, package_of(step))), None)
                stems = (
                    accumulate(step.replace(":", ".").split("."), "{}/{}".format) if base is not None else ()
                )
                paths = (f"{base}{stem}{ending}" for stem in stems for ending in (".py", "/__init__.py"))
                yield step, list(filter(self._is_file, paths))


def _absolute_step(step: str, package: list[str]) -> str:
    """Empty for a relative import that leads out of the package."""
    level = len(step) - len(rest := step.lstrip("."))
    if level > len(package):
        return ""
    above = ".".join(package[: len(package) - level + 1])
    return step if not level else f"{above}{'' if rest.startswith(':') else '.'}{rest}"


def _folders_above(path: str) -> Iterator[str]:
    """From the file's own folder up to the root, each as a prefix: `a/b/`, `a/` and the empty one."""
    while path:
        path = path.rpartition("/")[0]
        yield f"{path}/" if path else ""
