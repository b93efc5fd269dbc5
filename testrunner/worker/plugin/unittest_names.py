"""The pytest plugin that accepts unittest's `Class.method` as an argument, which pytest would take for a path."""

import os
import re
from collections.abc import Generator

import pytest

_NAME = re.compile(r"[A-Z]\w*\.test\w*|Test\w+")
_given = pytest.StashKey[list[str]]()


class _Candidate(str):
    """An argument that may be a unittest name. Its identity tells it from an option's equal value."""


def _is_name(argument: str) -> bool:
    return bool(_NAME.fullmatch(argument)) and not os.path.exists(argument)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Generator[None, None, None]:
    """Remove unittest names from the arguments, once the conftests have added their own options."""
    if not any(map(_is_name, args)):
        return (yield)
    early = early_config.known_args_namespace
    early.file_or_dir = [argument for argument in early.file_or_dir if not _is_name(argument)]
    yield
    marked = [_Candidate(argument) if _is_name(argument) else argument for argument in args]
    parsed, unknown = parser.parse_known_and_unknown_args(marked)
    names = {id(each): str(each) for each in (*parsed.file_or_dir, *unknown) if isinstance(each, _Candidate)}
    args[:] = [str(argument) for argument in marked if id(argument) not in names]
    early_config.stash[_given] = list(names.values())
    return None


def selected(config: pytest.Config, modules: list[str]) -> list[str]:
    """The node ids that the names among the arguments stand for."""
    names = config.stash.get(_given, [])
    return [f"{module}::{name.replace('.', '::')}" for module in modules for name in names]
