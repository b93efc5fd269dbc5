"""Estimating each job's duration: from recorded timings if there are any, and otherwise from its source.

Sums use `math.fsum`, because `sum` rounds differently from Python 3.12 on and shards must agree.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from msgspec.structs import replace

from testrunner.model import Job, Timing, Timings
from testrunner.project.source import Source
from testrunner.protocol.case_ids import class_of, lies_under


class _Costs(NamedTuple):
    start: float  # seconds for each job
    rate: float  # seconds for each case that its source shows
    per_line: float = 0.0  # seconds for each source line, as few but long cases are often slow


UNTIMED = _Costs(0.2, 0.1, 0.01)  # what a project without any timing is assumed to cost
SAMPLED = 200


def estimate(jobs: Sequence[Job], timings: Timings, sources: Mapping[str, Source]) -> tuple[Job, ...]:
    """Return the jobs with `estimate` set. A job without timings keeps the estimate it already has."""
    found = [
        timings.jobs.get(job.key) or (None if job.estimate else _by_module(job, timings)) for job in jobs
    ]
    known = [(job, timing) for job, timing in zip(jobs, found, strict=True) if timing and not timing.partial]
    typical = cache(lambda: _typical(known, sources))  # sources are read only where there is a guess to make
    estimated = []
    for job, timing in zip(jobs, found, strict=True):
        if timing is None:
            seconds = job.estimate or _guess(job, typical(), sources)
        elif job.piece or job.select or job.deselect or job.rerun:
            seconds = _seconds_of_subset(job, timing)
        elif timing.partial:
            seconds = timing.seconds + typical().rate * max(0, _count(job, sources) - len(timing.cases))
        else:
            seconds = timing.seconds
        estimated.append(
            replace(job, estimate=round(seconds, 4), peaks=(timing and timing.peaks) or job.peaks)
        )
    return tuple(estimated)


def _guess(job: Job, costs: _Costs, sources: Mapping[str, Source]) -> float:
    lines = sum(sources.get(module, Source()).lines for module in job.modules)
    return costs.start + costs.rate * _count(job, sources) + costs.per_line * lines


def _count(job: Job, sources: Mapping[str, Source]) -> int:
    return sum(max(1, sources.get(module, Source()).cases) for module in job.modules)


def _typical(known: Sequence[tuple[Job, Timing]], sources: Mapping[str, Source]) -> _Costs:
    """The median start-up time and time for each case, over an evenly spaced sample of the timed jobs."""
    if not known:
        return UNTIMED
    sample = sorted(known, key=lambda pair: pair[0].key)[:: math.ceil(len(known) / SAMPLED)]
    return _Costs(
        _middle(timing.overhead for _, timing in sample),
        _middle(max(0.0, timing.seconds - timing.overhead) / _count(job, sources) for job, timing in sample),
    )


def _middle(values: Iterable[float]) -> float:
    ordered = sorted(values)
    return ordered[len(ordered) // 2]


def _by_module(job: Job, timings: Timings) -> Timing | None:
    """A timing from the job's modules, for files of other tools, which have no variants or batches."""
    parts = [timings.jobs[module] for module in job.modules if module in timings.jobs]
    if len(parts) < len(job.modules):
        return None
    return Timing(math.fsum(part.seconds for part in parts)) if job.batched else parts[0]


def _seconds_of_subset(job: Job, timing: Timing) -> float:
    if not timing.cases:
        return job.estimate or timing.seconds
    select, deselect = set(job.rerun or job.select), set(job.deselect)
    named = set(job.piece.cases if job.piece else ())
    return timing.overhead + math.fsum(
        seconds
        for case, seconds in timing.cases.items()
        if (job.piece is None or ((class_of(case) if job.whole_classes else case) in named) != job.piece.rest)
        and (not select or lies_under(case, select))
        and not (deselect and lies_under(case, deselect))
    )
