"""What `diagnose` can find out about a case, and the words for it."""

import json
import shlex
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from testrunner.model import Job, Seeds
from testrunner.protocol.case_ids import module_of
from testrunner.protocol.journal import Outcome
from testrunner.record import RerunCommand
from testrunner.reporting import rerun_commands
from testrunner.reporting.text import plural, rate

Result = Literal["passed", "failed", "skipped", "xfailed", "absent", "unknown"]
Cause = Literal[
    "steady", "steps", "beside", "copies", "hash", "seed", "fork", "runner", "chance", "leaves", "unfinished"
]
_VERBS: dict[Result, str] = {
    "passed": "passes",
    "failed": "fails",
    "skipped": "is skipped",
    "xfailed": "fails as expected",
    "absent": "does not exist",
    "unknown": "is not run",
}
_MOST_NAMES = 8


def result_of(outcome: Outcome) -> Result:
    """All kinds of failure count as one."""
    green: dict[Outcome, Result] = {
        Outcome.PASSED: "passed",
        Outcome.SKIPPED: "skipped",
        Outcome.XFAILED: "xfailed",
    }
    return "failed" if outcome.is_failure else green.get(outcome, "unknown")


class EarlierStep(NamedTuple):
    """Something that happens in a case's process before it."""

    kind: Literal["run", "import"]
    name: str  # a case or a module

    @property
    def module(self) -> str:
        return module_of(self.name)


@dataclass(frozen=True)
class Finding:
    kind: Cause
    job: Job
    case: str
    usual: Result = "unknown"  # without the cause
    other: Result = "unknown"  # with it
    count: tuple[int, int] = (0, 0)  # the tries that gave `other`, and all that had the cause
    controls: int = 0  # the tries without it, which all gave `usual`
    reason: str = ""  # of a failure or a skip
    base: tuple[EarlierStep, ...] = ()  # what came before it in every try
    steps: tuple[EarlierStep, ...] = ()  # the cause. For "seed", what seeds the generators
    generators: tuple[str, ...] = ()
    neighbour: Job | None = None
    seeds: Seeds | None = None  # of a try that shows it
    unchecked: tuple[str, ...] = ()  # possible causes for which there was no time
    is_sure: bool = True  # else the time ran out before further tries could confirm it
    was_interrupted: bool = False  # by the user, so the budget was not too small
    is_fewest: bool = True  # else only some of the steps may matter
    stuck: tuple[str, float] | None = None  # a case still running at the end, and its seconds
    conftests: tuple[str, ...] = ()  # those that the imports among the steps bring in


class Wording(NamedTuple):
    finding: str
    evidence: str = ""
    command: str = ""  # it shows what the finding says
    repair: str = ""
    rule: str = ""
    names: Sequence[str] = ()  # listed under the finding


