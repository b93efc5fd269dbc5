"""What each job is expected to cost: from timings where they know it, else from its source.

Sums use `math.fsum`, because `sum` rounds differently from Python 3.12 on and shards must agree.
"""

import math
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from testrunner.model import Job, Source, Timing, Timings
from testrunner.worker.cases import lies_under

# What a project without any timing is assumed to cost.
START_SECONDS = 0.2
CASE_SECONDS = 0.1


def estimate(jobs: Sequence[Job], timings: Timings, sources: Mapping[str, Source]) -> tuple[Job, ...]:
    """The jobs with their estimates. One that has an estimate keeps it where the timings know nothing."""
    found = [timings.jobs.get(job.key) or (None if job.estimate else _borrowed(job, timings)) for job in jobs]
    counts = [sum(max(1, sources.get(module, Source()).cases) for module in job.modules) for job in jobs]
    start, rate = _typical(
        [(t, count) for t, count in zip(found, counts, strict=True) if t and not t.partial]
    )
    estimated = []
    for job, timing, count in zip(jobs, found, counts, strict=True):
        if timing is None:
            seconds = job.estimate or start + rate * count
        elif job.piece or job.select or job.deselect or job.rerun:
            seconds = _part(job, timing)
        else:
            seconds = timing.seconds + (rate * max(0, count - len(timing.cases)) if timing.partial else 0.0)
        estimated.append(replace(job, estimate=round(seconds, 4)))
    return tuple(estimated)


def _typical(known: Sequence[tuple[Timing, int]]) -> tuple[float, float]:
    """The usual start-up of these jobs, and their usual seconds for each case that the source shows."""
    if not known:
        return START_SECONDS, CASE_SECONDS
    overheads = sorted(timing.overhead for timing, _ in known)
    rates = sorted(max(0.0, timing.seconds - timing.overhead) / cases for timing, cases in known)
    return overheads[len(known) // 2], rates[len(known) // 2]


def _borrowed(job: Job, timings: Timings) -> Timing | None:
    """Other tools time modules, and know nothing of variants and batches."""
    parts = [timings.jobs[module] for module in job.modules if module in timings.jobs]
    if len(parts) < len(job.modules):
        return None
    return Timing(math.fsum(part.seconds for part in parts)) if job.batched else parts[0]


def _part(job: Job, timing: Timing) -> float:
    if not timing.cases:
        return job.estimate or timing.seconds
    select, deselect = set(job.rerun or job.select), set(job.deselect)
    named = set(job.piece.cases if job.piece else ())
    return timing.overhead + math.fsum(
        seconds
        for case, seconds in timing.cases.items()
        if (job.piece is None or (case in named) != job.piece.rest)
        and (not select or lies_under(case, select))
        and not (deselect and lies_under(case, deselect))
    )
