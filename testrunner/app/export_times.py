"""`--export-past-test-times`: bringing a timing file up to date from the history."""

import os
from contextlib import suppress
from pathlib import Path

from testrunner import files
from testrunner.app.options import Options
from testrunner.app.steps import run_history
from testrunner.app.workspace import Workspace
from testrunner.errors import ExitCode, UsageError
from testrunner.history import summary
from testrunner.history.timing_files import conversion, formats
from testrunner.history.timing_files.module_names import ModuleNames
from testrunner.model import Timings
from testrunner.project import git


def export_times(workspace: Workspace, options: Options) -> int:
    key, store = workspace.history_key, workspace.shared_store
    timings = summary.read(workspace.local_store, key, workspace.warn, repair=True).timings
    if store:
        # The store's timings win, because the file will plan shards on machines like those that feed it.
        timings = run_history.layered(summary.read(store, key, workspace.warn).timings, over=timings)
    measured = _existing(workspace.root, timings)
    if not measured.jobs:
        raise UsageError(
            f"the history has no timings under the key {key}. "
            "Run the tests once, or give --store or --history-key, or use `stats import`."
        )
    path = Path(options.export_past_test_times or workspace.root / workspace.config.times_file)
    # This history may know only a few modules, so the file keeps its times for the others.
    jobs = run_history.layered(measured, over=_earlier(workspace, path)).jobs
    files.write_input(path, conversion.export(Timings(jobs), workspace.checkout.commit, key))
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
        sheet = formats.read(data, str(path), ModuleNames(modules), workspace.history_key)
    except UsageError as error:
        raise UsageError(f"the export would lose what {path} holds. Delete or repair it: {error}") from error
    modules |= {name for name, _ in sheet.entries if os.path.exists(root / name)}
    return _existing(root, conversion.timings_of(sheet, ModuleNames(modules)))


def _existing(root: Path, timings: Timings) -> Timings:
    def exists(key: str) -> bool:
        return key.startswith("batch:") or any(
            os.path.exists(root / name) for name in (key, key.rpartition("@")[0] or key)
        )

    return Timings({key: timing for key, timing in timings.jobs.items() if exists(key)})
