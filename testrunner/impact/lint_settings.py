"""Telling whether a `pyproject.toml` changed in more than its settings for linters and formatters."""

import tomllib
from posixpath import basename

from testrunner.project.file_tree import Tree, digest
from testrunner.protocol.observations import PYPROJECT

_LINTERS = {
    *("ruff", "black", "isort", "yapf", "ufmt", "usort", "flake8", "pylint", "pydocstyle", "bandit"),
    *("mypy", "pyright", "basedpyright", "pyrefly", "ty", "codespell", "typos"),
}


def essence(tree: Tree, path: str) -> str:
    """A digest of a `pyproject.toml` without its linter tables. "" for other files and for invalid TOML."""
    return digest(text) if (text := without_linters(tree, path)) else ""


def without_linters(tree: Tree, path: str) -> bytes:
    if basename(path) != PYPROJECT or path not in tree.tracked:
        return b""
    try:
        document = tomllib.loads(tree.read(path).decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return b""
    if isinstance(tools := document.pop("tool", {}), dict):
        tools = {name: table for name, table in tools.items() if name not in _LINTERS}
    return repr((document, tools)).encode()
