"""Finding the modules whose marks name each other's cases, and which therefore have to share a process.

The marks are read from the text and not from a collection, so that every shard finds the same links.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from testrunner.model import Job
from testrunner.project.source import Links, Source
from testrunner.protocol.case_ids import module_of
from testrunner.protocol.journal import Outcome
from testrunner.record import CaseResult


def linked_modules(
    modules: Sequence[str], sources: Mapping[str, Source], kinds: Collection[str]
) -> list[tuple[str, str]]:
    """Pairs of modules that must run together. `kinds` are the marks that the project's plugins act on."""
    holders: dict[tuple[str, str], list[str]] = defaultdict(list)
    wanted: list[tuple[str, tuple[str, str]]] = []
    for module in modules if kinds else ():
        offered, sought = _keys(module, sources[module].links or Links(), kinds)
        wanted += [(module, key) for key in sought]
        for key in offered:
            holders[key].append(module)
    return list({(module, other): None for module, key in wanted for other in holders.get(key, ())})


def _keys(
    module: str, links: Links, kinds: Collection[str]
) -> tuple[list[tuple[str, str]], list[tuple[str, str]]]:
    """Return the keys that this module offers and those it seeks. A match links the two modules."""
    parts = module.split("/")
    groups = [("group", name) for name in sorted(links.groups) if "xdist_group" in kinds]
    offered, sought = [*groups, *(("file", "/".join(parts[depth:])) for depth in range(len(parts)))], groups
    needs = sorted(links.neighbours) if "order" in kinds else []
    if "dependency" in kinds:
        offered += [("name", name) for name in links.offers]
        offered += [("any", "name")] * links.offers_any + [("any", "case")] * links.takes_part
        sought += [("any", "case")] * links.needs_any
        needs += sorted(links.needs)
    for need in needs:
        sought += [("name", need), ("file", module_of(need)), ("any", "name")]
    return offered, sought


def missed(cases: Iterable[tuple[Job, CaseResult]]) -> list[str]:
    """A warning for each case that pytest-dependency skipped because its dependency passed in another job."""
    cases = list(cases)
    needs = [
        (job, case.id, found[1])
        for job, case in cases
        if case.outcome is Outcome.SKIPPED and (found := re.fullmatch(r".+ depends on (.+::.+)", case.reason))
    ]
    passed = {case.id for _, case in cases if case.outcome is Outcome.PASSED} if needs else set()
    return [
        f"{name} was skipped because it depends on {need}, which ran in another process. "
        "Give both modules the same `batch`."
        for job, name, need in needs
        if need in passed and module_of(need) not in job.modules
    ]


def scattered(groups: Mapping[str, Collection[str]]) -> list[str]:
    """A problem for each `xdist_group` that ran in several jobs, since the modules' text did not show it."""
    return [
        f"The xdist_group {name!r} was spread over processes, as in {' and '.join(sorted(modules)[:2])}, "
        "because their text does not name it. Give its modules the same `batch`."
        for name, modules in groups.items()
        if len(modules) > 1
    ]
