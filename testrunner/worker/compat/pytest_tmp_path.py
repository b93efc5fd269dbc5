"""Giving each process its own folder for `tmp_path`, inside the one that the run keeps."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

from testrunner.protocol import temp_folders
from testrunner.protocol.requests import Order


class TmpPath:
    """A plugin that moves `tmp_path` from scratch to the kept folder, if pytest's private names exist."""

    def __init__(self, config: pytest.Config, scratch: str) -> None:
        self._config, self._scratch = config, scratch
        self._note = os.path.join(scratch, temp_folders.NOTE)
        self._given = getattr(config.option, "basetemp", None)
        self._name = ""

    def assign(self, order: Order) -> None:
        """Call before pytest is configured, and in each fork. pytest empties its base folder, so none shares one."""
        config = self._config
        self._name = name = f"{order.temp_name}-{order.rank}" if order.ranks > 1 else order.temp_name
        if name and self._given:
            # Jobs share files through the parent of their base folders, so it must be new in each run.
            config.option.basetemp = str(temp_folders.run_folder(self._note, 1, str(self._given)) / name)
        else:
            own = name or os.path.basename(order.folder)
            config.option.basetemp = os.path.join(self._scratch, temp_folders.UNKEPT, own)
        if factory := getattr(config, "_tmp_path_factory", None):
            vars(factory).update(_given_basetemp=Path(config.option.basetemp), _basetemp=None)

    def pytest_sessionstart(self) -> None:
        config = self._config
        factory: Any = getattr(config, "_tmp_path_factory", None)
        if self._given or not (
            self._name and hasattr(factory, "_given_basetemp") and hasattr(factory, "_basetemp")
        ):
            return
        keep = int(config.getini("tmp_path_retention_count"))
        if not keep or config.getini("tmp_path_retention_policy") == "none":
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
