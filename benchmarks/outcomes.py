"""Each case's outcome in a JUnit report, so that different runners can be compared."""

from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

# It draws unseeded numbers, and at times misses its tolerance unless an earlier module has set a seed.
_RANDOM = (
    "tests.ignite.metrics.regression.test_geometric_mean_relative_absolute_error",
    "test_integration[cpu]",
)


def read_outcomes(report: Path) -> Counter[tuple[str, str, str]]:
    """How often each (class, name, outcome) appears."""
    outcomes: Counter[tuple[str, str, str]] = Counter()
    for case in ElementTree.parse(report).iter("testcase"):
        tags = {child.tag for child in case}
        outcome = next((tag for tag in ("failure", "error", "skipped") if tag in tags), "passed")
        name = case.get("classname", ""), case.get("name", "")
        outcomes[*name, "ran" if name == _RANDOM else outcome] += 1
    return outcomes


def differences(one: Counter, other: Counter) -> int:
    return max((one - other).total(), (other - one).total())
