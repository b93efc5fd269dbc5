"""The runner's view of a Dask cluster: which workers have joined the run, and calls that end if one is lost.

All of it runs on one event loop. Other threads only read `machines`, `refusals` and `failure`.
"""

import asyncio
import os
import pkgutil
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import distributed
from msgspec import msgpack
from msgspec.structs import replace

from testrunner.errors import RunnerError
from testrunner.execution.cluster import agent
from testrunner.execution.cluster.messages import TOPIC, Welcome
from testrunner.execution.tasks import Machine, Remark
from testrunner.model import Hardware

T = TypeVar("T")
_POLL_SECONDS = 0.5
_CLOSING = 2.0
_RELEASE = 0.02


class Lost(Exception):
    """The worker, or its part in this run, is gone."""


@dataclass(eq=False)
class Worker:
    name: str
    address: str
    seen: tuple[float, float]  # its last heartbeat on the scheduler's clock, and when we learned of that
    gone: "asyncio.Future[None]" = field(default_factory=asyncio.Future)
    welcome: Welcome = field(default_factory=lambda: Welcome("", Machine(0)))
    hardware: Hardware | None = None


def _by_value() -> Callable[..., Any]:
    """A function that Dask pickles whole, so that the scheduler need not have testrunner installed."""
    return lambda name, *args: pkgutil.resolve_name(name)(*args)


