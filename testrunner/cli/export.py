"""`--export-past-test-times`: bringing a timing file up to date from the history."""

import os
from contextlib import suppress
from pathlib import Path

from testrunner import files, git
from testrunner.cli import memory
from testrunner.cli.options import Options
from testrunner.cli.workspace import Workspace
from testrunner.errors import ExitCode, UsageError
from testrunner.history import formats, summary, times
from testrunner.history.names import Names
from testrunner.model import Timings


def export_times(workspace: Workspace, options: Options) -> int:
    key, store = workspace.history_key, memory.shared_store(workspace)
    timings = summary.read(memory.local_store(workspace), key, memory.warn, repair=True).timings
    if store:
        # The file will plan shards on machines like those that feed the store.
        timings = memory.layered(summary.read(store, key, memory.warn).timings, over=timings)
    measured = _existing(workspace.root, timings)
    if not measured.jobs:
        raise UsageError(
            f"the history has no timings under the key {key}. "
            "Run the tests once, or give --store or --history-key, or use `stats import`."
        )
    path = Path(options.export_past_test_times or workspace.root / workspace.config.times_file)
    # This history may know only a few modules, so the file keeps its times for the others.
    jobs = memory.layered(measured, over=_earlier(workspace, path)).jobs
    files.write_input(path, times.export(Timings(jobs), workspace.checkout.commit, key))
    kept = sum(timing is not measured.jobs.get(name) for name, timing in jobs.items())
    print(
        f"Wrote the estimates of {len(jobs)} jobs to {path}"
        + (f", {kept} of them as it had them" * bool(kept))
    )
    return ExitCode.PASSED


def _earlier(workspace: Workspace, path: Path) -> Timings:
    """The file's times for the modules that still exist. pytest is not asked, as it may not start here."""
    data = files.read_bytes(path, "the times file") if files.is_stored(path) else b""
    if not data.strip():
        return Timings()
    root, modules = workspace.root, set()
    with suppress(git.GitError):  # other tools name a module without its folder or its suffix
        modules = set(git.paths(root, "ls-files", "--cached", "--others", "--exclude-standard", "--", "*.py"))
    try:
        sheet = formats.read(data, str(path), Names(modules), workspace.history_key)
    except UsageError as error:
        raise UsageError(f"the export would lose what {path} holds. Delete or repair it: {error}") from error
    modules |= {name for name, _ in sheet.entries if os.path.exists(root / name)}
    return _existing(root, times.timings_of(sheet, Names(modules)))


def _existing(root: Path, timings: Timings) -> Timings:
    def exists(key: str) -> bool:
        return key.startswith("batch:") or any(
            os.path.exists(root / name) for name in (key, key.rpartition("@")[0] or key)
        )

    return Timings({key: timing for key, timing in timings.jobs.items() if exists(key)})
