"""Giving each process its own folder for `tmp_path`, inside the one that the run keeps."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

from testrunner.protocol import temp_folders
from testrunner.protocol.requests import Order


def assign(config: pytest.Config, order: Order, scratch: str) -> None:
    """Call before pytest is configured. pytest empties its base folder, so each process needs its own."""
    name = f"{order.temp_name}-{order.rank}" if order.ranks > 1 else order.temp_name
    note = os.path.join(scratch, temp_folders.NOTE)
    if name and (given := getattr(config.option, "basetemp", None)):
        # Jobs share files through the parent of their base folders, so it must be new in each run.
        config.option.basetemp = str(temp_folders.run_folder(note, 1, str(given)) / name)
        return
    config.option.basetemp = os.path.join(
        scratch, temp_folders.UNKEPT, name or os.path.basename(order.folder)
    )
    if name and config.pluginmanager.has_plugin("tmpdir"):
        config.pluginmanager.register(_Retention(note, name))


class _Retention:
    """A plugin that moves `tmp_path` from scratch to the kept folder, if pytest's private names exist."""

    def __init__(self, note: str, name: str) -> None:
        self._note = note
        self._name = name

    def pytest_sessionstart(self, session: pytest.Session) -> None:
        config = session.config
        factory: Any = getattr(config, "_tmp_path_factory", None)
        keep = int(config.getini("tmp_path_retention_count"))
        known = hasattr(factory, "_given_basetemp") and hasattr(factory, "_basetemp")
        if not known or not keep or config.getini("tmp_path_retention_policy") == "none":
            return
        plain = factory.getbasetemp

        def getbasetemp() -> Path:
            if factory._basetemp is None:
                with suppress(OSError):
                    factory._given_basetemp = temp_folders.run_folder(self._note, keep) / self._name
                plain()
                factory._given_basetemp = None  # or the policy "failed" would spare it as the user's own
            return Path(plain())

        factory.getbasetemp = getbasetemp
