"""What may happen before a case in its process, under testrunner or under plain pytest."""

import itertools
from collections.abc import Iterator

from testrunner.app.diagnose.tries import STAGE_SHARE, Tries
from testrunner.protocol import places
from testrunner.reporting.findings import EarlierStep


def own_cases(tries: Tries) -> Iterator[list[EarlierStep]]:
    before = [] if tries.base.steps else tries.lab.cases_before(tries.subject)
    seen = places.cases_at(tries.clues.after, before)
    for cases in filter(None, dict.fromkeys([tuple(seen), tuple(before)])):
        yield [EarlierStep("run", case) for case in cases]


def _other_modules(tries: Tries) -> dict[str, float]:
    """The modules that plain pytest would run too, with their expected seconds. The subject's is among them."""
    plain = (
        job for job in tries.lab.jobs if job.settings.framework == "pytest" and not job.settings.distributed
    )
    seconds = {module: job.estimate for job in plain for module in job.modules}
    return {module: seconds[module] for module in (*tries.clues.order, *seconds) if module in seconds}


def imports(tries: Tries) -> list[list[EarlierStep]]:
    steps = [
        EarlierStep("import", module)
        for module in _other_modules(tries)
        if module not in tries.subject.job.modules
    ]
    return [steps] if steps else []


def earlier_modules(tries: Tries) -> Iterator[list[EarlierStep]]:
    """The nearest are tried first. At last all have run, and the rest are imported, as in plain pytest."""
    seconds, count = _other_modules(tries), 0
    before = itertools.takewhile(lambda module: module != tries.subject.module, seconds)
    earlier = [module for module in before if module not in tries.subject.job.modules]
    while count < len(earlier):
        count = min(len(earlier), 4 * count or 1)
        if sum(seconds[module] for module in earlier[-count:]) > STAGE_SHARE * tries.lab.seconds_left:
            tries.unchecked.append("after all the earlier modules")
            return
        rest = imports(tries)[0] if count == len(earlier) else []
        yield [*rest, *(EarlierStep("run", module) for module in earlier[-count:])]
