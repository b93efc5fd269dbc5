"""The runner's side of the controller: the process that holds the run's one pytest session.

It lists the modules, gives each slot its `workerinput`, hears of every case, and has the last word.
"""

import ast
import re
import shutil
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from testrunner.execution import questions
from testrunner.execution.attempt import launch_modes
from testrunner.execution.attempt.journals import ProcessState
from testrunner.execution.attempt.supervisor import Supervisor
from testrunner.execution.host import Host
from testrunner.execution.recipes import Invocation
from testrunner.execution.servers.pool import Fork
from testrunner.execution.tasks import Slot, Stop
from testrunner.protocol.clipping import clip, clipped_file
from testrunner.protocol.controller_inbox import COUNTS_PASSES, Message, RunOver, WorkerWanted, usual_input
from testrunner.protocol.journal import Journal, Survey, WorkerReady
from testrunner.protocol.requests import Files, Order, slot_variables
from testrunner.record import Warned

_POLL = 0.002
_SLOW_START = 10.0
_LEAVING = 10.0  # seconds for its last hooks, once the run is being stopped
_STOP_LINE = re.compile(r"(?m)^(?:\x1b\[\d+m)*!+ .* !+(?:\x1b\[0m)?$")  # such as "!!! Interrupted !!!"
_INTERNAL_ERROR = 3
ARTIFACTS = "controller"  # the folder for its coverage data and its trace


@dataclass(frozen=True)
class Closing:
    """What the controller says at the end of the session."""

    summary: str = ""
    warnings: tuple[Warned, ...] = ()
    objection: int | None = None  # the exit status that a hook has set in place of pytest's own
    problem: str = ""  # why it did not get to the end
    log: str = ""


