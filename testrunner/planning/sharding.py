"""Dealing jobs to shards so that they finish together, splitting only the modules that must be split.

The result depends on the set of jobs and not on their order. Every case is in exactly one shard: a split
module has one piece that takes all the cases which the others do not name. Times are whole microseconds,
so that every machine computes the same.
"""

import hashlib
import heapq
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from testrunner.model import Job, Piece, Timings
from testrunner.protocol.case_ids import class_of

Shards = tuple[tuple[Job, ...], ...]

MAX_SHARDS = 1024
TOLERANCE = 1.01  # a module is split only to shorten the longest shard by more than this
SEARCH_STEPS = 7
_TICKS = 1_000_000
_FOREVER = 1e9  # seconds


class _Item(NamedTuple):
    """A job, or some of its cases."""

    job: Job
    ticks: int  # its duration in microseconds, `overhead` included
    width: int  # cores that it holds
    overhead: int = 0
    cases: Mapping[str, float] = {}  # case -> seconds; empty if the job cannot be split
    span: int = 0  # its least duration on a machine that may spread its cases over cores
    named: tuple[str, ...] = ()  # the cases of a piece that was cut off
    setup: int = 0  # what each slot that runs it does once


@dataclass
class _Shard:
    """One machine. Jobs that hold all its cores run one after another; the others share the cores."""

    cores: int
    items: list[_Item] = field(default_factory=list)
    busy: int = 0  # core-ticks
    alone: int = 0  # ticks in jobs that hold all cores
    chain: int = 0  # ticks of the longest job or group among those that share the cores
    setup: int = 0  # ticks that its slots spend side by side before their first jobs
    groups: Counter[str] = field(default_factory=Counter)

    @property
    def ticks(self) -> int:
        return self.setup + max(self.busy // self.cores, self.alone + self.chain)

    def ticks_with(self, item: _Item) -> int:
        jobs = max((self.busy + item.ticks * item.width) // self.cores, sum(self._path_with(item)))
        return max(self.setup, item.setup) + jobs

    def room(self, item: _Item, limit: int) -> int:
        """The most ticks that a piece of `item` could take here, if the shard is to end by `limit`."""
        limit -= max(self.setup, item.setup)
        room = (limit * self.cores - self.busy) // item.width
        if item.width == self.cores:
            return min(room, limit - self.alone - self.chain)
        if group := item.job.settings.group:
            return min(room, limit - self.alone - self.groups[group])
        return room

    def add(self, item: _Item) -> None:
        self.alone, self.chain = self._path_with(item)
        self.setup = max(self.setup, item.setup)
        self.busy += item.ticks * item.width
        if (group := item.job.settings.group) and item.width < self.cores:
            self.groups[group] += item.ticks
        self.items.append(item)

    def _path_with(self, item: _Item) -> tuple[int, int]:
        if item.width == self.cores:
            return self.alone + item.ticks, self.chain
        group = item.job.settings.group
        return self.alone, max(self.chain, self.groups[group] + item.ticks if group else item.span)


def partition(jobs: Sequence[Job], timings: Timings, count: int, cores: int = 1) -> Shards:
    """Deal the jobs to `count` shards of `cores` cores each. `timings` is needed to split modules."""
    # A job shorter than this fits into the tolerance of any shard, so it is never split.
    least = (TOLERANCE - 1) * math.fsum(job.estimate for job in jobs) / (count * cores)
    items = [_item(job, timings, cores, least) for job in jobs]
    work = sum(item.ticks * item.width for item in items)
    setup = min((item.setup for item in items), default=0)
    floor = max([setup + work // (cores * count), *(item.setup + item.span for item in items)])
    low = int(floor * TOLERANCE)
    best = _pack(items, count, cores, low, split=False)
    if _longest(best) > low and any(item.cases for item in items):
        # Binary search for the lowest limit that splitting can meet, up to the time without splitting.
        high, limit = int(_longest(best) / TOLERANCE), low
        for _ in range(SEARCH_STEPS):
            shards = _pack(items, count, cores, limit, split=True)
            if _longest(shards) < min(_longest(best), high + 1):
                best = shards
            low, high = (low, limit) if _longest(shards) <= limit else (limit, high)
            if high <= low * 1.002:
                break
            limit = (low + high) // 2
    return _jobs_of(best)


def duration(shard: Sequence[Job], timings: Timings, cores: int) -> float:
    """The seconds that one machine is expected to need."""
    machine = _Shard(cores)
    for job in shard:
        machine.add(_item(job, timings, cores))
    return machine.ticks / _TICKS


def fewest_shards(jobs: Sequence[Job], timings: Timings, seconds: float, cores: int, most: int) -> int:
    """The fewest shards that finish within `seconds`, or else that are about as fast as `most` shards."""

    def longest(count: int) -> float:
        return max(duration(shard, timings, cores) for shard in partition(jobs, timings, count, cores))

    shortest = longest(most)
    goal = seconds if shortest <= seconds else shortest * TOLERANCE
    return bisect_left(range(most), True, lo=1, key=lambda count: longest(count) <= goal)


def fingerprint(shards: Iterable[Iterable[Job]]) -> str:
    """A digest of which cases each shard runs. `merge` computes it again from the shards' records."""
    contents = [
        [
            (job.id, sorted(job.modules), job.select, job.deselect, job.piece)
            for job in sorted(shard, key=attrgetter("id"))
        ]
        for shard in shards
    ]
    return hashlib.sha256(msgspec.json.encode(contents)).hexdigest()[:16]


def _item(job: Job, timings: Timings, cores: int, least: float = 0.0) -> _Item:
    ticks, width = max(1, _ticks(job.estimate)), job.settings.width(cores)
    timing = timings.jobs.get(job.key) or timings.jobs.get(job.module)
    setup = _ticks(timing.setup) if timing else 0
    if not timing or timing.whole or not job.splits_between_shards or job.estimate < least:
        return _Item(job, ticks, width, span=ticks, setup=setup)
    cases = _by_class(timing.cases) if job.whole_classes else timing.cases
    if job.piece:
        named = set(job.piece.cases)
        cases = {case: seconds for case, seconds in cases.items() if (case in named) != job.piece.rest}
    return _portion(_Item(job, ticks, width, _ticks(timing.overhead), setup=setup), ticks, cases)


def _by_class(cases: Mapping[str, float]) -> dict[str, float]:
    """The seconds of each class, under the class's id. A piece then names classes and not cases."""
    classes: dict[str, list[float]] = {}
    for case, seconds in cases.items():
        classes.setdefault(class_of(case), []).append(seconds)
    return {name: math.fsum(seconds) for name, seconds in classes.items()}


def _portion(item: _Item, ticks: int, cases: Mapping[str, float]) -> _Item:
    if len(cases) < 2:
        return item._replace(ticks=ticks, cases={}, span=ticks)
    return item._replace(
        ticks=ticks, cases=cases, span=min(ticks, item.overhead + _ticks(max(cases.values())))
    )


def _ticks(seconds: float) -> int:
    return round(min(seconds, _FOREVER) * _TICKS)


def _longest(shards: list[_Shard]) -> int:
    return max(shard.ticks for shard in shards)


def _pack(items: Sequence[_Item], count: int, cores: int, limit: int, split: bool) -> list[_Shard]:
    """Give each item, longest first, to the idlest shard. With `split`, cut one that would pass `limit`."""
    shards = [_Shard(cores) for _ in range(count)]
    waiting = [(-item.ticks, item.job.key, item) for item in items]
    heapq.heapify(waiting)
    while waiting:
        _, key, item = heapq.heappop(waiting)
        shard = min(shards, key=attrgetter("busy"))
        if shard.ticks_with(item) > limit:
            shard = min(shards, key=lambda other: (other.ticks_with(item), other.busy))
            if split and shard.ticks_with(item) > limit and (cut := _cut(item, shard.room(item, limit))):
                item, rest = cut
                heapq.heappush(waiting, (-rest.ticks, key, rest))
        shard.add(item)
    return shards


def _cut(item: _Item, room: int) -> tuple[_Item, _Item] | None:
    """Split an item into the cases that fit in `room` and the rest. None if that is not worth a start-up."""
    taken, left, ticks = {}, {}, item.overhead
    for case, seconds in item.cases.items():
        if ticks + _ticks(seconds) <= room:
            taken[case] = seconds
            ticks += _ticks(seconds)
        else:
            left[case] = seconds
    if not left or ticks <= 2 * item.overhead:
        return None
    rest = item.overhead + max(item.ticks - ticks, sum(map(_ticks, left.values())))
    return _portion(item, ticks, taken)._replace(named=tuple(taken)), _portion(item, rest, left)


def _jobs_of(shards: list[_Shard]) -> Shards:
    places: dict[str, dict[int, list[_Item]]] = {}
    for number, shard in enumerate(shards):
        for item in shard.items:
            places.setdefault(item.job.key, {}).setdefault(number, []).append(item)
    jobs: list[list[Job]] = [[] for _ in shards]
    for _, parts in sorted(places.items()):
        for number, job in _pieces(parts):
            jobs[number].append(job)
    return tuple(map(tuple, jobs))


def _pieces(parts: dict[int, list[_Item]]) -> Iterator[tuple[int, Job]]:
    """One job for each shard that holds parts of a module."""
    named = {
        number: tuple(case for item in items for case in item.named)
        for number, items in parts.items()
        if all(item.named for item in items)
    }
    for index, (number, items) in enumerate(parts.items(), 1):
        job = items[0].job
        if named:
            rest = number not in named
            cases = tuple(case for cases in named.values() for case in cases) if rest else named[number]
            ticks = items[0].overhead + sum(item.ticks - item.overhead for item in items)
            job = replace(job, piece=Piece(index, len(parts), cases, rest), estimate=ticks / _TICKS)
        yield number, job
