import numpy as np
import pytest

from testrunner.history.statistics import step_detection


def found(seconds):
    seconds = np.array(seconds, dtype=float)
    return list(step_detection.rises(seconds, step_detection.noise(seconds)))


def test_a_clear_step_is_placed_exactly():
    assert found([2, 2.1, 1.9, 2, 4, 4.1, 3.9]) == [step_detection.Slowdown(3, 4, 2.0, 4.0)]


def test_two_steps_are_both_found():
    assert [step.first_slow for step in found([2] * 10 + [4] * 10 + [8] * 10)] == [10, 20]


@pytest.mark.parametrize(
    "seconds",
    [
        pytest.param([4] * 10 + [2] * 10, id="faster"),
        pytest.param([2] * 10 + [4] * 10 + [2] * 10, id="fixed since"),
        pytest.param([2] * 10 + [20] + [2] * 10, id="one outlier"),
        pytest.param([2] * 20 + [4, 4], id="too new to tell"),
        pytest.param([2] * 10 + [2.2] * 10, id="small share"),
        pytest.param([0.01] * 10 + [0.05] * 10, id="small in seconds"),
        pytest.param([0] * 10, id="no time at all"),
    ],
)
def test_what_is_no_slowdown(seconds):
    assert found(seconds) == []


def test_an_outlier_at_the_end_does_not_hide_a_step():
    assert [step.first_slow for step in found([2] * 10 + [4] * 10 + [90])] == [10]


def noisy(random, points):
    """A busy CI machine: 15% of spread, and one run in twenty takes twice as long."""
    return 10 * random.lognormal(0, 0.15, points) * np.where(random.random(points) < 0.05, 2, 1)


@pytest.mark.parametrize("points", [12, 50, 500])
def test_noise_stays_quiet(points):
    random = np.random.default_rng(points)
    assert sum(bool(found(noisy(random, points))) for _ in range(500)) <= 2


def test_the_range_holds_the_commit_that_doubled_a_noisy_job():
    random = np.random.default_rng(0)
    ranges = [found(noisy(random, 60) * np.repeat([1, 2], 30)) for _ in range(200)]
    right = [step for each in ranges for step in each if step.last_fast < 30 <= step.first_slow]
    assert len(right) >= 196
    assert np.median([step.first_slow - step.last_fast for step in right]) <= 4
