"""The parts of CPython's exit that a forked job runs or skips by itself."""

import atexit
import sys
import weakref


def run_hooks() -> bool:
    """Wait for threads, and call the exit hooks. Returns False if only the interpreter's own exit can."""
    steps = getattr(sys.modules.get("threading"), "_shutdown", None), getattr(atexit, "_run_exitfuncs", None)
    for step in filter(None, steps) if all(steps) else ():
        step()
    return all(steps)


def skip_torch_finalizers() -> None:
    """Each job would take 40 ms to unregister torch's operators on its way out."""
    for finalizer, info in list(getattr(weakref.finalize, "_registry", {}).items()):
        if str(getattr(info.func, "__module__", "")).startswith("torch."):
            finalizer.atexit = False
