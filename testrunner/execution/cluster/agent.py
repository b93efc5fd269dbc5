"""One run's presence in a Dask worker: a `Host` on the worker's checkout, and the calls that reach it.

An agent lives as long as Dask keeps the task that made it. So a runner that is killed or cut off, a scheduler
that dies and a worker that closes all end its processes, with no heartbeat of ours.
"""

import asyncio
import os
import shutil
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import dask.config
import distributed
from distributed.core import Status
from msgspec import msgpack

from testrunner.errors import RunnerError, UsageError, shortage
from testrunner.execution.attempt import orders
from testrunner.execution.cluster import environment_check
from testrunner.execution.cluster.messages import TOPIC, Assignment, Delivery, Handover, Invitation, Welcome
from testrunner.execution.host import Host
from testrunner.execution.tasks import Progress, Stop, Task
from testrunner.files import slug
from testrunner.masking import Masker
from testrunner.model import Hardware
from testrunner.project.source_index import SourceIndex
from testrunner.protocol.claims import Claim

_LOADED_CODE = environment_check.own_code()
_WATCH = 0.2
_NANNY_HASH_SEED = "6640"
_agents: dict[str, "Agent"] = {}


class Agent:
    def __init__(self, worker: Any, invitation: Invitation) -> None:
        environ = _own_environment(worker) | {name: os.fsdecode(v) for name, v in invitation.env.items()}
        root = environment_check.locate(invitation.original, invitation.selected, environ)
        environment_check.verify(invitation.original, root, environ)
        self.id = os.urandom(8).hex()
        self.cores: int = worker.state.nthreads
        self._worker = worker
        self._stop = Stop()
        self._busy: Counter[str] = Counter()  # attempts in progress, by job
        self._lock = threading.Lock()
        cache = Path(worker.local_directory, slug(str(root)))
        sources = SourceIndex(root, cache, invitation.sources)
        self._host = Host(
            root, cache, invitation.invocation, invitation.defaults, sources, self.cores, environ
        )
        # Only this worker knows its own secrets, so it masks all that it sends.
        self.masker = Masker(environ, invitation.invocation.passthrough, self._host.scratch)
        _agents[self.id] = self
        threading.Thread(target=self._watch, args=[worker.get_current_task()], daemon=True).start()

    def warm_up(self, invitation: Invitation) -> None:
        try:
            self._host.survey()
        except UsageError:
            passthrough = invitation.invocation.passthrough  # they may be meant for the scripts alone
            if not passthrough:
                raise
            self._host.survey(drop_args=[argument.partition("=")[0] for argument in passthrough])
        for module, imports in invitation.lazy_imports.items():
            self._host.lazy_imports.learn(module, imports)
        self._host.focus(invitation.selected)
        self._host.prepare(invitation.jobs)

    def _watch(self, key: str) -> None:
        def wanted() -> bool:
            task = self._worker.state.tasks.get(key)
            alive = self._worker.status in (Status.running, Status.paused, Status.closing_gracefully)
            return alive and task is not None and task.state in ("executing", "memory")

        while wanted():
            time.sleep(_WATCH)
        del _agents[self.id]
        self.stop(msgpack.encode(True))
        while self._busy.total():
            time.sleep(_WATCH / 10)
        self._host.close()

    def stop(self, urgent: bytes) -> None:
        self._stop.urgent |= msgpack.decode(urgent, type=bool)
        self._stop.requested = True
        self._host.abandon()

    def hardware(self, _: bytes) -> Hardware:
        return self._host.hardware

    def hand_over(self, request: bytes) -> Handover:
        """Cut off the cases that a helper on another worker is to run."""
        task = msgpack.decode(request, type=Task)
        assert task.helps is not None
        claim = Claim.existing(orders.claim_path(self._host.scratch, task.job, task.helps))
        taken = claim.cut(task.cut)
        return Handover(claim.digest, taken.start, taken.stop)

    def run(self, request: bytes) -> Delivery:
        assignment, began = msgpack.decode(request, type=Assignment), time.monotonic()
        task = assignment.task
        self.masker.learn(task.settings.env, task.settings.args)
        if (given := assignment.handover) and task.helps is not None:
            # A claim whose absent owner is at the case before: the helper cuts all of it, as it would at home.
            path = orders.claim_path(self._host.scratch, task.job, task.helps)
            Claim(path, given.digest).offer(range(given.start - 1, given.stop))

        def tell(news: Progress | None) -> None:
            """None ends the attempt's news. What a closing agent kills is no verdict on the cases."""
            if self.id in _agents:
                self._worker.log_event(TOPIC, [assignment.tag, msgpack.encode(self.masker.value(news))])

        folder = self._host.artifacts / slug(task.job.id)
        with self._lock:
            self._busy[task.job.id] += 1
        try:
            self._host.foresee(task, assignment.common_imports)
            ending = self._host.run(task, assignment.slot, tell, self._stop)
            artifacts = {}
            for file in folder.glob("*"):
                with suppress(FileNotFoundError, IsADirectoryError):  # a helper may be at work there
                    artifacts[file.name] = file.read_bytes()
        finally:
            with self._lock:
                self._busy[task.job.id] -= 1
                if not self._busy[task.job.id]:
                    shutil.rmtree(folder, ignore_errors=True)
        tell(None)
        imports = dict(self._host.lazy_imports.of(task.job.module))
        return Delivery(self.masker.value(ending), time.monotonic() - began, artifacts, imports)


def _own_environment(worker: Any) -> dict[str, str]:
    """The worker's variables without those that Dask's nanny added, which would change threads and hashing."""
    added = {"PYTHONHASHSEED": _NANNY_HASH_SEED, **dask.config.get("distributed.nanny.pre-spawn-environ")}
    return {
        name: value
        for name, value in os.environ.items()
        if not (worker.nanny and name in added and value == str(added[name]))
        and name != "DASK_INTERNAL_INHERIT_CONFIG"
    }


def join(code: str, request: bytes) -> bytes | str:
    """The Dask task that makes an agent. Here and below, text is the reason for a refusal or failure."""
    if environment_check.own_code() != code:
        return "its testrunner differs from the runner's. Install the same version on both."
    if code != _LOADED_CODE:
        return "its testrunner has changed since it started. Restart it."
    try:
        invitation = msgpack.decode(request, type=Invitation)
        agent = Agent(distributed.get_worker(), invitation)
    except (RunnerError, OSError) as error:
        return str(error)
    try:
        agent.warm_up(invitation)
    except (RunnerError, OSError) as error:
        return agent.masker.value(str(error))
    return msgpack.encode(Welcome(agent.id, agent.cores))


def call(agent: str, method: str, request: bytes) -> bytes | str | None:
    """None if the agent is gone: Dask repeats tasks on a worker that restarts at the same address."""
    if (found := _agents.get(agent)) is None:
        return None
    try:
        answer = getattr(found, method)(request)
    except (RunnerError, OSError) as error:
        return found.masker.value(str(shortage(error) or error)) if agent in _agents else None
    return msgpack.encode(answer) if agent in _agents else None


async def call_at_once(agent: str, method: str, request: bytes) -> bytes | str | None:
    """For what cannot wait until one of the worker's threads is free."""
    return await asyncio.to_thread(call, agent, method, request)
