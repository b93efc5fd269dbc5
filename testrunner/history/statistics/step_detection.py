"""Finds lasting rises in a noisy series of durations.

This is binary segmentation on the logarithms: the series is cut where the means of the two sides differ most,
and so is each side, while the difference is far above the noise. Very short segments count as outliers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

LEAST_POINTS = 3  # on each side of a step
LEAST_RATIO = 1.2
LEAST_SECONDS = 0.2
LEAST_NOISE = 0.02
SIGNIFICANCE = 6.0  # in standard errors; high, because every position of every job is tested
DOUBT = 12.0  # variances by which a cut may fit worse than the best and still be in the range

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Slowdown:
    last_fast: int  # positions in the series: the cause is after `last_fast`, and at or before `first_slow`
    first_slow: int
    before: float
    after: float


def noise(seconds: Floats) -> float:
    """The relative spread from one point to the next, without the largest jump, which may be the step."""
    jumps = np.sort(np.diff(_logarithms(seconds)) ** 2)[:-1]
    return max(LEAST_NOISE, float(np.sqrt(jumps.mean() / 2))) if len(jumps) else LEAST_NOISE


def rises(seconds: Floats, spread: float) -> Iterator[Slowdown]:
    """The steps up that have not been undone since, oldest first. `spread` is the noise to assume."""
    values = _logarithms(seconds)
    levels = [level for level in _levels(values, spread) if level.stop - level.start >= LEAST_POINTS]
    for old, new in pairwise(levels):
        before, after, now = (float(np.median(seconds[level])) for level in (old, new, levels[-1]))
        large = min(after, now) >= max(before * LEAST_RATIO, before + LEAST_SECONDS)
        error = spread * np.sqrt(1 / len(values[old]) + 1 / len(values[new]))
        certain = values[new].mean() - values[old].mean() >= SIGNIFICANCE * error
        if large and certain and np.quantile(values[new], 0.25, method="lower") > np.median(values[old]):
            gains = _gains(values[old.start : new.stop])
            cuts = old.start + 1 + np.flatnonzero(gains >= gains.max() - DOUBT * spread**2)
            yield Slowdown(min(int(cuts[0]), old.stop) - 1, max(int(cuts[-1]), new.start), before, after)


def _logarithms(seconds: Floats) -> Floats:
    return np.log(np.maximum(seconds, 0.001))


def _levels(values: Floats, spread: float) -> Iterator[slice]:
    waiting = [slice(0, len(values))]
    while waiting:
        part = waiting.pop()
        gains = _gains(values[part])
        if len(gains) and gains.max() >= (SIGNIFICANCE * spread) ** 2:
            cut = part.start + 1 + int(gains.argmax())
            waiting += [slice(cut, part.stop), slice(part.start, cut)]
        else:
            yield part


def _gains(values: Floats) -> Floats:
    """For a cut after each point but the last: how much it lowers the sum of squared residuals."""
    left = np.arange(1, len(values))
    excess = np.cumsum(values - values.mean())[:-1]
    gains: Floats = excess**2 * len(values) / (left * (len(values) - left))
    return gains