class Workers:
    def __init__(self, address: str, patience: float) -> None:
        """`patience` is for how many seconds the scheduler or a worker may be silent."""
        self.address = address
        self.workers: dict[str, Worker] = {}  # by name, whether joining, admitted or refused
        self.machines: dict[str, Machine] = {}  # the admitted workers; other threads read it, so replace it
        self.refusals: dict[str, str] = {}  # worker name -> reason; replaced like `machines`
        self.failure = ""
        self.remarks: deque[Remark] = deque()
        self.listeners: dict[str, Callable[[str, bytes], None]] = {}  # by an attempt's tag
        self._patience = patience
        self._probing = False
        self._client: Any = None
        self._background: set[asyncio.Task[None]] = set()

    async def connect(self, timeout: float) -> None:
        self._client = distributed.Client(  # type: ignore[no-untyped-call]
            self.address, asynchronous=True, set_as_default=False, timeout=timeout, name="testrunner"
        )
        await asyncio.wait_for(self._client, timeout + 1)
        self._client.subscribe_topic(TOPIC, self._hear)

    async def close(self) -> None:
        """Disconnect. The scheduler then drops our tasks, which makes each agent end its processes."""
        for task in self._background:
            task.cancel()
        if self._client:
            with suppress(Exception):
                await asyncio.wait_for(self._client.close(), _CLOSING)

    def _hear(self, event: tuple[float, tuple[str, str, bytes]]) -> None:
        tag, kind, news = event[1]
        if listener := self.listeners.get(tag):
            listener(kind, news)

    def _spawn(self, work: Awaitable[None]) -> None:
        task = asyncio.ensure_future(work)
        self._background.add(task)
        task.add_done_callback(self._background.discard)

    async def invite(self, code: str, invitation: bytes) -> None:
        """Invite the present workers, and from now on each that joins."""

        async def follow() -> None:
            while not self.failure:
                await asyncio.sleep(_POLL_SECONDS)
                await self._poll_workers(code, invitation)

        await self._poll_workers(code, invitation)
        self._spawn(follow())

    async def _poll_workers(self, code: str, invitation: bytes) -> None:
        try:
            if self._client.status != "running":
                raise ConnectionError
            roll = await asyncio.wait_for(self._client.scheduler.identity(n_workers=-1), self._patience)
        except (OSError, RuntimeError):
            self._fail()
            return
        now = time.monotonic()
        present = {str(facts["name"]): (address, facts) for address, facts in roll["workers"].items()}
        for worker in list(self.workers.values()):
            address, facts = present.get(worker.name, ("", {}))
            if address != worker.address:
                self.drop(worker, "it left the cluster")
            elif facts["last_seen"] != worker.seen[0]:
                worker.seen = facts["last_seen"], now
            elif now - worker.seen[1] > self._patience:
                self.drop(worker, f"it was silent for {self._patience:g} s")
        for name, (address, facts) in present.items():
            if name not in self.workers:
                self.workers[name] = Worker(name, address, (facts["last_seen"], now))
                self._spawn(self._keep(self.workers[name], code, invitation))

    def _fail(self) -> None:
        self.failure = f"lost the Dask scheduler at {self.address}. See its log, start it again and rerun."
        for worker in list(self.workers.values()):
            self.drop(worker, "")

    def drop(self, worker: Worker, reason: str) -> None:
        if worker.gone.done():
            return
        worker.gone.set_result(None)
        del self.workers[worker.name]
        if worker.name in self.machines and reason:
            self.remarks.append(Remark(f"Lost worker {worker.name}: {reason}.", verbose=False))
        self.machines = {name: machine for name, machine in self.machines.items() if name != worker.name}

    async def _keep(self, worker: Worker, code: str, invitation: bytes) -> None:
        """Admit or refuse a worker. Its agent lives for as long as this holds the task that made it."""
        joined = self._submit(worker, "join", code, invitation)
        try:
            worker.welcome = await self._answer(worker, joined, Welcome)
            if self._probing:
                worker.hardware = await self.ask(worker, "hardware", None, Hardware)
            self._admit(worker)
        except Lost:
            pass
        except Exception as error:
            joined.release()
            self.refuse(worker, error)
        await asyncio.shield(worker.gone)
        joined.release()

    def _admit(self, worker: Worker) -> None:
        if not worker.gone.done():
            machine = worker.welcome.machine
            gpus = worker.hardware.gpus if worker.hardware else machine.gpus
            self.machines = {**self.machines, worker.name: replace(machine, gpus=gpus)}

    def refuse(self, worker: Worker, error: Exception) -> None:
        reason = str(error)
        if not isinstance(error, RunnerError):
            reason = f"{type(error).__name__}: {error}. Install the runner's packages there, with testrunner."
        self.refusals = {**self.refusals, worker.name: reason}
        self.remarks.append(Remark(f"Refused worker {worker.name}: {reason}", verbose=False))

    async def probe(self) -> list[Hardware]:
        """Return the hardware of the admitted workers. Later workers are asked as they join."""

        async def ask(worker: Worker) -> None:
            with suppress(Lost):
                worker.hardware = worker.hardware or await self.ask(worker, "hardware", None, Hardware)
                self._admit(worker)

        self._probing = True
        await asyncio.gather(*(ask(self.workers[name]) for name in self.machines))
        return [worker.hardware for worker in self.workers.values() if worker.hardware]

    def _submit(self, worker: Worker, function: str, *args: object) -> Any:
        """Submit a task to this worker only. Otherwise Dask would rerun a lost task's finished cases."""
        key = f"testrunner-{function}-{os.urandom(16).hex()}"
        target = f"{agent.__name__}:{function}"
        return self._client.submit(_by_value(), target, *args, key=key, workers=[worker.address])

    async def run(self, worker: Worker, request: object, kind: type[T]) -> T:
        """One attempt, as a Dask task that holds one of the worker's threads."""
        future = self._submit(worker, "call", worker.welcome.agent, "run", msgpack.encode(request))
        try:
            return await self._answer(worker, future, kind)
        finally:  # Dask holds a message back for 10 ms after another, and the next attempt is about to be sent
            asyncio.get_running_loop().call_later(_RELEASE, future.release)

    async def ask(self, worker: Worker, method: str, request: object, kind: type[T]) -> T:
        async def reply() -> object:
            arguments = worker.welcome.agent, method, msgpack.encode(request)
            replies = await self._client.run(agent.call_at_once, *arguments, workers=[worker.address])
            return replies[worker.address]

        return await self._answer(worker, reply(), kind)

    async def _answer(self, worker: Worker, work: Awaitable[object], kind: type[T]) -> T:
        async def outcome() -> object:
            with suppress(OSError, distributed.KilledWorker, distributed.CancelledError):
                return await work
            return None

        answer = await self.unless_lost(worker, outcome())
        if isinstance(answer, str):
            raise RunnerError(answer)
        if not isinstance(answer, bytes):
            if self._client.status != "running":
                self._fail()
            self.drop(worker, "its connection broke")
            raise Lost
        return msgpack.decode(answer, type=kind)

    @staticmethod
    async def unless_lost(worker: Worker, work: Awaitable[T]) -> T:
        task = asyncio.ensure_future(work)
        try:
            either: list[asyncio.Future[Any]] = [task, worker.gone]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if not task.done() or task.cancelled():
                raise Lost
            return task.result()
        finally:
            task.cancel()
