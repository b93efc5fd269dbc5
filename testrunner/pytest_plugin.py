"""The entry point for `pytest --testrunner` and the `distributed` marker. Every pytest imports it, so it is tiny."""

import os
from collections.abc import Generator
from types import ModuleType
from typing import TYPE_CHECKING

import pytest

from testrunner.worker.compat import pytest_fixtures
from testrunner.worker.plugin import marker

if TYPE_CHECKING:
    from testrunner.app.under_pytest import RankedCases


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("testrunner")
    group.addoption(
        "--testrunner", action="store_true", help="run each module in its own process, on all cores"
    )
    group.addoption(
        "--keep-warm",
        dest="testrunner_keep_warm",
        metavar="TIME",
        help="with --testrunner: keep its servers for later commands, such as 30m; 0 ends them",
    )


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None, None, None]:
    given, plugins = early_config.known_args_namespace, early_config.pluginmanager
    is_in_a_job = plugins.is_registered(marker) or "TESTRUNNER_SLOT" in os.environ
    if getattr(given, "testrunner", False) and not is_in_a_job:
        from testrunner.worker.plugin import users_pytest

        if not users_pytest.steps_aside(given):
            plugins.register(users_pytest.UsersPytest(early_config))
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    plugins = config.pluginmanager
    # Under testrunner the marker plugin is already registered, and the runner starts the ranks itself.
    if not plugins.is_registered(marker) and not any(_offers_dist(p) for _, p in plugins.list_name_plugin()):
        plugins.register(marker)
        plugins.register(_Launcher())


def _offers_dist(plugin: object) -> bool:
    """Whether a plugin has its own `dist` fixture, which ours would override. A conftest's wins anyway."""
    if (
        not isinstance(plugin, ModuleType)
        or plugin.__name__.startswith("_pytest")
        or plugin.__name__.endswith("conftest")
    ):
        return False
    try:
        return "dist" in (pytest_fixtures.defined_in(plugin) or {}).values()
    except Exception:  # inspecting one of the plugin's objects raised
        return "dist" in vars(plugin)


class _Launcher:
    def __init__(self) -> None:
        self._cases: RankedCases | None = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        if not marker.ranks_wanted(item) or item.config.getoption("setupplan", False):
            return None
        from testrunner.app.under_pytest import RankedCases

        self._cases = self._cases or RankedCases(item.session)
        self._cases.run(item, nextitem)
        return True
