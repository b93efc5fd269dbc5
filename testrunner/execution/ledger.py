"""Tracking one job across its attempts, so that every case it collected ends with exactly one verdict."""

from collections import defaultdict
from collections.abc import Callable

from msgspec.structs import replace

from testrunner.execution.tasks import Ending, Task
from testrunner.model import Job, Settings
from testrunner.protocol import places
from testrunner.protocol.journal import Backend, Collected, Outcome
from testrunner.record import Attempt, CaseResult, JobResult, Purpose

MOST_CRASHES = 50  # timeouts count too
_MOST_STALLS = 2  # rounds in a row that bring no verdict
_MOST_LOSSES = 3

# Fits settings to the hardware. Returns them, and a result to report instead if they cannot run.
Admit = Callable[[Settings], tuple[Settings, CaseResult | None]]


class Ledger:
    def __init__(self, job: Job, quarantined: Callable[[str], bool] = lambda _: False) -> None:
        self.job = job
        self.active = 0  # tasks that are waiting or running
        self._quarantined = quarantined
        self._issued = 0
        self._attempts: dict[int, Attempt] = {}
        self._cases: dict[str, int] = {}
        self._collected: Collected | None = None
        self._ranked: dict[str, tuple[Backend, int]] = {}
        self._results: dict[str, CaseResult] = {}
        self._tries: dict[str, tuple[CaseResult, ...]] = {}
        self._runs: dict[int, Collected] = {}  # by attempt
        self._turns: dict[int, dict[str, int]] = {}  # by attempt and case: how many cases ran before it
        self._worked: set[int] = set()  # the attempts that were given cases
        self._avoid: dict[str, str] = {}  # see `Task.avoid`
        self._repeated: dict[int, set[str]] = {}  # by attempt: the cases that it ran before it started again
        self._progress = True
        self._stalls = self._crashes = self._losses = 0
        self._stopped = ""
        self._gave_way: list[Task] = []  # in this round
        self._set_aside: dict[str, CaseResult] = {}  # the failures of those attempts

    def issue(self, purpose: Purpose = "first", **fields: object) -> Task:
        self.active += 1
        self._issued += 1
        return replace(
            Task(self.job, self.job.settings, self._issued - 1, purpose, avoid=self._avoid), **fields
        )

    def collected(self, task: Task, collected: Collected) -> None:
        self._runs[task.number] = collected
        self._turns.pop(task.number, None)
        if collected.run:
            self._worked.add(task.number)
        if collected.cases is not None:
            self._collected = collected
            self._ranked.update(collected.ranked)
            for name in collected.cases:
                self._cases.setdefault(name, len(self._cases))

    def record(self, task: Task, result: CaseResult) -> tuple[CaseResult, bool] | None:
        """Store a result. Returns it and whether the case will be retried, or None if it is ignored."""
        name = result.id
        has_died = result.outcome in (Outcome.CRASHED, Outcome.TIMED_OUT)
        if name in self._repeated.get(task.number, ()) and not has_died:
            return None
        facts: dict[str, object] = {"attempt": task.number, "quarantined": self._quarantined(name)}
        if result.outcome.is_failure or result.earlier:
            facts |= self._circumstances(task, name)
        reruns = tuple(replace(each, **facts) for each in result.earlier)  # tries that a plugin repeated
        result = replace(result, earlier=(), **facts)
        known, tries = self._results.get(name), self._tries.get(name, ())
        was_skipped = known and known.outcome is Outcome.SKIPPED and known.attempt != task.number
        if was_skipped and result.outcome is not Outcome.SKIPPED and self._is_dependent():
            known = None  # what it depends on has passed this time
        # A project's own loop may run a case twice. As in pytest, one failure then decides.
        if known and (known.outcome.is_failure or not result.outcome.is_failure):
            return None
        if tries and tries[-1].attempt == task.number:
            return None
        if name not in self._cases:
            if task.purpose == "help" and task.number not in self._worked:
                return None
            self._results[name] = replace(result, earlier=reruns)
            return self._results[name], False
        self._progress = True
        self._crashes += has_died
        self._results.pop(name, None)
        tries = known.earlier if known else self._tries.pop(name, ())
        retried = len({each.attempt for each in tries} - {task.number})
        if result.outcome.is_failure and retried < self.job.settings.retries:
            self._tries[name] = (*tries, *reruns, result)
            return result, True
        if retried and not result.outcome.is_failure and result.outcome is not Outcome.PASSED:
            reason = f"{tries[-1].reason} (its retry was {result.outcome.value})"
            result, tries, reruns = replace(tries[-1], reason=reason), tries[:-1], (*reruns, result)
        self._results[name] = replace(result, earlier=(*tries, *reruns))
        return self._results[name], False

    def _circumstances(self, task: Task, case: str) -> dict[str, object]:
        """What it takes to repeat a failure."""
        seeds, collected = task.job.seeds, self._runs.get(task.number)
        if task.number not in self._turns and collected:
            self._turns[task.number] = {name: turn for turn, name in enumerate(collected.run)}
        earlier = self._turns.get(task.number, {}).get(case, 0)
        after = places.first(collected.places, earlier) if collected else ""
        return {"seeds": seeds and seeds.of_attempt(task.number), "after": after}

    def restart(self, task: Task, ending: Ending) -> Task | None:
        """Return the task to run again if its server died or imported too much. If None, call `ended`.

        The module's earlier cases run again, because later ones may build on them, but keep their first verdict.
        A module that offered its cases to helpers does not restart: another attempt runs the rest.
        """
        self._avoid = self._avoid | ending.avoid
        if not ending.must_restart or self._is_shared(task):
            return None
        self._repeated[task.number] = self._decided_by(task)
        return replace(task, avoid=self._avoid, restarts=task.restarts + 1)

    def _is_shared(self, task: Task) -> bool:
        return task.purpose == "help" or (task.offers_cases and task.number in self._worked)

    def _decided_by(self, task: Task) -> set[str]:
        latest = [*self._results.values(), *(tries[-1] for tries in self._tries.values())]
        return {each.id for each in latest if each.attempt == task.number} | self._repeated.get(
            task.number, set()
        )

    def _alone(self, task: Task) -> Task:
        """A task in place of one that gave way. As after a restart, its earlier cases keep their verdict."""
        again = replace(task, number=self.issue().number, avoid=self._avoid, restarts=0, alone=True)
        self._repeated[again.number] = self._decided_by(task)
        return again

    def ended(self, task: Task, ending: Ending, attempt: Attempt) -> None:
        self.active -= 1
        self._attempts[task.number] = attempt
        # pytest's -x knows nothing of the failures that are quarantined, or that may yet pass on a retry.
        if not ending.by_failures or any(result.blocks for result in self._results.values()):
            self._stopped = self._stopped or ending.stopped
        if ending.redo:
            for name, result in list(self._results.items()):
                if result.attempt == task.number and result.outcome.is_green and name in self._cases:
                    del self._results[name]
                    if tries := tuple(each for each in result.earlier if each.attempt != task.number):
                        self._tries[name] = tries
        if ending.gave_way:
            self._gave_way.append(task)
            if failure := ending.failure:
                self._set_aside[failure.id] = replace(
                    failure, attempt=task.number, quarantined=self._quarantined(failure.id)
                )
            self._progress = True
        if ending.lost:
            self._losses += 1
            self._progress = True
            if self._losses > _MOST_LOSSES:
                self._stopped = f"its worker was lost {self._losses} times"

    def next_round(self, admit: Admit) -> tuple[list[Task], list[CaseResult]]:
        """Once no task is active, return tasks for the unfinished cases, and results for refused ones."""
        if self._stopped:
            return [], []
        gave_way, self._gave_way = self._gave_way, []
        if whole := [task for task in gave_way if not self._is_shared(task)]:
            return list(map(self._alone, whole)), []
        if self._collected is None:
            return [self.issue()] if self._losses and not self._results else [], []
        self._stalls = 0 if self._progress else self._stalls + 1
        self._progress = False
        if self._stalls > _MOST_STALLS:
            self._stopped = "no new process got as far as this case"
        elif self._crashes > MOST_CRASHES:
            self._stopped = f"the module crashed or timed out more than {MOST_CRASHES} times"
        groups: dict[tuple[tuple[Backend, int] | None, str], dict[str, int]] = defaultdict(dict)
        each_alone = self.job.settings.isolation == "case" and not self._is_dependent()
        for name, place in self._cases.items():
            if name not in self._results and not self._stopped:
                groups[self._ranked.get(name), name if each_alone else ""][name] = place
        tasks, settled = [], []
        for (ranks, _), only in groups.items():
            settings, refusal = self.job.settings, None
            if ranks:
                settings, refusal = admit(
                    replace(settings, launch="ranks", backend=ranks[0], world_size=ranks[1])
                )
            if refusal:
                settled += [replace(refusal, id=name) for name in only]
                continue
            purpose: Purpose = (
                "retry" if only.keys() <= self._tries.keys() else "ranked" if ranks else "resume"
            )
            if not ranks and self._is_dependent():
                only = self._with_green_cases(only)
            tasks.append(
                self.issue(
                    purpose,
                    settings=settings,
                    only=only,
                    expected=len(self._cases),
                    marked=bool(ranks),
                    alone=bool(gave_way),
                )
            )
        self._results.update((result.id, result) for result in settled)
        return tasks, settled

    def _is_dependent(self) -> bool:
        return bool(self._collected and self._collected.dependent)

    def _with_green_cases(self, only: dict[str, int]) -> dict[str, int]:
        """Add the green cases: those in `only` may need passed ones, and skipped ones may need `only`."""
        green = {name for name, result in self._results.items() if result.outcome.is_green}
        wanted = only.keys() | (green - self._ranked.keys())
        return {name: place for name, place in self._cases.items() if name in wanted}

    def close(self, reason: str) -> JobResult:
        """Return the job's result. Each case without a verdict is reported as not run, with `reason`."""
        reason = self._stopped or reason
        results = dict(self._results)
        for name, tries in self._tries.items():
            results[name] = replace(tries[-1], earlier=tries[:-1])
        for name, failure in self._set_aside.items() if reason else ():
            if name not in results and (name in self._cases or self._collected is None):
                results[name] = failure
        if self._collected is None and not results:
            outcome = (
                Outcome.ERRORED if self.job.broken else Outcome.SKIPPED if self.job.skip else Outcome.NOT_RUN
            )
            results = {
                name: CaseResult(name, outcome, reason=self.job.skip or reason) for name in self.job.modules
            }
        cases = [
            results.pop(name) if name in results else CaseResult(name, Outcome.NOT_RUN, reason=reason)
            for name in self._cases
        ]
        never_started = Attempt(0.0, 0.0)
        attempts = tuple(
            self._attempts.get(number, never_started) for number in range(max(self._attempts, default=-1) + 1)
        )
        result = JobResult(self.job, (*cases, *results.values()), attempts)
        if seen := self._collected:
            return replace(
                result,
                collected=seen.total,
                digest=seen.digest,
                ordered=seen.ordered,
                deselected=seen.deselected,
            )
        return result
