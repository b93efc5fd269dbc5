"""The pytest plugin that lists a project's test modules without importing them."""

import os
import sys
from collections.abc import Callable, Generator
from contextlib import suppress
from importlib.util import find_spec
from itertools import filterfalse
from pathlib import Path
from typing import Any

import pytest

from testrunner import system
from testrunner.protocol import case_ids, origins
from testrunner.protocol.case_ids import module_of
from testrunner.protocol.clipping import clip
from testrunner.protocol.journal import Journal, Survey
from testrunner.worker.compat import other_plugins
from testrunner.worker.observe.instruments import INSTRUMENT_VARIABLES
from testrunner.worker.plugin import project_options, xdist_roles

_LINKING_MARKS = {"pytest_dependency": "dependency", "pytest_order.plugin": "order"}  # by their plugins
_WORKER_HOOKS = ("pytest_xdist_setupnodes", "pytest_xdist_newgateway", "pytest_configure_node")
# These hooks get the reports, or run late enough to find them in the terminal's statistics.
_READING_HOOKS = (
    *(
        "runtest_logstart",
        "runtest_logreport",
        "runtest_logfinish",
        "report_teststatus",
        "report_from_serializable",
    ),
    *("runtestloop", "testnodedown", "terminal_summary", "sessionfinish", "unconfigure"),
)
_USUAL_HEADER = ("rootdir:", "configfile:", "testpaths:", "plugins:", "cachedir:")


class _Listed(Exception):
    """Ends the collection before the hooks that would take a session without cases for an error."""


