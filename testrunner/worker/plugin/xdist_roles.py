"""Making a pytest session look like a worker or the controller of pytest-xdist, whether that is installed or not."""

import ast
import os
import re
import uuid
from contextlib import suppress
from typing import Any, NamedTuple

import pytest

from testrunner.protocol import origins
from testrunner.protocol.controller_inbox import usual_input
from testrunner.protocol.requests import slot_variables
from testrunner.worker.compat import other_plugins

# Options that would start a nested pool, or make every job write or read one shared file.
_IN_WORKERS: dict[str, Any] = {
    "xmlpath": None,
    "lf": False,
    "failedfirst": False,
    "newfirst": False,
    "stepwise": False,
    "store_durations": False,  # pytest-split
    "clean_alluredir": False,
    "continue_on_collection_errors": True,
    "no_header": True,
}
_NO_POOL: dict[str, Any] = {
    "numprocesses": None,
    "dist": "no",
    "distload": False,
    "tx": [],
    "looponfail": False,
}


class _Hooks:
    """xdist's hooks. The controller calls the first six, and plugins may implement the others in vain."""

    @pytest.hookspec
    def pytest_xdist_setupnodes(self, config: Any, specs: Any) -> None: ...

    @pytest.hookspec
    def pytest_xdist_newgateway(self, gateway: Any) -> None: ...

    @pytest.hookspec
    def pytest_configure_node(self, node: Any) -> None: ...

    @pytest.hookspec
    def pytest_testnodeready(self, node: Any) -> None: ...

    @pytest.hookspec
    def pytest_testnodedown(self, node: Any, error: object) -> None: ...

    @pytest.hookspec
    def pytest_xdist_node_collection_finished(self, node: Any, ids: list[str]) -> None: ...

    @pytest.hookspec
    def pytest_handlecrashitem(self, crashitem: str, report: Any, sched: Any) -> None: ...

    @pytest.hookspec
    def pytest_xdist_auto_num_workers(self, config: Any) -> None: ...

    @pytest.hookspec
    def pytest_xdist_make_scheduler(self, config: Any, log: Any) -> None: ...


class _Fixtures:
    @pytest.fixture(scope="session")
    def worker_id(self, request: pytest.FixtureRequest) -> str:
        """`gw0`, `gw1` and so on. No two running jobs have the same."""
        return str(getattr(request.config, "workerinput", {}).get("workerid", "master"))

    @pytest.fixture(scope="session")
    def testrun_uid(self, request: pytest.FixtureRequest) -> str:
        """The same in all jobs of one run."""
        return str(getattr(request.config, "workerinput", {}).get("testrunuid") or uuid.uuid4().hex)


class Asked(NamedTuple):
    """What pytest's options ask of xdist."""

    workers: bool
    dist: str
    number: int  # 0 unless -n has a number


def asked_for(config: pytest.Config) -> Asked:
    """Call before `switch_off_pool`."""
    option = config.option
    if not hasattr(option, "numprocesses"):
        return Asked(False, "no", 0)
    dist = "load" if getattr(option, "distload", False) else str(getattr(option, "dist", "no"))
    remote = option.numprocesses is None and dist != "no" and getattr(option, "tx", None)
    count = option.numprocesses if isinstance(option.numprocesses, int) else 0
    if count and (most := getattr(option, "maxprocesses", None)):
        count = min(count, most)
    return Asked(bool(option.numprocesses or remote), dist, count)


def stand_in(config: pytest.Config) -> None:
    """Take xdist's name if it is free, since plugins ask for it. Call before any conftest is loaded."""
    plugins = config.pluginmanager
    if not plugins.has_plugin("xdist"):
        plugins.unblock("xdist")
        plugins.register(_Fixtures(), "xdist")


def switch_off_pool(config: pytest.Config) -> None:
    """Keep xdist from starting workers, and give its hooks and options a meaning where it is absent."""
    vars(config.option).update(_NO_POOL)
    hook = getattr(config.pluginmanager.hook, "pytest_configure_node", None)
    if hook is None or not hook.has_spec():
        config.pluginmanager.add_hookspecs(_Hooks)


def become_worker(config: pytest.Config, worker_input: str) -> None:
    """Without `worker_input` there is no controller, and the job only keeps out of the other jobs' way."""
    vars(config.option).update({name: value for name, value in _IN_WORKERS.items() if name in config.option})
    for plugin in ("lfplugin", "nfplugin"):
        config.pluginmanager.set_blocked(plugin)
    if worker_input:
        vars(config).update(workerinput=ast.literal_eval(worker_input), workeroutput={})
        other_plugins.adapt_to_job()


def become_controller(config: pytest.Config, slots: int) -> None:
    """Call once xdist has read its options. It starts no worker, because `tx` stays empty."""
    vars(config.option).update(numprocesses=slots, dist="load")


def look_like_a_worker_to_the_project(config: pytest.Config) -> None:
    """For a survey alone: hooks that start a service only in the controller then leave it be.

    Installed plugins must see no `workerinput`, since they would expect their own keys in it.
    """
    os.environ.update(slot_variables(0, 1, uuid.uuid4().hex))

    def workerinput(_: object) -> dict[str, Any]:
        if all(origins.is_library(frame.f_code.co_filename) for frame in origins.stack()):
            raise AttributeError("workerinput")
        return usual_input(0, 1, os.environ["PYTEST_XDIST_TESTRUNUID"])

    config.__class__ = type("Config", (type(config),), {"workerinput": property(workerinput)})


def project_knows_xdist(config: pytest.Config) -> bool:
    """Whether a conftest or plugin of the project's names xdist or its attributes."""
    for _, plugin in config.pluginmanager.list_name_plugin():
        if not origins.is_library(path := origins.file_in(plugin)):
            with suppress(OSError), open(path, "rb") as stream:
                if re.search(rb"(?i)xdist|workerinput|worker_id", stream.read()):
                    return True
    return False
