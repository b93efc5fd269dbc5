"""Finding out why one case has the result that it has.

The case is first tried by itself. If that always gives one result, conditions are added until the result changes,
narrowed to the fewest, and tried again beside tries without them. If it does not, seeds and chance are told apart.
"""

import dataclasses
import itertools
import random
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from testrunner.app.diagnose import search
from testrunner.app.diagnose.lab import Lab, OutOfTime, Probe, Subject, Trial
from testrunner.app.steps import chance
from testrunner.model import Job
from testrunner.reporting import overview
from testrunner.reporting.findings import Finding, Kind, Result, Step

_MANY = 100  # tries for a rate, if they are quick
_FEW = 12  # if they are not
_RATE_SHARE = 1 / 30  # of the budget, for one rate
_STAGE_SHARE = 1 / 4  # of the time that is left, for one run of other modules
_LONG = 32  # steps
_REPLAYS = 5
_HASH_SEEDS = 10
_MOST_ROUNDS = 6
_MOST_NEIGHBOURS = 3


class Narrower(Exception):
    """One of the several cases that the subject stands for has failed. Its id is the argument."""


class _Unsteady(Exception):
    """Tries under the same conditions have given different results."""


@dataclasses.dataclass(frozen=True)
class Clues:
    """What is known beforehand."""

    results: Collection[Result] = ("passed", "failed")  # those between which the case moves
    base: tuple[Step, ...] = ()  # what is to come before it in every try
    seed: int | None = None  # this and the next two are from a run in which it failed
    after: Sequence[range] = ()
    neighbours: Sequence[Job] = ()
    narrows: bool = True  # raise `Narrower`


