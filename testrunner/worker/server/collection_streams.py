"""Giving a server's imports the streams and logging that they would find while pytest collects a module."""

import logging
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any


@contextmanager
def captured(config: Any) -> Iterator[None]:
    """Turn pytest's capture on, so that a module which saves `sys.stderr` on import saves pytest's stream."""
    if (capture := config.pluginmanager.get_plugin("capturemanager")) is None:
        yield
        return
    capture.resume_global_capture()
    try:
        yield
    finally:
        capture.suspend_global_capture()


@contextmanager
def as_in_collection(config: Any) -> Iterator[None]:
    """Set up capture and logging as in a collection, where a root handler makes `basicConfig` do nothing."""
    with ExitStack() as stack:
        if config.pluginmanager.has_plugin("logging"):
            logging.root.addHandler(handler := logging.NullHandler())
            stack.callback(logging.root.removeHandler, handler)
            stack.callback(logging.root.setLevel, logging.root.level)
            for name in ("log_level", "log_cli_level", "log_file_level"):
                if level := str(config.getoption(name) or config.getini(name) or "").upper():
                    with suppress(ValueError):  # each job will report it
                        logging.root.setLevel(int(level) if level.isdigit() else level)
        if capture := config.pluginmanager.get_plugin("capturemanager"):
            stack.callback(capture.read_global_capture)  # or each job would show what the import printed
        stack.enter_context(captured(config))
        yield


@contextmanager
def as_in_a_case(config: Any) -> Iterator[None]:
    """Set up capture, logging and the warning filters as for a fixture."""
    os.environ["PYTEST_CURRENT_TEST"] = "session fixtures (setup)"
    try:
        with as_in_collection(config), filtered(config):
            yield
    finally:
        os.environ.pop("PYTEST_CURRENT_TEST", None)


def filtered(config: Any) -> AbstractContextManager[object]:
    """Apply the project's warning filters."""
    catch = getattr(config.pluginmanager.get_plugin("warnings"), "catch_warnings_for_item", None)
    return catch(config=config, ihook=config.hook, when="config", item=None) if catch else nullcontext()