def wording(found: Finding, rerun: RerunCommand, python: str) -> Wording:
    usual, other, module = _VERBS[found.usual], _VERBS[found.other], module_of(found.case)
    seeds, (hits, tries) = found.seeds, found.count
    runs = plural(tries, "run")
    contrast = (
        f"That happened in {hits} of {runs} with this cause, and in none of {found.controls} without it."
    )

    def command(*more: str, **flags: object) -> str:
        before = [step.name for step in found.base if step.kind == "run"]
        places = {"--run-after": f"1-{len(before)}"} if len(before) > 2 and not found.job.batched else {}
        values = places | {f"--{name.replace('_', '-')}": value for name, value in flags.items()}
        selectors = [*([] if places else before), *more, found.case]
        return rerun_commands.command_for(rerun, found.job, selectors, values, seeds)

    match found.kind:
        case "steady" if found.usual == "passed":
            return Wording(f"It could not be made to fail in {plural(tries, 'run')}.")
        case "steady" if found.usual != "failed" or found.unchecked or found.stuck:
            text = f"It {usual} in each of {plural(tries, 'run')} so far." if tries > 1 else f"It {usual}."
            return Wording(text, command=command())
        case "steady":
            return Wording(f"It always {usual}.", f"It did so in all of {plural(tries, 'run')}.", command())
        case "runner":
            text = f"It {usual} only under testrunner. By itself under plain pytest it {other}."
            repair = "It may depend on OMP_NUM_THREADS, or on being an xdist worker. If not, the fault is testrunner's."
            if "xdist" in found.reason:
                repair = "Every job looks like an xdist worker. Run this case with plain pytest, or drop that check."
            return Wording(text, contrast, command(), repair)
        case "unfinished" if found.was_interrupted:
            return Wording("It was interrupted before a try had ended.")
        case "unfinished":
            repair = "Give a larger --budget, or a --timeout."
            return Wording("The time ran out before a try had ended.", repair=repair)
        case "chance":
            text = f"It {other} at random: in {rate(hits, tries)}."
            evidence = "The same seeds give different results."
            return Wording(text, evidence, command(until_failure=True))
        case "leaves":
            text = (
                f"It {usual} once, and {other} from then on. It leaves something behind outside its process."
            )
            return Wording(text, "", command(), "Have it remove its files or rows, or use tmp_path.")
        case "copies":
            text = f"It {other} beside a copy of itself, as under --repeat. Otherwise it {usual}."
            repair = "Give each run a file or port of its own, as with tmp_path."
            return Wording(text, contrast, command(repeat=20), repair)
        case "fork":
            forked = f"It {usual} only when its process is forked. In a fresh interpreter it {other}."
            repair = (
                "An import may keep what a fork changes, such as a process id. Or testrunner is at fault."
            )
            return Wording(
                forked, contrast, command(repeat=2), repair, _rule([module], 'isolation = "spawn"')
            )
        case "hash":
            text = f"It depends on the hash seed: it fails with {hits} of the {tries} that were tried."
            evidence = "Each seed that was tried again gave the same result every time."
            repair = "Something relies on the order of a set. Sort it."
            return Wording(text, evidence, command(run_seed=seeds and seeds.hash), repair)
        case "seed":
            assert seeds
            text = f"It depends on the random seed: it {other} in {rate(hits, tries)}."
            evidence = "Each seed that was tried again gave the same result every time."
            if found.steps:
                names = " and ".join(found.generators)
                text += f" That is hidden after this, which seeds {names}:"
            repair = "Seed the generator in the case or in a fixture, or widen its tolerance."
            shown = command(run_seed=f"{seeds.hash}-{seeds.random}")
            return Wording(text, evidence, shown, repair, names=_names(found.steps))
        case "beside":
            assert found.neighbour
            text, modules = f"It {other} while this job runs beside it:", [*found.neighbour.modules, module]
            repair = "They share something, such as a file or a port. Give each its own, or keep them apart:"
            shown = command(*found.neighbour.modules, until_failure=True)
            rule = _rule(modules, 'group = "apart"')
            return Wording(text, contrast, shown, repair, rule, [found.neighbour.key])
    return _by_steps(found, contrast, command, rerun.folder, python)


def _by_steps(
    found: Finding, contrast: str, command: Callable[..., str], folder: str, python: str
) -> Wording:
    steps, usual, other = found.steps, _VERBS[found.usual], _VERBS[found.other]
    modules = list(dict.fromkeys([*(step.module for step in steps), module_of(found.case)]))
    names = [*_names(steps), *(f"which loads {path}" for path in found.conftests)]
    these = "this" if len(steps) == 1 else "these"
    if found.other == "failed":
        text = f"Alone it {usual}. It fails when it comes after {these}:"
        repair = "Undo what is changed there, or have this case set up all that it relies on."
        if "import file mismatch" in found.reason or "unique basename" in found.reason:
            repair = "Give the two files different names, or put an __init__.py beside each."
    else:
        text = f"Alone it {usual}. It {other} when it comes after {these}:"
        repair = "Import what it needs in its own module, or move the set-up to a fixture."
    text = text if found.is_fewest else f"{text[:-1]}, of which some may play no part:"
    if set(modules) <= set(found.job.modules):
        rule = "" if found.other == "failed" else _rule(modules, "split = false")
        return Wording(text, contrast, command(*(step.name for step in steps)), repair, rule, names)
    # Only pytest puts several modules into one process without a rule.
    own = modules[-1] if found.base or found.usual == "absent" else found.case
    wanted = [*(step.name for step in steps), own]
    paths = [rerun_commands.selector_from(folder, name) for name in wanted]
    unrun = [
        f"--deselect={step.name}"
        for step in steps
        if step.kind == "import" and step.name not in found.job.modules
    ]
    shown = f"{python} {shlex.join(['-m', 'pytest', *paths, *unrun])}"
    if found.other == "failed":
        return Wording(text, contrast, shown, f"{repair} testrunner keeps these modules apart.", names=names)
    return Wording(text, contrast, shown, f"{repair} Or:", _rule(modules, "batch = true"), names)


def _names(steps: tuple[EarlierStep, ...]) -> list[str]:
    names = [step.name if step.kind == "run" else f"the import of {step.name}" for step in steps]
    more = len(names) - _MOST_NAMES
    return names if more <= 1 else [*names[:_MOST_NAMES], f"and {more:,} more"]


def _rule(modules: Iterable[str], line: str) -> str:
    return f"[[tool.testrunner.rule]]\nmatch = {json.dumps(list(modules), ensure_ascii=False)}\n{line}"
