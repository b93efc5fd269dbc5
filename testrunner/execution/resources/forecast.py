"""What each task is expected to need: by its rule, by its history, or else by what the other jobs have used."""

from collections.abc import Iterable
from functools import reduce

from testrunner import system
from testrunner.execution.resources.gpu_variables import named_gpus
from testrunner.execution.tasks import Machine, Task, Usage
from testrunner.model import Job, Peaks

_FIRST_GUESS = 2**30  # bytes, but never more than a third of the machine's
_LEAST_GUESS = 2**27
_FIRST_SHARERS = 8  # of one GPU


class Forecast:
    def __init__(self, jobs: Iterable[Job], machines: Iterable[Machine]) -> None:
        """Until some job is known, the guess is cautious. Memory is measured only on Linux, so elsewhere it is 0."""
        machines = list(machines)
        thirds = (max(_LEAST_GUESS, each.memory // 3) for each in machines if each.memory is not None)
        memory = min([_FIRST_GUESS * system.LINUX, *thirds])
        on_gpu = min((size for each in machines for size in each.gpu_memory.values()), default=0)
        self._totals = [memory, on_gpu // _FIRST_SHARERS]  # of that first guess, and all that are known
        self._known: dict[str, Peaks] = {}  # by job
        self._growing: dict[str, Peaks] = {}  # the unknown jobs that have outgrown the guess
        for job in jobs:
            if job.peaks:
                self.learn(job, job.peaks)

    def learn(self, job: Job, peaks: Peaks) -> None:
        self._growing.pop(job.id, None)
        earlier = self._known.get(job.id, Peaks())
        later = self._known[job.id] = earlier.joined(peaks)
        self._totals[0] += later.memory - earlier.memory
        self._totals[1] += later.gpu_memory - earlier.gpu_memory

    def hear(self, job: Job, usage: Usage) -> None:
        """Learn from a running job once it has settled. Until then it only raises the guess."""
        guess, peaks = self._guess(), usage.peaks
        is_larger = peaks.memory > guess.memory or peaks.gpu_memory > guess.gpu_memory
        if usage.is_settled or job.id in self._known:
            self.learn(job, peaks)
        elif is_larger:
            self._growing[job.id] = peaks

    def need(self, task: Task) -> Peaks:
        """The most that the task is likely to use. Its `gpus` is None if it might use any of them."""
        job, rules = task.job, task.settings
        peaks = self._known.get(job.id) or self._guess()
        memory = rules.memory or peaks.memory
        if (named := named_gpus(rules.env)) is not None:
            return Peaks(memory, 0, None if set(named) - {"-1"} else 0)
        # What a job has not done so far, it may still do. Only a whole run shows which GPUs it leaves alone.
        return Peaks(
            memory, peaks.gpu_memory, peaks.gpus if job.peaks and job.peaks.gpus is not None else None
        )

    def _guess(self) -> Peaks:
        average = Peaks(*(total // (1 + len(self._known)) for total in self._totals))
        return reduce(Peaks.joined, self._growing.values(), average)
