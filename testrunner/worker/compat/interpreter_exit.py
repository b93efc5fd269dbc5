"""The parts of CPython's exit that a forked job runs or skips by itself."""

import atexit
import sys
import weakref


def run_hooks() -> bool:
    """Wait for threads and call the exit hooks. Returns False if this Python lacks the private functions."""
    steps = getattr(sys.modules.get("threading"), "_shutdown", None), getattr(atexit, "_run_exitfuncs", None)
    for step in filter(None, steps) if all(steps) else ():
        step()
    return all(steps)


def skip_torch_finalizers() -> None:
    """Keep torch's finalizers from running at exit, where unregistering operators costs each job 40 ms."""
    for finalizer, info in list(getattr(weakref.finalize, "_registry", {}).items()):
        if str(getattr(info.func, "__module__", "")).startswith("torch."):
            finalizer.atexit = False
