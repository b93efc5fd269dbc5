"""Fitting a job to the hardware of the machine that got it. This comes after sharding, and never moves a job."""

from msgspec.structs import replace

from testrunner.model import USUAL_WORLD_SIZE, Hardware, Settings


def needs_hardware(settings: Settings) -> bool:
    return settings.distributed or settings.gpus > 0


def fit(settings: Settings, hardware: Hardware) -> tuple[Settings, str]:
    """The settings with their world size and GPUs fixed, and why they cannot run here, if so."""
    backend, gpus = settings.backend, len(hardware.gpus)
    under_mpi = settings.launch == "mpiexec" or backend == "mpi"
    waits = hardware.may_grow and settings.gpus > gpus  # for a machine with the GPUs that its rule asks for
    if settings.distributed:
        usual = 2 if gpus == 2 and not under_mpi else USUAL_WORLD_SIZE
        world = 1 if backend == "test" else settings.world_size or usual
        least = world if backend == "nccl" else 0  # it refuses two ranks on one device
        settings = replace(settings, world_size=world, gpus=max(settings.gpus, least))
    reason = hardware.unavailable.get(backend or "", "")
    if under_mpi:
        reason = reason or hardware.unavailable.get("mpiexec", "")
    if settings.gpus > gpus and not waits:
        reason = (
            reason or f"it needs {settings.gpus} GPU{'s' * (settings.gpus > 1)}, and this machine has {gpus}"
        )
    return settings, reason


def fault(settings: Settings, hardware: Hardware) -> str:
    """Why the job must fail here. Only a torch that works can tell that a backend or a GPU is missing."""
    asks_torch = settings.gpus > 0 or settings.backend not in (None, "test")
    return hardware.unavailable.get("torch", "") if asks_torch else ""


def backend_problem(backend: str, hardware: Hardware) -> str:
    """Why no job at all could use the backend."""
    extra = {
        "mpi": hardware.unavailable.get("mpiexec", ""),
        "nccl": "" if hardware.gpus else "there is no GPU",
    }
    return hardware.unavailable.get(backend, "") or extra.get(backend, "")
