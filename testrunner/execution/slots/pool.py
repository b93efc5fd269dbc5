"""Which slot process a job starts from, and when such a process is replaced.

Each slot number has at most one that holds anything, because plugins derive names from the number, as
pytest-django does for its database.
"""

import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from testrunner.execution.attempt.journals import ProcessState
from testrunner.execution.attempt.launcher import Process
from testrunner.execution.attempt.supervisor import Supervisor
from testrunner.execution.host import Host
from testrunner.execution.recipes import Invocation, Recipe
from testrunner.execution.servers.pool import Fork
from testrunner.execution.servers.tree import Needs
from testrunner.execution.slots.endings import SlotEndings
from testrunner.execution.slots.process import SlotProcess
from testrunner.execution.slots.sharing import (
    Sharing,
    Start,
    fits,
    is_an_argument,
    is_blank,
    is_outdated,
    parting_steps,
)
from testrunner.execution.tasks import Stop
from testrunner.protocol import messages
from testrunner.protocol.journal import Stale
from testrunner.protocol.slot_requests import (
    ALONE,
    COSTLY_SECONDS,
    FAILED_IN_SLOT,
    FAILS,
    OWN_START,
    QUICK,
    RENEW,
    WANTS,
    Prepare,
    SlotPlan,
    Want,
)
from testrunner.record import CaseResult

_MOST_TRIES = 5  # each of which has ruled out a server or a fixture
_MOST_SPARES = 3
_IDLE = 1.0  # seconds after which a slot without a job lets go of its fixtures, as another may wait for them


