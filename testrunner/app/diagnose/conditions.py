"""Explaining a case that always has one result by itself, by adding conditions until that changes."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial

from testrunner.app.diagnose import earlier_steps, randomness, search
from testrunner.app.diagnose.lab import Trial
from testrunner.app.diagnose.tries import MOST_ROUNDS, REPLAYS, STAGE_SHARE, Tries
from testrunner.app.steps import chance
from testrunner.reporting.findings import EarlierStep, Finding

_LONG = 32  # steps
_SURE_HITS = 7  # tries that should show an effect so often, and never do, rule it out
_HASH_SEEDS = 10
_MOST_NEIGHBOURS = 3


def by_conditions(tries: Tries) -> Finding:
    """The stages are in the order of their likelihood and cost."""
    stages: dict[str, Callable[[], Finding | None]] = {
        "by itself": lambda: _by_itself(tries, 2),
        "after the earlier cases of its module": lambda: _by_any(tries, earlier_steps.own_cases(tries)),
        "with the other modules imported": lambda: _by_any(tries, earlier_steps.imports(tries)),
        "in fresh interpreters, with other hash seeds": partial(_in_fresh_interpreters, tries),
    }
    if tries.usual != "failed":
        stages["many times by itself"] = lambda: _by_itself(tries, tries.affordable(tries.controls))
        stages["many times in its module"] = partial(_often_in_its_module, tries)
    if tries.usual != "failed" or tries.clues.is_comparison:
        stages["beside other jobs"] = partial(_beside_other_jobs, tries)
    if tries.usual != "passed" or tries.clues.is_comparison:
        stages["by itself under plain pytest"] = partial(_under_plain_pytest, tries)
    stages["after the earlier modules"] = lambda: _by_any(tries, earlier_steps.earlier_modules(tries))
    tries.stages_left = list(stages)
    for name, stage in stages.items():
        tries.lab.doing = name
        if found := stage():
            return found
        tries.stages_left.pop(0)
    return tries.so_far


def _by_itself(tries: Tries, count: int) -> None:
    for done in range(0, count, 2 * tries.lab.cores):
        tries.control(min(count - done, 2 * tries.lab.cores))


def _by_any(tries: Tries, candidates: Iterable[list[EarlierStep]]) -> Finding | None:
    return next(filter(None, map(partial(_by_steps, tries), candidates)), None)


def _often_in_its_module(tries: Tries) -> Finding | None:
    """For an earlier case that has its effect only at times."""
    for steps in list(earlier_steps.own_cases(tries))[-1:]:
        trials: list[Trial] = []
        while not trials or len(trials) < tries.affordable(trials):
            trials += tries.run([tries.after(steps)] * 2 * tries.lab.at_once)
            if tries.any_differs(trials):
                return randomness.by_seed(tries, trials, steps) or _by_fewest(tries, steps, trials)
    return None


def _by_steps(tries: Tries, steps: list[EarlierStep]) -> Finding | None:
    if len(steps) > _LONG and tries.lab.at_once > 1:  # most causes are one step, which halves find sooner
        halves = [steps[len(steps) // 2 :], steps[: len(steps) // 2]]
        for half, trial in zip(halves, tries.run(list(map(tries.after, halves))), strict=True):
            if tries.differs(trial) and (found := _by_fewest(tries, half, [trial])):
                return found
    first = tries.run([tries.after(steps, tries.clues.seed), tries.after(steps)])
    if not (odd := sum(map(tries.differs, first))):
        return None
    return (randomness.by_seed(tries, first, steps) if odd == 1 else None) or _by_fewest(tries, steps, first)


def _by_fewest(tries: Tries, steps: list[EarlierStep], first: list[Trial]) -> Finding | None:
    """`first` are the tries that have shown an effect of the steps."""
    earlier = tries.so_far
    tries.so_far = tries.finding("steps", first, steps=tuple(steps), is_sure=False)
    fewest = tries.narrowed(steps, 1, tries.any_differs)
    trials = tries.confirmed(tries.after(fewest))
    if trials and (len(fewest) == 1 or all(map(tries.differs, trials))):
        return tries.finding("steps", trials, steps=tuple(fewest))
    # The cause works only at times, so single tries have misled the search.
    steps = fewest if trials else steps
    if not (trials := trials or tries.confirmed(tries.after(steps), is_patient=True)):
        tries.so_far = earlier
        return None
    tries.so_far = tries.finding("steps", trials, steps=tuple(steps), is_fewest=False)
    fewest = tries.narrowed(
        steps, _SURE_HITS * len(trials) // sum(map(tries.differs, trials)), tries.any_differs
    )
    trials = tries.confirmed(tries.after(fewest), is_patient=True)
    return tries.finding("steps", trials, steps=tuple(fewest)) if trials else tries.so_far


def _in_fresh_interpreters(tries: Tries) -> Finding | None:
    fresh = dataclasses.replace(tries.base, is_fresh=True)
    hashes = [dataclasses.replace(fresh, hash=chance.new_seed()) for _ in range(_HASH_SEEDS - 1)]
    same, *others = trials = tries.run([fresh, *hashes])
    if tries.differs(same):
        confirmed = tries.confirmed(fresh)
        return tries.finding("fork", confirmed) if confirmed else None
    odd = next(filter(tries.differs, others), None)
    if odd and (confirmed := tries.confirmed(odd.probe)) and all(map(tries.differs, confirmed)):
        failures = sum(trial.result == "failed" for trial in trials)
        return tries.finding("hash", confirmed, count=(failures, len(trials)))
    return None


def _under_plain_pytest(tries: Tries) -> Finding | None:
    results = (tries.lab.under_plain_pytest(tries.subject, tries.base.steps) for _ in range(REPLAYS))
    if (first := next(results)) == tries.usual or first not in tries.clues.results:
        return None
    if all(result == first for result in results):
        return tries.finding("runner", other=first, count=(REPLAYS, REPLAYS))
    return None


def _beside_other_jobs(tries: Tries) -> Finding | None:
    others = tries.clues.neighbours or [job for job in tries.lab.jobs if job.key != tries.subject.job.key]
    if tries.lab.cores < 2 or not others:
        return None
    if sum(job.estimate for job in others) / (tries.lab.cores - 1) > STAGE_SHARE * tries.lab.seconds_left:
        tries.unchecked.append(tries.lab.doing)
        return None
    met = tries.lab.run_beside(tries.subject, tries.base, others)
    tries.noted([trial for trial, _ in met])
    suspects = Counter(job.key for trial, jobs in met if tries.differs(trial) for job in jobs)
    for key, _ in suspects.most_common(_MOST_NEIGHBOURS):
        neighbour, trials = next(job for job in others if job.key == key), list[Trial]()
        for number in range(1, 2 * MOST_ROUNDS):
            trials += tries.noted(
                [each for each, _ in tries.lab.run_beside(tries.subject, tries.base, [neighbour])]
            )
            if not (hits := sum(map(tries.differs, trials))) and number >= 2:
                break
            tries.control(max(1, len(trials) - len(tries.controls)))
            if search.is_significant(hits, len(trials), len(tries.controls)):
                return tries.finding("beside", trials, neighbour=neighbour)
    return None
