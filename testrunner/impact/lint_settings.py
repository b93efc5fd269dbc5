"""What a `pyproject.toml` says to all but linters and formatters, whose tables concern only who reads the file."""

import tomllib
from posixpath import basename

from testrunner.project.file_tree import Tree, digest
from testrunner.protocol.observations import PYPROJECT

_LINTERS = {
    *("ruff", "black", "isort", "yapf", "ufmt", "usort", "flake8", "pylint", "pydocstyle", "bandit"),
    *("mypy", "pyright", "basedpyright", "pyrefly", "ty", "codespell", "typos"),
}


def essence(tree: Tree, path: str) -> str:
    """A digest, or nothing for another kind of file or one that does not parse."""
    if basename(path) != PYPROJECT or path not in tree.tracked:
        return ""
    try:
        document = tomllib.loads(tree.read(path).decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return ""
    if isinstance(tools := document.pop("tool", {}), dict):
        tools = {name: table for name, table in tools.items() if name not in _LINTERS}
    return digest(repr((document, tools)).encode())
