"""The options with which coverage is measured, and the files in which test processes leave it."""

import re
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from dataclasses import dataclass, field
from typing import Any

REQUEST_VERSION = 1
DATA_FILES = "coverage.data.*"
REQUEST_FILES = "coverage.*.json"


@dataclass(frozen=True)
class CovOptions:
    """pytest-cov's options. The defaults leave everything to the project's settings."""

    source: list[str] | None = None
    branch: bool | None = None
    config_file: str = ".coveragerc"  # coverage.py takes this name to mean any of its usual files
    reports: dict[str, str | None] = field(default_factory=dict)  # kind -> destination or modifier
    fail_under: float | None = None
    precision: int | None = None
    append: bool = False
    no_cov_on_fail: bool = False
    include: list[str] | None = None  # only `coverage run` has these two
    omit: list[str] | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        """For `coverage.Coverage`."""
        return {name: getattr(self, name) for name in ("source", "branch", "config_file", "include", "omit")}


@dataclass(frozen=True)
class CoverageRequest:
    version: int
    root: str  # the checkout that was measured
    options: CovOptions


@contextmanager
def in_project(root: str) -> Iterator[None]:
    """Enter `root` and put it on `sys.path`, so that coverage.py finds the project's settings and plugins."""
    sys.path.insert(0, root)
    try:
        with chdir(root):
            yield
    finally:
        sys.path.remove(root)


def version_problem(installed: str) -> str:
    """Why this version of coverage.py cannot measure jobs and their children, or "" if it can."""
    if tuple(map(int, re.findall(r"\d+", installed)[:2])) >= (7, 13):
        return ""
    return (
        f"measuring coverage needs coverage.py 7.13 or later, and this is {installed}. "
        "Run `pip install -U coverage`, or go without -c and with --no-cov."
    )
