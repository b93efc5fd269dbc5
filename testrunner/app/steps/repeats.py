"""--repeat and --until-failure: copies of the jobs are run, and their results folded into one for each job."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from testrunner import events
from testrunner.app.options import Options
from testrunner.app.steps import chance
from testrunner.model import Job, Seeds
from testrunner.protocol.journal import Outcome, Survey
from testrunner.record import CaseResult, JobResult
from testrunner.reporting.terminal.status_line import StatusLine
from testrunner.reporting.text import plural

_AHEAD = 256  # copies that wait for a core


class _Tally:
    """The runs of one job. It keeps the attempts of the first, and of each in which a case first failed."""

    def __init__(self, job: Job) -> None:
        self.result = JobResult(job, ())
        self.cases: dict[str, CaseResult] = {}
        self.runs = 0

    def add(self, result: JobResult, shown: Mapping[tuple[str, str], Seeds | None]) -> bool:
        """Returns whether the run's attempts are kept. `shown` has the seeds of the failures on the terminal."""
        offset, is_kept = len(self.result.attempts), False
        for case in result.cases:
            if case.outcome is Outcome.NOT_RUN and case.id in result.job.modules and self.cases:
                continue  # the run was over before this copy began
            known, has_failed = self.cases.get(case.id), case.outcome.is_failure or bool(case.earlier)
            runs = (known.runs if known else 0) + (case.outcome is not Outcome.NOT_RUN)
            failures = (known.failures if known else 0) + has_failed
            is_shown = has_failed and case.seeds == shown.get((result.job.key, case.id))
            if (
                not known
                or _gravity(case) > _gravity(known)
                or (is_shown and _gravity(case) == _gravity(known))
            ):
                known, is_kept = _moved(case, offset), True
            self.cases[case.id] = replace(known, runs=runs, failures=failures)
        if result.attempts and (is_kept or not offset):
            self.result = replace(
                result, job=self.result.job, attempts=self.result.attempts + result.attempts
            )
        self.runs += any(case.outcome is not Outcome.NOT_RUN for case in result.cases)
        return is_kept or not offset


def _gravity(case: CaseResult) -> tuple[bool, ...]:
    ran = case.outcome is not Outcome.NOT_RUN
    return case.outcome.is_failure, bool(case.earlier), ran, case.outcome is not Outcome.SKIPPED


def _moved(case: CaseResult, offset: int) -> CaseResult:
    earlier = tuple(_moved(each, offset) for each in case.earlier)
    return replace(case, attempt=case.attempt + offset, earlier=earlier)


class Repeats:
    def __init__(self, jobs: Sequence[Job], options: Options, survey: Survey) -> None:
        self._jobs, self._options = jobs, options
        # pytest-randomly seeds each case from the session's seed, which would make all runs alike.
        is_pinned = any(each.startswith("--randomly-seed") for each in options.pytest_arguments())
        self._varies_plugin = bool(survey.repeat_args) and not is_pinned
        self._tallies = {job.id: _Tally(job) for job in jobs}
        self._copies = self._all_copies()
        self.first = tuple(itertools.islice(self._copies, max(len(jobs), _AHEAD)))
        self._shown: dict[tuple[str, str], Seeds | None] = {}  # by job and case
        self._status = StatusLine("Repeat")

    def _all_copies(self) -> Iterator[Job]:
        jobs, limit = self._jobs, self._options.repeat
        for number in range(1, limit + 1) if limit else itertools.count(1):
            yield from (self._copy(job, number) for job in jobs)
            if not (jobs := [job for job in jobs if not job.skip]):
                return

    def _copy(self, job: Job, number: int) -> Job:
        seeds = job.seeds
        assert seeds
        if number > 1 and not seeds.is_fixed:
            # A new hash seed takes a new interpreter, which these jobs get anyway.
            is_free = job.settings.isolation != "fork" and not self._options.run_seed
            seeds = replace(
                seeds,
                hash=chance.new_seed() if is_free else seeds.hash,
                random=chance.new_seed(),
                plugin=chance.new_seed() if self._varies_plugin else None,
                shuffle=None if seeds.shuffle is None else seeds.shuffle + number - 1,
            )
        return replace(job, repeat=number, seeds=seeds, splittable=False)

    def hear(self, report_dir: Path, result: JobResult) -> Sequence[Job]:
        """Take a copy's result, and return the next copy."""
        if not self._tallies[replace(result.job, repeat=0).id].add(result, self._shown):
            for log in (log for attempt in result.attempts for log in attempt.logs):
                (report_dir / log).unlink(missing_ok=True)
        return list(itertools.islice(self._copies, 1))

    def show(self, terminal: events.Listener, event: events.Event) -> None:
        """Pass on only each case's first failure, and what is no part of every run."""
        if isinstance(event, events.JobFinished):
            runs = sum(each.runs for each in self._tallies.values()) // len(self._jobs)
            total = f" of {self._options.repeat:,}" if self._options.repeat else ""
            self._status.show(f"run {runs:,}{total}; {plural(len(self._shown), 'case')} failed so far")
            return
        if isinstance(event, events.CaseFinished):
            name, case = (event.job.key, event.result.id), event.result
            if event.will_retry or not (case.outcome.is_failure or case.flaky) or name in self._shown:
                return
            self._shown[name] = case.seeds
        elif not isinstance(event, events.CaseSlow | events.Notice):
            return
        self._status.clear()
        terminal(event)

    def results(self) -> tuple[JobResult, ...]:
        self._status.clear()
        return tuple(
            replace(each.result, cases=tuple(each.cases.values())) for each in self._tallies.values()
        )

    def notes(self, cores: int) -> list[str]:
        counts = [each.runs for each in self._tallies.values() if each.runs] or [0]
        span = " to ".join(f"{count:,}" for count in dict.fromkeys([min(counts), max(counts)]))
        found = [f"Ran each job {span} time{'s' * (span != '1')}."]
        if not self._shown and any(job.settings.isolation == "fork" for job in self._jobs):
            found.append("Forks share one hash seed. With --isolation spawn, each run gets its own.")
        elif self._shown and cores > 1:
            found.append("Copies of a module ran side by side. If they may share a file or a port, add -j 1.")
        return found
