"""Working out from source text which libraries a spawned child will import before it runs its target."""

from collections.abc import Mapping

from testrunner.model import Source
from testrunner.project.import_resolver import INIT, absolute
from testrunner.protocol import origins
from testrunner.protocol.imports import lineage
from testrunner.protocol.spawn_requests import SpawnRequest


def libraries(request: SpawnRequest, sources: Mapping[str, Source]) -> list[str]:
    """Return the libraries that the child imports, in order. Empty if it needs a fresh interpreter."""
    found: dict[str, None] = {}
    read: dict[str, None] = dict.fromkeys(request.callers)
    seen: set[str] = set()
    pending = list(reversed([name for needed in request.needed for name in lineage(needed)]))
    while pending:
        name = pending.pop()
        path = request.files.get(name)
        if path is None or name in found:
            continue
        # torch counts as a library even outside site-packages, as in a checkout of PyTorch.
        library = origins.is_library(path) or name.partition(".")[0] == "torch"
        # A module that names a variable such as RANK may be refused, so list its imports before it.
        if library and (name in seen or path.endswith(INIT) or not sources[path].names_job_variable):
            found[name] = None
        elif name not in seen:
            seen.add(name)
            if not library:
                read[path] = None
            package = name.split(".")[: None if path.endswith(INIT) else -1]
            steps = filter(None, (absolute(step, package) for step in sources[path].imports))
            pending += reversed([*(each for step in steps for each in lineage(step)), name])
    # A warm child has another parent and process group than a real one, which code like `getppid` sees.
    if any(sources[path].uses_process_tree for path in read):
        return []
    # Put pytest last, so that children with and without pytest can share the server that has torch.
    return sorted(found, key="pytest".__eq__)
