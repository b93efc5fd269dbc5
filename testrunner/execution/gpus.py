"""The variables that name the GPUs which a process may use."""

from collections.abc import Mapping, Sequence


def gpu_variables(gpus: Sequence[str], environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that limit a process to these GPUs. ROCm obeys CUDA's unless its own is set."""
    names = ["CUDA_VISIBLE_DEVICES", *(["HIP_VISIBLE_DEVICES"] if "HIP_VISIBLE_DEVICES" in environ else [])]
    return dict.fromkeys(names, ",".join(gpus)) if gpus else {}


def visible_gpus(count: int, environ: Mapping[str, str]) -> tuple[str, ...]:
    """Name the `count` GPUs that torch saw: "0", "1" and so on, or the entries of CUDA_VISIBLE_DEVICES."""
    inherited = environ.get("HIP_VISIBLE_DEVICES", environ.get("CUDA_VISIBLE_DEVICES"))
    names = (
        map(str, range(count)) if inherited is None else filter(None, map(str.strip, inherited.split(",")))
    )
    return tuple(names)[:count]
