"""Working out from source text which libraries some imports lead to, in an order that suits a server."""

import ast
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from testrunner.project.import_resolver import INIT, absolute
from testrunner.project.source import Source
from testrunner.protocol import origins
from testrunner.protocol.imports import imports_of, lineage
from testrunner.protocol.requests import JOB_VARIABLES

_JOB_VARIABLE = re.compile(f"[\"'](?:{'|'.join(JOB_VARIABLES)})[\"']".encode())


@dataclass
class Imports:
    libraries: list[str] = field(default_factory=list)  # in order
    doubtful: set[str] = field(default_factory=set)  # those that name a variable such as RANK
    project_files: list[str] = field(default_factory=list)  # those on the way to the libraries


def follow(
    steps: Iterable[str], file_of: Callable[[str], str | None], sources: Mapping[str, Source]
) -> Imports:
    """A server may refuse a doubtful module, so that module's own imports are listed before it."""
    found: dict[str, None] = {}
    imports, seen = Imports(), set[str]()
    pending = list(reversed([name for step in steps for name in lineage(step)]))
    while pending:
        name = pending.pop()
        path = file_of(name)
        if path is None or name in found:
            continue
        # torch counts as a library even outside site-packages, as in a checkout of PyTorch.
        library = origins.is_library(path) or name.partition(".")[0] == "torch"
        if library and (name in seen or path.endswith(INIT) or not _imports_if_doubtful(path)):
            found[name] = None
        elif name not in seen:
            seen.add(name)
            if library:
                imports.doubtful.add(name)
            else:
                imports.project_files.append(path)
            package = name.split(".")[: None if path.endswith(INIT) else -1]
            written = _imports_if_doubtful(path) if library else sources[path].imports
            own = filter(None, (absolute(step, package) for step in written))
            pending += reversed([*(each for step in own for each in lineage(step)), name])
    # Put pytest last, so that children with and without pytest can share the server that has torch.
    imports.libraries = sorted(found, key="pytest".__eq__)
    return imports


@cache
def _imports_if_doubtful(path: str) -> tuple[str, ...]:
    with suppress(OSError, SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        if path.endswith(".py") and _JOB_VARIABLE.search(text := Path(path).read_bytes()):
            return tuple(imports_of(ast.parse(text).body))
    return ()


def installed_file(name: str) -> str | None:
    """The file of a module that is installed beside the runner, found without importing anything."""
    path = spec.origin if (spec := _find(name)) else None
    return path if path and origins.is_library(path) and not origins.is_standard(path) else None


@cache
def _find(name: str) -> ModuleSpec | None:
    parent, _, last = name.rpartition(".")
    if not parent:
        return PathFinder.find_spec(name)
    folders = above.submodule_search_locations if (above := _find(parent)) and above.origin else None
    return PathFinder.find_spec(last, list(folders)) if folders else None
