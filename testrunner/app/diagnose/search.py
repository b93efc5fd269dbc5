"""Finding the few items that have an effect, and telling an effect from chance. It does no I/O."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import TypeVar

T = TypeVar("T")
Triggers = Callable[[list[list[T]]], list[bool]]  # tries several lists of items at once

_CHANCE = 0.001
_MOST_CAUSES = 8


def is_significant(hits: int, tries: int, controls: int) -> bool:
    """Whether it is too much for chance that all `hits` fell on the `tries`, and none on the `controls`.

    This is Fisher's exact test.
    """
    return math.comb(tries, hits) <= _CHANCE * math.comb(tries + controls, hits)


def smallest(items: Sequence[T], triggers: Triggers[T], at_once: int) -> list[T]:
    """The fewest of the items that still have the effect which all of them have. Later ones are preferred."""
    proven = suspects = list(items)
    while len(suspects) > 1:
        count = min(len(suspects), at_once + 1)
        cuts = (len(suspects) * part // count for part in range(count + 1))
        # The first part needs no try: if the cause is a single item, it lies there when it is nowhere else.
        first, *parts = (suspects[start:end] for start, end in pairwise(cuts))
        if hits := [part for part, hit in zip(parts, triggers(parts), strict=True) if hit]:
            proven = suspects = hits[-1]
        else:
            suspects = first
    return suspects if suspects is proven or triggers([suspects])[0] else _several(proven, triggers)


def _several(rest: list[T], triggers: Triggers[T]) -> list[T]:
    """Each round finds the shortest end of `rest` that is enough. That end's first item is needed."""
    needed: list[T] = []
    while rest and len(needed) < _MOST_CAUSES:
        enough, too_short = 0, len(rest)
        while too_short - enough > 1:
            middle = (enough + too_short) // 2
            enough, too_short = (
                (middle, too_short) if triggers([needed + rest[middle:]])[0] else (enough, middle)
            )
        needed, rest = [*needed, rest[enough]], rest[enough + 1 :]
        if triggers([needed])[0]:
            return needed
    return needed + rest
