"""Making one recording of several that saw the same checkout, as a run's shards do, to judge it only once."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from msgspec.structs import replace

from testrunner.impact.trace import Recording

Key = TypeVar("Key")


def fuse(recordings: Iterable[Recording]) -> list[Recording]:
    fused: list[Recording] = []
    for recording in recordings:
        twin = next((i for i, other in enumerate(fused) if _agree(other, recording)), None)
        if twin is None:
            fused.append(recording)
        else:
            fused[twin] = _side_by_side(fused[twin], recording)
    return fused


def _agree(one: Recording, other: Recording) -> bool:
    shared = one.touched.keys() & other.touched.keys()
    return (
        (one.commit, one.packages, one.switches) == (other.commit, other.packages, other.switches)
        and one.files == other.files
        and all(one.touched[access][0] == other.touched[access][0] for access in shared)
    )


def _side_by_side(one: Recording, other: Recording) -> Recording:
    def masks(low: Mapping[Key, str], high: Mapping[Key, str]) -> dict[Key, str]:
        both = {
            key: int(jobs, 16) << len(one.traces) | int(low.get(key, "0"), 16) for key, jobs in high.items()
        }
        return {**low, **{key: f"{jobs:x}" for key, jobs in both.items()}}

    touchers = masks(*({access: jobs for access, (_, jobs) in each.touched.items()} for each in (one, other)))
    return replace(
        one,
        traces=one.traces + other.traces,
        loaded=masks(one.loaded, other.loaded),
        assumed=masks(one.assumed, other.assumed),
        exposed=masks(one.exposed, other.exposed),
        names=masks(one.names, other.names),
        missing=masks(one.missing, other.missing),
        ran=one.ran | {path: masks(one.ran.get(path, {}), ran) for path, ran in other.ran.items()},
        touched={
            access: (state, touchers[access]) for access, (state, _) in (one.touched | other.touched).items()
        },
    )
