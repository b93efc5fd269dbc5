"""Running one task by itself, outside a run: to list a module's cases, or to run one case for plain pytest."""

from typing import Any

from testrunner.execution.ledger import Ledger
from testrunner.execution.tasks import Executor, Finished, Progress, Slot, Stop, Task
from testrunner.model import Job
from testrunner.protocol.journal import Collected
from testrunner.record import JobResult


def run(executor: Executor, job: Job, slot: Slot, stop: Stop | None = None, **fields: Any) -> JobResult:
    """`fields` are those of `Task`. A collected case that did not run is in the result too."""
    ledger = Ledger(job)
    task: Task | None = ledger.issue(**fields)
    while task:
        heard: list[Progress] = []
        ending = executor.run(task, slot, heard.append, stop or Stop())
        for news in heard:
            if isinstance(news, Collected):
                ledger.collected(task, news)
            for result in news.results if isinstance(news, Finished) else ():
                ledger.record(task, result)
        task = None if stop and stop.requested else ledger.restart(task, ending)
    return ledger.close("its process did not get as far as this case")
