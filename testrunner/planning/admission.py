"""Admitting jobs to the backends and GPUs of the machine that got them. This never moves a job between shards."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from testrunner.errors import UsageError
from testrunner.model import USUAL_WORLD_SIZE, Hardware, Job, Settings
from testrunner.protocol.journal import Outcome
from testrunner.record import CaseResult


class Admission:
    def __init__(
        self, only: Sequence[str], required: Sequence[str], hardware: Callable[[], Hardware]
    ) -> None:
        """`only` are the backends of --backend, and `required` those of --require-backend.

        `hardware` is only called when some job depends on it."""
        self._only = only
        self._required = [*only, *required]
        self._hardware = hardware

    def admit_all(self, jobs: Sequence[Job]) -> list[Job]:
        for backend in self._required:
            if problem := _backend_problem(backend, self._hardware()):
                raise UsageError(
                    f"the {backend} backend is required, but {problem}. Run elsewhere, or do not name it."
                )
        return [
            self._admit_job(job) if job.settings.distributed or job.settings.gpus else job for job in jobs
        ]

    def _admit_job(self, job: Job) -> Job:
        if fault := _fault(job.settings, self._hardware()):
            return replace(job, skip=fault, broken=True)
        settings, refusal = self.admit(job.settings)
        if refusal and refusal.outcome.is_failure:
            raise UsageError(f"{job.id}: {refusal.reason}. Lower its world-size, or do not name the backend.")
        return replace(job, settings=settings, skip=refusal.reason if refusal else "")

    def admit(self, settings: Settings) -> tuple[Settings, CaseResult | None]:
        """Return the settings fitted to this machine and, if they cannot run, a skip or error result."""
        if self._only and settings.backend and settings.backend not in self._only:
            return settings, CaseResult(
                "", Outcome.SKIPPED, reason=f"--backend does not name {settings.backend}"
            )
        if fault := _fault(settings, self._hardware()):
            return settings, CaseResult("", Outcome.ERRORED, reason=fault)
        settings, reason = _fit(settings, self._hardware())
        if reason and settings.backend in self._required:
            return settings, CaseResult(
                "", Outcome.ERRORED, reason=f"{settings.backend} is required, but {reason}"
            )
        return settings, CaseResult("", Outcome.SKIPPED, reason=reason) if reason else None


def _fit(settings: Settings, hardware: Hardware) -> tuple[Settings, str]:
    """Return the settings with world size and GPUs filled in, and why they cannot run here, or ""."""
    backend, gpus = settings.backend, len(hardware.gpus)
    under_mpi = settings.launch == "mpiexec" or backend == "mpi"
    waits = hardware.may_grow and settings.gpus > gpus  # for a machine with the GPUs that its rule asks for
    if settings.distributed:
        usual = 2 if gpus == 2 and not under_mpi else USUAL_WORLD_SIZE
        world = 1 if backend == "test" else settings.world_size or usual
        least = world if backend == "nccl" else 0  # NCCL refuses two ranks on one device
        settings = replace(settings, world_size=world, gpus=max(settings.gpus, least))
    reason = hardware.unavailable.get(backend or "", "")
    if under_mpi:
        reason = reason or hardware.unavailable.get("mpiexec", "")
    if settings.gpus > gpus and not waits:
        reason = (
            reason
            or f"it needs {settings.devices} GPU{'s' * (settings.gpus > 1)}, and this machine has {gpus}"
        )
    return settings, reason


def _fault(settings: Settings, hardware: Hardware) -> str:
    """The error of a broken torch, if the job needs torch to check for a backend or GPU. Otherwise ""."""
    asks_torch = (settings.gpus > 0 and not hardware.gpus) or settings.backend not in (None, "test")
    return hardware.unavailable.get("torch", "") if asks_torch else ""


def _backend_problem(backend: str, hardware: Hardware) -> str:
    """Why this machine cannot use the backend at all, or "" if it can."""
    extra = {
        "mpi": hardware.unavailable.get("mpiexec", ""),
        "nccl": "" if hardware.gpus else "there is no GPU",
    }
    return hardware.unavailable.get(backend, "") or extra.get(backend, "")
