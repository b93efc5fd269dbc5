"""A job's way through its cases, the same for pytest and for scripts: which to run, and telling the runner."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from testrunner.protocol import case_ids
from testrunner.protocol.claims import Claim
from testrunner.protocol.journal import clip, first_line
from testrunner.protocol.unmocked import real
from testrunner.worker.job_process import JobProcess
from testrunner.worker.lockstep import Lockstep

FAILURES = ("failed", "errored")


@dataclass
class _Notes:
    """What is known about the running case. The first failure decides, and later ones add their detail."""

    outcome: str = ""
    reason: str = ""
    details: list[str] = field(default_factory=list)
    output: str = ""

    def add(self, outcome: str, reason: str, detail: str, output: str) -> bool:
        """Returns whether this outcome now decides."""
        if detail and len(self.details) < 100:
            self.details.append(clip(detail))
        self.output = clip(output) or self.output
        if self.outcome in FAILURES:
            return False
        self.outcome, self.reason = outcome, first_line(reason)
        return True

    def fields(self) -> dict[str, str]:
        detail = clip("\n\n".join(self.details))
        return {"outcome": self.outcome, "reason": self.reason, "detail": detail, "output": self.output}


class CaseReporter:
    def __init__(self, job: JobProcess) -> None:
        self.current = ""
        self.order = job.order
        self._journal = job.journal
        self._lockstep = Lockstep(job.order) if job.order.ranks > 1 else None
        self._claim: Claim | None = None
        self._sizes: Iterator[int] = iter(())  # of the runs of cases that are claimed together; else one
        self._claimed = 0  # cases that no helper can take any more, the running one included
        self._notes = _Notes()
        self._earlier: list[_Notes] = []
        self._began = job.began
        self._start = 0.0

    def choose(
        self,
        names: list[str],
        ranked: Mapping[str, tuple[str, int]],
        *,
        ordered: bool,
        dependent: bool = False,
        deselected: Sequence[str] = (),
    ) -> dict[str, int]:
        """Report the collection. Returns the cases to run here, with their places among `names`.

        `ranked` cases need a backend and a world size that this process lacks; the runner sees to them.
        `ordered` cases must stay in one process, and `dependent` ones also need the earlier ones to have run in it.
        """
        order = self.order
        choice = case_ids.choose(names, order, ordered=ordered)
        run = [(name, place) for name, place in choice.run.items() if name not in ranked]
        run = run if dependent and order.limit else run[: order.limit]
        digest = case_ids.digest(name for name, _ in run)
        divisible = bool(order.claim) and (bool(order.helps) or not ordered)
        share = self._share([name for name, _ in run], digest) if divisible else range(len(run))
        run = run[share.start : share.stop]
        self._journal.write(
            "collected",
            digest=case_ids.digest(sorted(choice.module)),
            total=len(choice.module),
            cases=list(choice.job) if order.only is None and not order.helps else None,
            run=[name for name, _ in run],
            first=share.start,
            divisible=divisible,
            seconds=real.clock() - self._began,
            ranked={name: needs for name, needs in ranked.items() if name in choice.job},
            ordered=ordered,
            dependent=dependent,
            deselected=deselected,
        )
        return dict(run) if not self._lockstep or self._lockstep.agree_on(digest) else {}

    def _share(self, names: list[str], digest: str) -> range:
        order = self.order
        share = Claim(order.helps, digest).cut(order.cut) if order.helps else range(len(names))
        if order.whole_classes:
            ends = case_ids.class_boundaries(names[share.start : share.stop])
            self._sizes = (end - start for start, end in pairwise([0, *ends]))
        self._claim, self._claimed = Claim(order.claim, digest), next(self._sizes, 1)
        self._claim.offer(share, self._claimed)
        return share

    def start(self, case: str) -> None:
        self.current, self._notes, self._earlier, self._start = case, _Notes(), [], real.clock()
        self._journal.write("started", id=case)

    def note(self, outcome: str, reason: str = "", detail: str = "", output: str = "") -> None:
        notes = self._notes
        news = notes.add(outcome, reason, detail, output)
        if news and (outcome in FAILURES or (self._lockstep and outcome != "passed")):
            # Said at once, because the teardown may hang or crash.
            self._journal.write("troubled", id=self.current, at=real.clock(), **notes.fields())

    def try_again(self, outcome: str, reason: str, detail: str, output: str) -> None:
        """A plugin will repeat the running case after this failure, so nothing noted so far is its verdict."""
        self._notes.add(outcome, reason, detail, output)
        self._earlier.append(self._notes)
        self._notes = _Notes()

    def finish(self, line: int = 0, *, chosen: bool = True) -> bool:
        """Report the running case. Returns whether this process may start its next one.

        A case is not `chosen` when the project's own loop runs it beyond those that `choose` gave.
        """
        notes = self._notes
        if not notes.outcome:
            notes.outcome, notes.reason = "not run", "it was set up, but never called"
        seconds = round(real.clock() - self._start, 6)
        earlier = [{"id": self.current, **each.fields()} for each in self._earlier]
        fields = {**notes.fields(), "earlier": earlier} if earlier else notes.fields()
        self._journal.write("ended", id=self.current, seconds=seconds, line=line, **fields)
        self.current = ""
        if self._lockstep:
            return self._lockstep.agree_on(notes.outcome[0]) and notes.outcome not in FAILURES
        if self._claim is None or not chosen:
            return True
        self._claimed -= 1
        if self._claimed:
            return True
        self._claimed = next(self._sizes, 1)
        return self._claim.take_next(self._claimed)

    def outside_cases(self, name: str, outcome: str, reason: str, detail: str = "", output: str = "") -> None:
        """Report an error or a skip of the module itself, or of one of its classes."""
        notes = _Notes(outcome, first_line(reason), [detail], clip(output))
        self._journal.write("problem", id=name, **notes.fields())
