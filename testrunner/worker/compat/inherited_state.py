"""What other libraries need, for a job to use what its slot has set up without harming it."""

import gc
import subprocess
import sys
import weakref
from collections.abc import Collection
from typing import Any

from testrunner import system


def empty_pools() -> None:
    """In the slot: close SQLAlchemy's idle connections, as its manual asks before a fork. Each job opens its own."""
    if kind := getattr(sys.modules.get("sqlalchemy.pool"), "QueuePool", None):
        for pool in [each for each in gc.get_objects() if type(each) is kind]:
            # A SQLite database may live in the memory of its connection.
            if getattr(getattr(pool, "_dialect", None), "name", "sqlite") != "sqlite":
                pool.dispose()


def disown(children: Collection[int]) -> None:
    """In the job: forget the slot's daemon processes and finalizers, which the job's exit would end and run.

    `children` are the ids of the processes that the slot has started.
    """
    getattr(sys.modules.get("multiprocessing.process"), "_children", set()).clear()
    for finalizer in list(getattr(weakref.finalize, "_registry", ())):
        finalizer.atexit = False
    plain = subprocess.Popen.poll

    def poll(self: "subprocess.Popen[Any]") -> int | None:
        """Only its parent can ask for a process's status, and any other would be told that it has ended."""
        return None if getattr(self, "pid", 0) in children and system.parent_of(self.pid) else plain(self)

    if children:
        subprocess.Popen.poll = poll  # type: ignore[method-assign]
