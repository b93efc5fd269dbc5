"""Letting a test use `package.part` without importing it, where another test module of the project imports it.

In one pytest process that works, and many suites count on it. Whether it works here depends on the files of
the whole project, never on which modules were selected.
"""

import ast
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatch
from functools import partial
from importlib.machinery import PathFinder

import pytest

from testrunner.protocol import origins
from testrunner.protocol.imports import imports_of, submodules
from testrunner.protocol.journal import Borrowed, Journal
from testrunner.worker.compat import import_hook


class ImplicitSubmodules:
    """The pytest plugin that imports such a submodule when a test first reads it from its package."""

    def __init__(self, named: Iterable[str], config: pytest.Config, journal: Journal) -> None:
        """`named` are the dotted names in the module's text."""
        self._waiting = set(named)
        self._offered: set[str] = set()
        self._config = config
        self._journal = journal

    def pytest_collection_finish(self) -> None:
        for name in sorted(self._waiting):
            package, _, child = name.rpartition(".")
            namespace = origins.namespace_of(sys.modules.get(package))
            if package in sys.modules:
                self._waiting.remove(name)
            if (
                child not in namespace
                and name not in sys.modules  # else the package has deleted the attribute
                and "__path__" in namespace
                and PathFinder.find_spec(name, namespace["__path__"])
            ):
                self._offered.add(name)
                import_hook.add_missing_attribute_handler(sys.modules[package], partial(self._use, name))

    def _use(self, name: str, attribute: str) -> bool:
        if name not in self._offered or attribute != name.rpartition(".")[2]:
            return False
        self._offered.remove(name)
        is_import = sys._getframe(2).f_code.co_name == "_handle_fromlist"
        if is_import or not (lender := next((p for p in self._test_modules() if _imports(p, name)), "")):
            return False
        __import__(name)
        self._journal.write(Borrowed(name, os.path.relpath(lender, self._config.rootpath)))
        self.pytest_collection_finish()
        return True

    def _test_modules(self) -> Iterator[str]:
        config = self._config
        patterns, skipped = config.getini("python_files"), config.getini("norecursedirs")
        for folder, folders, files in os.walk(config.rootpath):
            folders[:] = sorted(f for f in folders if not any(fnmatch(f, pattern) for pattern in skipped))
            if "pyvenv.cfg" in files:
                folders.clear()
            for path in (os.path.join(folder, name) for name in sorted(files) if name.endswith(".py")):
                if any(
                    fnmatch(path, f"*/{p}") if "/" in p else fnmatch(os.path.basename(path), p)
                    for p in patterns
                ):
                    yield path


def _imports(path: str, name: str) -> bool:
    with suppress(OSError, SyntaxError, ValueError, RecursionError), warnings.catch_warnings(action="ignore"):
        with open(path, "rb") as stream:
            text = stream.read()
        if name.rpartition(".")[2].encode() in text:
            return any(name in submodules(step) for step in imports_of(ast.parse(text).body))
    return False
