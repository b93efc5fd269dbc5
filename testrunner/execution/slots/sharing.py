"""What a run has learned about sharing sessions, and whether a slot's process suits a job."""

import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from testrunner.execution.recipes import Recipe
from testrunner.execution.servers.pool import Fork
from testrunner.execution.servers.tree import Branch, Needs
from testrunner.execution.slots.process import SlotProcess
from testrunner.execution.tasks import Stop
from testrunner.model import Job, Settings
from testrunner.protocol.requests import Order
from testrunner.protocol.slot_requests import COSTLY_SECONDS


@dataclass
class Sharing:
    """What a run learns about sharing the sessions of the jobs that have one recipe."""

    conftests: set[str]  # those that all the jobs have
    left: int  # the jobs that have not started
    avoid: set[str] = field(default_factory=set)  # preload steps with which no slot can serve them all
    own_start: set[tuple[str, ...]] = field(default_factory=set)  # conftests that a session must start with
    refused: dict[str, str] = field(default_factory=dict)  # as in `SlotState`
    is_off: bool = False
    jobs: int = 0  # those that have started from a slot with fixtures
    misfits: int = 0  # those of them that turned out not to suit it

    @property
    def is_worth_asking(self) -> bool:
        return self.misfits < max(_MOST_MISFITS, self.jobs / 2)


@dataclass
class Start:
    """One attempt that is about to start."""

    job: Job
    order: Order
    settings: Settings
    needs: Needs
    recipe: Recipe
    avoid: Collection[str]
    on_slow: Callable[[float], None]
    stop: Stop
    confirms_failures: bool


def fits(slot: SlotProcess, start: Start, sharing: Sharing, fork: Fork) -> bool:
    """Whether the slot has done only what the job would do itself."""
    ours, theirs = slot.order.slot.conftests, start.needs.conftests
    return (
        slot.is_alive
        and (slot.recipe, slot.order.env) == (start.recipe, start.order.env)
        and slot.fork.branch in _way_to(fork.branch)
        and slot.fork.server.labels.isdisjoint(start.avoid)
        and (tuple(ours) == theirs if theirs in sharing.own_start else set(ours) <= set(theirs))
    )


def is_an_argument(fixtures: list[str], module: Path) -> bool:
    """Whether a case names one of the fixtures. The module then need not be imported to find that out."""
    pattern = (
        rf"(?m)^ *(?:async )?def test\w*\((?:[\w\s,:]*,)?\s*(?:{'|'.join(map(re.escape, fixtures))})\s*[,:)]"
    )
    with suppress(OSError):
        return bool(re.search(pattern.encode(), module.read_bytes()))
    return False


def _way_to(branch: Branch) -> list[Branch]:
    return [*(_way_to(branch.parent) if branch.parent else ()), branch]


def parting_steps(one: Branch, other: Branch) -> set[str]:
    """The labels of the steps at which the ways to these branches part. None if `one` lies on the other's way."""
    ways = _way_to(one), _way_to(other)
    firsts = [
        next((branch for branch in way if branch not in rest), None) for way, rest in (ways, ways[::-1])
    ]
    return {branch.step.label for branch in firsts if branch and branch.step} if firsts[0] else set()


_LEAST_GAIN = 0.5  # seconds that a better server must save, to be worth setting fixtures up again
_MOST_MISFITS = 2


def is_blank(slot: SlotProcess) -> bool:
    """Whether the slot is quick to replace, and another with its number may run beside it."""
    return not slot.state.is_exclusive and slot.state.seconds < COSTLY_SECONDS / 2


def is_outdated(slot: SlotProcess, fork: Fork, jobs: float) -> bool:
    """Whether a server that has imported more would save the slot's further `jobs` more than a new slot costs."""
    state = slot.state
    has_set_up = state.fixtures or state.is_exclusive
    if is_blank(slot) and not state.fixtures and fork.branch is not slot.fork.branch:
        return True
    # The start of the slot's session may have made the same imports, and not every job makes them.
    gain = (fork.server.seconds - slot.fork.server.seconds - (0 if has_set_up else state.seconds)) * jobs / 2
    return not state.runs_jobs and gain > 2 * state.seconds + (_LEAST_GAIN if has_set_up else _LEAST_GAIN / 5)
