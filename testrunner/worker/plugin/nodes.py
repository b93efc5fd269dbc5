"""What xdist's hooks get to see of a worker. All the jobs of a slot count as one."""

import os
import sys
from types import SimpleNamespace
from typing import Any

import pytest


class Spec:
    """Like execnet's `XSpec`, it has None for each setting that is not given."""

    def __init__(self, slot: int) -> None:
        self.id, self.popen = f"gw{slot}", True
        self.env: dict[str, str] = {}

    def __getattr__(self, name: str) -> None:
        if name.startswith("_"):
            raise AttributeError(name)


class Node:
    def __init__(self, config: pytest.Config, spec: Spec, worker_input: dict[str, Any]) -> None:
        self.config, self.workerinput = config, worker_input
        self.gateway = SimpleNamespace(id=spec.id, spec=spec)
        self.workerinfo = {
            "id": spec.id,
            "spec": spec,
            "version": sys.version,
            "version_info": sys.version_info[:],
        }
        self.workerinfo.update(
            sysplatform=sys.platform, platform=sys.platform, executable=sys.executable, cwd=os.getcwd()
        )
