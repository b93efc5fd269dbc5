"""What --lf reruns: the failures in our history, and those that plain pytest has left in its cache."""

from collections import defaultdict

from msgspec.structs import replace

from testrunner.app.options import Options
from testrunner.app.steps.discovery import Discovered, names_a_case
from testrunner.model import Timings
from testrunner.protocol.case_ids import module_of


def with_pytests_failures(timings: Timings, options: Options, found: Discovered) -> Timings:
    """Under `pytest --testrunner` only pytest's cache counts, as it does for that pytest."""
    ours = {case for cases in timings.failed.values() for case in cases}
    by_module = defaultdict(list)
    for case in found.local.survey.last_failed:
        if options.controller or case not in ours:
            by_module[module_of(case)].append(case)
    failed = {} if options.controller else dict(timings.failed)
    # pytest never forgets a case that has been renamed or deleted, so a collection must confirm each.
    doubtful = {module for module, cases in by_module.items() if not ours.issuperset(cases)}
    if listable := [job for job in found.selection.jobs if doubtful.intersection(job.modules)]:
        found.local.prepare(listable)
    for job in found.selection.jobs:
        cached = [case for module in job.modules for case in by_module[module]]
        if doubtful.intersection(job.modules) and (listed := found.list_cases(job)):
            cached = [case for case in cached if "::" not in case or names_a_case(case, listed)]
        failed[job.key] = (*failed.get(job.key, ()), *cached)
    return replace(timings, failed=failed)
