"""The variables that name the GPUs which a process may use."""

from collections.abc import Mapping, Sequence

from testrunner.protocol.requests import GPU_VARIABLES


def gpu_variables(gpus: Sequence[str], environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that give a process these GPUs, in this order.

    ROCm obeys CUDA's variable unless its own is set. But beside ROCR_VISIBLE_DEVICES, torch counts only by that one.
    """
    on_rocm = "HIP_VISIBLE_DEVICES" in environ or "ROCR_VISIBLE_DEVICES" in environ
    return dict.fromkeys(GPU_VARIABLES[: 1 + on_rocm], ",".join(gpus)) if gpus else {}


def named_gpus(environ: Mapping[str, str]) -> tuple[str, ...] | None:
    """The devices that these variables name. None if they say nothing, which allows all."""
    given = environ.get("HIP_VISIBLE_DEVICES", environ.get("CUDA_VISIBLE_DEVICES"))
    return None if given is None else tuple(filter(None, map(str.strip, given.split(","))))


def visible_gpus(count: int, environ: Mapping[str, str]) -> tuple[str, ...]:
    """Name the `count` GPUs that torch saw: "0", "1" and so on, or the entries of CUDA_VISIBLE_DEVICES."""
    named = named_gpus(environ)
    return tuple(map(str, range(count))) if named is None else named[:count]
