"""The pytest plugin that lists a project's test modules without importing them."""

import os
import sys
from collections.abc import Generator
from pathlib import Path

import pytest

from testrunner.worker import origins
from testrunner.worker.process import JobProcess

_EARLY_HOOKS = ("pytest_configure", "pytest_sessionstart", "pytest_collection")
# A hook that uses only these names cannot change what a later import does, but through the environment.
_INERT_NAMES = {"addinivalue_line", "getoption", "getini", "option", "os", "environ", "setdefault", "get"}


class Survey:
    def __init__(self, job: JobProcess, config: pytest.Config) -> None:
        self._job = job
        self._config = config
        self._modules: dict[str, None] = {}
        self._broken: list[str] = []
        self._environment = dict(os.environ)
        self._finders = len(sys.meta_path)
        self._assume: dict[str, str] = {}
        self._hooks_import = False
        junit = getattr(config.option, "xmlpath", None)
        self._junit = os.path.abspath(os.path.expanduser(os.path.expandvars(junit))) if junit else ""
        self._initial = self._conftests()

    def _name(self, path: str | Path) -> str:
        return Path(os.path.relpath(path, self._job.root)).as_posix()

    def _conftests(self) -> list[str]:
        names = [name for name, _ in self._config.pluginmanager.list_name_plugin()]
        return [self._name(name) for name in names if name.endswith("conftest.py")]

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.Session):
            self._assume = {k: v for k, v in os.environ.items() if self._environment.get(k) != v}
            self._hooks_import = len(sys.meta_path) != self._finders
        elif not isinstance(collector, pytest.Directory):
            self._modules[self._name(collector.path)] = None
            collector.collect = list  # type: ignore[method-assign]

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(
        self, collector: pytest.Collector
    ) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        report = yield
        if not report.passed:
            self._broken.append(self._name(collector.path))
            self._modules[self._broken[-1]] = None
        return report

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._modules.update(dict.fromkeys(self._name(item.path) for item in session.items))
        hooks = self._config.hook
        early = [
            impl.function.__code__ for name in _EARLY_HOOKS for impl in getattr(hooks, name).get_hookimpls()
        ]
        own = [code for code in early if not origins.is_library(code.co_filename)]
        collecting = [impl.plugin_name for impl in hooks.pytest_collection_modifyitems.get_hookimpls()]
        packages = self._config.getoption("pyargs")
        survey = dict(  # noqa: C408
            modules=list(self._modules),
            broken=self._broken,
            targets=[
                t if packages and not os.path.exists(t) else os.path.abspath(t) for t in self._config.args
            ],
            late_conftests=[name for name in self._conftests() if name not in self._initial],
            collecting_conftests=[self._name(name) for name in collecting if name.endswith("conftest.py")],
            assume=self._assume,
            junit=self._junit,
            libraries_only=self._hooks_import or any(set(code.co_names) - _INERT_NAMES for code in own),
        )
        self._job.journal.write("answer", value=survey)
