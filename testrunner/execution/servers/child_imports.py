"""Working out from source text which libraries a spawned child will import before it runs its target."""

import re
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import accumulate
from pathlib import Path

from testrunner.model import Source
from testrunner.protocol import origins
from testrunner.protocol.requests import JOB_VARIABLES
from testrunner.protocol.spawn_requests import SpawnRequest

# A warm child is not its caller's child in the kernel's eyes, nor in its process group.
_USES_KINSHIP = re.compile(
    rb"\b(getppid|os\.wait\w*|psutil|killpg|[gs]etpg\w+|getsid|SIGCHLD|RUSAGE_CHILDREN|PDEATHSIG)\b"
)
_NAMES_JOB_VARIABLE = re.compile(f"""["']({"|".join(JOB_VARIABLES)})["']""".encode())


@cache
def _mentions(path: str, pattern: re.Pattern[bytes]) -> bool:
    return path.endswith(".py") and bool(pattern.search(Path(path).read_bytes()))


def libraries(request: SpawnRequest, sources: Mapping[str, Source]) -> list[str]:
    """In the order of their import; none if the child must be really spawned. The project's code is not among them."""
    found: dict[str, None] = {}
    read: dict[str, None] = dict.fromkeys(request.callers)
    seen: set[str] = set()
    pending = list(reversed([name for needed in request.needed for name in _lineage(needed)]))
    while pending:
        name = pending.pop()
        path = request.files.get(name)
        if path is None or name in found:
            continue
        # Whoever works on torch itself has it outside site-packages.
        library = origins.is_library(path) or name.partition(".")[0] == "torch"
        if library and (name in seen or not _may_prove_unsafe(path)):
            found[name] = None
        elif name not in seen:
            seen.add(name)
            if not library:
                read[path] = None
            pending += reversed([*_imports(name, path, sources[path]), name])
    if any(_mentions(path, _USES_KINSHIP) for path in read):
        return []
    # Nearly every test module has pytest first, but more children can share a server that has only torch.
    return sorted(found, key="pytest".__eq__)


def _may_prove_unsafe(path: str) -> bool:
    """Then what it imports goes first, and is not lost with it."""
    return not path.endswith("__init__.py") and _mentions(path, _NAMES_JOB_VARIABLE)


def _lineage(name: str) -> Iterator[str]:
    return accumulate(name.split("."), "{}.{}".format)


def _imports(importer: str, path: str, source: Source) -> Iterator[str]:
    package = importer.split(".")[: None if path.endswith("__init__.py") else -1]
    for step in source.imports:
        module, _, names = step.partition(":")
        if level := len(module) - len(module.lstrip(".")):
            module = ".".join([*package[: len(package) - level + 1], module[level:]]).strip(".")
        yield from _lineage(module)
        yield from (f"{module}.{name}" for name in names.split(",") if name)
