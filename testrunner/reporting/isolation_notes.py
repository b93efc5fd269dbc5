"""Notes that name a run's modules that were split, shared a process or had to run again alone."""

from collections.abc import Iterable, Mapping

from testrunner.model import RunRecord
from testrunner.reporting.text import plural

MOST_NAMES = 3


def notes(record: RunRecord) -> list[str]:
    results = [result for result in record.results if result.attempts]
    split = [result.job.key for result in results if result.was_split]
    batched = [module for result in results if result.job.batched for module in result.job.modules]
    found = []
    if split:
        found.append(
            f"Split {_listed(split)}. The project allows a module's cases to run in separate processes."
        )
    if batched:
        found.append(f"Batched {_listed(batched)}. The modules of a batch share one process.")
    reasons = [
        (each.ending, result.job.key) for result in results for each in result.attempts[:-1] if each.gave_way
    ]
    for reason in dict(reasons):
        count, _, names = _listed(key for why, key in reasons if why == reason).partition(": ")
        found.append(f"{count} {reason}, and ran again alone: {names}.")
    return found


def shared_processes(modules: Mapping[str, Iterable[str]]) -> list[str]:
    """`modules` are those that ran in their slot's own process, by the reason for that."""
    return [
        f"Ran {_listed(names)} one after another in a shared process, because {reason}, and is slow. "
        'isolation = "fork" forbids that.'
        for reason, names in modules.items()
    ]


def _listed(names: Iterable[str]) -> str:
    unique = sorted(set(names))
    more = f" and {len(unique) - MOST_NAMES} more" if len(unique) > MOST_NAMES else ""
    return f"{plural(len(unique), 'module')}: {', '.join(unique[:MOST_NAMES])}{more}"
