"""Work that pytest would repeat in every job, done once in the server. None of it changes a result."""

from collections.abc import Generator
from types import ModuleType

import pytest
from _pytest.fixtures import getfixturemarker


class Shortcuts:
    """Each session searches some two thousand attributes of pytest's own modules for a dozen fixtures.

    That is a third of an empty job's time, mostly in copying the pages that it touches. So for the length of
    that search, `dir` of those modules gives only their fixtures.
    """

    def __init__(self, config: pytest.Config) -> None:
        plugins = [p for _, p in config.pluginmanager.list_name_plugin() if isinstance(p, ModuleType)]
        self._fixtures = {
            module: [
                name for name, value in vars(module).items() if callable(value) and getfixturemarker(value)
            ]
            for module in plugins
            if module.__name__.startswith("_pytest.")
        }

    @pytest.hookimpl(wrapper=True)
    def pytest_sessionstart(self) -> Generator[None, None, None]:
        for module, names in self._fixtures.items():
            vars(module)["__dir__"] = names.copy
        try:
            return (yield)
        finally:
            for module in self._fixtures:
                del vars(module)["__dir__"]
