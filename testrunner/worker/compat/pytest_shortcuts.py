"""Sparing each job some of pytest's work. None of it changes a result, or fails if pytest has changed."""

import os
import sys
from collections.abc import Container, Generator, Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

import pytest

from testrunner.worker.compat import pytest_fixtures


class QuickFixtureSearch:
    """A plugin that speeds up pytest's search of 2,000 attributes of its own modules for a dozen fixtures.

    The search takes a third of an empty job's time, mostly in copying the pages that it touches. So during
    the search, `dir` of those modules gives only their fixtures.
    """

    def __init__(self, config: pytest.Config) -> None:
        plugins = [p for _, p in config.pluginmanager.list_name_plugin() if isinstance(p, ModuleType)]
        self._fixtures = {
            module: list(fixtures)
            for module in plugins
            if module.__name__.startswith("_pytest.")
            and (fixtures := pytest_fixtures.defined_in(module)) is not None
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


def speed_up_fixtures() -> None:
    """Answer at once, for plain functions, two questions that pytest asks many times for each case."""
    fixtures: Any = sys.modules["_pytest.fixtures"]
    if arguments := getattr(fixtures, "getfuncargnames", None):

        def arguments_of(function: Any, *others: Any, **keywords: Any) -> Any:
            # pytest 9 makes such a function each time that a fixture asks for `request`.
            if _is_plain(function) and not (
                function.__code__.co_argcount or function.__code__.co_kwonlyargcount
            ):
                return ()
            return arguments(function, *others, **keywords)

        fixtures.getfuncargnames = arguments_of
    if check := getattr(fixtures.FixtureManager, "_check_for_wrapped_fixture", None):

        def check_unless_plain(*given: Any, **keywords: Any) -> Any:
            return None if _is_plain(given[-1]) else check(*given, **keywords)

        fixtures.FixtureManager._check_for_wrapped_fixture = check_unless_plain


def _is_plain(function: Any) -> bool:
    """Whether it is a function that wraps nothing and has no signature but that of its code."""
    return type(function) is FunctionType and not (
        hasattr(function, "__wrapped__") or hasattr(function, "__signature__")
    )


def _replace(patch: pytest.MonkeyPatch, module: str, name: str, value: object) -> None:
    if hasattr(sys.modules.get(module), name):
        patch.setattr(sys.modules[module], name, value)


@contextmanager
def listing_only(visible: Container[str]) -> Iterator[None]:
    """Make pytest's directory walk list only these paths, which is faster than a hook call for each other."""

    def scandir(path: str, sort_key: Any = None) -> list[os.DirEntry[str]]:
        with os.scandir(path) as entries:
            kept = [entry for entry in entries if entry.path in visible]
        return sorted(kept, key=sort_key or (lambda entry: entry.name))

    with pytest.MonkeyPatch.context() as patch:
        for module in ("_pytest.main", "_pytest.python"):
            _replace(patch, module, "scandir", scandir)
        yield


def skip_reading_last_failures(patch: pytest.MonkeyPatch) -> None:
    """Stub out the plugins for --lf and --nf. Even when blocked, they would read the whole suite's ids."""
    for name in ("LFPlugin", "NFPlugin"):
        _replace(patch, "_pytest.cacheprovider", name, lambda _: object())


def register_without_fixtures(config: pytest.Config, plugin: object) -> None:
    """Register a plugin of ours, without pytest's search for fixtures in it."""
    super(pytest.PytestPluginManager, config.pluginmanager).register(plugin)
