"""The options with which coverage is measured, and the files in which test processes leave it."""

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

    @property
    def arguments(self) -> dict[str, Any]:
        """For `coverage.Coverage`."""
        return {"source": self.source, "branch": self.branch, "config_file": self.config_file}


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
