"""Which shard a CI service or Slurm says that this machine is."""

from collections.abc import Mapping

from testrunner.errors import UsageError

# The variable for the index, the one for the count, and the first index.
SERVICES = (
    ("CIRCLE_NODE_INDEX", "CIRCLE_NODE_TOTAL", 0),
    ("CI_NODE_INDEX", "CI_NODE_TOTAL", 1),
    ("BUILDKITE_PARALLEL_JOB", "BUILDKITE_PARALLEL_JOB_COUNT", 0),
)
SLURM = "SLURM_ARRAY_TASK_"


def from_environment(environ: Mapping[str, str]) -> tuple[int, int]:
    """Return this machine's shard number, counted from 1, and the number of shards."""
    found = {
        index: (_number(environ, index) - first + 1, _number(environ, count))
        for index, count, first in SERVICES
        if environ.get(index)
    }
    if environ.get(f"{SLURM}ID"):
        found[f"{SLURM}ID"] = _slurm(environ)
    if not found and environ.get("CI_NODE_TOTAL") == "1":  # a GitLab job without `parallel`
        return 1, 1
    if not found:
        names = ", ".join(index for index, _, _ in SERVICES)
        raise UsageError(f"--shard-from-env found none of {names} and {SLURM}ID. Give --shard I N.")
    if len(set(found.values())) > 1:
        raise UsageError(f"--shard-from-env: {' and '.join(found)} name different shards. Give --shard I N.")
    name, (index, count) = found.popitem()
    if not 1 <= index <= count:
        raise UsageError(f"{name}={environ[name]} is not one of {count} shards. Give --shard I N.")
    return index, count


def _slurm(environ: Mapping[str, str]) -> tuple[int, int]:
    task, low, high, count = (_number(environ, SLURM + name) for name in ("ID", "MIN", "MAX", "COUNT"))
    step = _number(environ, f"{SLURM}STEP") if environ.get(f"{SLURM}STEP") else 1
    if step == 0 or high - low != step * (count - 1):
        raise UsageError("--shard-from-env needs a Slurm array without gaps, such as --array=1-8.")
    return (task - low) // step + 1, count


def _number(environ: Mapping[str, str], name: str) -> int:
    text = environ.get(name, "")
    if not text.isdecimal():
        raise UsageError(f"--shard-from-env needs a number in {name}, and found {text!r}. Give --shard I N.")
    return int(text)
