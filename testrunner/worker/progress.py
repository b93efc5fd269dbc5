"""A job's way through its cases, the same for pytest and for scripts: which to run, and telling the runner."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from testrunner.worker import cases
from testrunner.worker.claims import Claim
from testrunner.worker.journal import clip, first_line
from testrunner.worker.lockstep import Lockstep
from testrunner.worker.process import JobProcess
from testrunner.worker.unmocked import real

FAILURES = ("failed", "errored")


@dataclass
class Verdict:
    """What is known about the running case. The first failure decides, and later ones add their detail."""

    outcome: str = ""
    reason: str = ""
    details: list[str] = field(default_factory=list)
    output: str = ""

    def fields(self) -> dict[str, str]:
        detail = clip("\n\n".join(self.details))
        return {"outcome": self.outcome, "reason": self.reason, "detail": detail, "output": self.output}


class Progress:
    def __init__(self, job: JobProcess) -> None:
        self.current = ""
        self._order = job.order
        self._journal = job.journal
        self._lockstep = Lockstep(job.order) if job.order.ranks > 1 else None
        self._claim: Claim | None = None
        self._verdict = Verdict()
        self._began = job.began
        self._start = 0.0

    def choose(
        self, names: list[str], ranked: Mapping[str, tuple[str, int]], *, divisible: bool
    ) -> dict[str, int]:
        """Report the collection. Returns the cases to run here, with their places among `names`.

        `ranked` cases need a backend and a world size that this process lacks; the runner sees to them.
        """
        order = self._order
        choice = cases.choose(names, order)
        run = [(name, place) for name, place in choice.run.items() if name not in ranked][: order.limit]
        digest = cases.digest(name for name, _ in run)
        share = self._share(len(run), digest) if order.claim else range(len(run))
        run = run[share.start : share.stop]
        self._journal.write(
            "collected",
            digest=cases.digest(sorted(choice.module)),
            total=len(choice.module),
            cases=list(choice.job) if order.only is None and not order.helps else None,
            run=[name for name, _ in run],
            first=share.start,
            divisible=divisible and bool(order.claim),
            seconds=real.clock() - self._began,
            ranked={name: needs for name, needs in ranked.items() if name in choice.job},
        )
        return dict(run) if not self._lockstep or self._lockstep.agree_on(digest) else {}

    def _share(self, count: int, digest: str) -> range:
        order = self._order
        share = Claim(order.helps, digest).cut(order.cut) if order.helps else range(count)
        self._claim = Claim(order.claim, digest)
        self._claim.offer(share)
        return share

    def start(self, case: str) -> None:
        self.current, self._verdict, self._start = case, Verdict(), real.clock()
        self._journal.write("started", id=case)

    def note(self, outcome: str, reason: str = "", detail: str = "", output: str = "") -> None:
        verdict = self._verdict
        if detail and len(verdict.details) < 100:
            verdict.details.append(clip(detail))
        verdict.output = clip(output) or verdict.output
        if verdict.outcome not in FAILURES:
            verdict.outcome, verdict.reason = outcome, first_line(reason)
            if outcome in FAILURES or (self._lockstep and outcome != "passed"):
                # Said at once, because the teardown may hang or crash.
                self._journal.write("troubled", id=self.current, at=real.clock(), **verdict.fields())

    def finish(self, line: int = 0) -> bool:
        """Report the running case. Returns whether this process may start its next one."""
        verdict = self._verdict
        if not verdict.outcome:
            verdict.outcome, verdict.reason = "not run", "it was set up, but never called"
        seconds = round(real.clock() - self._start, 6)
        self._journal.write("ended", id=self.current, seconds=seconds, line=line, **verdict.fields())
        self.current = ""
        if self._lockstep:
            return self._lockstep.agree_on(verdict.outcome[0]) and verdict.outcome not in FAILURES
        return self._claim is None or self._claim.take_next()

    def outside_cases(self, name: str, outcome: str, reason: str, detail: str = "", output: str = "") -> None:
        """Report an error or a skip of the module itself, or of one of its classes."""
        verdict = Verdict(outcome, first_line(reason), [detail], clip(output))
        self._journal.write("problem", id=name, **verdict.fields())
