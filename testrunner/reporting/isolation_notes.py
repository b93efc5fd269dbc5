"""Notes that name a run's modules that were split, shared a process or had to run again alone."""

from collections.abc import Iterable, Mapping

from testrunner.record import JobResult, RunRecord
from testrunner.reporting.text import first_few, plural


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
    reasons = [(why, result.job.key) for result in results for why in why_alone(result)]
    for reason in dict(reasons):
        keys = sorted({key for why, key in reasons if why == reason})
        found.append(f"{plural(len(keys), 'module')} {reason}, and ran again alone: {first_few(keys)}.")
    return found


def why_alone(result: JobResult) -> list[str]:
    """Why the job had to run again alone, such as "ran out of memory beside other jobs". Empty if it did not."""
    return list(dict.fromkeys(attempt.ending for attempt in result.attempts[:-1] if attempt.gave_way))


def shared_processes(modules: Mapping[str, Iterable[str]]) -> list[str]:
    """`modules` are those that ran in their slot's own process, by the reason for that."""
    return [
        f"To repeat no slow set-up, modules shared a process: {reason}, so it cannot be forked. "
        f'This affects {_listed(names)}. Set isolation = "fork" to forbid it.'
        for reason, names in modules.items()
    ]


def _listed(names: Iterable[str]) -> str:
    unique = sorted(set(names))
    return f"{plural(len(unique), 'module')}: {first_few(unique)}"
