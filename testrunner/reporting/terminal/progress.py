"""The state of a run in progress, as the live display shows it."""

from collections import Counter
from dataclasses import dataclass

from testrunner import events
from testrunner.model import Job, Value
from testrunner.reporting import overview

PRIOR = 0.05  # share of the estimated work assumed to have run on time, so early jobs skew the forecast less


class Activity(Value, frozen=True):
    job: Job
    since: float
    case: str = ""


@dataclass(frozen=True)
class RunStatus:
    elapsed: float
    left: float | None  # None when the running jobs have all outlasted their estimates
    done: int
    jobs: int
    counts: Counter[str]
    running: list[Activity]


class RunTracker:
    """Tracks progress from events, each in constant time. Times are seconds since the run began."""

    def __init__(self, started: events.RunStarted) -> None:
        self._cores = started.cores
        self._jobs = len(started.jobs)
        self._done = 0
        self._counts: Counter[str] = Counter()
        self._running: dict[tuple[str, int], Activity] = {}
        self._waiting = sum(map(self._load, started.jobs))
        self._spent: dict[str, float] = {}  # id of a started, unfinished job -> seconds in its ended attempts
        self._estimated = self._measured = max(0.01, PRIOR * sum(job.estimate for job in started.jobs))

    def _load(self, job: Job) -> float:
        return 0.0 if job.skip else job.estimate * overview.core_share(job, self._cores)

    def follow(self, event: events.Event, now: float) -> None:
        match event:
            case events.CaseFinished(result=case, will_retry=False):
                self._counts[overview.status(case)] += 1
            case events.CaseStarted(job, attempt, name) if known := self._running.get((job.id, attempt)):
                self._running[job.id, attempt] = Activity(job, known.since, name)
            case events.AttemptStarted(job, attempt):
                self._running[job.id, attempt] = Activity(job, now)
                if job.id not in self._spent:
                    self._spent[job.id] = 0.0
                    self._waiting -= self._load(job)
            case events.AttemptFinished(job, attempt, summary):
                if self._running.pop((job.id, attempt), None) and job.id in self._spent:
                    self._spent[job.id] += summary.seconds
            case events.JobFinished(result):
                self._done += 1
                if result.job.id in self._spent:
                    self._estimated += result.job.estimate
                    self._measured += self._spent.pop(result.job.id)
                else:
                    self._waiting -= self._load(result.job)

    def snapshot(self, now: float) -> RunStatus:
        running = list(self._running.values())
        return RunStatus(now, self._left(running, now), self._done, self._jobs, self._counts.copy(), running)

    def _left(self, running: list[Activity], now: float) -> float | None:
        """The seconds left: the remaining estimates, scaled by how the finished jobs compared with theirs."""
        jobs = {activity.job.id: activity.job for activity in running}
        spent = {name: self._spent.get(name, 0.0) for name in jobs}
        for activity in running:
            spent[activity.job.id] += now - activity.since
        slowness = self._measured / self._estimated
        due = {name: job.estimate * slowness - spent[name] for name, job in jobs.items()}
        spread = self._waiting * slowness + sum(
            max(0.0, due[name]) * overview.core_share(job, self._cores) for name, job in jobs.items()
        )
        left = max([spread, *(due[name] for name, job in jobs.items() if not job.splittable)])
        return left if left > 0.01 else None
