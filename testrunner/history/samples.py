"""How the measurements of one job, run after run, become an estimate that a bad run cannot spoil."""

import math
from collections.abc import Sequence
from enum import IntEnum

from msgspec import Struct

from testrunner.history.runs import Row, StoredJob, StoredRun
from testrunner.model import Peaks, Timing, highest
from testrunner.protocol.case_ids import function_of
from testrunner.protocol.journal import Outcome

KEPT = 5  # samples kept of each duration; their median is the estimate
KEPT_PEAKS = 3  # the highest of them is the estimate
FRESH_SECONDS = 7 * 86400  # for this long after a clean run, instrumented samples are ignored


class Grade(IntEnum):
    """How reliable a duration is. A higher grade replaces all samples of a lower one; a lower is ignored."""

    SKIPPED = 0
    FAILED = 1  # it may have stopped early
    SLOWED = 2  # under coverage or tracing, or imported
    CLEAN = 3


Series = tuple[Grade, tuple[float, ...]]
_EMPTY: Series = (Grade.SKIPPED, ())


class Samples(Struct, omit_defaults=True):
    """The recent measurements of one job key. `add` changes it in place: a job can have 100,000 cases."""

    cases: dict[str, Series] = {}  # in the file's order
    overhead: Series = _EMPTY
    total: Series = _EMPTY  # from sources that do not time cases
    failed: list[str] = []
    complete: bool = False  # unfiltered runs have shown all its cases
    digest: str = ""  # of the cases that it last collected
    collected: int = 0
    commit: str = ""  # the commit at which `digest` was taken, if the checkout was clean
    confirmed: list[str] = []  # cases seen under the digest, while other pieces are still to come
    unstable: bool = False  # two runs of one commit collected different case ids
    clean_at: float = 0.0
    setup: float = 0.0  # of its slot, when it last ran from one
    peaks: list[Peaks] = []

    def add(self, run: StoredRun, job: StoredJob, rows: Sequence[Row]) -> None:
        ran = [row for row in rows if row[1] is not Outcome.NOT_RUN]
        grade = Grade.SLOWED if run.instrumented else Grade.CLEAN
        self._age(run)
        # A filtered run only updates known cases, unless no unfiltered run has listed all the cases yet.
        defining = not (job.filtered and self.complete)
        for case, outcome, seconds in ran:
            if outcome.has_usable_duration:
                case_grade = grade
            elif "::" in case:
                case_grade = Grade.SKIPPED if outcome is Outcome.SKIPPED else Grade.FAILED
            else:
                continue
            if defining or case in self.cases:
                # The time until a timeout says nothing about the case.
                seconds = 0.0 if outcome is Outcome.TIMED_OUT else seconds
                self.cases[case] = _with_sample(self.cases.get(case, _EMPTY), case_grade, seconds)
        if job.overhead is not None and any(row[1].has_usable_duration for row in ran):
            self.overhead = _with_sample(self.overhead, grade, job.overhead)
            self.setup = job.setup or self.setup
        if job.peaks:
            # Part of a module, or a run that failed early, says only that the job needs at least so much.
            is_whole = not (job.filtered or job.piece) and all(row[1].is_green for row in rows)
            latest = job.peaks if is_whole or not self.peaks else self.peaks[-1].joined(job.peaks)
            self.peaks = [*self.peaks[1 - KEPT_PEAKS :], latest]
        if not rows and not job.digest and job.seconds and not job.filtered:
            self.total = _with_sample(self.total, grade, job.seconds)
        if ran:
            # A failure of the module itself, such as a failed import, is cleared once any of its cases runs.
            settled = {name for row in ran for name in (row[0], row[0].partition("::")[0])}
            if run.imported:  # a pass in another tool's file does not clear a failure of ours
                settled = {row[0] for row in ran if row[1].is_failure}
            self.failed = [case for case in self.failed if case not in settled]
            self.failed += [row[0] for row in ran if row[1].is_failure]
        if defining and job.digest and job.collected:
            self._confirm(run, job, [row[0] for row in ran if row[0] in self.cases])

    def timing(self) -> Timing | None:
        """The job's estimate, or None until something has passed: a skipped module's time would mislead."""
        if not any(grade >= Grade.SLOWED for grade, _ in self.cases.values()):
            return Timing(_median(self.total)) if self.total[1] else None
        cases = {case: _median(series) for case, series in self.cases.items()}
        overhead, inside = _median(self.overhead), math.fsum(cases.values())
        scale_for_unseen = max(1.0, self.collected / len(cases))
        seconds = round(overhead + inside * scale_for_unseen, 4)
        return Timing(
            seconds,
            overhead,
            cases,
            whole=self.unstable,
            partial=not self.complete,
            setup=self.setup,
            peaks=highest(self.peaks),
        )

    def _age(self, run: StoredRun) -> None:
        """Demote old clean samples, so that a project that always runs with coverage gets fresh estimates."""
        if not run.instrumented:
            self.clean_at = max(self.clean_at, run.started)
        elif self.clean_at and run.started - self.clean_at > FRESH_SECONDS:
            self.cases = {case: _demoted(series) for case, series in self.cases.items()}
            self.overhead, self.total, self.clean_at = _demoted(self.overhead), _demoted(self.total), 0.0

    def _confirm(self, run: StoredRun, job: StoredJob, seen: list[str]) -> None:
        """Forget the cases that no longer exist, once every case of the latest collection has been seen."""
        commit = run.commit if run.clean and not job.filtered else ""
        if job.digest != self.digest:
            self.unstable |= bool(commit) and commit == self.commit and job.collected == self.collected
            self.confirmed = []
        elif commit != self.commit and not job.piece:
            self.unstable = False
        self.digest, self.collected, self.commit = job.digest, job.collected, commit
        self.confirmed = list(dict.fromkeys(self.confirmed + seen))
        if len(self.confirmed) >= job.collected or (self.unstable and len(self.cases) > job.collected):
            current = set(self.confirmed)
            order = [case for case in self.cases if case in current] if job.piece else self.confirmed
            self.cases = {case: self.cases[case] for case in order}
            if not job.filtered:  # a failure is forgotten only with proof that its case is gone
                hidden = set(job.deselected)
                self.failed = [
                    case
                    for case in self.failed
                    if case in current or "::" not in case or function_of(case) in hidden
                ]
            self.confirmed, self.complete = [], not job.filtered


def _with_sample(series: Series, grade: Grade, seconds: float) -> Series:
    if grade < series[0] or not 0 <= seconds < math.inf:
        return series
    earlier = series[1][1 - KEPT :] if grade == series[0] else ()
    return grade, (*earlier, round(seconds, 4))


def _demoted(series: Series) -> Series:
    return min(series[0], Grade.SLOWED), series[1]


def _median(series: Series) -> float:
    """The median. For an even count it is the lower middle value, since noise only makes tests slower."""
    values = sorted(series[1])
    return values[(len(values) - 1) // 2] if values else 0.0
