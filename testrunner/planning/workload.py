"""One machine's part of a plan, exactly as it will run. Nothing here moves a job between shards."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from testrunner.model import Job, Omission, Plan, Timings, Value
from testrunner.planning import estimates
from testrunner.project.source import Source


class Workload(Value, frozen=True):
    """One machine's jobs, which `--dry-run` prints and the dispatcher runs."""

    plan: Plan
    jobs: tuple[Job, ...]  # with their estimates, in the order in which they start
    omissions: tuple[Omission, ...]
    timings: Timings


@dataclass(frozen=True)
class Preferences:
    last_failed: bool = False  # keep only what failed last time
    front: Sequence[str] = ()  # modules to start first
    changed: Collection[str] = ()  # files that differ from the base branch
    likely: Mapping[str, float] = field(default_factory=dict)  # by job key; higher is likelier to fail
    only_failures: bool = False  # with `last_failed`: keep nothing if nothing failed


def for_shard(
    plan: Plan, index: int, timings: Timings, sources: Mapping[str, Source], wanted: Preferences
) -> Workload:
    """The workload of shard `index`. `timings` only affects this shard, so it may be local to the machine."""
    jobs, omissions = plan.shards[index - 1], list(plan.omissions)
    for number, others in enumerate(plan.shards, 1):
        omissions += [
            Omission(job.id, "shard", f"it is in shard {number}") for job in others if number != index
        ]
    failed = {job.key: cases for job in jobs if (cases := timings.failed.get(job.key))}
    # As with pytest's --lf, everything runs when nothing is known to have failed.
    if wanted.last_failed and (failed or wanted.only_failures):
        omissions += [
            Omission(job.key, "select", "it did not fail last time") for job in jobs if job.key not in failed
        ]
        jobs = tuple(replace(job, rerun=failed[job.key]) for job in jobs if job.key in failed)
    places = {module: place for place, module in enumerate(dict.fromkeys(wanted.front))}

    def urgency(job: Job) -> tuple[float, ...]:
        """Sort key: `front` modules, changed test files, recent failures, likely failures, the longest."""
        return (
            min(places.get(module, len(places)) for module in job.modules),
            not any(module in wanted.changed for module in job.modules),
            job.key not in failed,
            -wanted.likely.get(job.key, 0.0),
            # Jobs that need the whole machine, or whole GPUs, go together, so that it is drained only once for them.
            not (job.settings.serial or job.settings.distributed or job.settings.gpus >= 1),
            -job.estimate,
        )

    ordered = sorted(estimates.estimate(jobs, timings, sources), key=urgency)
    return Workload(plan, tuple(ordered), tuple(omissions), timings)
