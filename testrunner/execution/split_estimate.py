"""How much work a running attempt has left, and from which case a second process should take over."""

from collections.abc import Container, Mapping
from itertools import accumulate

from testrunner.execution.tasks import Task
from testrunner.protocol.case_ids import class_boundaries
from testrunner.protocol.journal import Collected, FixtureCost

_LEAST_GAIN = 0.4  # seconds that a second process must save, beyond paying for itself twice over


class SplitEstimate:
    def __init__(self, task: Task, known: Mapping[str, float], now: float) -> None:
        """`known` are the durations of the job's cases in earlier runs."""
        self.task = task
        self.began = now
        self.startup = 0.0  # seconds of imports and fixtures that a helper would have to repeat
        self.shared_setup = 0.0
        self.helper: int | None = None  # the number of a helper that has not taken its cases yet
        self._known = known
        self._setting_up = 0  # how many fixtures above function scope are being set up
        self._class_setup = 0.0  # seconds of the latest class fixture, which a helper may repeat
        self._collected: Collected | None = None
        self._before: list[float] = [0.0]  # the known seconds before each case
        self._unknown: list[int] = [0]  # and how many of the cases before it have none
        self._boundaries: Container[int] = ()  # the places at which a helper may start
        self._end = 0
        self._done = 0
        self._spent = 0.0
        self._since = now

    def collected(self, collected: Collected, now: float) -> None:
        self._collected, self._since = collected, now
        self._end, self._done = len(collected.run), 0
        self._before = [0.0, *accumulate(self._known.get(name, 0.0) for name in collected.run)]
        self._unknown = [0, *accumulate(int(name not in self._known) for name in collected.run)]
        self._boundaries = (
            set(class_boundaries(collected.run)) if self.task.job.whole_classes else range(self._end)
        )
        self.startup += collected.seconds

    def fixture(self, cost: FixtureCost) -> None:
        self._setting_up += 1 if cost.seconds is None else -1
        seconds = cost.seconds or 0.0
        self._spent -= seconds  # it is part of a case's time, but says nothing about the cases to come
        if cost.scope == "class":
            self._class_setup = seconds
        else:
            self.startup += seconds
            self.shared_setup += seconds * (cost.scope != "module")

    def finished(self, count: int, seconds: float, now: float) -> None:
        self._done = min(self._end, self._done + count)
        self._spent += seconds
        self._since = now

    def helped(self, taken: Collected | None) -> None:
        """Record which cases the helper took. If it got none, no further helper is started."""
        self.helper = None
        if taken and taken.run and self._collected:
            self._end = taken.first - self._collected.first
        else:
            self.startup = float("inf")

    def _work(self, start: int, end: int, now: float) -> float:
        typical = max(0.0, self._spent + now - self._since) / (self._done + 1)
        known = (self._before[end] - self._before[start]) * self._slowness()
        return known + typical * (self._unknown[end] - self._unknown[start])

    def _slowness(self) -> float:
        """How much longer than in earlier runs the cases take, as on a slow or busy machine."""
        if self._unknown[self._done]:
            return 1.0
        return max(1.0, (self._spent + _LEAST_GAIN) / (self._before[self._done] + _LEAST_GAIN))

    def remaining(self, now: float) -> float:
        if self._collected is None:
            return 0.0 if self.task.purpose == "help" else self.task.job.estimate
        return self._work_until(self._end, now)

    def _work_until(self, end: int, now: float) -> float:
        following = min(self._done + 1, end)
        current = max(0.0, self._work(min(self._done, following), following, now) - (now - self._since))
        return current + self._work(following, end, now)

    def cut(self, fair_share: float, now: float) -> int | None:
        """The place from which a helper should take over, so that this attempt ends near `fair_share`."""
        collected, job = self._collected, self.task.job
        if not (collected and collected.divisible and job.splits_between_cores) or self.helper is not None:
            return None
        remaining = self.remaining(now)
        if remaining - fair_share < _LEAST_GAIN or self._done + 1 >= self._end or self._setting_up:
            return None
        keep = max(fair_share, remaining / 2)

        def finish(end: int) -> float:
            own = self._work_until(end, now)
            return max(own, keep, remaining - own)

        places = [place for place in range(self._end - 1, self._done, -1) if place in self._boundaries]
        if not places:
            return None
        best = min(places, key=finish)
        worth_it = remaining - finish(best) > _LEAST_GAIN + 2 * (self.startup + self._class_setup)
        return collected.first + best if worth_it else None