class SurveyPlugin:
    def __init__(self, config: pytest.Config, root: str, journal: Journal, *, is_controller: bool) -> None:
        """Make it before xdist's options are switched off. Unless it is the controller, the session then ends."""
        self.late_imports: Callable[[], dict[str, int]] = dict
        self.is_idle: Callable[[], bool] = bool
        self.on_started: Callable[[], None] = lambda: None  # the session's start is over
        self.pytest_cov = config.pluginmanager.has_plugin("_cov")
        self._config, self._root, self._journal, self._is_controller = config, root, journal, is_controller
        self._modules: dict[str, None] = {}
        self._folders: list[str] = []
        self._errors: dict[str, str] = {}
        self._header: list[str] = []
        self._answered = False
        self._xdist = xdist_roles.asked_for(config)
        self._environment = dict(os.environ)
        self.first_environment = self._environment  # as it was before pytest started
        self._assume: dict[str, str] = {}
        self._set_variables: dict[str, str] = {}
        self._knows_xdist = xdist_roles.project_knows_xdist(config)
        self._ports = system.fixed_listening_ports() if _has_project_plugins(config) else None

    def _name(self, path: str | Path) -> str:
        return Path(os.path.relpath(path, self._root)).as_posix()

    def pytest_configure(self, config: pytest.Config) -> None:
        if getattr(config.option, "splits", None):
            raise pytest.UsageError(
                "pytest-split's --splits would cut each module by itself. Drop it and --group, and give "
                "testrunner --shard GROUP SPLITS --times .test_durations."
            )

    @pytest.hookimpl(wrapper=True)
    def pytest_report_header(self) -> Generator[None, list[Any], list[Any]]:
        parts = yield
        lines = (line for part in reversed(parts) for line in ([part] if isinstance(part, str) else part))
        self._header = [str(line) for line in lines if not str(line).startswith(_USUAL_HEADER)]
        return parts

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        config, targets = self._config, self._config.args
        config.args = [module_of(target) for target in targets]  # the survey collects no cases
        try:
            return (yield)
        except _Listed:
            self._answer(session, targets)
            session.items.clear()
            return True
        finally:
            config.args = targets

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.Session):
            self._assume = {k: v for k, v in os.environ.items() if self._environment.get(k) != v}
            changed = os.environ.items() - self.first_environment.items()
            self._set_variables = {name: value for name, value in changed if name not in INSTRUMENT_VARIABLES}
            self.on_started()
        elif isinstance(collector, pytest.Directory):
            self._folders.append(self._name(collector.path))
        else:
            self._modules[self._name(collector.path)] = None
            collector.collect = list  # type: ignore[method-assign]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        """A folder whose conftest fails counts as a module. Its job reports the failure, if it is selected."""
        report = yield
        if report.passed:
            return report
        self._modules[name := self._name(collector.path)] = None
        if report.failed:
            self._errors[name] = clip(report.longreprtext)
        return pytest.CollectReport(report.nodeid, "passed", None, [])

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self) -> Generator[None, None, None]:
        if mark := self._config.pluginmanager.get_plugin("mark"):
            mark.pytest_collection_modifyitems(items=[], config=self._config)  # it refuses a bad -k or -m
        self._answered = True
        raise _Listed
        yield

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_finish(self) -> Generator[None, None, None]:
        """pytest calls this hook even while an exception ends the collection."""
        if self._answered:
            raise _Listed
        return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self) -> bool | None:
        return None if self._is_controller else True

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        """After a survey alone, let the plugins clean up, but ignore their verdict on a session without cases."""
        if self._is_controller or not self._answered:
            return (yield)
        with suppress(Exception, pytest.fail.Exception):
            yield
        session.exitstatus = 0
        return None

    def _answer(self, session: pytest.Session, given: list[str]) -> None:
        config, manager = self._config, self._config.pluginmanager
        self._modules.update(dict.fromkeys(self._name(item.path) for item in session.items))
        packages = _locate_packages(given) if config.getoption("pyargs") else {}
        targets = [target if target in packages else os.path.abspath(target) for target in given]
        plugins = {getattr(plugin, "__name__", "") for _, plugin in manager.list_name_plugin()}
        opened = system.fixed_listening_ports() - self._ports if self._ports is not None else set()
        failed = (nodeid.partition("::") for nodeid in other_plugins.last_failed(config))
        junit = getattr(config.option, "xmlpath", None)
        survey = Survey(
            modules=tuple(self._modules),
            folders=tuple(self._folders),
            errors=self._errors,
            rootdir=str(config.rootpath),
            targets=tuple(targets),
            positionals=tuple(config.option.file_or_dir),
            packages=packages,
            linking_marks=tuple(mark for plugin, mark in _LINKING_MARKS.items() if plugin in plugins),
            xdist_workers=self._xdist.workers,
            xdist_dist=self._xdist.dist,
            xdist_count=self._xdist.number,
            misnamed=case_ids.misnamed([self._root, *targets, *self._modules]),
            assume=self._assume,
            set_variables=self._set_variables,
            pytest_cov=self.pytest_cov,
            imports=self.late_imports(),
            knows_xdist=self._knows_xdist,
            port=min(opened, default=0),
            maxfail=config.option.maxfail or 0,
            last_failed=tuple(
                self._name(config.rootpath / path) + mark + name for path, mark, name in failed
            ),
            only_failures=getattr(config.option, "last_failed_no_failures", "") == "none",
            header=tuple(self._header),
            repeat_args=other_plugins.repeat_args(config),
            project_files=tuple(filterfalse(origins.is_library, map(origins.file_of, list(sys.modules)))),
            is_idle=self.is_idle(),
            junit=os.path.abspath(os.path.expanduser(os.path.expandvars(junit))) if junit else "",
            configures_workers=any(getattr(manager.hook, name).get_hookimpls() for name in _WORKER_HOOKS),
            reads_passes=_reads_passes(config),
            project_options=tuple(sorted(project_options.defined)),
        )
        self._journal.write(survey)


def _reads_passes(config: pytest.Config) -> bool:
    option = vars(config.option)
    if (
        option.get("xmlpath")
        or option.get("durations") is not None
        or set(option.get("reportchars", "")) & set("pPA")
    ):
        return True
    hooks = (getattr(config.pluginmanager.hook, f"pytest_{name}") for name in _READING_HOOKS)
    modules = (getattr(each.function, "__module__", "") for hook in hooks for each in hook.get_hookimpls())
    return not all(str(module).startswith(("_pytest.", "testrunner.")) for module in modules)


def _has_project_plugins(config: pytest.Config) -> bool:
    plugins = (plugin for _, plugin in config.pluginmanager.list_name_plugin())
    return not all(origins.is_library(origins.file_in(plugin)) for plugin in plugins)


def _locate_packages(targets: list[str]) -> dict[str, str]:
    """The targets that are names of modules or packages and no paths, with the file or folder of each."""
    paths = {}
    for target in targets:
        name = module_of(target)
        with suppress(AttributeError, ImportError, ValueError):
            if not os.path.exists(name) and (spec := find_spec(name)):
                paths[target] = os.path.abspath(
                    next(iter(spec.submodule_search_locations or ()), spec.origin or "")
                )
    return paths
