"""The pytest plugin with which a pytest that starts in a subfolder collects what it would collect in the root.

Given no tests, pytest reads `testpaths` only in its rootdir, and elsewhere collects the current folder.
"""

import glob
import os

import pytest

_usual = pytest.StashKey[list[str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--testrunner-project", help="with no tests named, collect those of this folder")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    given = early_config.known_args_namespace
    root = given.testrunner_project
    patterns = early_config.getini("testpaths") if early_config.rootpath.samefile(root) else []
    paths = [
        os.path.join(root, path)
        for pattern in patterns
        for path in sorted(glob.glob(pattern, root_dir=root, recursive=True))
    ]
    usual = (patterns if given.pyargs else paths) or [root]
    given.file_or_dir = [*given.file_or_dir, *usual]  # they lead to the conftests that define options
    early_config.stash[_usual] = usual


def pytest_configure(config: pytest.Config) -> None:
    if not config.option.file_or_dir:
        config.args = config.stash[_usual]