class Investigation:
    def __init__(self, lab: Lab, subject: Subject, clues: Clues) -> None:
        self._lab, self._subject, self._clues = lab, subject, clues
        self._base = Probe(clues.base)
        self._plain: list[Trial] = []  # with nothing added
        self._all: list[Trial] = []
        self._usual: Result = "unknown"
        self._unchecked: list[str] = []
        self._so_far = Finding("unfinished", subject.job, subject.case)

    def conclude(self) -> Finding:
        self._lab.is_serial = False
        try:
            found = self._explain()
        except OutOfTime:
            found = self._so_far
            self._unchecked.append(self._lab.doing)
        if found.kind == "steady":
            found = dataclasses.replace(
                found, count=(0, sum(each.result == found.usual for each in self._all))
            )
        return dataclasses.replace(found, unchecked=tuple(self._unchecked))

    def _explain(self) -> Finding:
        self._lab.doing = "by itself"
        self._plain = self._run([dataclasses.replace(self._base, seed=self._clues.seed)])
        self._usual = self._plain[0].result
        self._so_far = self._finding("steady")
        if self._usual not in self._clues.results:
            return self._so_far
        try:
            return self._by_conditions()
        except _Unsteady:
            if (found := self._by_chance()).kind != "copies":
                return found
        # It is steady one try at a time, so the cause of the user's failure may yet be another.
        self._so_far = found
        try:
            return self._by_conditions()
        except _Unsteady:
            return self._by_chance()

    def _by_conditions(self) -> Finding:
        self._control(2)
        stages: list[Callable[[], Finding | None]] = [self._in_its_module, self._in_fresh_interpreters]
        if self._usual == "passed" or "passed" not in self._clues.results:
            stages += [self._many_times, self._beside_other_jobs]
        # What plain pytest does differently is the likelier cause of a case that fails by itself.
        stages.insert(
            len(stages) if self._usual == "passed" and self._clues.narrows else 1, self._with_other_modules
        )
        return next(filter(None, (stage() for stage in stages)), self._so_far)

    # Tries

    def _run(self, probes: Sequence[Probe]) -> list[Trial]:
        return self._noted(self._lab.run(self._subject, probes))

    def _noted(self, trials: list[Trial]) -> list[Trial]:
        self._all += trials
        for trial in trials if self._clues.narrows else ():
            if trial.result == "failed" and trial.case and len(trial.case.id) > len(self._subject.case):
                raise Narrower(trial.case.id)
        return trials

    def _differs(self, trial: Trial) -> bool:
        return trial.result != self._usual and trial.result in self._clues.results

    def _control(self, count: int, others: Sequence[Probe] = ()) -> list[Trial]:
        """Try it with nothing added, mixed with `others`, so that a drift in time hits both alike."""
        probes = [*[self._base] * count, *others]
        random.Random(len(self._all)).shuffle(probes)
        trials = self._run(probes)
        self._plain += [trial for trial in trials if trial.probe is self._base]
        if any(map(self._differs, self._plain)):
            raise _Unsteady
        return [trial for trial in trials if trial.probe is not self._base]

    def _affordable(self) -> int:
        seconds = min(overview.span(trial.job) for trial in self._plain) / self._lab.at_once
        return max(_FEW, min(_MANY, int(_RATE_SHARE * self._lab.budget / max(seconds, 0.001))))

    def _confirmed(self, probe: Probe) -> list[Trial]:
        """New tries with this condition, if they show beyond chance that it changes the result. Otherwise none."""
        trials: list[Trial] = []
        for _ in range(_MOST_ROUNDS):
            trials += self._control(max(2, len(trials) + 7 - len(self._plain)), [probe] * 6)
            hits = sum(map(self._differs, trials))
            if not hits or search.is_significant(hits, len(trials), len(self._plain)):
                return trials if hits else []
        return []

    def _finding(self, kind: Kind, trials: Sequence[Trial] = (), **more: Any) -> Finding:
        """`trials` are those with the cause."""
        odd = list(filter(self._differs, trials))
        telling = next(
            (each for each in (*odd, *self._plain) if each.result == "failed"), (*odd, *self._plain)[0]
        )
        found = Finding(
            kind,
            self._subject.job,
            self._subject.case,
            self._usual,
            odd[0].result if odd else "unknown",
            (len(odd), len(trials)),
            len(self._plain),
            telling.case.reason if telling.case else "",
            self._base.steps,
            seeds=telling.seeds,
        )
        return dataclasses.replace(found, **more)

    # What else happens in its process

    def _after(self, steps: Sequence[Step], seed: int | None = None) -> Probe:
        return Probe((*self._base.steps, *steps), seed=seed)

    def _own_cases(self) -> Iterator[list[Step]]:
        self._lab.doing = "after the earlier cases of its module"
        before = [] if self._base.steps else self._lab.cases_before(self._subject)
        seen = [case for span in self._clues.after for case in before[max(0, span.start - 1) : span.stop - 1]]
        for cases in filter(None, dict.fromkeys([tuple(seen), tuple(before)])):
            yield [Step("run", case) for case in cases]

    def _other_modules(self) -> Iterator[list[Step]]:
        """As in plain pytest: all are imported, and the earlier ones have run. The nearest are tried first."""
        own = self._subject.job
        plain = (
            job
            for job in self._lab.jobs
            if job.settings.framework == "pytest" and not job.settings.distributed
        )
        seconds = {module: job.estimate for job in plain for module in job.modules}
        imports = [Step("import", module) for module in seconds if module not in own.modules]
        self._lab.doing = "with the other modules imported"
        yield from filter(None, [imports])
        earlier = list(itertools.takewhile(lambda module: module != self._subject.module, seconds))
        earlier = [module for module in earlier if module not in own.modules]
        self._lab.doing, count = "after the earlier modules", 0
        while count < len(earlier):
            count = min(len(earlier), 4 * count or 1)
            if sum(seconds[module] for module in earlier[-count:]) > _STAGE_SHARE * self._lab.seconds_left:
                self._unchecked.append("after all the earlier modules")
                return
            yield [*imports * (count == len(earlier)), *(Step("run", module) for module in earlier[-count:])]

    def _in_its_module(self) -> Finding | None:
        return next(filter(None, map(self._by_steps, self._own_cases())), None)

    def _with_other_modules(self) -> Finding | None:
        return next(filter(None, map(self._by_steps, self._other_modules())), None)

    def _by_steps(self, steps: list[Step]) -> Finding | None:
        if len(steps) > _LONG and self._lab.at_once > 1:  # most causes are one step, which halves find sooner
            halves = [steps[len(steps) // 2 :], steps[: len(steps) // 2]]
            for half, trial in zip(halves, self._run(list(map(self._after, halves))), strict=True):
                if self._differs(trial) and (found := self._by_fewest(half, [trial])):
                    return found
        first = self._run([self._after(steps, self._clues.seed), self._after(steps)])
        if not (odd := sum(map(self._differs, first))):
            return None
        return (self._by_seed(first, steps) if odd == 1 else None) or self._by_fewest(steps, first)

    def _by_fewest(self, steps: list[Step], first: list[Trial]) -> Finding | None:
        """`first` are the tries that have shown an effect of the steps."""
        self._lab.doing = "after fewer of those that change its result"
        earlier, self._so_far = self._so_far, self._finding("steps", first, steps=tuple(steps))
        for repeats in (1, 8):  # the second pass is for a cause that works only at times
            fewest = self._narrowed(steps, repeats, lambda trials: any(map(self._differs, trials)))
            if trials := self._confirmed(self._after(fewest)):
                return self._finding("steps", trials, steps=tuple(fewest))
            if not (trials := self._confirmed(self._after(steps))):
                self._so_far = earlier
                return None
            self._so_far = self._finding("steps", trials, steps=tuple(steps))
        return self._so_far

    def _narrowed(
        self, steps: list[Step], repeats: int, has_effect: Callable[[Sequence[Trial]], bool]
    ) -> list[Step]:
        """The fewest steps with the effect, first among these, and then among the cases of whole modules."""

        def triggers(lists: list[list[Step]]) -> list[bool]:
            trials = self._run([self._after(each) for each in lists for _ in range(repeats)])
            return [has_effect(trials[start : start + repeats]) for start in range(0, len(trials), repeats)]

        at_once = min(8, max(1, self._lab.at_once // repeats))
        steps = search.smallest(steps, triggers, at_once)
        if whole := {step.name for step in steps if step.kind == "run" and "::" not in step.name}:
            ran = (case.id for case in self._run([self._after(steps)])[0].job.cases)
            cases = [Step("run", case) for case in ran if case.partition("::")[0] in whole]
            rest = [step for step in steps if step.name not in whole]
            steps = search.smallest([*rest, *cases], triggers, at_once) if cases else steps
        return steps

    # How and where its process runs

    def _in_fresh_interpreters(self) -> Finding | None:
        self._lab.doing = "in fresh interpreters, with other hash seeds"
        fresh = dataclasses.replace(self._base, is_fresh=True)
        hashes = [dataclasses.replace(fresh, hash=chance.new_seed()) for _ in range(_HASH_SEEDS - 1)]
        same, *others = trials = self._run([fresh, *hashes])
        if self._differs(same):
            confirmed = self._confirmed(fresh)
            return self._finding("fork", confirmed) if confirmed else None
        odd = next(filter(self._differs, others), None)
        if odd and (confirmed := self._confirmed(odd.probe)) and all(map(self._differs, confirmed)):
            failures = sum(trial.result == "failed" for trial in trials)
            return self._finding("hash", confirmed, count=(failures, len(trials)))
        return None

    def _many_times(self) -> None:
        self._lab.doing = "by itself, many times"
        for _ in range(0, self._affordable(), 2 * self._lab.cores):
            self._control(2 * self._lab.cores)

    def _beside_other_jobs(self) -> Finding | None:
        self._lab.doing = "beside other jobs"
        others = self._clues.neighbours or [job for job in self._lab.jobs if job.key != self._subject.job.key]
        if self._lab.cores < 2 or not others:
            return None
        if (
            sum(job.estimate for job in others) / (self._lab.cores - 1)
            > _STAGE_SHARE * self._lab.seconds_left
        ):
            self._unchecked.append(self._lab.doing)
            return None
        met = self._lab.run_beside(self._subject, self._base, others)
        self._noted([trial for trial, _ in met])
        suspects = Counter(job.key for trial, jobs in met if self._differs(trial) for job in jobs)
        for key, _ in suspects.most_common(_MOST_NEIGHBOURS):
            neighbour, trials = next(job for job in others if job.key == key), list[Trial]()
            for number in range(1, 2 * _MOST_ROUNDS):
                trials += self._noted(
                    [each for each, _ in self._lab.run_beside(self._subject, self._base, [neighbour])]
                )
                if not (hits := sum(map(self._differs, trials))) and number >= 2:
                    break
                self._control(max(1, len(trials) - len(self._plain)))
                if search.is_significant(hits, len(trials), len(self._plain)):
                    return self._finding("beside", trials, neighbour=neighbour)
        return None

    # Chance

    def _by_chance(self) -> Finding:
        """Copies of a case may get in each other's way, so from here on they run one at a time."""
        earlier, self._lab.is_serial = self._plain, True
        self._so_far = self._rate("chance", earlier)
        if found := self._by_seed(earlier, []):
            return found
        self._lab.doing, count = "by itself, many times", self._affordable()
        alone, together = list[Trial](), list[Trial]()
        for _ in range(_MOST_ROUNDS):
            self._plain = alone = alone + self._run([self._base] * count)
            if len({trial.result for trial in alone}) > 1:
                return self._rate("chance", alone)
            self._usual = alone[0].result
            if earlier[0].result == "passed" and self._differs(earlier[0]):
                return self._finding("leaves", usual="passed", other=self._usual)
            self._lab.is_serial = False
            together += self._run([self._base] * count)
            self._lab.is_serial = True
            if not (hits := sum(map(self._differs, together))):
                break
            if search.is_significant(hits, len(together), len(alone)):
                return self._finding("copies", together)
        return self._rate("chance", [*earlier, *alone, *together])

    def _rate(self, kind: Kind, trials: Sequence[Trial]) -> Finding:
        """How often it fails, or else how often it has the rarer of its results."""
        results = Counter(
            trial.result for trial in (*trials, *self._all) if trial.result in self._clues.results
        )
        self._usual = min(results, key=lambda result: (result == "failed", -results[result]))
        odd = next(filter(self._differs, self._all))
        found = self._finding(kind, [odd, *trials])
        return dataclasses.replace(found, count=(sum(map(self._differs, trials)), len(trials)))

    def _by_seed(self, trials: Sequence[Trial], steps: list[Step]) -> Finding | None:
        """`trials` have two results. Their seeds are the cause if each gives its result again and again."""
        self._lab.doing = "with the same random seeds again"
        by_result = {trial.result: trial for trial in reversed(trials) if trial.result in self._clues.results}
        expected = {trial.seeds.random: result for result, trial in by_result.items()}
        for repeats in (1, _REPLAYS):
            seeds = random.Random(repeats).sample([*expected] * repeats, len(expected) * repeats)
            replays = self._run([self._after(steps, seed) for seed in seeds])
            if len(expected) < 2 or any(each.result != expected[each.seeds.random] for each in replays):
                return None
        self._base = self._after(steps)
        self._so_far = self._rate("seed", trials)
        self._lab.is_serial = False
        self._so_far = self._rate("seed", [*trials, *self._run([self._base] * self._affordable())])
        return self._with_seeder(self._so_far)

    def _with_seeder(self, found: Finding) -> Finding:
        """Add what would make its generators the same in each process, as happens under plain pytest."""
        fixed = set.intersection(*(trial.generators for trial in self._all[-2:]))

        def pinned(trials: Sequence[Trial]) -> set[str]:
            names = {name for name, _ in set.intersection(*(trial.generators for trial in trials))}
            return names - {name for name, _ in fixed}

        def hides_it(trials: Sequence[Trial]) -> bool:
            return bool(pinned(trials)) and len({trial.result for trial in trials}) == 1

        assert found.seeds
        for steps in itertools.chain(self._own_cases(), self._other_modules()):
            if not hides_it(self._run([self._after(steps, found.seeds.random), self._after(steps)])):
                continue
            fewest = self._narrowed(steps, 2, lambda trials: bool(pinned(trials)))
            trials = self._run([self._after(fewest, found.seeds.random), *[self._after(fewest)] * _FEW])
            if hides_it(trials):
                return dataclasses.replace(
                    found, steps=tuple(fewest), generators=tuple(sorted(pinned(trials)))
                )
        return found
