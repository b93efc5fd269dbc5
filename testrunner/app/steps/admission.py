"""Fitting a shard's jobs to the backends and GPUs that are really there."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from testrunner.cli.options import Options
from testrunner.errors import UsageError
from testrunner.model import CaseResult, Hardware, Job, Outcome, Settings
from testrunner.planning import backends


class Fitter:
    def __init__(self, options: Options, hardware: Callable[[], Hardware]) -> None:
        """`hardware` is only called when some job depends on it."""
        self._only = options.backend
        self._required = [*options.backend, *options.require_backend]
        self._hardware = hardware

    def fit(self, jobs: Sequence[Job]) -> list[Job]:
        for backend in self._required:
            if problem := backends.backend_problem(backend, self._hardware()):
                raise UsageError(
                    f"the {backend} backend is required, but {problem}. Run elsewhere, or do not name it."
                )
        return [self._fit(job) if backends.needs_hardware(job.settings) else job for job in jobs]

    def _fit(self, job: Job) -> Job:
        if fault := backends.fault(job.settings, self._hardware()):
            return replace(job, skip=fault, broken=True)
        settings, refusal = self.admit(job.settings)
        if refusal and refusal.outcome.is_failure:
            raise UsageError(f"{job.id}: {refusal.reason}. Lower its world-size, or do not name the backend.")
        return replace(job, settings=settings, skip=refusal.reason if refusal else "")

    def admit(self, settings: Settings) -> tuple[Settings, CaseResult | None]:
        """The settings for this hardware, and the nameless result that stands in for a run that it cannot give."""
        if self._only and settings.backend and settings.backend not in self._only:
            return settings, CaseResult(
                "", Outcome.SKIPPED, reason=f"--backend does not name {settings.backend}"
            )
        if fault := backends.fault(settings, self._hardware()):
            return settings, CaseResult("", Outcome.ERRORED, reason=fault)
        settings, reason = backends.fit(settings, self._hardware())
        if reason and settings.backend in self._required:
            return settings, CaseResult(
                "", Outcome.ERRORED, reason=f"{settings.backend} is required, but {reason}"
            )
        return settings, CaseResult("", Outcome.SKIPPED, reason=reason) if reason else None
