"""The pytest plugin that lists a project's test modules without importing them."""

import os
import sys
from collections.abc import Generator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

import pytest

from testrunner.protocol import case_ids
from testrunner.protocol.journal import clip
from testrunner.worker.job_process import JobProcess

_LINKING_MARKS = {"pytest_dependency": "dependency", "pytest_order.plugin": "order"}  # by their plugins


class SurveyPlugin:
    def __init__(self, job: JobProcess, config: pytest.Config) -> None:
        self._job = job
        self._config = config
        self._modules: dict[str, None] = {}
        self._broken: list[str] = []
        self._errors: dict[str, str] = {}
        self._answered = False
        config.option.maxfail = 0  # a folder that fails must not hide those after it
        self._xdist = _xdist_options(config)  # now, before they are switched off
        self._targets = list(config.args)
        config.args = [target.partition("::")[0] for target in config.args]  # it finds no case here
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
            if report.failed:
                self._errors[self._broken[-1]] = clip(report.longreprtext)
        return report

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_modifyitems(self, session: pytest.Session) -> Generator[None, None, None]:
        """End here. The hooks that follow would see no case, which some of them take for an error."""
        if mark := self._config.pluginmanager.get_plugin("mark"):
            mark.pytest_collection_modifyitems(items=[], config=self._config)  # it refuses a bad -k or -m
        self._answer(session)
        self._answered = True
        _leave()
        yield

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collection_finish(self) -> Generator[None, None, None]:
        """pytest calls this hook even while an exception ends the collection."""
        if self._answered:
            _leave()
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        """These hooks stop what the session started. Their verdict on a session without cases does not count."""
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
        survey = dict(
            modules=list(self._modules),
            broken=self._broken,
            errors=self._errors,
            rootdir=str(self._config.rootpath),
            packages=packages,
            linking_marks=[mark for plugin, mark in _LINKING_MARKS.items() if plugin in plugins],
            misnamed=case_ids.misnamed([self._job.root, *targets, *self._modules]),
            **self._xdist,
            targets=targets,
            assume=self._assume,
            junit=self._junit,
            rewrites_tests=_rewrites_tests(self._config),
        )
        self._job.journal.write("answer", value=survey)


def _leave() -> NoReturn:
    # pytest would spend most of the survey's time on formatting a traceback that nobody reads.
    pytest.MonkeyPatch().setattr(pytest.ExceptionInfo, "getrepr", lambda *_, **__: None)
    pytest.exit("testrunner has listed the modules", returncode=0)


def _rewrites_tests(config: pytest.Config) -> bool:
    """Whether inline-snapshot is set to edit source files. Only its private state also has its default flags."""
    flags = set((getattr(config.option, "inline_snapshot", None) or "").split(","))
    with suppress(KeyError, AttributeError):
        flags |= set(sys.modules["inline_snapshot.pytest_plugin"].state().flags)
    return not flags.isdisjoint({"create", "fix", "trim", "update", "review"})


def _xdist_options(config: pytest.Config) -> dict[str, object]:
    option = config.option
    if not hasattr(option, "numprocesses"):
        return {}
    dist = "load" if getattr(option, "distload", False) else str(getattr(option, "dist", "no"))
    remote = option.numprocesses is None and dist != "no" and getattr(option, "tx", None)
    return {"xdist_workers": bool(option.numprocesses or remote), "xdist_dist": dist}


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
