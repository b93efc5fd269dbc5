"""Choosing a job's cases and writing each one's result to the journal, for pytest and scripts alike."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from testrunner.protocol import case_ids, places
from testrunner.protocol.case_filters import Remaining, Share
from testrunner.protocol.claims import Claim
from testrunner.protocol.clipping import clip, first_line
from testrunner.protocol.journal import (
    Backend,
    Collected,
    Ended,
    Outcome,
    Problem,
    ProcessResult,
    Reports,
    Started,
    Troubled,
)
from testrunner.protocol.unmocked import real
from testrunner.worker import case_choice
from testrunner.worker.job_process import JobProcess
from testrunner.worker.lockstep import Lockstep
from testrunner.worker.server import seeds


@dataclass
class _Notes:
    """What is known about the running case. The first failure decides, and later ones add their detail."""

    outcome: Outcome = Outcome.NOT_RUN
    reason: str = "it was set up, but never called"
    details: list[str] = field(default_factory=list)
    output: str = ""

    def add(self, outcome: Outcome, reason: str, detail: str, output: str) -> bool:
        """Add a report. Returns whether it became the case's outcome, which it does unless one has failed."""
        if detail and len(self.details) < 100:
            self.details.append(clip(detail))
        self.output = clip(output) or self.output
        if self.outcome.is_failure:
            return False
        self.outcome, self.reason = outcome, first_line(reason)
        return True

    def result(self, case: str, **further: Any) -> ProcessResult:
        detail = clip("\n\n".join(self.details))
        return ProcessResult(case, self.outcome, self.reason, detail, self.output, **further)


class CaseReporter:
    def __init__(self, job: JobProcess) -> None:
        self.current = ""
        self.filters = list(job.order.cases)
        self._order = job.order
        self._journal = job.journal
        self._lockstep = Lockstep(job.order) if job.order.ranks > 1 else None
        self._claim: Claim | None = None
        self._sizes: Iterator[int] = iter(())  # the size of each group of cases to claim; 1 when it runs out
        self._claimed = 0  # cases that no helper can take any more, the running one included
        self._notes = _Notes()
        self._earlier: list[ProcessResult] = []
        self._began = job.began
        self._start = 0.0
        self._generators: tuple[tuple[str, str], ...] = ()

    def choose(
        self,
        names: list[str],
        ranked: Mapping[str, tuple[Backend, int]],
        *,
        ordered: bool,
        dependent: bool = False,
        deselected: Sequence[str] = (),
        groups: Sequence[str] = (),
    ) -> dict[str, int]:
        """Report the collection. Returns the cases to run here, with their places among `names`.

        `ranked` cases need a backend and a world size that this process lacks; the runner sees to them.
        `ordered` cases must stay in one process, and `dependent` ones also need the earlier ones to have run in it.
        """
        choice = case_choice.choose(names, self.filters, ordered=ordered, dependent=dependent, ranked=ranked)
        run, digest = list(choice.run), case_ids.digest(choice.run)
        share = self._order.case_filter(Share)
        is_helper = bool(share and share.helps)
        own = self._share(share, run, digest) if share and (is_helper or not ordered) else range(len(run))
        run = run[own.start : own.stop]
        is_later = self._order.case_filter(Remaining) is not None
        is_run = set(run).__contains__
        collected = Collected(
            digest=case_ids.digest(sorted(choice.module)),
            total=len(choice.module),
            cases=None if is_helper or is_later else tuple(choice.job),
            run=tuple(run),
            first=own.start,
            divisible=self._claim is not None,
            seconds=real.clock() - self._began,
            ranked={name: needs for name, needs in ranked.items() if name in choice.job},
            ordered=ordered,
            dependent=dependent,
            deselected=tuple(deselected),
            groups=tuple(groups),
            places=places.written(place for place, name in enumerate(choice.order, 1) if is_run(name)),
        )
        self._journal.write(collected)
        agreed = not self._lockstep or self._lockstep.agree_on(digest)
        return {name: choice.run[name] for name in run} if agreed else {}

    def _share(self, share: Share, names: list[str], digest: str) -> range:
        own = Claim(share.helps, digest).cut(share.cut) if share.helps else range(len(names))
        if share.whole_classes:
            ends = case_ids.class_boundaries(names[own.start : own.stop])
            self._sizes = (end - start for start, end in pairwise([0, *ends]))
        self._claim, self._claimed = Claim(share.claim, digest), next(self._sizes, 1)
        self._claim.offer(own, self._claimed)
        return own

    def start(self, case: str) -> None:
        self.current, self._notes, self._earlier, self._start = case, _Notes(), [], real.clock()
        self._journal.write(Started(case))
        self._generators = seeds.digests() if self._order.notes_generators else ()

    def note(self, outcome: Outcome, reason: str = "", detail: str = "", output: str = "") -> None:
        notes = self._notes
        news = notes.add(outcome, reason, detail, output)
        if news and (outcome.is_failure or (self._lockstep and outcome is not Outcome.PASSED)):
            # Write it before the teardown, which may hang or crash.
            self._journal.write(Troubled(notes.result(self.current, at=real.clock())))

    def try_again(self, outcome: Outcome, reason: str, detail: str, output: str) -> None:
        """A plugin will repeat the running case after this failure, so nothing noted so far is its verdict."""
        self._notes.add(outcome, reason, detail, output)
        self._earlier.append(self._notes.result(self.current))
        self._notes = _Notes()

    def finish(
        self,
        line: int = 0,
        *,
        chosen: bool = True,
        reports: Reports | None = None,
        properties: tuple[tuple[str, str], ...] = (),
    ) -> bool:
        """Report the running case. Returns whether this process may start its next one.

        A case is not `chosen` when the project's own loop runs it beyond those that `choose` gave.
        """
        notes = self._notes
        seconds = round(real.clock() - self._start, 6)
        result = notes.result(
            self.current,
            seconds=seconds,
            line=line,
            properties=properties + self._generators,
            earlier=tuple(self._earlier),
        )
        self._journal.write(*filter(None, [reports]), Ended(result))
        self.current = ""
        if self._lockstep:
            return self._lockstep.agree_on(notes.outcome[0]) and not notes.outcome.is_failure
        if self._claim is None or not chosen:
            return True
        self._claimed -= 1
        if self._claimed:
            return True
        self._claimed = next(self._sizes, 1)
        return self._claim.take_next(self._claimed)

    def outside_cases(
        self, name: str, outcome: Outcome, reason: str, detail: str = "", output: str = ""
    ) -> None:
        """Report an error or a skip of the module itself, or of one of its classes."""
        notes = _Notes(outcome, first_line(reason), [detail], clip(output))
        self._journal.write(Problem(notes.result(name)))
