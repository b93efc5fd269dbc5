"""The part of a run that lives in a Dask worker: a `Host` on its checkout, and the calls that reach it.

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

import distributed
from msgspec import msgpack

from testrunner.errors import RunnerError, shortage
from testrunner.execution import questions
from testrunner.execution.cluster import dask_compat, environment_check
from testrunner.execution.cluster.messages import TOPIC, Assignment, Delivery, Handover, Invitation, Welcome
from testrunner.execution.host import Host
from testrunner.execution.local_executor import LocalExecutor
from testrunner.execution.servers.hints import PreloadHints
from testrunner.execution.tasks import Machine, Progress, Stop, Task
from testrunner.files import slug
from testrunner.masking import Masker
from testrunner.model import Hardware
from testrunner.project.source_index import SourceIndex
from testrunner.protocol.claims import Claim

_LOADED_CODE = environment_check.own_code()
_WATCH = 0.2
_agents: dict[str, "Agent"] = {}


class Agent:
    def __init__(self, worker: Any, invitation: Invitation) -> None:
        environ = dask_compat.own_environment(worker) | {
            name: os.fsdecode(v) for name, v in invitation.env.items()
        }
        root = environment_check.locate(invitation.original, invitation.modules, environ)
        environment_check.verify(invitation.original, root, environ)
        self.id = os.urandom(8).hex()
        self._worker = worker
        self._stop = Stop()
        self._busy: Counter[str] = Counter()  # attempts in progress, by job
        self._lock = threading.Lock()
        cache = Path(worker.local_directory, slug(str(root)))
        sources = SourceIndex(root, cache, invitation.sources)
        self._hints = PreloadHints(root, sources, cache)
        self._host = Host(root, dask_compat.threads(worker), environ)
        self._host.warm_up(invitation.invocation)
        # Only this worker knows its own secrets, so it masks all that it sends.
        self.masker = Masker(environ, invitation.invocation.passthrough, self._host.scratch.path)
        _agents[self.id] = self
        threading.Thread(target=self._watch, args=[worker.get_current_task()], daemon=True).start()

    def warm_up(self, invitation: Invitation) -> None:
        survey = questions.survey(self._host, invitation.invocation, has_scripts=True)
        for module, imports in invitation.lazy_imports.items():
            self._hints.learn(module, imports)
        self._executor = LocalExecutor(self._host, invitation.invocation, survey, self._hints)
        self._executor.prepare(invitation.jobs)

    def _watch(self, key: str) -> None:

        while dask_compat.is_kept(self._worker, key):
            time.sleep(_WATCH)
        del _agents[self.id]
        self.stop(msgpack.encode(True))
        while self._busy.total():
            time.sleep(_WATCH / 10)
        self._hints.save()
        self._host.close()

    def stop(self, urgent: bytes) -> None:
        self._stop.request(urgent=msgpack.decode(urgent, type=bool))
        self._host.abandon()

    def machine(self) -> Machine:
        return self._executor.machines()[""]

    def hardware(self, _: bytes) -> Hardware:
        return self._executor.hardware

    def hand_over(self, request: bytes) -> Handover:
        """Cut off the cases that a helper on another worker is to run."""
        task = msgpack.decode(request, type=Task)
        assert task.helps is not None
        claim = Claim.existing(self._host.scratch.claim_of(task.job, task.helps))
        taken = claim.cut(task.cut)
        return Handover(claim.digest, taken.start, taken.stop)

    def run(self, request: bytes) -> Delivery:
        assignment, began = msgpack.decode(request, type=Assignment), time.monotonic()
        task = assignment.task
        self.masker.learn(task.settings.env, task.settings.args)
        if (given := assignment.handover) and task.helps is not None:
            # Copy the handed-over range into a local claim, so that the helper takes it as it would from a
            # local owner. `offer` keeps its first case for the owner, hence the - 1.
            path = self._host.scratch.claim_of(task.job, task.helps)
            Claim(path, given.digest).offer(range(given.start - 1, given.stop))

        def tell(news: Progress | None) -> None:
            """Send progress, or None at the end. A closing agent is silent: it kills its own cases."""
            if self.id in _agents:
                self._worker.log_event(
                    TOPIC, [assignment.tag, type(news).__name__, msgpack.encode(self.masker.value(news))]
                )

        folder = self._host.scratch.artifacts_of(task.job)
        with self._lock:
            self._busy[task.job.id] += 1
        try:
            self._executor.foresee(task, assignment.common_imports)
            ending = self._executor.run(task, assignment.slot, tell, self._stop)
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
        imports = dict(self._hints.learned(task.job.module))
        return Delivery(self.masker.value(ending), time.monotonic() - began, artifacts, imports)


def join(code: str, request: bytes) -> bytes | str:
    """The Dask task that makes an agent. Like `call`, it returns a reply as bytes and an error as str."""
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
    return msgpack.encode(Welcome(agent.id, agent.machine()))


def call(agent: str, method: str, request: bytes) -> bytes | str | None:
    """Call a method of an agent. None if it is gone, as when Dask repeats a task on a restarted worker."""
    if (found := _agents.get(agent)) is None:
        return None
    try:
        answer = getattr(found, method)(request)
    except (RunnerError, OSError) as error:
        return found.masker.value(str(shortage(error) or error)) if agent in _agents else None
    return msgpack.encode(answer) if agent in _agents else None


async def call_at_once(agent: str, method: str, request: bytes) -> bytes | str | None:
    """Run `call` in an extra thread, for requests that cannot wait for a free thread of the worker."""
    return await asyncio.to_thread(call, agent, method, request)
