"""The short cut for a command that has nothing to run: all that its last decision rested on, as one value."""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from testrunner.impact.passes.database import Database
from testrunner.impact.traces.states import UNSTABLE, state_of
from testrunner.model import Value
from testrunner.project.file_tree import digest, is_within
from testrunner.project.local_tree import LocalTree
from testrunner.protocol.observations import LISTED, VARIABLE

_FACT = "settled commands"
_MOST_COMMANDS = 10


class Settled(Value, frozen=True):
    jobs: int
    surroundings: str
    files: str = ""  # a digest of the tracked ones
    states: dict[str, str] = {}  # as in `Recording.touched`, for all else


def find(database: Database, command: str, tree: LocalTree, outputs: Collection[str]) -> Settled | None:
    found = _all(database).get(command)
    holds = (
        found
        and found.files == _digest(tree, outputs)
        and all(state_of(tree, access, outputs) == state for access, state in found.states.items())
    )
    return found if holds else None


def has(database: Database, command: str) -> bool:
    return command in _all(database)


def note(
    database: Database,
    command: str,
    head: Settled,
    tree: LocalTree,
    outputs: Collection[str],
    accesses: Iterable[str],
) -> None:
    """Call this once every job of the command has a pass that holds for `tree`."""
    states = {access: settled_state(tree, access, outputs, ()) for access in accesses}
    if UNSTABLE not in states.values():
        others = [each for each in _all(database).items() if each[0] != command][-_MOST_COMMANDS:]
        database.set_fact(
            _FACT, {**dict(others), command: replace(head, files=_digest(tree, outputs), states=states)}
        )


def forget(database: Database) -> None:
    database.set_fact(_FACT, {})


def _all(database: Database) -> dict[str, Settled]:
    return database.fact(_FACT, dict[str, Settled]) or {}


def _digest(tree: LocalTree, outputs: Collection[str]) -> str:
    return digest(ascii([each for each in tree.tracked.items() if not is_within(each[0], outputs)]).encode())


def settled_state(tree: LocalTree, access: str, outputs: Collection[str], written: Collection[str]) -> str:
    """The state that the access has had from the snapshot until now. `written` is as for `was_touched`."""
    how, _, path = access.partition(":")
    state = state_of(tree, access, outputs)
    if how == VARIABLE:
        return state
    is_touched = (
        tree.listing_was_touched(path, outputs) if how == LISTED else was_touched(tree, path, written)
    )
    return UNSTABLE if is_touched else state


def was_touched(tree: LocalTree, path: str, written: Collection[str]) -> bool:
    """It does not count if the tests themselves have `written` the file again, with the same content."""
    return tree.was_touched(path) and (path not in written or tree.differs_now(path))
