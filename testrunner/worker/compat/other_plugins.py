"""What we must know of single plugins, beyond xdist's protocol. Each step does nothing if its names are gone."""

import atexit
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

from testrunner.protocol.case_ids import module_of

_SNAPSHOT_COUNTS = "testrunner_snapshot_counts"
_BDD_CONTEXT = "testrunner_bdd_context"


def forget_exit_hook(cov: Any) -> None:
    """Remove coverage.py's exit hook, which would stop measuring before preloaded modules' hooks run."""
    if hook := getattr(cov, "_atexit", None):
        atexit.unregister(hook)


def speed_up_coverage() -> None:
    """Each time that coverage.py starts, it reads the source of the whole stack, only for a debugging message."""
    _replace("coverage.collector", "short_stack", lambda *_, **__: "")


def adapt_to_job() -> None:
    # pytest-rerunfailures would connect to the controller, which may be on another machine, to retry crashes.
    _replace("pytest_rerunfailures", "HAS_PYTEST_HANDLECRASHITEM", False)
    # syrupy's controller takes one worker's collection for everyone's, and would delete the snapshots of the
    # other modules. So each job finds the unused snapshots of its own module, as it does without xdist.
    for module in ("syrupy", "syrupy.session"):
        for name in ("is_xdist_worker", "is_xdist_controller"):
            _replace(module, name, lambda: False)


def adapt_to_controller() -> None:
    _replace(
        "syrupy.session", "xdist_numprocesses", lambda config: None
    )  # a slot may send no report, or many
    # pytest-bdd refuses its reporter under xdist, where it gets no scenarios. `bdd_context` brings them along.
    reporter = "pytest_bdd.gherkin_terminal_reporter"
    if configure := getattr(sys.modules.get(reporter), "configure", None):
        _replace(reporter, "configure", partial(_as_if_alone, configure))


def _as_if_alone(configure: Callable[[Any], None], config: Any) -> None:
    plugins = config.pluginmanager
    plugins.getplugin = lambda name: None if name == "dsession" else plugins.get_plugin(name)
    try:
        configure(config)
    finally:
        del plugins.getplugin


def _bdd_contexts() -> Any:
    return getattr(sys.modules.get("pytest_bdd.reporting"), "test_report_context_registry", {})


def bdd_context(report: Any) -> dict[str, Any]:
    """The attributes that carry a report's scenario, which pytest-bdd keeps beside the report."""
    context = contexts.get(report) if (contexts := _bdd_contexts()) else None
    return {_BDD_CONTEXT: vars(context)} if hasattr(context, "__dict__") else {}


def restore_bdd_context(report: Any) -> None:
    if context := vars(report).pop(_BDD_CONTEXT, None):
        _bdd_contexts()[report] = SimpleNamespace(**context)


def tell_sugar_the_total(config: Any, cases: int) -> None:
    """pytest-sugar takes one worker's collection for the whole run's."""
    if hasattr(terminal := config.pluginmanager.get_plugin("terminalreporter"), "tests_count"):
        terminal.tests_count = cases


def annotates_failures(config: Any) -> bool:
    """Whether pytest-github-actions-annotate-failures is at work."""
    return bool(config.pluginmanager.has_plugin("pytest_github_actions_annotate_failures"))


def excuse_snapshots(config: Any, failed: Iterable[str]) -> None:
    """syrupy would fail the session for the snapshots that a failed case did not reach, though a retry may."""
    with suppress(AttributeError, TypeError):
        for nodeid in failed:
            config._syrupy.ran_item(nodeid, "skipped")


def publish_snapshot_counts(config: Any) -> None:
    """Without the snapshots that it found on disk, so that the controller can take none of them for unused."""
    with suppress(AttributeError, KeyError):
        report = config._syrupy.report
        report.discovered = type(report.discovered)()
        config._syrupy._publish_worker_report()
        config.workeroutput[_SNAPSHOT_COUNTS] = config.workeroutput.pop("syrupy_report")


def take_snapshot_counts(config: Any, worker_output: dict[str, Any]) -> None:
    """syrupy's reports are compressed, so those of a slot's jobs cannot be added up like other output."""
    worker_output.pop("syrupy_report", None)
    with suppress(AttributeError, KeyError):
        report = worker_output.pop(_SNAPSHOT_COUNTS)
        config._syrupy.add_worker_report(report | {"selected": {}})


def repeat_args(config: Any) -> tuple[str, ...]:
    seed = getattr(config.option, "randomly_seed", None)
    return (f"--randomly-seed={seed}",) if isinstance(seed, int) else ()


def set_seed(config: Any, seed: int | None) -> None:
    """pytest-randomly reads its option anew for the order and for each case."""
    if seed is not None and repeat_args(config):
        config.option.randomly_seed = seed


def last_failed(config: Any) -> list[str]:
    cache = getattr(config, "cache", None)
    return list(cache.get("cache/lastfailed", {})) if cache else []


def tell_vscode_the_file(config: Any, nodeid: str) -> None:
    """VS Code's plugin learns a case's file from its item, which the controller does not have."""
    if (paths := getattr(sys.modules.get("vscode_pytest"), "map_id_to_path", None)) is not None:
        paths[nodeid] = config.rootpath / module_of(nodeid)


def tell_vscode_of_errors(config: Any, reports: list[Any]) -> None:
    """It hears of errors in collection and set-up only through a hook that needs a node and an exception."""
    hook = getattr(sys.modules.get("vscode_pytest"), "pytest_exception_interact", None)
    for report in reports:
        if hook and report.failed:
            node = SimpleNamespace(nodeid=report.nodeid, path=config.rootpath / module_of(report.nodeid))
            message = getattr(getattr(report.longrepr, "reprcrash", None), "message", "")
            kind = "AssertionError" if message.startswith(("assert", "AssertionError")) else "Exception"
            hook(node, SimpleNamespace(excinfo=SimpleNamespace(typename=kind)), report)


def _replace(module: str, name: str, value: object) -> None:
    if hasattr(sys.modules.get(module), name):
        setattr(sys.modules[module], name, value)
