"""The jobs whose last result is a failure. An earlier pass counts for less then, or not at all."""

from collections.abc import Collection

from testrunner.impact.passes import settled
from testrunner.impact.passes.database import Database

_FACT = "failures"


def known(database: Database) -> dict[str, bool]:
    """By job key: whether all its failures since it last passed were on code that no pass held for."""
    return database.fact(_FACT, dict[str, bool]) or {}


def update(
    database: Database, *, passed: Collection[str], explained: Collection[str], others: Collection[str]
) -> None:
    """The `explained` failures came after a change. The `others` may have been on the very code of a pass."""
    earlier = {key: value for key, value in known(database).items() if key not in passed}
    database.set_fact(_FACT, dict.fromkeys(explained, True) | earlier | dict.fromkeys(others, False))
    if others:
        settled.forget(database)
