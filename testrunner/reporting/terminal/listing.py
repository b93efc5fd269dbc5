"""What `--dry-run` prints: the jobs in starting order, and everything left out with the reason."""

import sys
from collections.abc import Sequence

import msgspec

from testrunner.model import Job, Omission, Plan, Settings
from testrunner.reporting.terminal import lines
from testrunner.reporting.terminal.lines import BOLD, CYAN, GREEN, YELLOW, Style
from testrunner.reporting.text import duration, inline, plural

LISTING_VERSION = 1


def print_plan(
    jobs: Sequence[Job], omissions: Sequence[Omission], plan: Plan, as_json: bool, verbose: int
) -> None:
    if as_json:
        print_json(_document(jobs, omissions, plan))
    else:
        lines.write(_listing(Style.for_stdout(), jobs, omissions, plan, verbose))


def print_json(document: object) -> None:
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(document)) + b"\n")
    sys.stdout.flush()


def _document(jobs: Sequence[Job], omissions: Sequence[Omission], plan: Plan) -> dict[str, object]:
    return {
        "version": LISTING_VERSION,
        "plan": plan.id,
        "shards": len(plan.shards),
        "basis": plan.basis,
        "notes": plan.notes,
        "jobs": [
            {"id": job.id, **msgspec.structs.asdict(job), "reason": plan.reasons.get(job.key, "")}
            for job in jobs
        ],
        "omissions": omissions,
    }


def _listing(
    style: Style, jobs: Sequence[Job], omissions: Sequence[Omission], plan: Plan, verbose: int
) -> list[str]:
    text = [style.note(note) for note in plan.notes]
    for job in jobs:
        if job.skip:
            text.append(style.entry("SKIP", CYAN, job.id, job.skip))
            continue
        text.append(style.entry("RUN", GREEN, job.id, plan.reasons.get(job.key, ""), job.estimate))
        if verbose:
            text += [style.entry("", BOLD, "", fact) for fact in _facts(job)]
    text += [style.entry("OMIT", YELLOW, each.name, each.reason) for each in omissions]
    runnable = [job for job in jobs if not job.skip]
    work = duration(sum(job.estimate for job in runnable))
    left_out = len(omissions) + len(jobs) - len(runnable)
    totals = f"{plural(len(runnable), 'job')} with about {work} of work, {left_out:,} left out"
    basis = style.aside(inline(f"sharded by {plan.basis}")) if len(plan.shards) > 1 else ""
    return [*text, style.line("Dry run", BOLD, totals + basis)]


def _facts(job: Job) -> list[str]:
    """What sets a job apart from a whole module under the default settings."""
    settings, defaults = msgspec.structs.asdict(job.settings), msgspec.structs.asdict(Settings())
    facts = {name.replace("_", "-"): value for name, value in settings.items() if value != defaults[name]}
    parts = {"with": job.batched, "only": job.select, "without": job.deselect}
    facts |= {name: value for name, value in parts.items() if value}
    return [f"{name} = {msgspec.json.encode(value).decode()}" for name, value in facts.items()]
