"""The tries that one investigation has made of a case, and the ways to make further ones."""

import dataclasses
import random
from collections.abc import Callable, Collection, Sequence
from typing import Any

from testrunner.app.diagnose import search
from testrunner.app.diagnose.lab import Lab, Probe, Subject, Trial
from testrunner.model import Job
from testrunner.protocol.case_ids import module_of
from testrunner.reporting import overview
from testrunner.reporting.findings import Cause, EarlierStep, Finding, Result

_MANY = 100  # tries for a rate, if they are quick
FEW = 12  # if they are not
_RATE_SHARE = 1 / 30  # of the budget, for one rate
STAGE_SHARE = 1 / 4  # of the time that is left, for one run of other modules
REPLAYS = 5
MOST_ROUNDS = 6


class Narrower(Exception):
    """One of the several cases that the subject stands for has failed. Its id is the argument."""


class Unsteady(Exception):
    """Tries under the same conditions have given different results."""


@dataclasses.dataclass(frozen=True)
class Clues:
    """What is known beforehand."""

    results: Collection[Result] = ("passed", "failed")  # those between which the case moves
    base: tuple[EarlierStep, ...] = ()  # what is to come before it in every try
    seed: int | None = None  # this and the next two are from a run in which it failed
    after: str = ""
    neighbours: Sequence[Job] = ()
    order: Sequence[str] = ()  # of the modules under plain pytest
    is_comparison: bool = False  # the subject is then kept as it is


class Tries:
    def __init__(self, lab: Lab, subject: Subject, clues: Clues) -> None:
        self.lab, self.subject, self.clues = lab, subject, clues
        self.base = Probe(clues.base)
        self.controls: list[Trial] = []  # the tries with nothing added
        self.usual: Result = "unknown"  # the result of those
        self.all: list[Trial] = []
        self.unchecked: list[str] = []  # stages that would have taken too long
        self.stages_left: list[str] = []
        self.so_far = Finding("unfinished", subject.job, subject.case)  # to report if the time runs out

    def run(self, probes: Sequence[Probe]) -> list[Trial]:
        return self.noted(self.lab.run(self.subject, probes))

    def noted(self, trials: list[Trial]) -> list[Trial]:
        self.all += trials
        for trial in () if self.clues.is_comparison else trials:
            if trial.result == "failed" and trial.case and len(trial.case.id) > len(self.subject.case):
                raise Narrower(trial.case.id)
        return trials

    def differs(self, trial: Trial) -> bool:
        return trial.result != self.usual and trial.result in self.clues.results

    def any_differs(self, trials: Sequence[Trial]) -> bool:
        return any(map(self.differs, trials))

    def control(self, count: int, others: Sequence[Probe] = ()) -> list[Trial]:
        """Try it with nothing added, mixed with `others`, so that a drift in time hits both alike."""
        probes = [*[self.base] * count, *others]
        random.Random(len(self.all)).shuffle(probes)
        trials = self.run(probes)
        self.controls += [trial for trial in trials if trial.probe is self.base]
        if self.any_differs(self.controls):
            raise Unsteady
        return [trial for trial in trials if trial.probe is not self.base]

    def affordable(self, like: Sequence[Trial]) -> int:
        seconds = min(overview.span(trial.job) for trial in like) / self.lab.at_once
        return max(FEW, min(_MANY, int(_RATE_SHARE * self.lab.budget / max(seconds, 0.001))))

    def confirmed(self, probe: Probe, *, is_patient: bool = False) -> list[Trial]:
        """New tries with this condition, if they show beyond chance that it changes the result. Otherwise none."""
        trials: list[Trial] = []
        for _ in range(MOST_ROUNDS * (3 if is_patient else 1)):
            trials += self.control(max(2, len(trials) + 7 - len(self.controls)), [probe] * 6)
            hits = sum(map(self.differs, trials))
            if search.is_significant(hits, len(trials), len(self.controls)):
                return trials
            if not (hits or is_patient):
                break
        return []

    def finding(self, kind: Cause, trials: Sequence[Trial] = (), **more: Any) -> Finding:
        """`trials` are those with the cause."""
        odd = list(filter(self.differs, trials))
        candidates = [*odd, *self.controls]
        telling = next((each for each in candidates if each.result == "failed"), candidates[0])
        found = Finding(
            kind,
            self.subject.job,
            self.subject.case,
            self.usual,
            odd[0].result if odd else "unknown",
            (len(odd), len(trials)),
            len(self.controls),
            telling.case.reason if telling.case else "",
            self.base.steps,
            seeds=telling.seeds,
        )
        return dataclasses.replace(found, **more)

    def after(self, steps: Sequence[EarlierStep], seed: int | None = None) -> Probe:
        return Probe((*self.base.steps, *steps), seed=seed)

    def narrowed(
        self, steps: list[EarlierStep], repeats: int, has_effect: Callable[[Sequence[Trial]], bool]
    ) -> list[EarlierStep]:
        """The fewest steps with the effect, first among these, and then among the cases of whole modules."""

        def triggers(lists: list[list[EarlierStep]]) -> list[bool]:
            trials = self.run([self.after(each) for each in lists for _ in range(repeats)])
            return [has_effect(trials[start : start + repeats]) for start in range(0, len(trials), repeats)]

        at_once = min(8, max(1, self.lab.at_once // repeats))
        steps = search.smallest(steps, triggers, at_once)
        if whole := {step.name for step in steps if step.kind == "run" and "::" not in step.name}:
            ran = (case.id for case in self.run([self.after(steps)])[0].job.cases)
            cases = [EarlierStep("run", case) for case in ran if module_of(case) in whole]
            rest = [step for step in steps if step.name not in whole]
            steps = search.smallest([*rest, *cases], triggers, at_once) if cases else steps
        return steps
