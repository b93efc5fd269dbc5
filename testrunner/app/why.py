"""Explaining whether a module would run with these flags, for what reason, and in which shard."""

import dataclasses
from copy import copy

from testrunner.app.options import Options
from testrunner.app.steps import discovery, make_plan, startup
from testrunner.app.steps.passes import Passes
from testrunner.errors import ExitCode
from testrunner.impact.reasons import LINK
from testrunner.model import Plan, Value
from testrunner.reporting.terminal import listing
from testrunner.reporting.text import inline


class Explanation(Value, frozen=True):
    name: str  # a job's id, or the path of a module that has no job
    runs: bool
    reason: str
    shard: int | None = None


def explain(options: Options) -> int:
    run = copy(options)  # the selectors say what to explain, not what to run
    run.selectors, run.dry_run = [], True
    workspace = startup.open_workspace(run)
    shard = make_plan.which_shard(run)
    found = discovery.discover_and_close(workspace, run)
    modules = {module for selector in options.selectors for module in found.resolve(selector)}
    keys = {job.key for job in found.selection.jobs if modules.intersection(job.modules)}
    if options.changed:
        found = dataclasses.replace(found, selection=Passes(workspace, run).narrow(found))
    plan, _ = make_plan.for_run(workspace, run, found, shard[1] if shard else None)
    answers = _answers(plan, modules, keys, options)
    if options.json:
        listing.print_json({"version": 1, "answers": answers, "notes": plan.notes})
    else:
        print("\n".join([*(_wording(answer, plan) for answer in answers), *map(inline, plan.notes)]))
    return ExitCode.PASSED


def _answers(plan: Plan, modules: set[str], keys: set[str], options: Options) -> list[Explanation]:
    plain = "--run-all overrides change selection" if options.run_all else "no option leaves it out"
    running = [
        Explanation(job.id, True, plan.reasons.get(job.key, plain), index if len(plan.shards) > 1 else None)
        for index, jobs in enumerate(plan.shards, 1)
        for job in jobs
        if job.key in keys
    ]
    omitted = [
        Explanation(omission.name, False, omission.reason)
        for omission in plan.omissions
        if omission.name in keys or modules & {omission.name, omission.name.rpartition("@")[0]}
    ]
    return sorted([*running, *omitted], key=lambda answer: answer.name)


def _wording(answer: Explanation, plan: Plan) -> str:
    place = f" in shard {answer.shard} of {len(plan.shards)}" if answer.shard else ""
    head = f"{inline(answer.name)} {'runs' if answer.runs else 'does not run'}{place}"
    if LINK not in answer.reason:
        return f"{head}: {inline(answer.reason)}"
    ground, _, chain = answer.reason.partition(": ")
    first, *rest = map(inline, chain.split(LINK))
    return "\n".join([f"{head}: {inline(ground)}", f"     {first}", *(f"  -> {step}" for step in rest)])
