"""The public Python API: the history of the current directory's project, as pandas DataFrames."""

from typing import TYPE_CHECKING, Literal

from testrunner.app import stats
from testrunner.app.workspace import Workspace
from testrunner.errors import RunnerError, UsageError

if TYPE_CHECKING:
    import pandas as pd

__all__ = ["RunnerError", "history"]


def history(
    of: Literal["cases", "jobs"] = "cases",
    *,
    store: str | None = None,
    local: bool = False,
    history_key: str | None = None,
    runs: int | None = stats.RUNS,
    branch: str | None = None,
) -> "pd.DataFrame":
    """One row for each case, or each job, of the newest `runs` runs, newest first. None reads all runs.

    The other arguments mean what the flags of `testrunner stats` mean, and docs/statistics.md lists the
    columns. An empty history gives a frame without rows. A bad setting or store raises RunnerError.
    """
    if of not in ("cases", "jobs"):
        raise UsageError(f"there is no history of {of!r}. Give 'cases' or 'jobs'.")
    if runs is not None and runs < 1:
        raise UsageError(f"runs={runs} would read nothing. Give a number from 1, or None for all.")
    workspace = Workspace.open(store=store, history_key=history_key)
    tables = stats.load(workspace, stats.Window(local, runs, branch))

    from testrunner.history.statistics import frames

    return frames.case_frame(tables) if of == "cases" else frames.job_frame(tables)
