"""The file that `plan` writes, and its check against the checkout that is to run it."""

from pathlib import Path

import msgspec
from msgspec.structs import replace

from testrunner import versioned
from testrunner.errors import UsageError
from testrunner.files import read_text, write_input
from testrunner.model import PLAN_VERSION, Job, Omission, Plan, Selection
from testrunner.planning.sharding import fingerprint

AGAIN = "Write it again with `plan`."
# Given paths, discovery looks nowhere else, so a plan cannot list all the modules that it leaves out.
UNNAMED = Omission("any other module", "select", "no selector of the plan names it")


def write(path: Path, plan: Plan, by_selectors: bool) -> None:
    if by_selectors:
        plan = replace(plan, omissions=(*plan.omissions, UNNAMED))
    write_input(path, msgspec.json.format(msgspec.json.encode(plan), indent=1) + b"\n")


def adopt(path: Path, commit: str, selection: Selection, count: int | None) -> Plan:
    """Load and check a plan. It decides which cases run where; their settings come from this checkout."""
    plan = _read(path)
    if len(plan.shards) != (count or 1):
        raise UsageError(f"{path} plans {len(plan.shards)} shards. Give --shard I {len(plan.shards)}.")
    if plan.commit and commit and commit != plan.commit:
        raise UsageError(f"{path} plans commit {plan.commit[:12]}, and this is {commit[:12]}. {AGAIN}")

    planned = [job for shard in plan.shards for job in shard]
    here = {job.key: job for job in selection.jobs}
    if strange := [job.key for job in planned if job.key not in here]:
        raise UsageError(
            f"{path} holds {strange[0]}, which this command does not select. "
            "Give the shards the same selection as `plan`."
        )
    left_out = {omission.name for omission in plan.omissions}
    covered = {(job.key, module) for job in planned for module in job.modules}
    unplanned = [
        module
        for job in selection.jobs
        for module in job.modules
        if (job.key, module) not in covered and not left_out & {job.key, module}
    ]
    if unplanned and UNNAMED not in plan.omissions:
        raise UsageError(f"{path} does not account for {unplanned[0]}, so no shard would run it. {AGAIN}")

    def local(job: Job) -> Job:
        ours = here[job.key]
        # Whether a piece names cases or classes is the plan's decision.
        classes = job.whole_classes if job.piece else ours.whole_classes
        splittable = ours.splittable and classes >= ours.whole_classes
        return replace(
            job, settings=ours.settings, skip=ours.skip, splittable=splittable, whole_classes=classes
        )

    return replace(plan, shards=tuple(tuple(map(local, shard)) for shard in plan.shards))


def _read(path: Path) -> Plan:
    plan = versioned.decode(read_text(path, "the --plan file"), Plan, PLAN_VERSION, str(path), AGAIN)
    if plan.id.partition("-")[0] != fingerprint(plan.shards):
        raise UsageError(f"{path} was changed after it was written: its jobs do not match its id. {AGAIN}")
    return plan
