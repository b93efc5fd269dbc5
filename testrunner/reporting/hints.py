"""Finds the one change that would shorten a run the most, if any would gain much."""

from collections import Counter
from collections.abc import Iterator

from testrunner.record import RunRecord
from testrunner.reporting import overview
from testrunner.reporting.text import inline, plural, rough_duration

LEAST_SECONDS = 5.0
LEAST_SHARE = 0.2  # of the whole run
ALLOW_SPLITTING = "allow splitting with -n auto or split = true"

Gains = Iterator[tuple[float, str]]  # seconds to gain, and how


def hint(record: RunRecord) -> str:
    some_gave_way = any(each.gave_way for result in record.results for each in result.attempts)
    if record.signal or some_gave_way or not record.results:
        return ""
    gain, advice = max([(0.0, ""), *_long_job(record), *_shared_fixtures(record), *_cold_jobs(record)])
    if gain < max(LEAST_SECONDS, LEAST_SHARE * record.seconds):
        return ""
    return inline(f"{advice} That could save about {rough_duration(gain)}.")


def _long_job(record: RunRecord) -> Gains:
    result = max(record.results, key=overview.span)
    job = result.job
    if not result.cases or job.settings.serial or job.settings.distributed or job.settings.split is False:
        return
    busy = sum(attempt.seconds * attempt.cores for each in record.results for attempt in each.attempts)
    balanced = busy / record.cores
    case = max(result.cases, key=lambda case: case.seconds)
    if case.seconds > overview.span(result) / 2:
        name = overview.case_name(job, case)
        yield case.seconds - balanced, f"One case, {name}, bounds the run. Break it into smaller cases."
    elif not job.splittable:
        whole = result.ordered or not job.can_be_cut
        fix = "Divide it." if whole else f"If its cases are independent, {ALLOW_SPLITTING}."
        yield overview.span(result) - max(balanced, case.seconds), f"{job.id} bounds the run. {fix}"


def _shared_fixtures(record: RunRecord) -> Gains:
    costs = [
        max(attempt.shared_setup for attempt in result.attempts)
        for result in record.results
        if result.attempts and not result.job.settings.batch
    ]
    jobs_with_setup = sum(cost > max(costs) / 10 for cost in costs if cost)
    if jobs_with_setup > record.cores:
        yield (
            sum(costs) / record.cores - max(costs),
            f"{jobs_with_setup} jobs spent {rough_duration(sum(costs))} setting up session fixtures. "
            'Move them to a conftest, or give the modules a rule with batch = "NAME".',
        )


def _cold_jobs(record: RunRecord) -> Gains:
    """Yield the time lost by jobs that could not use the preloaded imports, with the commonest cause."""
    start_up = 0.0
    causes: Counter[str] = Counter()
    for result in record.results:
        cold = {
            index: attempt
            for index, attempt in enumerate(result.attempts)
            if attempt.note and result.job.settings.isolation == "fork"
        }
        if cold:
            causes[next(iter(cold.values())).note] += 1
            start_up += sum(attempt.seconds for attempt in cold.values())
            start_up -= sum(case.seconds for case in result.cases if case.attempt in cold)
    if causes:
        cause = causes.most_common(1)[0][0].rstrip(".")
        jobs = plural(causes.total(), "job")
        yield (
            start_up / record.cores,
            f"{jobs} could not share the preloaded imports: {cause}. Remove the cause.",
        )
