"""The variables that name the GPUs which a process may use."""

from collections.abc import Mapping, Sequence


def gpu_variables(gpus: Sequence[str], environ: Mapping[str, str]) -> dict[str, str]:
    """ROCm obeys CUDA's variable too, unless its own is set."""
    names = ["CUDA_VISIBLE_DEVICES", *(["HIP_VISIBLE_DEVICES"] if "HIP_VISIBLE_DEVICES" in environ else [])]
    return dict.fromkeys(names, ",".join(gpus)) if gpus else {}


def visible_gpus(count: int, environ: Mapping[str, str]) -> tuple[str, ...]:
    """The names of the `count` devices that torch saw, which an inherited list has already narrowed."""
    inherited = environ.get("HIP_VISIBLE_DEVICES", environ.get("CUDA_VISIBLE_DEVICES"))
    names = (
        map(str, range(count)) if inherited is None else filter(None, map(str.strip, inherited.split(",")))
    )
    return tuple(names)[:count]
