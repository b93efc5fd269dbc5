"""Deciding once, on one machine, which shard runs what."""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from testrunner.app.options import Options
from testrunner.app.steps import discovery, make_plan, plan_file, secrets, startup
from testrunner.app.steps.discovery import Discovered
from testrunner.app.workspace import Workspace
from testrunner.errors import ExitCode
from testrunner.history.pins import Pin
from testrunner.history.store import StoreError
from testrunner.model import Job, Plan
from testrunner.planning import splitting
from testrunner.planning.sharding import duration, fewest_shards, partition
from testrunner.planning.splitting import Permission
from testrunner.reporting import github, hints, text
from testrunner.reporting.terminal import listing

LEAST_SAVING = 0.05  # splitting is suggested only if it shortens the longest shard by this fraction


def write_plan(options: Options, shards: int | None, target: float | None, most: int) -> int:
    """Plan `shards` shards, or else the fewest (up to `most`) that end within `target` seconds."""
    workspace = startup.open_workspace(options)
    workspace.require_git("a plan")
    found = discovery.discover_and_close(workspace, options)
    inputs = _inputs(workspace, options, found)
    selection = make_plan.estimated(make_plan.select(workspace, options, found, inputs), found, inputs)
    count = shards or fewest_shards(selection.jobs, inputs.timings, target or 0.0, inputs.cores, most)
    if options.output:
        github.check_matrix(count, os.environ)
    plan = make_plan.plan_of(workspace, options, selection, inputs, count)
    plan = secrets.masker(workspace, options).value(plan)
    if options.json:
        listing.print_json(plan)
    else:
        _describe(plan, inputs, target)
        _suggest_splitting(selection.jobs, found, plan, inputs)
    if options.output and not options.dry_run:
        plan_file.write(options.output, plan, by_selectors=bool(options.selectors or options.include))
        github.set_matrix(plan.id, count, os.environ)
        print(f"Wrote {options.output}. Run each shard with: --plan {options.output} --shard I {count}")
    return ExitCode.PASSED


def _inputs(workspace: Workspace, options: Options, found: Discovered) -> Pin:
    """Read the planning inputs. If the store fails, do without it: no other machine has to match these."""
    cores = make_plan.cores_of(workspace)
    try:
        return make_plan.snapshot(workspace, options, found, cores)
    except StoreError as error:
        inputs = make_plan.snapshot(workspace, options, found, cores, use_store=False)
        return replace(
            inputs, notes=(f"Planned from {inputs.basis}, without the store: {error}", *inputs.notes)
        )


def _describe(plan: Plan, inputs: Pin, target: float | None) -> None:
    for note in plan.notes:
        print(text.printable(note))
    size = f"{text.plural(len(plan.shards), 'shard')} of {text.plural(inputs.cores, 'core')}"
    print(f"Plan {plan.id}: {size}, estimated from {text.inline(plan.basis)}")
    durations = [duration(shard, inputs.timings, inputs.cores) for shard in plan.shards]
    for number, (shard, seconds) in enumerate(zip(plan.shards, durations, strict=True), 1):
        print(f"  shard {number:<4}{text.duration(seconds):>10}  {text.plural(len(shard), 'job')}")
    if split := {job.key for shard in plan.shards for job in shard if job.piece}:
        print(f"Split between shards: {text.inline(', '.join(sorted(split)))}")
    if target and max(durations) > target:
        print(f"The target of {text.duration(target)} is out of reach, even with --max-shards shards.")


def _suggest_splitting(jobs: Sequence[Job], found: Discovered, plan: Plan, inputs: Pin) -> None:
    """Say what splitting would save, where the project has neither allowed nor forbidden it."""

    def longest(shards: Sequence[Sequence[Job]]) -> float:
        return max(duration(shard, inputs.timings, inputs.cores) for shard in shards)

    count, permission = len(plan.shards), Permission(workers=True, dist=found.permission.dist)
    split = tuple(splitting.apply(job, permission, found.sources.marks(job.module)) for job in jobs)
    if split == tuple(jobs):
        return
    now, then = longest(plan.shards), longest(partition(split, inputs.timings, count, inputs.cores))
    if now - then > LEAST_SAVING * now:
        saving = f"{text.duration(now - then)} of the longest shard's {text.duration(now)}"
        print(
            f"Splitting modules would save {saving}. If their cases are independent, {hints.ALLOW_SPLITTING}."
        )
