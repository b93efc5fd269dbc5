"""What an agent reads from the insides of its Dask worker, for which Dask has no public names."""

import os
from typing import Any

import dask.config
from distributed.core import Status

_NANNY_HASH_SEED = "6640"


def threads(worker: Any) -> int:
    return int(getattr(getattr(worker, "state", None), "nthreads", 1))


def is_kept(worker: Any, key: str) -> bool:
    """Whether the worker is running and still holds this task. If Dask hides its tasks, assume it does."""
    tasks = getattr(getattr(worker, "state", None), "tasks", None)
    has_task = tasks is None or getattr(tasks.get(key), "state", "") in ("executing", "memory")
    return has_task and worker.status in (Status.running, Status.paused, Status.closing_gracefully)


def own_environment(worker: Any) -> dict[str, str]:
    """The worker's variables without those that Dask's nanny added, which would change threads and hashing."""
    added = {"PYTHONHASHSEED": _NANNY_HASH_SEED, **dask.config.get("distributed.nanny.pre-spawn-environ", {})}
    return {
        name: value
        for name, value in os.environ.items()
        if not (worker.nanny and name in added and value == str(added[name]))
        and name != "DASK_INTERNAL_INHERIT_CONFIG"
    }