@dataclass
class _Place:
    """What one slot number has."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    slot: SlotProcess | None = None
    spares: list[SlotProcess] = field(default_factory=list)  # earlier ones that hold nothing
    idle_since: float = 0.0
    later: list[Want] = field(default_factory=list)  # fixtures that the last job has set up by itself
    is_inside: bool = False  # the present job runs in the slot's own process


class SlotPool:
    def __init__(self, host: Host, invocation: Invocation, *, knows_xdist: bool) -> None:
        """It is off until `expect` is called. Then call `close` when done."""
        self.endings = SlotEndings(invocation.observes)
        self._traces = invocation.trace
        self._host, self._knows_xdist = host, knows_xdist
        self._sharing: dict[Recipe, Sharing] = {}
        self._places: dict[int, _Place] = defaultdict(_Place)
        self._wants: dict[str, list[Want]] = {}  # by job: what it has just asked for
        self._asked: dict[str, Counter[str]] = defaultdict(Counter)  # by job: how often for each fixture
        self._closing: list[threading.Thread] = []
        self._is_over = threading.Event()
        self._stop, self._databases = Stop(), set[str]()

    def expect(self, needs: Mapping[Recipe, list[Needs]], databases: set[str], stop: Stop) -> None:
        """A slot pays only where some slot will have a second job. `databases` are as in `Prepare`."""
        self._stop, self._databases = stop, databases
        for recipe, each in needs.items():
            if len(each) > self._host.cores and recipe.framework == "pytest" and not recipe.interactive:
                self._sharing[recipe] = Sharing(
                    set.intersection(*(set(n.conftests) for n in each)), len(each)
                )
        if self._sharing:
            threading.Thread(target=self._release_idle, daemon=True).start()

    def __contains__(self, recipe: Recipe) -> bool:
        return recipe in self._sharing

    def processes(self) -> dict[int, ProcessState]:
        """By slot number. Any thread may ask."""
        slots = {number: place.slot for number, place in self._places.copy().items()}
        return {number: slot.journal for number, slot in slots.items() if slot}

    def release_all(self) -> None:
        """Free the memory of the slots, while no job is running."""
        for place in list(self._places.values()):
            with place.lock:
                self._drop(place)
        for thread in self._closing:
            thread.join()

    def avoided(self, recipe: Recipe) -> Collection[str]:
        sharing = self._sharing.get(recipe)
        return tuple(sharing.avoid) if sharing and not sharing.is_off else ()

    @contextmanager
    def holding(self, number: int) -> Iterator[None]:
        """Keep the slot's process for an attempt."""
        with (place := self._places[number]).lock:
            try:
                yield
            finally:
                place.idle_since = time.monotonic()

    def start(
        self, number: int, start: Start, find_server: Callable[[], Fork | None], *, may_share: bool
    ) -> tuple[Process | None, Fork | None]:
        """Start the job from its slot. Without a process in the result, the job must start its own session."""
        place, sharing = self._places[number], self._sharing.get(start.recipe)
        place.is_inside = False
        for _ in range(_MOST_TRIES):
            fork = find_server()
            if (
                not (fork and sharing and may_share)
                or sharing.is_off
                or ALONE in start.avoid
                or start.stop.requested
            ):
                break
            if (slot := self._ready(place, start, sharing, fork)) and (
                process := self._fork(place, slot, start, sharing)
            ):
                return process, slot.fork
        if start.settings.framework == "pytest" and place.slot and place.slot.state.is_exclusive:
            self._drop(place)
        return None, fork

    def _ready(self, place: _Place, start: Start, sharing: Sharing, fork: Fork) -> SlotProcess | None:
        """The slot's process, started anew if none suits the job. None to try again."""

        def suits(slot: SlotProcess) -> bool:
            return fits(slot, start, sharing, fork) and not is_outdated(
                slot, fork, sharing.left / self._host.cores
            )

        if slot := place.slot:
            if suits(slot):
                return slot
            if is_blank(slot) and slot.is_alive and slot.fork.branch is not fork.branch:
                place.spares.append(slot)
                place.slot = None
            self._drop(place)
            if slot.recipe == start.recipe and slot.state.seconds > COSTLY_SECONDS:
                parting = parting_steps(slot.fork.branch, fork.branch) - sharing.avoid
                sharing.avoid |= parting
                if parting:
                    return None
        if spare := next(filter(suits, reversed(place.spares)), None):
            place.spares.remove(spare)
            place.slot = spare
            return spare
        if len(place.spares) > _MOST_SPARES:
            self._end(place.spares.pop(0))
        return self._start_slot(place, start, sharing, fork)

    def _start_slot(self, place: _Place, start: Start, sharing: Sharing, fork: Fork) -> SlotProcess | None:
        folder = self._host.scratch.new_path()
        folder.mkdir()
        conftests = sharing.conftests | fork.branch.conftests
        is_whole = start.needs.conftests in sharing.own_start
        order = replace(
            start.order,
            kind="slot",
            folder=str(folder),
            cases=[],
            temp_name=f"slot{folder.name}",
            warm_spawn=False,
            artifacts=str(self._host.scratch.artifacts / f"slot-{folder.name}"),
            slot=SlotPlan(
                [each for each in start.needs.conftests if is_whole or each in conftests],
                may_run_jobs=not start.settings.own_process,
                knows_xdist=self._knows_xdist,
            ),
        )
        slot = place.slot = SlotProcess(self._host, order, start.settings, start.recipe, fork)
        has_started = slot.await_start(start.on_slow, start.stop)
        if has_started and (slot.state.runs_jobs or not slot.state.unforkable):
            return slot
        self._drop(place, is_quiet=not has_started)
        if stale := slot.journal.stale:
            sharing.avoid.add(stale.step)
        elif not slot.process.pid:
            self._host.servers.died(fork.preloader)
        elif not start.stop.requested:  # each job will meet the same, and report it
            sharing.is_off = True
            self.endings.unshared = slot.state.unforkable
        return None

    def _fork(self, place: _Place, slot: SlotProcess, start: Start, sharing: Sharing) -> Process | None:
        job, folder = start.job, os.path.dirname(start.needs.folder)
        wants = [*self._wants.get(job.id, ()), *place.later]
        wants, place.later = [want for want in wants if want.name not in sharing.refused], []
        leaves = not all(f"{folder}/".startswith(f"{package}/") for package in slot.state.packages)
        if leaves and slot.state.unforkable:
            self._drop(place)
            return None
        if (wants or leaves) and not slot.state.unforkable:
            is_done = slot.prepare(Prepare(folder, wants, sorted(self._databases)), start.on_slow, start.stop)
            sharing.refused |= slot.state.refused
            if is_done and slot.state.is_in_vain and not slot.state.is_exclusive:
                # Each job then sets them up exactly as it would alone, in a slot that has not seen them.
                sharing.refused |= dict.fromkeys(slot.state.fixtures, QUICK)
                self._drop(place)
                return None
            if not is_done or (slot.state.unforkable and not slot.state.runs_jobs):
                self._drop(place)
                if (stale := slot.journal.stale) and stale.step != ALONE:
                    sharing.avoid.add(stale.step)
                elif not (is_done or start.stop.requested):
                    sharing.refused |= {want.name: FAILS for want in wants}
                return None
        state, names = slot.state, {want.name for want in self._wants.pop(job.id, ())}
        place.is_inside = state.runs_jobs and (
            not state.has_twin
            or not names.isdisjoint(state.own_fixtures)
            or (
                not start.settings.own_process
                and is_an_argument(state.own_fixtures, self._host.root / job.module)
            )
        )
        if place.is_inside and start.settings.own_process:
            start.avoid = (*start.avoid, ALONE)
            return None
        # A job asks for a fixture at most twice: before its slot is found to be unforkable, and after.
        settled = [*sharing.refused, *(name for name, count in self._asked[job.id].items() if count > 1)]
        plan = SlotPlan(
            settled=settled,
            confirms_failures=start.confirms_failures,
            is_costly=state.seconds >= COSTLY_SECONDS,
            shares_only_costly=self._traces,
            elsewhere=[] if place.is_inside else state.own_fixtures,
            may_ask=not state.unforkable and sharing.is_worth_asking,
        )
        if place.is_inside:
            self.endings.shared[state.unforkable].update(job.modules)
        return slot.start_job(replace(start.order, slot=plan), inside=place.is_inside)

    def passed_alone(self, recipe: Recipe, failure: CaseResult) -> None:
        self._sharing[recipe].misfits += 1
        self.endings.passed_alone(failure)

    def setup_seconds(self, number: int) -> float:
        slot = self._places[number].slot
        return slot.state.seconds if slot else 0.0

    def conclude(self, number: int, start: Start, supervisor: Supervisor, *, is_first: bool) -> None:
        """Learn from an attempt that has started from its slot. This may find that it must start again."""
        place, sharing, state = self._places[number], self._sharing[start.recipe], supervisor.states[0]
        slot, stale = place.slot, supervisor.stale
        assert slot
        sharing.left -= is_first
        sharing.jobs += is_first and bool(slot.state.fixtures)
        with suppress(FileNotFoundError), open(state.files.slot_notes, "rb") as notes:
            place.later = list(map(messages.decode, notes))
        if stale and stale.step == WANTS:
            self._wants[start.job.id] = wants = messages.decode(stale.reason.encode())
            self._asked[start.job.id].update({want.name for want in wants})
        elif stale and stale.step == OWN_START:
            sharing.own_start.add(start.needs.conftests)
        elif stale and stale.step == RENEW:
            self._drop(place)
        elif stale and stale.step == ALONE:
            sharing.misfits += stale.reason != FAILED_IN_SLOT
        elif os.path.exists(slot.order.files.torn_down):
            sharing.misfits += 1
            self._drop(place)
        if place.is_inside and not (state.finished and state.status == 0):
            slot.is_in_order = False
            if not stale and not start.stop.requested and slot.jobs_inside > 1:  # or the fault is its own
                state.stale = Stale(ALONE, "it crashed or timed out in a process that other modules share")
                self.endings.crashed_when_shared(start.job)
            self._drop(place)
        elif not supervisor.processes[0].pid:
            supervisor.server_died = True
            self._drop(place)

    def _drop(self, place: _Place, *, is_quiet: bool = False) -> None:
        slot, place.slot = place.slot, None
        if slot:
            self._end(slot, is_quiet=is_quiet)

    def _end(self, slot: SlotProcess, *, is_quiet: bool = False) -> None:
        """Only a process that holds something exclusive is waited for."""
        thread = threading.Thread(target=self.endings.close, args=(slot, self._stop, is_quiet))
        self._closing.append(thread)
        thread.start()
        if slot.state.is_exclusive or is_quiet:
            thread.join()

    def _release_idle(self) -> None:
        while not self._is_over.wait(_IDLE / 4):
            for place in list(self._places.values()):
                if place.lock.acquire(blocking=False):
                    if (
                        place.slot
                        and time.monotonic() - place.idle_since > _IDLE
                        and place.slot.is_in_the_way
                    ):
                        threading.Thread(target=self._drop_and_unlock, args=[place]).start()
                    else:
                        place.lock.release()

    def _drop_and_unlock(self, place: _Place) -> None:
        try:
            self._drop(place)
        finally:
            place.lock.release()

    def close(self) -> None:
        """End all slots side by side, and wait for them."""
        self._is_over.set()
        places = list(self._places.values())
        for place in places:
            place.lock.acquire()
            while place.spares:
                self._end(place.spares.pop())
            threading.Thread(target=self._drop_and_unlock, args=[place]).start()
        for place in places:
            with place.lock:
                pass
        for thread in self._closing:
            thread.join()
        self.endings.refused = {
            name: why for each in self._sharing.values() for name, why in each.refused.items()
        }
