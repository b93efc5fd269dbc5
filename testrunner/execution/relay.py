"""Giving the controller one stream of reports for each case, whatever its retries, pieces and ranks."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

from testrunner.execution.tasks import ForController, Slot, Task
from testrunner.model import Job
from testrunner.protocol.controller_inbox import AttemptOver, CaseOver, Expecting, Listed, Message
from testrunner.protocol.journal import Collected, Outcome
from testrunner.record import CaseResult, JobResult


class Relay:
    def __init__(self, tell: Callable[..., None], guesses: Mapping[str, int]) -> None:
        """`guesses` has, by job id, the number of cases that each job's source suggests."""
        self._tell = tell
        self._counts = Counter(guesses)
        self._total = sum(guesses.values())
        self._outbox: list[Message] = [Expecting(self._total)]
        self.groups: dict[str, set[str]] = defaultdict(set)  # by `xdist_group`: each job's first module
        # For each unfinished job:
        self._slots: dict[str, dict[int, int]] = defaultdict(dict)  # by attempt
        self._reports: dict[str, dict[tuple[int, str], str]] = defaultdict(dict)  # by attempt and case
        self._sent: dict[str, dict[str, bool]] = defaultdict(dict)  # by case: whether it failed

    def hear(self, task: Task, slot: Slot, news: ForController | Collected) -> None:
        self._slots[task.job.id][task.number] = slot.number
        if isinstance(news, ForController):
            for case, data in news.reports:
                if case:
                    self._reports[task.job.id].setdefault((task.number, case), data)
                else:
                    self._outbox.append(AttemptOver(slot.number, data))
        elif news.cases is not None:
            self._outbox.append(Listed(slot.number, news.cases))
            self._count(task.job, len(news.cases))
            for group in news.groups:
                self.groups[group].add(task.job.module)

    def case_over(self, job: Job, result: CaseResult) -> None:
        # A retry may bring a skipped case back, if it depends on one that has failed.
        if not (job.settings.retries and result.outcome is Outcome.SKIPPED):
            self._send(job, result)

    def job_over(self, result: JobResult) -> None:
        job = result.job
        for case in result.cases:
            if case.outcome is not Outcome.NOT_RUN:
                self._send(job, case)
        self._count(job, sum("::" in case.id for case in result.cases))
        for table in (self._slots, self._reports, self._sent):
            table.pop(job.id, None)

    def flush(self) -> None:
        if self._outbox:
            self._tell(*self._outbox)
            self._outbox.clear()

    def _count(self, job: Job, cases: int) -> None:
        if cases != self._counts[job.id]:
            self._total += cases - self._counts[job.id]
            self._counts[job.id] = cases
            self._outbox.append(Expecting(self._total))

    def _send(self, job: Job, result: CaseResult) -> None:
        sent, failed = self._sent[job.id], result.outcome.is_failure
        if result.id in sent and (sent[result.id] or not failed):
            return
        reports = "" if result.id in sent else self._reports[job.id].pop((result.attempt, result.id), "")
        sent[result.id] = failed
        slot = self._slots[job.id].get(result.attempt, -1)
        # Rank 0's reports tell only its own part, and a process that died in a case has reported nothing of it.
        differs = result.ranks or (result.outcome is Outcome.XFAILED and "wasxfail" not in reports)
        is_whole = not differs and result.outcome not in (Outcome.CRASHED, Outcome.TIMED_OUT)
        self._outbox.append(verdict_of(result)._replace(slot=slot, reports=reports if is_whole else ""))


def verdict_of(result: CaseResult) -> CaseOver:
    details = [f"rank {each.rank}: {each.outcome}\n{each.detail}" for each in result.ranks] or [result.detail]
    outputs = [f"rank {each.rank}:\n{each.output}" for each in result.ranks if each.output] or [result.output]
    return CaseOver(
        result.id,
        result.outcome,
        reason=result.reason,
        detail="\n\n".join(details),
        output="\n".join(outputs),
        seconds=result.seconds,
        line=result.line,
        quarantined=result.quarantined,
    )
