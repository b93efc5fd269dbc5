"""Explaining a case whose result changes from try to try: by its seed, by its copies, or by chance."""

import dataclasses
import itertools
import random
from collections import Counter
from collections.abc import Sequence

from testrunner.app.diagnose import earlier_steps, search
from testrunner.app.diagnose.lab import Trial
from testrunner.app.diagnose.tries import FEW, MOST_ROUNDS, REPLAYS, Tries
from testrunner.reporting.findings import Cause, EarlierStep, Finding


def by_chance(tries: Tries) -> Finding:
    """Copies of a case may get in each other's way, so from here on they run one at a time."""
    earlier, tries.lab.is_serial = tries.controls, True
    tries.so_far = dataclasses.replace(_rate(tries, "chance", earlier), is_sure=False)
    tries.stages_left = []
    if found := by_seed(tries, earlier, []):
        return found
    tries.lab.doing, count = "many times by itself", tries.affordable(tries.controls)
    alone, together = list[Trial](), list[Trial]()
    for _ in range(MOST_ROUNDS):
        tries.controls = alone = alone + tries.run([tries.base] * count)
        if len({trial.result for trial in alone}) > 1:
            return _rate(tries, "chance", alone)
        tries.usual = alone[0].result
        if earlier[0].result == "passed" and tries.differs(earlier[0]):
            return tries.finding("leaves", usual="passed", other=tries.usual)
        tries.lab.is_serial = False
        together += tries.run([tries.base] * count)
        tries.lab.is_serial = True
        if not (hits := sum(map(tries.differs, together))):
            break
        if search.is_significant(hits, len(together), len(alone)):
            return tries.finding("copies", together)
    return _rate(tries, "chance", [*earlier, *alone, *together])


def _rate(tries: Tries, kind: Cause, trials: Sequence[Trial]) -> Finding:
    """How often it fails, or else how often it has the rarer of its results."""
    results = Counter(trial.result for trial in (*trials, *tries.all) if trial.result in tries.clues.results)
    tries.usual = min(results, key=lambda result: (result == "failed", -results[result]))
    odd = next(filter(tries.differs, tries.all))
    found = tries.finding(kind, [odd, *trials])
    return dataclasses.replace(found, count=(sum(map(tries.differs, trials)), len(trials)))


def by_seed(tries: Tries, trials: Sequence[Trial], steps: list[EarlierStep]) -> Finding | None:
    """`trials` have two results. Their seeds are the cause if each gives its result again and again."""
    by_result = {trial.result: trial for trial in reversed(trials) if trial.result in tries.clues.results}
    expected = {trial.seeds.random: result for result, trial in by_result.items()}
    for repeats in (1, REPLAYS):
        seeds = random.Random(repeats).sample([*expected] * repeats, len(expected) * repeats)
        replays = tries.run([tries.after(steps, seed) for seed in seeds])
        if len(expected) < 2 or any(each.result != expected[each.seeds.random] for each in replays):
            return None
    tries.base = tries.after(steps)
    tries.so_far = _rate(tries, "seed", trials)
    tries.lab.is_serial = False
    tries.so_far = _rate(
        tries, "seed", [*trials, *tries.run([tries.base] * tries.affordable(tries.controls))]
    )
    return _with_seeder(tries, tries.so_far)


def _with_seeder(tries: Tries, found: Finding) -> Finding:
    """Add what would make its generators the same in each process, as happens under plain pytest."""
    fixed = set.intersection(*(trial.generators for trial in tries.all[-2:]))

    def pinned(trials: Sequence[Trial]) -> set[str]:
        names = {name for name, _ in set.intersection(*(trial.generators for trial in trials))}
        return names - {name for name, _ in fixed}

    def hides_it(trials: Sequence[Trial]) -> bool:
        return bool(pinned(trials)) and len({trial.result for trial in trials}) == 1

    assert found.seeds
    tries.lab.doing, tries.stages_left = "after other cases, which may seed it", []
    for steps in itertools.chain(
        earlier_steps.own_cases(tries), earlier_steps.imports(tries), earlier_steps.earlier_modules(tries)
    ):
        if not hides_it(tries.run([tries.after(steps, found.seeds.random), tries.after(steps)])):
            continue
        fewest = tries.narrowed(steps, 2, lambda trials: bool(pinned(trials)))
        trials = tries.run([tries.after(fewest, found.seeds.random), *[tries.after(fewest)] * FEW])
        if hides_it(trials):
            return dataclasses.replace(found, steps=tuple(fewest), generators=tuple(sorted(pinned(trials))))
    return found
