"""Keeping a job from cleaning up, as it exits, what belongs to the slot that it was forked from."""

import sys
import weakref


def disown() -> None:
    """Forget the slot's daemon processes, which would be ended, and finalizers such as a temporary folder's."""
    getattr(sys.modules.get("multiprocessing.process"), "_children", set()).clear()
    for finalizer in list(getattr(weakref.finalize, "_registry", ())):
        finalizer.atexit = False
