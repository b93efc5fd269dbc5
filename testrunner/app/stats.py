"""Asking the history what is slow, what is flaky and what became slower. pandas is imported only on demand."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING

from msgspec.structs import replace

from testrunner.app.workspace import Workspace
from testrunner.errors import missing_extra
from testrunner.history import runs
from testrunner.history.store import Store
from testrunner.reporting.tables import StatsTable, Topic
from testrunner.reporting.text import plural

if TYPE_CHECKING:
    from testrunner.history.statistics.frames import History

RUNS = 1000


@dataclass(frozen=True)
class Window:
    """Which runs of the history to read."""

    local: bool  # read the local history, even where a store is set
    newest: int | None
    branch: str | None


def load(workspace: Workspace, window: Window) -> "History":
    if find_spec("pandas") is None:
        raise missing_extra("Reading statistics", "stats", "pandas")
    from testrunner.history.statistics import frames

    stored = runs.read_runs(_store(workspace, window), workspace.history_key, window.newest, workspace.warn)
    return frames.tabulate(run for run in stored if window.branch in (None, run.branch))


def ask(workspace: Workspace, topic: Topic, window: Window, *, charts: bool) -> StatsTable:
    store, history = _store(workspace, window), load(workspace, window)
    from testrunner.app.steps import stats_tables

    place = "the local history" if window.local or not workspace.config.store else store.url
    source = f"{plural(len(history.runs), 'run')} of {workspace.history_key} in {place}"
    answer = stats_tables.answer(history, topic, source, charts)
    if history.runs.empty:
        return replace(answer, remark=_how_to_get_history(store, workspace.history_key, window.branch))
    return answer


def _store(workspace: Workspace, window: Window) -> Store:
    return (None if window.local else workspace.shared_store) or workspace.local_store


def _how_to_get_history(store: Store, history_key: str, branch: str | None) -> str:
    keys = runs.history_keys(store)
    if history_key in keys and branch:
        return f"None of the newest runs is of the branch {branch}. Check --branch, or raise --runs."
    if others := [key for key in keys if key != history_key]:
        return f"The runs here have other keys. Give --history-key with one of: {', '.join(others)}."
    return (
        "The history is empty. Every run of the tests adds to the local one (--local), and runs of a clean "
        "checkout of the history branch add to a store. `testrunner stats import FILE` adds existing timings."
    )
