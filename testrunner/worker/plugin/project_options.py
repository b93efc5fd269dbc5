"""The pytest plugin that notes which options the project's own code defines, since one may be named like ours.

It must be registered before the project's plugins. pytest does not keep track of who added an option.
"""

from collections.abc import Callable

import pytest

from testrunner.protocol import origins

defined: set[str] = set()


def pytest_addoption() -> None:
    for name in ("addoption", "_addoption"):  # some projects use the private one, which checks less
        if plain := getattr(pytest.OptionGroup, name, None):
            setattr(pytest.OptionGroup, name, _noting(plain))


def _noting(plain: Callable[..., None]) -> Callable[..., None]:
    def addoption(group: pytest.OptionGroup, *flags: str, **settings: object) -> None:
        plain(group, *flags, **settings)
        if not all(origins.is_library(frame.f_code.co_filename) for frame in origins.stack()):
            defined.update(flags)

    return addoption
