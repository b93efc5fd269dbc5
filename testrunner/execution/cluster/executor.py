"""A Dask cluster as an executor: the dispatcher places each attempt, and a worker's own `Host` runs it."""

import asyncio
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, TypeVar, get_args

from msgspec import msgpack
from msgspec.structs import replace

from testrunner.errors import RunnerError
from testrunner.execution.cluster import environment_check
from testrunner.execution.cluster.messages import Assignment, Delivery, Handover, Invitation
from testrunner.execution.cluster.workers import Lost, Worker, Workers
from testrunner.execution.local_executor import LocalExecutor
from testrunner.execution.servers.tree import HEAVY
from testrunner.execution.tasks import Ending, Machine, Progress, Slot, Stop, Task
from testrunner.files import write_atomically
from testrunner.model import Hardware, Job

T = TypeVar("T")
_POLL = 0.1
_STRAGGLERS = 5.0  # how long the start waits for the other workers, once one is ready
_STOPPING = {False: 15.0, True: 2.0}  # how long an attempt may take to end, by whether that is urgent
_NEWS = {kind.__name__: kind for kind in get_args(Progress)}


class Cluster:
    def __init__(
        self,
        address: str,
        patience: float,
        invitation: Invitation,
        home: LocalExecutor,
        say: Callable[[str], None],
    ) -> None:
        """`home` stores the workers' artifacts, and `say` prints a message. Call `close` when done."""
        self._patience = patience
        self._invitation = invitation
        self._home = home
        self._say = say
        self._cluster = Workers(address, patience)
        self._places: dict[tuple[str, int | None], Worker] = {}  # (job id, attempt) -> its worker
        self._importers: dict[str, set[str]] = defaultdict(set)  # the modules that lazily import a library
        self._last_had_worker = time.monotonic()  # when a worker was last there
        self._worked = time.monotonic()  # when an attempt last ran
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def connect(self, timeout: float) -> None:
        self._wait(self._cluster.connect(timeout))

    def close(self) -> None:
        self._wait(self._cluster.close())

    def prepare(self, jobs: Sequence[Job]) -> None:
        self._invitation = replace(self._invitation, jobs=tuple(jobs))
        if jobs:
            self._await_workers()
        self._worked = time.monotonic()

    def _await_workers(self) -> None:
        """Returns when the workers that are there now have been admitted or refused."""
        cluster = self._cluster
        self._wait(cluster.invite(environment_check.own_code(), msgpack.encode(self._invitation)))
        if not cluster.workers and not cluster.failure:
            self._say(f"Waiting up to {self._patience:g} s for a worker to join {cluster.address}")
        self._last_had_worker, deadline = time.monotonic(), float("inf")
        while time.monotonic() < deadline:
            if self.machines():
                deadline = min(deadline, time.monotonic() + _STRAGGLERS)
            if not self._joining() and cluster.machines:
                return
            if not self._joining() and cluster.refusals:
                raise self._no_worker("no worker can run these tests.")
            time.sleep(_POLL / 10)

    def _joining(self) -> bool:
        cluster = self._cluster
        return any(
            name not in cluster.machines and name not in cluster.refusals for name in list(cluster.workers)
        )

    def _no_worker(self, problem: str) -> RunnerError:
        by_reason: dict[str, list[str]] = {}
        for name, reason in self._cluster.refusals.items():
            by_reason.setdefault(reason, []).append(name)
        lines = [
            f"Refused worker {', '.join(sorted(names))}: {reason}" for reason, names in by_reason.items()
        ]
        return RunnerError("\n".join([problem, *lines]))

    def machines(self) -> Mapping[str, Machine]:
        cluster, now = self._cluster, time.monotonic()
        machines = cluster.machines
        if cluster.failure:
            raise RunnerError(cluster.failure)
        if machines:
            self._last_had_worker = now
        elif now - self._last_had_worker > self._patience:
            raise self._no_worker(
                f"{cluster.address} has had no usable worker for {self._patience:g} s. "
                "Start one, or raise cluster-wait."
            )
        return machines

    @cached_property
    def hardware(self) -> Hardware:
        """The GPUs of the worker that has the most, and every backend that at least one worker has."""
        if not self._invitation.jobs:
            self._await_workers()
        found = self._wait(self._cluster.probe())
        if not found:
            raise RunnerError(
                self._cluster.failure or "no worker is left to say which backends and GPUs it has."
            )
        nowhere = {
            name: why
            for name, why in found[0].unavailable.items()
            if all(name in h.unavailable for h in found)
        }
        return Hardware(max((each.gpus for each in found), key=len), nowhere, may_grow=True)

    def would_wait(self, task: Task) -> bool:
        """Always False, because every worker has to do the imports, whichever job it gets."""
        return False

    def stranded(self, task: Task) -> None:
        if time.monotonic() - self._worked > self._patience:
            raise RunnerError(
                f"{task.job.id} has gpus = {task.settings.gpus}, and no worker with as many has joined in "
                f"{self._patience:g} s. Start one, or exclude the job."
            )

    def run(self, task: Task, slot: Slot, report: Callable[[Progress], None], stop: Stop) -> Ending:
        began = time.monotonic()
        try:
            delivery = self._wait(self._attempt(task, slot, report, stop))
        except Lost:
            if self._cluster.failure:
                raise RunnerError(self._cluster.failure) from None
            redo = self._invitation.invocation.observes and not stop.requested
            return Ending(lost=True, ending="its worker was lost", redo=redo)
        except RunnerError as error:
            raise RunnerError(f"on worker {slot.machine}: {error}") from error
        finally:
            self._worked = time.monotonic()
        for name, content in delivery.artifacts.items():
            write_atomically(self._home.host.scratch.artifacts_of(task.job) / os.path.basename(name), content)
        self._home.hints.learn(task.job.module, delivery.lazy_imports)
        in_transit = max(0.0, time.monotonic() - began - delivery.seconds)
        return replace(delivery.ending, waited=delivery.ending.waited + in_transit)

    async def _attempt(
        self, task: Task, slot: Slot, report: Callable[[Progress], None], stop: Stop
    ) -> Delivery:
        cluster, tag = self._cluster, os.urandom(8).hex()
        if slot.machine not in cluster.machines:
            raise Lost
        worker, all_heard = cluster.workers[slot.machine], asyncio.Event()

        def hear(kind: str, data: bytes) -> None:
            report(msgpack.decode(data, type=_NEWS[kind])) if kind in _NEWS else all_heard.set()

        def pass_remarks_on() -> None:
            while cluster.remarks:
                report(cluster.remarks.popleft())

        pass_remarks_on()
        self._places[task.job.id, task.number], cluster.listeners[tag] = worker, hear
        stopper = asyncio.ensure_future(self._relay(stop, worker, pass_remarks_on))
        try:
            handover = await self._handover(task, worker)
            if handover and handover.start >= handover.stop:
                return Delivery(Ending(forked=True))
            common = tuple(name for name, modules in self._importers.items() if len(modules) > 1)
            delivery = await cluster.run(worker, Assignment(tag, task, slot, handover, common), Delivery)
            for name, weight in delivery.lazy_imports.items():
                if weight >= HEAVY:
                    self._importers[name].add(task.job.module)
            await cluster.unless_lost(worker, all_heard.wait())
            return delivery
        finally:
            stopper.cancel()
            del self._places[task.job.id, task.number], cluster.listeners[tag]
            pass_remarks_on()

    async def _handover(self, task: Task, helper: Worker) -> Handover | None:
        """Fetch a helper's cases from the owner's worker. None if it is no helper or on the same worker."""
        owner = self._places.get((task.job.id, task.helps))
        if task.helps is None or owner is helper:
            return None
        with suppress(Lost):
            return await self._cluster.ask(owner, "hand_over", task, Handover) if owner else Handover()
        return Handover()

    async def _relay(self, stop: Stop, worker: Worker, each_turn: Callable[[], None]) -> None:
        """Pass a stop on to the worker, and give the worker up if the attempt does not end."""
        told, deadline = None, float("inf")
        while time.monotonic() < deadline:
            each_turn()
            if stop.requested and told != stop.urgent:
                told = stop.urgent
                deadline = min(deadline, time.monotonic() + _STOPPING[told])
                with suppress(Lost, TimeoutError):
                    await asyncio.wait_for(
                        self._cluster.ask(worker, "stop", told, type(None)), _STOPPING[True]
                    )
            await asyncio.sleep(_POLL)
        self._cluster.drop(worker, "it did not stop in time")
