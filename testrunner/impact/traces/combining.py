"""Merging recordings of the same checkout, such as those of a run's shards, so that it is analysed once."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from testrunner.impact.traces.stored_form import MASK_FIELDS, Key, Recording, jobs_in

_ByFile = dict[str, dict[int, str]]


def fuse(recordings: Iterable[Recording]) -> list[Recording]:
    fused: list[Recording] = []
    for recording in recordings:
        matching = next((i for i, other in enumerate(fused) if _agree(other, recording)), None)
        if matching is None:
            fused.append(recording)
        else:
            fused[matching] = _concatenate(fused[matching], recording)
    return fused


def _agree(one: Recording, other: Recording) -> bool:
    shared = one.touched.keys() & other.touched.keys()
    return (
        (one.commit, one.packages, one.saw_all_opens) == (other.commit, other.packages, other.saw_all_opens)
        and one.files == other.files
        and all(one.touched[access][0] == other.touched[access][0] for access in shared)
    )


def _concatenate(one: Recording, other: Recording) -> Recording:
    def masks(low: Mapping[Key, str], high: Mapping[Key, str]) -> dict[Key, str]:
        both = {key: int(jobs, 16) << len(one.traces) | jobs_in(low, key) for key, jobs in high.items()}
        return {**low, **{key: f"{jobs:x}" for key, jobs in both.items()}}

    def by_file(low: _ByFile, high: _ByFile) -> _ByFile:
        return low | {path: masks(low.get(path, {}), inner) for path, inner in high.items()}

    touchers = masks(*({access: jobs for access, (_, jobs) in each.touched.items()} for each in (one, other)))
    return replace(
        one,
        traces=one.traces + other.traces,
        **{field: masks(getattr(one, field), getattr(other, field)) for field in MASK_FIELDS},
        ran=by_file(one.ran, other.ran),
        inspected=by_file(one.inspected, other.inspected),
        libraries=tuple(sorted({*one.libraries, *other.libraries})),
        foreign=tuple(sorted({*one.foreign, *other.foreign})),
        inherited=tuple(sorted({*one.inherited, *other.inherited})),
        plain=one.plain | other.plain,
        touched={
            access: (state, touchers[access]) for access, (state, _) in (one.touched | other.touched).items()
        },
    )
