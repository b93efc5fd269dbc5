"""The pytest plugin that lists a project's test modules without importing them."""

import os
from collections.abc import Generator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

import pytest

from testrunner.protocol import case_ids
from testrunner.protocol.clipping import clip
from testrunner.protocol.journal import Survey
from testrunner.worker.compat import other_plugins
from testrunner.worker.job_process import JobProcess

_LINKING_MARKS = {"pytest_dependency": "dependency", "pytest_order.plugin": "order"}  # by their plugins


class SurveyPlugin:
    def __init__(self, job: JobProcess, config: pytest.Config) -> None:
        self._job = job
        self._config = config
        self._modules: dict[str, None] = {}
        self._errors: dict[str, str] = {}
        self._answered = False
        config.option.maxfail = 0  # a folder that fails must not hide those after it
        self._xdist = _xdist_options(config)  # now, before they are switched off
        self._targets = list(config.args)
        config.args = [target.partition("::")[0] for target in config.args]  # the survey collects no cases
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
            self._modules[name := self._name(collector.path)] = None
            if report.failed:
                self._errors[name] = clip(report.longreprtext)
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, session: pytest.Session) -> Generator[None, None, None]:
        """Write the survey and stop, since the other hooks may treat an empty collection as an error."""
        if mark := self._config.pluginmanager.get_plugin("mark"):
            mark.pytest_collection_modifyitems(items=[], config=self._config)  # it refuses a bad -k or -m
        self._answer(session)
        self._answered = True
        _leave()
        yield

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_finish(self) -> Generator[None, None, None]:
        """Skip the other plugins' hooks: pytest calls this one even while `pytest.exit` is propagating."""
        if self._answered:
            _leave()
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        """Let the plugins clean up, but ignore their errors and exit status for a session without cases."""
        if not self._answered:
            return (yield)
        with suppress(Exception, pytest.fail.Exception):
            yield
        session.exitstatus = 0
        return None

    def _answer(self, session: pytest.Session) -> None:
        self._modules.update(dict.fromkeys(self._name(item.path) for item in session.items))
        packages = _locate_packages(self._targets) if self._config.getoption("pyargs") else {}
        targets = [t if t in packages else os.path.abspath(t) for t in self._targets]
        plugins = {
            getattr(plugin, "__name__", "") for _, plugin in self._config.pluginmanager.list_name_plugin()
        }
        survey = Survey(
            modules=tuple(self._modules),
            errors=self._errors,
            rootdir=str(self._config.rootpath),
            packages=packages,
            linking_marks=tuple(mark for plugin, mark in _LINKING_MARKS.items() if plugin in plugins),
            misnamed=case_ids.misnamed([self._job.root, *targets, *self._modules]),
            xdist_workers=self._xdist[0],
            xdist_dist=self._xdist[1],
            pytest_cov=self._config.pluginmanager.has_plugin("_cov"),
            targets=tuple(targets),
            assume=self._assume,
            junit=self._junit,
            rewrites_tests=other_plugins.rewrites_tests(self._config),
        )
        self._job.journal.write(survey)


def _leave() -> NoReturn:
    # pytest would spend most of the survey's time on formatting a traceback that nobody reads.
    pytest.MonkeyPatch().setattr(pytest.ExceptionInfo, "getrepr", lambda *_, **__: None)
    pytest.exit("testrunner has listed the modules", returncode=0)


def _xdist_options(config: pytest.Config) -> tuple[bool, str]:
    """Return whether pytest's options ask for xdist workers, and the mode of --dist."""
    option = config.option
    if not hasattr(option, "numprocesses"):
        return False, "no"
    dist = "load" if getattr(option, "distload", False) else str(getattr(option, "dist", "no"))
    remote = option.numprocesses is None and dist != "no" and getattr(option, "tx", None)
    return bool(option.numprocesses or remote), dist


def _locate_packages(targets: list[str]) -> dict[str, str]:
    """The targets that are names of modules or packages and no paths, with the file or folder of each."""
    paths = {}
    for target in targets:
        name = target.partition("::")[0]
        with suppress(AttributeError, ImportError, ValueError):
            if not os.path.exists(name) and (spec := find_spec(name)):
                paths[target] = os.path.abspath(
                    next(iter(spec.submodule_search_locations or ()), spec.origin or "")
                )
    return paths
