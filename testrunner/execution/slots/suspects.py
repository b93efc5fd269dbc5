"""Failures in a slot, which may be the module's own or may come from what the slot shares.

The module first runs again in the same slot. If the case then passes, it is flaky, and its failure stands.
If it fails again, the module runs alone, and that is its verdict. That costs two further set-ups, so once a
failure has proved to be real, and the run fails anyway, later ones stand as they are.
"""

from collections import defaultdict
from collections.abc import Callable

from msgspec.structs import replace

from testrunner.execution.attempt import blame
from testrunner.execution.tasks import Finished, ForController, Progress
from testrunner.model import Job
from testrunner.protocol.journal import Outcome, ProcessResult
from testrunner.record import CaseResult


class Suspects:
    def __init__(self) -> None:
        self._has_real_failure = False
        # By job and case:
        self._once: dict[str, dict[str, CaseResult]] = defaultdict(dict)
        self._twice: dict[str, dict[str, CaseResult]] = defaultdict(dict)

    def should_confirm(self, job: Job) -> bool:
        return not self._has_real_failure or bool(self._once[job.id])

    def is_repeated(self, job: Job, failure: ProcessResult) -> bool:
        """Note a failure that has ended an attempt. Returns whether its case has failed before."""
        if first := self._once[job.id].pop(failure.id, None):
            self._twice[job.id][failure.id] = first
        else:
            self._once[job.id][failure.id] = blame.combine([failure])
        return first is not None

    def unsettled(self, job: Job) -> list[CaseResult]:
        """The failures whose cases did not run again, as when an id changes with each collection. They stand."""
        return list(self._once.pop(job.id, {}).values())

    def filtering(
        self, job: Job, report: Callable[[Progress], None], passed_alone: Callable[[CaseResult], None]
    ) -> Callable[[Progress], None]:
        """A `report` for the job's next attempt, which keeps the failures of flaky cases."""
        once, twice = self._once[job.id], self._twice[job.id]

        def judge(result: CaseResult) -> CaseResult:
            if (failure := twice.pop(result.id, None)) and result.outcome is Outcome.PASSED:
                passed_alone(failure)
            elif failure and result.outcome.is_failure:
                self._has_real_failure = True
                if failure.reason != result.reason:
                    first = (
                        f"On its slot's session fixtures, it had failed in another way:\n\n{failure.detail}"
                    )
                    result = replace(result, detail=f"{result.detail}\n\n{first}")
            if (failure := once.pop(result.id, None)) and not result.outcome.is_failure:
                return replace(failure, seconds=result.seconds, line=result.line)
            return result

        def filtered(news: Progress) -> None:
            if isinstance(news, Finished):
                news = Finished(tuple(map(judge, news.results)))
            elif isinstance(news, ForController):
                news = ForController(tuple(each for each in news.reports if each.case not in once))
            report(news)

        return filtered if once or twice else report
