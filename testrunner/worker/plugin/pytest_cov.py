"""Replacing pytest-cov, which would make every job erase the data, write reports and check the total."""

from argparse import Namespace
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from testrunner.protocol.coverage_requests import CovOptions
    from testrunner.worker.observe.coverage_meter import CoverageMeter


class CovPlugin:
    def __init__(self, start: "Callable[[CovOptions], CoverageMeter] | None", *, measuring: bool) -> None:
        """`start` is None where a rule forbids coverage."""
        self._start = start
        self._measuring = measuring

    @pytest.hookimpl(wrapper=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> Generator[None, None, None]:
        given = early_config.known_args_namespace
        if hasattr(given, "cov_source"):
            if self._start and self._asks_for_coverage(given):
                meter = self._start(_options(given))
                early_config.pluginmanager.register(CovFeatures(meter, bool(given.cov_context)), "_cov")
            given.cov_source = []  # pytest-cov's own hook comes next, and starts only with a source
        return (yield)

    def _asks_for_coverage(self, given: Namespace) -> bool:
        refines = given.cov_report or given.cov_branch or given.cov_fail_under is not None
        return bool(given.cov_source or (self._measuring and refines)) and not given.no_cov


def _options(given: Namespace) -> "CovOptions":
    from testrunner.protocol.coverage_requests import CovOptions

    return CovOptions(
        source=None if True in given.cov_source else given.cov_source or None,
        branch=given.cov_branch,
        config_file=given.cov_config,
        reports=given.cov_report or ({"term": None} if given.cov_source else {}),
        fail_under=given.cov_fail_under,
        precision=getattr(given, "cov_precision", None),  # from pytest-cov 6.1
        append=given.cov_append,
        no_cov_on_fail=given.no_cov_on_fail,
    )


class CovFeatures:
    """What pytest-cov offers to cases: contexts, `no_cover`, and the `cov` fixture, which reads `cov_controller`."""

    def __init__(self, meter: "CoverageMeter", contexts: bool) -> None:
        self.cov_controller = meter
        self._contexts = contexts

    def _switch_context(self, item: pytest.Item, phase: str) -> None:
        if self._contexts:
            self.cov_controller.cov.switch_context(f"{item.nodeid}|{phase}")

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        self._switch_context(item, "setup")

    def pytest_runtest_teardown(self, item: pytest.Item) -> None:
        self._switch_context(item, "teardown")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        self._switch_context(item, "run")
        if not item.get_closest_marker("no_cover") and "no_cover" not in getattr(item, "fixturenames", ()):
            return (yield)
        with self.cov_controller.paused():
            return (yield)
