"""The order in which a shard starts its jobs. It never decides which jobs those are."""

from collections.abc import Collection, Mapping, Sequence

from testrunner.model import Job, Timings


def order(
    jobs: Sequence[Job],
    front: Sequence[str],
    changed: Collection[str],
    timings: Timings,
    likely: Mapping[str, float],
) -> list[Job]:
    """Modules brought to the front, changed test files, recent failures, likely failures, then the longest."""
    places = {module: place for place, module in enumerate(dict.fromkeys(front))}

    def urgency(job: Job) -> tuple[float, ...]:
        return (
            min(places.get(module, len(places)) for module in job.modules),
            not any(module in changed for module in job.modules),
            not timings.failed.get(job.key),
            -likely.get(job.key, 0.0),
            # Jobs that need the whole machine go together, so that it is drained only once for them.
            not (job.settings.serial or job.settings.distributed),
            -job.estimate,
        )

    return sorted(jobs, key=urgency)
