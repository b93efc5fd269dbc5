"""What every report says about a record: statuses, counts, failures and the expected length of a run."""

import signal
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from msgspec.structs import replace

from testrunner.errors import ExitCode
from testrunner.model import Job, Value
from testrunner.protocol.journal import Outcome
from testrunner.record import CaseResult, JobResult, Purpose, RunRecord, Warned
from testrunner.reporting.text import inline, plural, printable, rate

SHARD_COVERAGE = "This shard's coverage is in its report folder. `merge` reports the total."
FAILING = tuple(outcome.value for outcome in Outcome if outcome.is_failure)
STATUSES = (*FAILING, "not run", "flaky", "quarantined", "passed", "xfailed", "skipped")  # worst first
PURPOSES: dict[Purpose, str] = {
    "first": "",
    "help": "takes over the end of the module",
    "resume": "resumes in a new process",
    "retry": "tries failed cases again",
    "ranked": "runs the marked cases on ranks",
}


class Section(Value, frozen=True):
    """The traceback and output of a failure, for one rank or one try."""

    title: str
    detail: str
    output: str


def verdict(record: RunRecord) -> str:
    words = {ExitCode.PASSED: "Passed", ExitCode.FAILED: "Failed", ExitCode.NO_TESTS: "No tests"}
    return words.get(record.exit_code, "Stopped")


def status(case: CaseResult) -> str:
    """The case's outcome, or "flaky" for a pass on retry, or "quarantined" for a failure in quarantine."""
    if case.flaky:
        return "flaky"
    return "quarantined" if case.quarantined and case.outcome.is_failure else case.outcome.value


def tally(cases: Iterable[CaseResult]) -> Counter[str]:
    return Counter(map(status, cases))


def tally_run(record: RunRecord) -> Counter[str]:
    return tally(case for result in record.results for case in result.cases)


def describe(counts: Counter[str], style: Callable[[str, str], str] = lambda text, _: text) -> str:
    """Counts by status in words, such as "2 failed, 10 passed". `style` gets each part and its status."""
    parts = [style(f"{counts[name]:,} {name}", name) for name in STATUSES if counts[name]]
    return ", ".join(parts) or "no cases"


def job_status(counts: Counter[str]) -> str:
    """The worst status among a job's cases."""
    return next((name for name in STATUSES if counts[name]), "skipped")


def name_in_variant(name: str, job: Job) -> str:
    return inline(f"{name}@{job.variant}" if job.variant else name)


def case_name(job: Job, case: CaseResult) -> str:
    return name_in_variant(case.id, job)


def failures(record: RunRecord) -> list[tuple[JobResult, CaseResult]]:
    """The cases that failed at least once: those that fail the run, then the flaky and the quarantined."""
    found = [
        (result, case)
        for result in record.results
        for case in result.cases
        if case.outcome.is_failure or case.earlier
    ]
    return sorted(found, key=lambda pair: not pair[1].blocks)


def reason(case: CaseResult) -> str:
    """Why a case did not simply pass."""
    text = (
        f"passed on try {len(case.earlier) + 1}, after: {case.earlier[-1].reason}"
        if case.flaky
        else case.reason
    )
    return inline(f"failed in {rate(case.failures, case.runs)}: {text}" if case.failures else text)


def sections(case: CaseResult) -> list[Section]:
    """The tracebacks and output of one try: a section for each rank, the first real failure first."""
    found = []
    for rank in case.ranks:
        ending = "stopped" if rank.outcome is Outcome.NOT_RUN else rank.outcome
        found.append(Section(f"rank {rank.rank}: {ending}", _block(rank.detail), _block(rank.output)))
    if not any(rank.detail and rank.detail in case.detail for rank in case.ranks):
        own = Section("", _block(case.detail), "" if case.ranks else _block(case.output))
        if own.detail or own.output:
            found.insert(0, own)
    return found


def _block(text: str) -> str:
    return printable(text).strip("\n").rstrip()


