"""Loading the conftests that `python -m pytest MODULE` would load, and no others.

pytest starts by loading those of all its arguments, which would let one folder's conftest into the jobs of
another. It has no public way to choose them. If the private one is gone, pytest loads them in its own way.
"""

import inspect
import os
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import Any

import pytest

from testrunner.protocol import origins
from testrunner.worker.server import collection_streams

# These hooks run between a server's fork and the import of the job's module.
_EARLY_HOOKS = ("cmdline_main", "configure", "plugin_registered", "sessionstart", "collection")
_COLLECTING_HOOKS = (
    "collectstart",
    "ignore_collect",
    "collect_file",
    "collect_directory",
    "pycollect_makemodule",
)
# A hook that uses only these names can change nothing but markers, warning filters and variables.
_HARMLESS_NAMES = {"addinivalue_line", "getoption", "getini", "option", "os", "environ", "setdefault", "get"}


class Conftests:
    """The pytest plugin that decides which conftests are loaded at start-up, and loads others later."""

    def __init__(self, folders: Sequence[str] | None) -> None:
        """Start with the conftests in and above `folders`, or if None, those that all arguments share."""
        self.usual: list[str] = []  # where pytest would have looked
        self.first = folders
        self._can_choose = False
        self.config: Any = None

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(
        self, early_config: pytest.Config, parser: pytest.Parser, args: list[str]
    ) -> None:
        self.config = early_config
        plugins: Any = early_config.pluginmanager
        self._can_choose = hasattr(plugins, "_set_initial_conftests") and _takes_our_arguments(plugins)
        if not self._can_choose:
            return
        plain = plugins._set_initial_conftests

        def choose(*arguments: Any, **keywords: Any) -> None:
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(
                    plugins, "_loadconftestmodules", lambda path, *_, **__: self.usual.append(str(path))
                )
                plain(*arguments, **keywords)
            self._load(_shared(self.usual) if self.first is None else self.first)
            # If an option is still unknown, load the other conftests too, since one may define it.
            for place in self.usual:
                if (
                    set(_folders_above(place)) - set(self.folders())
                    and parser.parse_known_and_unknown_args(args)[1]
                ):
                    self._load([place])

        plugins._set_initial_conftests = choose

    def load(self, folders: Iterable[str]) -> None:
        """Load the conftests of `folders` as pytest does at start-up, with its capture and filters."""
        with collection_streams.captured(self.config), collection_streams.filtered(self.config):
            self._load(folders if self._can_choose else ())

    def load_late(self, folders: Sequence[str], *, is_needed: bool) -> bool:
        """Load conftests after the session has started. Returns False if they should have come before that.

        If it `is_needed`, they may follow the project's start-up hooks, as they do when pytest runs a whole suite.
        """
        manager = self.config.pluginmanager
        if {each for folder in folders for each in _folders_above(folder)} <= set(self.folders()):
            return True
        if self.early_hook() and not is_needed:
            return False
        earlier = set(map(id, manager.get_plugins()))
        try:
            self.load(folders)
        except (Exception, pytest.fail.Exception, pytest.skip.Exception):
            return False
        return not self.early_hook(without=earlier)

    def _load(self, folders: Iterable[str]) -> None:
        config = self.config
        for folder in folders:
            config.pluginmanager._loadconftestmodules(
                Path(folder),
                config.known_args_namespace.importmode,
                config.rootpath,
                consider_namespace_packages=config.getini("consider_namespace_packages"),
            )

    def folders(self) -> list[str]:
        """Return the folders whose conftest is loaded."""
        names = [name for name, _ in self.config.pluginmanager.list_name_plugin()]
        return [os.path.dirname(name) for name in names if name.endswith("conftest.py")]

    @property
    def import_mode(self) -> str:
        namespaces = self.config.getini("consider_namespace_packages")
        return "namespaces" if namespaces else str(self.config.known_args_namespace.importmode)

    def plugin_packages(self) -> set[str]:
        """The likely names of the packages that the installed plugins belong to."""
        plugins = self.config.pluginmanager.list_plugin_distinfo()
        names = [
            name for plugin, dist in plugins for name in (getattr(plugin, "__name__", ""), dist.project_name)
        ]
        return {name.partition(".")[0].lower().replace("-", "_") for name in names}

    def early_hook(self, *, collecting: bool = False, without: Container[int] = ()) -> str:
        """Return the name of a project hook that may change state before the module is imported, or ""."""
        for name in (*_EARLY_HOOKS, *(_COLLECTING_HOOKS if collecting else ())):
            for hook in getattr(self.config.pluginmanager.hook, f"pytest_{name}").get_hookimpls():
                code = None if id(hook.plugin) in without else getattr(hook.function, "__code__", None)
                if code and not origins.is_library(code.co_filename) and set(code.co_names) - _HARMLESS_NAMES:
                    return f"pytest_{name}"
        return ""


def _takes_our_arguments(plugins: Any) -> bool:
    try:
        inspect.signature(plugins._loadconftestmodules).bind(
            Path(), "", Path(), consider_namespace_packages=False
        )
    except (AttributeError, TypeError, ValueError):
        return False
    return True


def _folders_above(place: str) -> list[str]:
    """Return the folders that have a conftest, from the top down to `place` itself."""
    path = Path(place)
    return [str(folder) for folder in (*reversed(path.parents), path) if (folder / "conftest.py").is_file()]


def _shared(places: Sequence[str]) -> list[str]:
    """Return the conftest folders that all `places` have in common.

    For an argument `.`, pytest also lists each `./test*`. Those with a conftest then stand in for `.`.
    """
    guesses = {place for place in places if os.path.dirname(place) in places and os.path.isdir(place)}
    likely = {place for place in guesses if Path(place, "conftest.py").is_file()}
    ends = likely | (set(places) - guesses - set(map(os.path.dirname, likely)))
    chains = [_folders_above(place) for place in ends]
    return [folder for folder in min(chains, default=[]) if all(folder in chain for chain in chains)]
