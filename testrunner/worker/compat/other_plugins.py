"""The private names of coverage.py and inline-snapshot."""

import atexit
import sys
from contextlib import suppress
from typing import Any


def rewrites_tests(config: Any) -> bool:
    """Whether inline-snapshot is set to edit source files. Only its private state also has its default flags."""
    flags = set((getattr(config.option, "inline_snapshot", None) or "").split(","))
    with suppress(KeyError, AttributeError):
        flags |= set(sys.modules["inline_snapshot.pytest_plugin"].state().flags)
    return not flags.isdisjoint({"create", "fix", "trim", "update", "review"})


def forget_exit_hook(cov: Any) -> None:
    """Remove coverage.py's exit hook, which would stop measuring before preloaded modules' hooks run."""
    if hook := getattr(cov, "_atexit", None):
        atexit.unregister(hook)