def remarks(job: Job, case: CaseResult, purposes: Sequence[Purpose]) -> list[str]:
    """What a reader should know before debugging a failure. `purposes` are those of the job's attempts."""
    found = []
    first_try = case.earlier[0] if case.earlier else case
    helped = first_try.attempt < len(purposes) and purposes[first_try.attempt] == "help"
    if job.piece or helped:
        found.append(
            f"The module was split between {'shards' if job.piece else 'cores'}, so this case ran without "
            "some of the cases before it. If it needs them, give the module a rule with split = false."
        )
    if case.earlier and case.outcome.is_failure:
        found.append(f"It was tried {len(case.earlier) + 1} times.")
    if status(case) == "quarantined":
        found.append("It is in quarantine, so it does not fail the run.")
    return found


def purposes(result: JobResult) -> list[Purpose]:
    return [attempt.purpose for attempt in result.attempts]


def problems(record: RunRecord) -> list[str]:
    """Faults of the whole run."""
    stopped = [f"The run was interrupted by {signal.Signals(record.signal).name}."] if record.signal else []
    return [*stopped, *map(inline, record.problems)]


def reasons_not_run(record: RunRecord) -> list[str]:
    """One sentence for each reason why something did not run. A module that never started counts as a job."""
    modules: Counter[str] = Counter()
    cases: Counter[str] = Counter()
    for job, case in record.cases():
        if case.outcome is Outcome.NOT_RUN:
            (modules if case.id in job.modules else cases)[case.reason] += 1
    return [
        inline(f"{plural(count, noun)}: {why}")
        for noun, counts in (("job", modules), ("case", cases))
        for why, count in counts.most_common()
    ]


def span(result: JobResult) -> float:
    """Seconds from the start of a job's first attempt to the end of its last, less any wait to run alone."""
    if any(attempt.gave_way for attempt in result.attempts):
        return sum(attempt.seconds for attempt in result.attempts)
    ends = [attempt.start + attempt.seconds for attempt in result.attempts]
    return max(ends) - min(attempt.start for attempt in result.attempts) if ends else 0.0


def core_share(job: Job, cores: int) -> float:
    """The part of the machine that a job holds while it runs."""
    return job.settings.width(cores) / cores


def expected_seconds(record: RunRecord) -> float:
    """How long the estimates said that the run's jobs would take together."""
    runnable = [result.job for result in record.results if not result.job.skip]
    spread = sum(job.estimate * core_share(job, record.cores) for job in runnable)
    return max([spread, *(job.estimate for job in runnable if not job.splittable)])


def _joined_notes(records: Sequence[RunRecord]) -> Iterator[str]:
    """A note that not every shard has names its shard."""
    common = set(records[0].notes).intersection(*(record.notes for record in records))
    for record in records:
        for note in record.notes:
            if note != SHARD_COVERAGE:
                yield note if note in common else "shard {} of {}: {}".format(*record.shard, note)


def join(records: Sequence[RunRecord], gaps: Sequence[str], notes: Sequence[str] = ()) -> RunRecord:
    """Combine one or more shards' records into one run, which lasts as long as the longest shard."""
    first = min(records, key=lambda record: record.started)
    omissions = [each for record in records for each in record.omissions if each.step != "shard"]
    faults = ("shard {} of {}: {}".format(*each.shard, text) for each in records for text in each.problems)
    warned: Counter[tuple[str, str]] = Counter()
    for each in (each for record in records for each in record.warnings):
        warned[each.text, each.place] += each.count
    return replace(
        first,
        seconds=max(record.seconds for record in records),
        results=tuple(result for record in records for result in record.results),
        shard=(1, 1),
        cores=sum(record.cores for record in records),
        omissions=tuple(dict.fromkeys(omissions)),
        notes=tuple(dict.fromkeys([*notes, *_joined_notes(records)])),
        warnings=tuple(Warned(*key, count) for key, count in warned.most_common()),
        clean=all(record.clean for record in records),
        instrumented=any(record.instrumented for record in records),
        signal=0,  # a cancelled shard is a gap, which fails the merge
        problems=(*gaps, *faults),
        may_be_empty=any(each.step in ("impact", "platform") for each in omissions),
    )
