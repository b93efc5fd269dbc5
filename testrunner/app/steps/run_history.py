"""What a run takes from history before it starts, and gives to history when it ends."""

import time
from contextlib import suppress
from itertools import accumulate

from testrunner.app.options import Options
from testrunner.app.workspace import Workspace
from testrunner.errors import RunnerError
from testrunner.files import slug
from testrunner.history import packing, runs, summary
from testrunner.history.runs import StoredRun
from testrunner.history.store import StoreError, open_store
from testrunner.model import Timings, Value
from testrunner.record import RunRecord

LOCAL_RUNS = 1000
LOCAL_BYTES = 200 * 2**20
CACHED_SECONDS = 600
_LEAST_KEPT = 10


class _CachedTimings(Value, frozen=True):
    """A local copy of a remote store's timings, so that runs in quick succession skip the download."""

    version: int
    fetched: float
    timings: Timings


def recall(workspace: Workspace, options: Options) -> Timings:
    """Return earlier timings. They only order the work, so an unreadable history is just a warning."""
    try:
        local = summary.read(
            workspace.local_store, workspace.history_key, workspace.warn, repair=True
        ).timings
    except StoreError as error:
        workspace.warn(f"Running without the local history: {error}")
        local = Timings()
    if not workspace.config.store or options.last_failed:
        return local
    return layered(local, over=_shared_timings(workspace))


def remember(workspace: Workspace, record: RunRecord) -> list[str]:
    """Add the run to the history, and return notes for the user. A failure here does not fail the run."""
    if not record.results:
        return []
    new = [runs.condense(record)]
    notes = try_to_keep(workspace, new)
    try:
        if workspace.config.store and workspace.feeds_history and (store := workspace.shared_store):
            summary.add_runs(store, new, workspace.warn)
    except RunnerError as error:
        notes.append(f"The upload failed, so only this machine knows of this run: {error}")
    if workspace.config.store and workspace.build and workspace.why_no_upload:
        notes.append(f"This run is not uploaded to the shared history: {workspace.why_no_upload}.")
    return notes


def try_to_keep(workspace: Workspace, new: list[StoredRun]) -> list[str]:
    try:
        keep_locally(workspace, new)
    except RunnerError as error:
        return [f"This run is missing from the local history: {error}"]
    return []


def keep_locally(workspace: Workspace, new: list[StoredRun]) -> None:
    """Add runs of one history key, oldest first, and drop the oldest beyond the bounds.

    Real runs and imported files are counted separately, so that neither pushes out the other.
    """
    store = workspace.local_store
    size = summary.add_runs(store, new, workspace.warn, compress=False)
    keys = store.list(runs.folder_of(new[0].history_key))
    keys = [key for key in keys if runs.is_imported(key) == new[0].imported]
    kept = LOCAL_RUNS
    if size * len(keys) > LOCAL_BYTES:  # only then is it worth asking for each record's size
        fitting = sum(total <= LOCAL_BYTES for total in accumulate(map(store.size, keys)))
        kept = max(_LEAST_KEPT, min(LOCAL_RUNS, fitting))
    for key in keys[kept:]:
        store.delete(key)


def layered(top: Timings, over: Timings) -> Timings:
    """`top` wins for each job, unless it has seen only some of the job's cases."""
    better = {key: t for key, t in top.jobs.items() if not t.partial or key not in over.jobs}
    failed = {key: cases for key, cases in over.failed.items() if key not in better}
    return Timings({**over.jobs, **better}, {**failed, **top.failed})


def _shared_timings(workspace: Workspace) -> Timings:
    url, local = workspace.config.store or "", workspace.local_store
    key, remote = f"borrowed/{slug(f'{url}/{workspace.history_key}')}.json.gz", "://" in url
    copy = None
    with suppress(StoreError):
        copy = packing.load(local, key, _CachedTimings, summary.VERSION) if remote else None
    if copy and 0 <= time.time() - copy.fetched < CACHED_SECONDS:
        return copy.timings
    timings = copy.timings if copy else Timings()
    try:
        store = open_store(url, workspace.root, patient=False)
        timings = summary.read(store, workspace.history_key, workspace.warn).timings
    except StoreError as error:
        workspace.warn(f"Ordering the work without the shared history: {error}")
    if remote:
        with suppress(StoreError):
            local.put(key, packing.pack(_CachedTimings(summary.VERSION, time.time(), timings), level=0))
    return timings