class Controller:
    def __init__(
        self, host: Host, invocation: Invocation, say: Callable[[str], None], slots: int = 0
    ) -> None:
        """`say` tells the user of a long wait. Call `start` or `join`, and `finish` when done.

        Without `slots`, a number after xdist's -n in pytest's options replaces the host's cores.
        """
        self.slots = slots
        self._host, self._invocation, self._say = host, invocation, say
        self._run_uid = uuid.uuid4().hex
        self._settings = invocation.defaults
        self._junit = ""
        self._supervisor: Supervisor | None = None  # None where the user's own pytest is the controller
        self._fork: Fork | None = None
        self._state = ProcessState(Files(""), 0.0)
        self._kept = ""  # the inbox, while the controller waits for the jobs to give up its port
        self._asked: set[int] = set()
        self._is_over = True
        self._lock = threading.RLock()

    def start(self, junit: str, *, has_scripts: bool) -> Survey:
        """Start a controller, and wait until it has listed the modules."""
        self._junit, failure = junit, ""
        for settings in questions.settings_to_try(self._invocation, has_scripts=has_scripts):
            self._settings = settings
            for may_fork in (True, False):
                self._launch(may_fork=may_fork)
                if survey := self._await_survey():
                    self._count_slots(survey)
                    if survey.port and not survey.knows_xdist:
                        self._leave_port()
                    return survey
                supervisor = self._end()
                failure = questions.last_words(supervisor)
                if not supervisor.must_restart:
                    break
        raise questions.cannot_start(failure)

    def join(self, folder: Path) -> Survey:
        """Take the user's own pytest, which has started this runner, for the controller."""
        self._state, self._is_over = ProcessState(Files(str(folder)), 0.0), False
        self._wait(lambda: self._state.answer, float("inf"))
        assert isinstance(self._state.answer, Survey)
        self._count_slots(self._state.answer)
        return self._state.answer

    def _count_slots(self, survey: Survey) -> None:
        self.slots = self._host.cores = self.slots or survey.xdist_count or self._host.cores

    def _launch(self, *, may_fork: bool = True) -> None:
        host, settings = self._host, self._settings
        recipe, folder = host.recipe(settings, self._invocation), host.scratch.new_path()
        folder.mkdir()
        artifacts = str(host.scratch.artifacts / ARTIFACTS)
        order = Order(
            "controller",
            str(folder),
            temp_name="controller",
            slots=self.slots,
            junit=self._junit,
            artifacts=artifacts,
        )
        Path(order.files.inbox).touch()
        self._fork = (
            host.servers.fork_for(recipe, bare=True) if may_fork and launch_modes.may_fork(settings) else None
        )
        self._supervisor = host.start(order, self._invocation.timed(settings), recipe, self._fork)
        self._state, self._is_over = self._supervisor.states[0], False

    def _await_survey(self) -> Survey | None:
        limit = self._invocation.timed(self._settings).timeout
        if (
            not self._wait(lambda: self._state.answer, min(_SLOW_START, limit))
            and self._is_alive()
            and limit > _SLOW_START
        ):
            self._say(
                "pytest is still starting: it is in a conftest, or in a hook such as pytest_sessionstart."
            )
            self._wait(lambda: self._state.answer, limit - _SLOW_START)
        return self._state.answer if isinstance(self._state.answer, Survey) else None

    def _leave_port(self) -> None:
        """The project's hooks listen on a fixed port, and every job will want it too.

        So this session ends before the first job. A second one, after the last job, replays what it has missed.
        """
        self.equip(Slot("", ()))
        self._state.heard = time.monotonic()
        self.tell(RunOver())
        self._end()
        self._kept = str(self._host.scratch.new_path(".inbox"))
        self.tell(*(WorkerWanted(slot, self.slots, self._run_uid) for slot in self._asked))

    @property
    def left_its_port(self) -> bool:
        return bool(self._kept)

    def tell(self, *messages: Message) -> None:
        with self._lock:
            Journal(self._kept or self._state.files.inbox).write(*messages)

    def equip(self, slot: Slot) -> Slot:
        """The slot with all that makes its job a worker. The first call for a number may wait for plugins."""
        number = slot.number
        with self._lock:
            is_new = number not in self._asked
            self._asked.add(number)
            if is_new:
                self.tell(WorkerWanted(number, self.slots, self._run_uid))
        survey, usual = self._state.answer, usual_input(number, self.slots, self._run_uid)
        if isinstance(survey, Survey) and survey.configures_workers:
            self._wait(lambda: number in self._state.workers, self._settings.timeout)
        known = self._state.workers
        if not (ready := known.get(number)):
            # If the controller is gone, what plugins need is taken from another slot.
            other = next(iter(known.values()), WorkerReady(number, "{}", {}))
            ready = other._replace(worker_input=repr(ast.literal_eval(other.worker_input) | usual))
        if self._supervisor and isinstance(survey, Survey) and not survey.reads_passes:
            text = repr(ast.literal_eval(ready.worker_input) | {COUNTS_PASSES: True})
            ready = ready._replace(worker_input=text)
        variables = ready.variables | slot_variables(number, self.slots, self._run_uid)
        return replace(slot, variables=variables, worker_input=ready.worker_input)

    def ready_a_fork(self) -> None:
        """Have its server fork the keeper of the first job now."""
        if server := self._fork and self._fork.server:
            server.idle.append(server.interpreter.connect(server))

    def abandon(self) -> None:
        """Let it be killed without its last hooks, which would write the reports of a run without cases."""
        self._is_over = True

    def stop_reason(self) -> str:
        """Why a plugin wants no further job to start."""
        self._wait(lambda: True, 0.0)
        return self._state.stopped

    def finish(self, stop: Stop) -> Closing:
        """End the session, and wait for its last hooks. Later calls do nothing."""
        if self._kept and not stop.requested:
            kept, self._kept = self._kept, ""
            self._launch()
            with open(kept, "rb") as source, open(self._state.files.inbox, "ab") as inbox:
                shutil.copyfileobj(source, inbox)
        if self._is_over or self._supervisor is None:
            return Closing()
        if self._state.answer is None and stop.requested:
            self._supervisor.stop.request()  # it is still starting, so interrupt it
        self._state.heard = time.monotonic()
        self.tell(RunOver(interrupted=stop.requested))
        self._wait(
            lambda: stop.requested or self._state.finished, self._invocation.timed(self._settings).timeout
        )
        if (
            stop.requested
            and not self._supervisor.stop.requested
            and not self._wait(lambda: stop.urgent or self._state.finished, _LEAVING)
        ):
            self._supervisor.stop.request(urgent=stop.urgent)
        supervisor, state = self._end(), self._state
        log = clipped_file(state.files.log, limit=1_000_000)
        if state.session is None or supervisor.odd_exit:
            words = clip(questions.last_words(supervisor), 4000)
            return Closing(problem=f"The process that holds pytest's session failed: {words}", log=log)
        summary = _STOP_LINE.sub("", clipped_file(state.files.log, state.session.summary_start, 1_000_000))
        if state.finished and state.finished.status == _INTERNAL_ERROR:
            errors = [line for line in log.splitlines() if line.startswith("INTERNALERROR>")]
            return Closing(
                "\n".join(errors), problem="A pytest hook raised an error in the controller.", log=log
            )
        objection = None if state.session.objection < 0 else state.session.objection
        return Closing(
            summary.strip("\n"), tuple(Warned(*each) for each in state.session.warnings), objection, log=log
        )

    def _is_alive(self) -> bool:
        return not self._is_over and (
            self._supervisor is None or self._supervisor.processes[0].poll() is None
        )

    def _wait(self, is_done: Callable[[], object], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while True:
            with self._lock:
                is_alive = self._is_alive()
                self._state.read(now := time.monotonic())
            if (done := bool(is_done())) or not is_alive or now > deadline:
                return done
            time.sleep(_POLL)

    def _end(self) -> Supervisor:
        assert self._supervisor
        self._is_over = True
        self._host.watch(self._supervisor, self._fork)
        return self._supervisor
