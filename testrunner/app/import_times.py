"""Feeding the history with timings that other tools recorded."""

import hashlib
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from testrunner.app.options import Options
from testrunner.app.steps import discovery, run_history, secrets
from testrunner.app.workspace import Workspace, history_key_of_job
from testrunner.errors import ExitCode, UsageError
from testrunner.files import read_bytes
from testrunner.history import summary
from testrunner.history.runs import IMPORTED, StoredRun
from testrunner.history.store import BadRecord, Store, open_store
from testrunner.history.timing_files import conversion, formats
from testrunner.history.timing_files.module_names import ModuleNames
from testrunner.masking import Masker
from testrunner.reporting.text import plural, printable

SUFFIXES = (".json", ".xml", ".bz2", ".test_durations", ".pytorch-test-times")
PYTORCH_KEY = re.compile(r"(?:^|/)test_time/(?P<commit>[^/]+)/(?P<job>[^/]+)/(?P<time>[^/]+)\.json\.bz2$")
BATCH = 50  # runs held in memory at once


class TimingFile(NamedTuple):
    """One file to import, with what its path or modification time says about the run that wrote it."""

    job: str  # the CI job, for PyTorch's reports
    started: float
    commit: str
    name: str
    store: Store | None = None  # the store that holds the file under `key`; None for a single file
    key: str = ""


def import_times(sources: list[str], limit: int, url: str | None, history_key: str | None) -> int:
    """Import the newest `limit` files of each folder or prefix. `url` names a store to add them to."""
    workspace = Workspace.open(store=url, history_key=history_key)
    items = sorted((item for source in sources for item in _items(workspace, source, limit)), key=_order)
    defaults = Options()
    names = ModuleNames(discovery.discover_and_close(workspace, defaults).known_modules)
    masker = secrets.masker(workspace, defaults)
    # Without --store, the configured store is fed only from a clean checkout of the history branch.
    store = workspace.shared_store if url or workspace.feeds_history else None

    total = 0
    for job, group in groupby(items, key=lambda item: item.job):
        key = history_key_of_job(job) if job and not workspace.config.history_key else workspace.history_key
        waiting, count, read = list(group), 0, partial(_run, workspace, names, masker, key)
        for start in range(0, len(waiting), BATCH):
            if runs := list(filter(None, map(read, waiting[start : start + BATCH]))):
                run_history.keep_locally(workspace, runs)
                if store:
                    summary.add_runs(store, runs, workspace.warn)
                count += len(runs)
        if count:
            places = f"the local history and {store.url}" if store else "the local history"
            print(printable(f"Imported {plural(count, 'file')} into {places}, under the key {key}"))
        total += count
    if not total:
        raise UsageError("nothing was imported: no file holds timings of this project's modules.")
    if workspace.config.store and not store:
        workspace.warn(
            "This is no clean checkout of the history branch. To feed the store too, give --store."
        )
    return ExitCode.PASSED


def _order(item: TimingFile) -> tuple[str, float, str]:
    return item.job, item.started, item.name


def _items(workspace: Workspace, source: str, limit: int) -> Iterator[TimingFile]:
    if "://" not in source and not Path(source).is_dir():
        yield _item(source)
        return
    store = open_store(source, Path.cwd())
    keys = [key for key in store.list("") if key.endswith(SUFFIXES)]
    if not keys:
        raise UsageError(f"{source} holds no file that ends in {', '.join(SUFFIXES)}. Check the path.")
    if len(keys) > limit:
        workspace.warn(
            f"Reading the newest {limit} of the {len(keys)} files in {source}. --limit changes that."
        )
    items = [_item(f"{store.url}/{key}")._replace(store=store, key=key) for key in keys]
    yield from sorted(items, key=lambda item: item.started)[-limit:]


def _item(name: str) -> TimingFile:
    if match := PYTORCH_KEY.search(name):
        with suppress(ValueError):
            moment = datetime.fromisoformat(match["time"])
            started = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
            return TimingFile(match["job"], min(max(started, 0.0), time.time()), match["commit"], name)
    with suppress(OSError):
        return TimingFile("", min(Path(name).stat().st_mtime, time.time()), "", name)
    return TimingFile("", time.time(), "", name)


def _run(
    workspace: Workspace, names: ModuleNames, masker: Masker, history_key: str, item: TimingFile
) -> StoredRun | None:
    """Read one file as a run. A bad file is an error if the user named it, and skipped if in a folder."""
    try:
        data = (item.store.get(item.key) or b"") if item.store else read_bytes(Path(item.name), "the file")
        sheet = formats.read(data, item.name, names, history_key)
    except (UsageError, BadRecord) as error:
        if not item.store and not isinstance(error, formats.NamesNoModules):
            raise
        workspace.warn(f"Skipped: {error}")
        return None
    if warning := conversion.mismatch(sheet, names, item.name):
        workspace.warn(warning)
    sheet.commit = item.commit or sheet.commit
    run_id = f"{IMPORTED}{hashlib.sha256(data).hexdigest()[:16]}"
    run = conversion.run_of(sheet, names, run_id, item.started, history_key)
    run = replace(run, ids=tuple(masker.ids(run.ids)))  # other tools leave secrets in ids
    # A report that CI filed under a commit is a run of that commit, so it counts for `flaky` and `trend`.
    return replace(run, clean=bool(item.commit)) if run.jobs else None
