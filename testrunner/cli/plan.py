"""The `plan` command: decide once, on one machine, which shard runs what."""

import argparse
import os
import re
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from testrunner.app.steps import discovery, make_plan, plan_file, run_history, secrets, split_permission
from testrunner.app.workspace import Workspace
from testrunner.cli.options import Options, Parser, at_least, build_parser, parse
from testrunner.errors import ExitCode, UsageError
from testrunner.history.pins import Pin
from testrunner.history.store import StoreError
from testrunner.model import Job, Plan
from testrunner.planning import splitting as split_rule
from testrunner.planning.sharding import MAX_SHARDS, duration, fewest_shards, negligible_seconds, partition
from testrunner.reporting import github, hints, text
from testrunner.reporting.terminal import listing

MATRIX_LIMIT = 256  # GitHub's
LEAST_SAVING = 0.05  # of the longest shard, for splitting to be worth a mention
UNITS = {"h": 3600, "m": 60, "s": 1}


def plan_parser() -> Parser:
    parser = build_parser(
        "testrunner plan",
        "%(prog)s (--shards N | --target-duration TIME) [SELECTOR...] [options] -o FILE",
        "Write a plan. Each shard then runs: testrunner --plan FILE --shard I N",
    )
    group = parser.add_argument_group("the plan")
    size = group.add_mutually_exclusive_group()
    size.add_argument("--shards", type=at_least(1), metavar="N", help="the number of shards")
    size.add_argument(
        "--target-duration", type=_seconds, metavar="TIME", help="use enough shards for 90s, 10m or 1h30m"
    )
    group.add_argument(
        "--max-shards", type=at_least(1), default=MATRIX_LIMIT, metavar="N", help="for --target-duration"
    )
    group.add_argument("-o", "--output", type=Path, metavar="FILE", help="default: only show the shards")
    return parser


def main(arguments: list[str]) -> int:
    options = parse(plan_parser(), arguments)
    _check(options)
    workspace = discovery.open_workspace(options)
    found = discovery.discover(workspace, options)
    inputs = _inputs(workspace, options, found)
    selection = make_plan.select(workspace, options, found, inputs, options.shards or options.max_shards)
    count = options.shards or fewest_shards(
        selection.jobs, inputs.timings, options.target_duration, inputs.cores, options.max_shards
    )
    plan = make_plan.plan_of(workspace, options, selection, inputs, count)
    plan = secrets.masker(workspace, options).value(plan)
    if options.json:
        listing.print_json(plan)
    else:
        _describe(plan, inputs, options.target_duration)
        _suggest_splitting(workspace.root, selection.jobs, found.permission.dist, plan, inputs)
    if options.output and not options.dry_run:
        plan_file.write(options.output, plan, by_selectors=bool(options.selectors or options.include))
        github.set_matrix(plan.id, count, os.environ)
        print(f"Wrote {options.output}. Run each shard with: --plan {options.output} --shard I {count}")
    return ExitCode.PASSED


def _check(options: Options) -> None:
    if not options.shards and not options.target_duration:
        raise UsageError("plan needs a size. Give --shards N or --target-duration TIME.")
    if max(options.shards or 0, options.max_shards) > MAX_SHARDS:
        raise UsageError(f"a plan has at most {MAX_SHARDS} shards. Ask for fewer.")
    if options.shard or options.shard_from_env or options.plan or options.last_failed:
        raise UsageError("--shard, --shard-from-env, --plan and --lf belong to a run. Drop them from `plan`.")


def _inputs(workspace: Workspace, options: Options, found: discovery.Discovered) -> Pin:
    """Unlike a shard, `plan` may do without the store: nobody has to agree with it."""
    cores = make_plan.cores_of(workspace)
    try:
        return make_plan.snapshot(workspace, options, found, run_history.shared_store(workspace), cores)
    except StoreError as error:
        inputs = make_plan.snapshot(make_plan.without_store(workspace), options, found, None, cores)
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


def _suggest_splitting(root: Path, jobs: Sequence[Job], dist: str, plan: Plan, inputs: Pin) -> None:
    """Say what splitting would save, where the project has neither allowed nor forbidden it."""

    def longest(shards: Sequence[Sequence[Job]]) -> float:
        return max(duration(shard, inputs.timings, inputs.cores) for shard in shards)

    count, permission = len(plan.shards), split_rule.Permission(workers=True, dist=dist)
    allowed = [split_rule.apply(job, permission) for job in jobs]
    split = split_permission.without_ordered(root, allowed, negligible_seconds(jobs, count, inputs.cores))
    if split == tuple(jobs):
        return
    now, then = longest(plan.shards), longest(partition(split, inputs.timings, count, inputs.cores))
    if now - then > LEAST_SAVING * now:
        saving = f"{text.duration(now - then)} of the longest shard's {text.duration(now)}"
        print(
            f"Splitting modules would save {saving}. If their cases are independent, {hints.ALLOW_SPLITTING}."
        )


def _seconds(value: str) -> float:
    part = r"(\d+(?:\.\d+)?)([hms]|$)"
    seconds = sum(float(number) * UNITS[unit or "s"] for number, unit in re.findall(part, value))
    if not seconds or re.sub(part, "", value).strip():
        raise argparse.ArgumentTypeError(f"expected a time such as 90s, 10m or 1h30m, got {value!r}")
    return seconds
