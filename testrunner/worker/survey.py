"""The pytest plugin that lists a project's test modules without importing them."""

import os
from collections.abc import Generator
from pathlib import Path

import pytest

from testrunner.worker.process import JobProcess


class Survey:
    def __init__(self, job: JobProcess, config: pytest.Config) -> None:
        self._job = job
        self._config = config
        self._modules: dict[str, None] = {}
        self._broken: list[str] = []
        self._environment = dict(os.environ)
        self._assume: dict[str, str] = {}
        junit = getattr(config.option, "xmlpath", None)
        self._junit = os.path.abspath(os.path.expanduser(os.path.expandvars(junit))) if junit else ""

    def _name(self, path: str | Path) -> str:
        return Path(os.path.relpath(path, self._job.root)).as_posix()

    def pytest_collectstart(self, collector: pytest.Collector) -> None:
        if isinstance(collector, pytest.Session):
            self._assume = {k: v for k, v in os.environ.items() if self._environment.get(k) != v}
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
        packages = self._config.getoption("pyargs")
        survey = dict(  # noqa: C408
            modules=list(self._modules),
            broken=self._broken,
            targets=[
                t if packages and not os.path.exists(t) else os.path.abspath(t) for t in self._config.args
            ],
            assume=self._assume,
            junit=self._junit,
        )
        self._job.journal.write("answer", value=survey)
