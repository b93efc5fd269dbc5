"""The pytest plugin that lets a slot enter folders ahead of its jobs, to reach the fixtures of their conftests."""

import sys
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path

import pytest

from testrunner.worker.server.module_snapshots import ABSENT
from testrunner.worker.server.preload import Preloaded
from testrunner.worker.slot.effects import EffectRecorder, Effects
from testrunner.worker.slot.watched_objects import ChangedEntry


class Folders:
    def __init__(self, session: pytest.Session, preloaded: Preloaded) -> None:
        self._session, self._preloaded = session, preloaded
        self._nodes: dict[Path, pytest.Collector] = {}
        self._entered: set[str] = set()
        # For each folder whose conftest the slot has loaded since its start: the plugins, and what loading did.
        self._late: dict[str, tuple[list[object], Effects]] = {}
        self._shown: set[str] = set()

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_collect_directory(
        self, path: Path
    ) -> Generator[None, pytest.Collector | None, pytest.Collector | None]:
        """pytest ties a conftest's fixtures to the node of its folder, so each collection must get the same node."""
        if node := (yield):
            return self._nodes.setdefault(path, node)
        return None

    def enter(self, folders: list[str]) -> pytest.Collector:
        """Return the node of the last folder. Call `show` first."""
        node: pytest.Collector = self._session
        for folder in folders:
            node = node.ihook.pytest_collect_directory(path=Path(folder), parent=node)
            if folder not in self._entered:
                self._entered.add(folder)
                self._load(folder, node)
        return node

    def _load(self, folder: str, node: pytest.Collector) -> None:
        manager = self._session.config.pluginmanager
        plugins, modules = set(map(id, manager.get_plugins())), dict(sys.modules)
        roots: list[object] = []
        # The folder may have no conftest, and pytest will report one that is broken.
        with suppress(OSError, SyntaxError, ValueError):
            roots.append(compile((path := Path(folder, "conftest.py")).read_bytes(), path, "exec"))
        recorder = EffectRecorder(roots, self._preloaded)
        vars(node)["collect"] = list
        try:
            with recorder.recording():
                node.ihook.pytest_make_collect_report(collector=node)
        finally:
            del vars(node)["collect"]
        if added := [plugin for plugin in manager.get_plugins() if id(plugin) not in plugins]:
            for name, module in sys.modules.items():
                if modules.get(name) is not module and any(module is plugin for plugin in added):
                    recorder.effects.changes.append(
                        ChangedEntry(sys.modules, name, modules.get(name, ABSENT), module)
                    )
            self._late[folder] = added, recorder.effects
            self._shown.add(folder)

    def show(self, place: str) -> None:
        """Have in place what the conftests in and above this folder did as they loaded, and nothing of the others."""
        wanted = [folder for folder in self._late if Path(place).is_relative_to(folder)]
        for folder in reversed(self._late):
            if folder in self._shown and folder not in wanted:
                self._late[folder][1].undo(imports=True)
        for folder in wanted:
            if folder not in self._shown:
                self._late[folder][1].apply()
        self._shown = set(wanted)

    def drop_others(self) -> None:
        """For a job, after `show`: switch off the hooks of the other folders' conftests."""
        for folder in self._late.keys() - self._shown:
            for plugin in self._late[folder][0]:
                self._session.config.pluginmanager.unregister(plugin)
