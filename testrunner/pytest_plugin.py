"""The entry point that gives plain pytest the `distributed` marker. Every pytest run imports it, so it stays tiny."""

from types import ModuleType
from typing import TYPE_CHECKING

import pytest
from _pytest.fixtures import getfixturemarker

from testrunner.worker.plugin import marker

if TYPE_CHECKING:
    from testrunner.app.under_pytest import RankedCases


def pytest_configure(config: pytest.Config) -> None:
    plugins = config.pluginmanager
    # The runner brings the marker along, and starts ranks itself.
    if not plugins.is_registered(marker) and not any(_offers_dist(p) for _, p in plugins.list_name_plugin()):
        plugins.register(marker)
        plugins.register(_Launcher())


def _offers_dist(plugin: object) -> bool:
    """A conftest's fixture outranks ours anyway, but that of a plugin loaded before ours would not."""
    name = plugin.__name__ if isinstance(plugin, ModuleType) else "_pytest"
    if name.startswith("_pytest") or name.endswith("conftest"):
        return False
    fixtures = {attribute: getfixturemarker(value) for attribute, value in vars(plugin).items()}
    return any(fixture and (fixture.name or attribute) == "dist" for attribute, fixture in fixtures.items())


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
