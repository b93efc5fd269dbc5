"""What only pytest's private names tell about fixtures. Plain pytest imports this, so it must never fail."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import pytest

try:
    from _pytest.fixtures import getfixturemarker
except ImportError:
    getfixturemarker = None  # type: ignore[assignment]


def defined_in(module: ModuleType) -> dict[str, str] | None:
    """The name of each fixture, by its attribute. None if this pytest does not tell."""
    if getfixturemarker is None:
        return None
    markers = {key: getfixturemarker(value) for key, value in list(vars(module).items()) if callable(value)}
    return {key: getattr(marker, "name", None) or key for key, marker in markers.items() if marker}


def comes_from(item: pytest.Item, name: str, module: str) -> bool:
    """Whether the case uses this module's fixture, perhaps through overrides that build on it."""
    try:
        definitions: Sequence[Any] = item._fixtureinfo.name2fixturedefs.get(name, ())  # type: ignore[attr-defined]
    except AttributeError:
        return name in getattr(item, "fixturenames", ())
    for fixture in reversed(definitions):
        if getattr(fixture.func, "__module__", "") == module:
            return True
        if name not in fixture.argnames:
            break
    return False


def tear_down(item: pytest.Item, nextitem: pytest.Item | None) -> None:
    """Tear down the wider fixtures that the next case does not need, for a case that was not set up here."""
    if finish := getattr(getattr(item.session, "_setupstate", None), "teardown_exact", None):
        finish(nextitem)
    else:
        item.ihook.pytest_runtest_teardown(item=item, nextitem=nextitem)
