"""Finding out why one case has the result that it has.

The case is first tried by itself. If that always gives one result, conditions are added until the result changes,
narrowed to the fewest, and tried again beside tries without them. If it does not, seeds and chance are told apart.
"""

import dataclasses
import itertools
import random
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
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
_SURE_HITS = 7  # tries that should show an effect so often, and never do, rule it out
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
    order: Sequence[str] = ()  # of the modules under plain pytest
    is_comparison: bool = False  # the subject is then kept as it is


class Investigation:
    def __init__(self, lab: Lab, subject: Subject, clues: Clues) -> None:
        self._lab, self._subject, self._clues = lab, subject, clues
        self._base = Probe(clues.base)
        self._plain: list[Trial] = []  # with nothing added
        self._all: list[Trial] = []
        self._usual: Result = "unknown"
        self._unchecked: list[str] = []
        self._stages_left: list[str] = []
        self._so_far = Finding("unfinished", subject.job, subject.case)

    def conclude(self) -> Finding:
        self._lab.is_serial = False
        self._lab.first_seed = chance.new_seed() if self._clues.seed is None else self._clues.seed
        try:
            found = self._explain()
        except OutOfTime as stopped:
            case, seconds = stopped.args
            found = dataclasses.replace(
                self._so_far, stuck=(case, seconds) if seconds > self._lab.budget / 4 else None
            )
            self._unchecked += self._stages_left
        if found.kind == "steady":
            found = dataclasses.replace(
                found, count=(0, sum(each.result == found.usual for each in self._all))
            )
        conftests = self._lab.own_conftests(
            self._subject, [step for step in found.steps if step.kind == "import"]
        )
        return dataclasses.replace(found, unchecked=tuple(self._unchecked), conftests=tuple(conftests))

    def _explain(self) -> Finding:
        self._lab.doing = "by itself"
        self._plain = self._run([dataclasses.replace(self._base, seed=self._lab.first_seed)])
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
        """The stages are in the order of their likelihood and cost."""
        stages: dict[str, Callable[[], Finding | None]] = {
            "by itself": lambda: self._by_itself(2),
            "after the earlier cases of its module": lambda: self._by_any(self._own_cases()),
            "with the other modules imported": lambda: self._by_any(self._imports()),
            "in fresh interpreters, with other hash seeds": self._in_fresh_interpreters,
        }
        if self._usual != "failed":
            stages["many times by itself"] = lambda: self._by_itself(self._affordable(self._plain))
            stages["many times in its module"] = self._often_in_its_module
        if self._usual != "failed" or self._clues.is_comparison:
            stages["beside other jobs"] = self._beside_other_jobs
        if self._usual != "passed" or self._clues.is_comparison:
            stages["by itself under plain pytest"] = self._under_plain_pytest
        stages["after the earlier modules"] = lambda: self._by_any(self._earlier_modules())
        self._stages_left = list(stages)
        for self._lab.doing, stage in stages.items():
            if found := stage():
                return found
            self._stages_left.pop(0)
        return self._so_far

    # Tries

    def _run(self, probes: Sequence[Probe]) -> list[Trial]:
        return self._noted(self._lab.run(self._subject, probes))

    def _noted(self, trials: list[Trial]) -> list[Trial]:
        self._all += trials
        for trial in () if self._clues.is_comparison else trials:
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

    def _affordable(self, like: Sequence[Trial]) -> int:
        seconds = min(overview.span(trial.job) for trial in like) / self._lab.at_once
        return max(_FEW, min(_MANY, int(_RATE_SHARE * self._lab.budget / max(seconds, 0.001))))

    def _confirmed(self, probe: Probe, *, is_patient: bool = False) -> list[Trial]:
        """New tries with this condition, if they show beyond chance that it changes the result. Otherwise none."""
        trials: list[Trial] = []
        for _ in range(_MOST_ROUNDS * (3 if is_patient else 1)):
            trials += self._control(max(2, len(trials) + 7 - len(self._plain)), [probe] * 6)
            hits = sum(map(self._differs, trials))
            if search.is_significant(hits, len(trials), len(self._plain)):
                return trials
            if not (hits or is_patient):
                break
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
        before = [] if self._base.steps else self._lab.cases_before(self._subject)
        seen = [case for span in self._clues.after for case in before[max(0, span.start - 1) : span.stop - 1]]
        for cases in filter(None, dict.fromkeys([tuple(seen), tuple(before)])):
            yield [Step("run", case) for case in cases]

    def _other_modules(self) -> dict[str, float]:
        """The modules that plain pytest would run too, with their expected seconds. The subject's is among them."""
        plain = (
            job
            for job in self._lab.jobs
            if job.settings.framework == "pytest" and not job.settings.distributed
        )
        seconds = {module: job.estimate for job in plain for module in job.modules}
        return {module: seconds[module] for module in (*self._clues.order, *seconds) if module in seconds}

    def _imports(self) -> list[list[Step]]:
        steps = [
            Step("import", module)
            for module in self._other_modules()
            if module not in self._subject.job.modules
        ]
        return [steps] if steps else []

    def _earlier_modules(self) -> Iterator[list[Step]]:
        """The nearest are tried first. At last all have run, and the rest are imported, as in plain pytest."""
        seconds, count = self._other_modules(), 0
        before = itertools.takewhile(lambda module: module != self._subject.module, seconds)
        earlier = [module for module in before if module not in self._subject.job.modules]
        while count < len(earlier):
            count = min(len(earlier), 4 * count or 1)
            if sum(seconds[module] for module in earlier[-count:]) > _STAGE_SHARE * self._lab.seconds_left:
                self._unchecked.append("after all the earlier modules")
                return
            imports = self._imports()[0] if count == len(earlier) else []
            yield [*imports, *(Step("run", module) for module in earlier[-count:])]

    def _by_any(self, candidates: Iterable[list[Step]]) -> Finding | None:
        return next(filter(None, map(self._by_steps, candidates)), None)

    def _often_in_its_module(self) -> Finding | None:
        """For an earlier case that has its effect only at times."""
        for steps in list(self._own_cases())[-1:]:
            trials: list[Trial] = []
            while not trials or len(trials) < self._affordable(trials):
                trials += self._run([self._after(steps)] * 2 * self._lab.at_once)
                if any(map(self._differs, trials)):
                    return self._by_seed(trials, steps) or self._by_fewest(steps, trials)
        return None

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
        earlier = self._so_far
        self._so_far = self._finding("steps", first, steps=tuple(steps), is_sure=False)
        fewest = self._narrowed(steps, 1, self._any_differs)
        trials = self._confirmed(self._after(fewest))
        if trials and (len(fewest) == 1 or all(map(self._differs, trials))):
            return self._finding("steps", trials, steps=tuple(fewest))
        # The cause works only at times, so single tries have misled the search.
        steps = fewest if trials else steps
        if not (trials := trials or self._confirmed(self._after(steps), is_patient=True)):
            self._so_far = earlier
            return None
        self._so_far = self._finding("steps", trials, steps=tuple(steps), is_fewest=False)
        fewest = self._narrowed(
            steps, _SURE_HITS * len(trials) // sum(map(self._differs, trials)), self._any_differs
        )
        trials = self._confirmed(self._after(fewest), is_patient=True)
        return self._finding("steps", trials, steps=tuple(fewest)) if trials else self._so_far

    def _any_differs(self, trials: Sequence[Trial]) -> bool:
        return any(map(self._differs, trials))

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

    def _by_itself(self, count: int) -> None:
        for done in range(0, count, 2 * self._lab.cores):
            self._control(min(count - done, 2 * self._lab.cores))

    def _under_plain_pytest(self) -> Finding | None:
        results = (self._lab.under_plain_pytest(self._subject, self._base.steps) for _ in range(_REPLAYS))
        if (first := next(results)) == self._usual or first not in self._clues.results:
            return None
        if all(result == first for result in results):
            return self._finding("runner", other=first, count=(_REPLAYS, _REPLAYS))
        return None

    def _beside_other_jobs(self) -> Finding | None:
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
        self._so_far = dataclasses.replace(self._rate("chance", earlier), is_sure=False)
        self._stages_left = []
        if found := self._by_seed(earlier, []):
            return found
        self._lab.doing, count = "many times by itself", self._affordable(self._plain)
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
        self._so_far = self._rate("seed", [*trials, *self._run([self._base] * self._affordable(self._plain))])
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
        self._lab.doing, self._stages_left = "after other cases, which may seed it", []
        for steps in itertools.chain(self._own_cases(), self._imports(), self._earlier_modules()):
            if not hides_it(self._run([self._after(steps, found.seeds.random), self._after(steps)])):
                continue
            fewest = self._narrowed(steps, 2, lambda trials: bool(pinned(trials)))
            trials = self._run([self._after(fewest, found.seeds.random), *[self._after(fewest)] * _FEW])
            if hides_it(trials):
                return dataclasses.replace(
                    found, steps=tuple(fewest), generators=tuple(sorted(pinned(trials)))
                )
        return found
