"""This machine as the executor of one run: it turns each task into supervised processes, forked or spawned."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property, partial

import msgspec

from testrunner.errors import RunnerError
from testrunner.execution import questions
from testrunner.execution.attempt import launch_modes, orders, rendezvous
from testrunner.execution.attempt.full_log import full_log
from testrunner.execution.attempt.journals import ProcessState
from testrunner.execution.attempt.prerequisites import Prerequisites
from testrunner.execution.attempt.supervisor import Supervisor
from testrunner.execution.host import Host
from testrunner.execution.recipes import Invocation, Recipe
from testrunner.execution.resources.gpu_variables import gpu_variables
from testrunner.execution.resources.monitor import Meter, Monitor
from testrunner.execution.servers.hints import PreloadHints
from testrunner.execution.servers.pool import Fork
from testrunner.execution.servers.tree import HEAVY
from testrunner.execution.slots.pool import SlotPool
from testrunner.execution.slots.sharing import Start
from testrunner.execution.slots.suspects import Suspects
from testrunner.execution.tasks import Ending, Finished, Machine, Progress, Remark, Slot, Stop, Task
from testrunner.model import Hardware, Job
from testrunner.project import implicit_submodules
from testrunner.protocol.journal import Stale, Survey
from testrunner.protocol.requests import FREEZING, GPU_VARIABLES, THREADS, Order
from testrunner.protocol.slot_requests import AGAIN, ALONE, COSTLY_SECONDS, FAILED_IN_SLOT, SLOT_LABELS

_MOST_RESTARTS = 10  # after that many, the attempt runs in a fresh interpreter with nothing preloaded


class LocalExecutor:
    def __init__(self, host: Host, invocation: Invocation, survey: Survey, hints: PreloadHints) -> None:
        self.host, self.survey, self.hints = host, survey, hints
        self.invocation = msgspec.structs.replace(invocation, pytest_cov=survey.pytest_cov)
        self._prerequisites = Prerequisites(host.root, host.scratch.path, host.environ)
        self._recipes: dict[tuple[str, bool], Recipe] = {}
        self._slots = SlotPool(host, self.invocation, knows_xdist=survey.knows_xdist)
        self._suspects = Suspects()
        host.warm_spawn.sources = hints.sources
        if survey.assume:  # the libraries that were imported during the survey have not seen these variables
            host.servers.forget_guesses()

    @cached_property
    def hardware(self) -> Hardware:
        return questions.hardware(self.host, self.invocation)

    @cached_property
    def _monitor(self) -> Monitor:
        return Monitor(self.invocation.memory, self.host.devices, self._slots.processes)

    def machines(self) -> Mapping[str, Machine]:
        gpus = self.hardware.gpus if "hardware" in vars(self) else self.host.devices.names
        return {"": Machine(self.host.cores, gpus, self._monitor.memory, self._monitor.gpu_memory)}

    def _by_recipe(self, jobs: Sequence[Job]) -> dict[Recipe, list[Job]]:
        """The jobs that can be forked."""
        by_recipe: dict[Recipe, list[Job]] = defaultdict(list)
        for job in jobs:
            if launch_modes.may_fork(job.settings) and not job.skip:
                by_recipe[self._recipe(Task(job, job.settings))].append(job)
        return by_recipe

    def prepare(self, jobs: Sequence[Job]) -> None:
        by_recipe = self._by_recipe(jobs)
        fair_share = sum(job.estimate for own in by_recipe.values() for job in own) / self.host.cores
        demands = {
            recipe: self.hints.demand(own, self.survey, fair_share, in_slots=recipe in self._slots)
            for recipe, own in by_recipe.items()
        }
        for demand in demands.values() if len(self.host.devices.names) > 1 else ():
            demand.varying = (*demand.varying, *GPU_VARIABLES)
        self.host.servers.expect(demands)
        spawning = self.hints.of_children([job for own in by_recipe.values() for job in own])
        if spawning and self.host.cores > 1 and not self.invocation.observes:
            job, libraries = spawning
            recipe = self._recipe(Task(job, job.settings))
            variables = {**self.host.environ, **dict(recipe.env)}
            self.host.warm_spawn.foresee(libraries, variables, self.host.root / recipe.cwd)

    def keep_for_later(self, jobs: Sequence[Job]) -> None:
        """Ask for kept servers with all that these jobs are known to import, the most common recipe first."""
        for recipe, own in sorted(self._by_recipe(jobs).items(), key=lambda each: -len(each[1])):
            libraries = self.hints.all_libraries(own, self.survey)
            self.host.servers.keep_for_later(recipe, libraries, self.survey.set_variables)

    def would_wait(self, task: Task) -> bool:
        preloader = self.host.servers.find(self._recipe(task))
        return preloader is not None and preloader.would_wait(task.job.id)

    def foresee(self, task: Task, imports: Sequence[str]) -> None:
        """Have the task's server preload `imports`, which several jobs on the cluster imported late."""
        if preloader := self.host.servers.find(self._recipe(task)):
            preloader.foresee(task.job.id, dict.fromkeys(imports, HEAVY))

    def stranded(self, task: Task) -> None:
        raise RunnerError(f"{task.job.id} needs {task.settings.devices} GPUs, and no machine has as many.")

    def share_sessions(self, jobs: Sequence[Job], stop: Stop) -> SlotPool:
        """Let these jobs start from slots. Close the result when they are over."""
        needs = {
            recipe: [self.hints.needs(job) for job in own if not job.settings.distributed]
            for recipe, own in self._by_recipe(jobs).items()
        }
        self._slots.expect(needs, self.hints.databases(jobs), stop)
        return self._slots

    def run(self, task: Task, slot: Slot, report: Callable[[Progress], None], stop: Stop) -> Ending:
        began = time.monotonic()
        if task.alone:
            self._slots.release_all()
        with self._slots.holding(slot.number), self._monitor.measuring(task, slot, report, stop) as meter:
            while isinstance(ending := self._attempt(task, slot, meter, began), Task):
                task = ending
        if meter.gave_way and not stop.requested:
            ending = Ending(
                ending.forked,
                ending=meter.gave_way,
                gave_way=meter.gave_way,
                failure=meter.failure,
                waited=ending.waited,
                logs=ending.logs,
                redo=self.invocation.observes and task.offers_cases,
            )
        return msgspec.structs.replace(ending, peaks=meter.final_peaks())

    def _attempt(self, task: Task, slot: Slot, meter: Meter, began: float) -> Ending | Task:
        """Returns the task to try at once if its slot was not ready for it, and nothing has been reported."""
        host, job, report, stop = self.host, task.job, meter.report, meter.stop
        with host.scratch.folder() as folder, ExitStack() as held:
            if failure := self._prerequisites.check(task.settings, folder, stop):
                report(Finished((msgspec.structs.replace(failure, id=job.module),)))
                return Ending(stopped=failure.reason)
            port = held.enter_context(rendezvous.reserved_port()) if task.settings.distributed else 0
            start = self._describe(task, slot, folder, port, report, stop)
            filtered = self._suspects.filtering(job, report, partial(self._slots.passed_alone, start.recipe))
            supervisor, fork, slot_setup = self._watch(task, slot, start, filtered, meter)
            state, stale = supervisor.states[0], supervisor.stale
            host.scratch.remove_tmp_paths(start.order.temp_name)
            if stale and stale.step in SLOT_LABELS and not (state.collections or stop.requested):
                return msgspec.structs.replace(
                    task, avoid=task.avoid | _to_avoid(stale), restarts=task.restarts + 1
                )

            if not supervisor.must_restart and (results := supervisor.conclude(job.module)):
                filtered(Finished(tuple(results)))
            is_last = (
                state.finished and not (supervisor.must_restart or meter.gave_way) and task.purpose != "help"
            )
            if is_last and (results := self._suspects.unsettled(job)):
                report(Finished(tuple(results)))
            for submodule, lender in state.borrowed:
                text = f"{job.module} uses {submodule} without importing it"
                report(Remark(f"{text}, which works only because {lender} does", verbose=False))
            ending = _ending(supervisor, fork, self._why_cold(task, fork), began)
            if not meter.gave_way:
                self._learn(task, supervisor, fork, slot_setup)
            return msgspec.structs.replace(ending, slot_setup=slot_setup)

    def _describe(
        self, task: Task, slot: Slot, folder: str, port: int, report: Callable[[Progress], None], stop: Stop
    ) -> Start:
        job, settings, avoid = task.job, self.invocation.timed(task.settings), self._avoided(task)
        is_reordered = slot.gpu_order != self.machines()[""].gpus
        env = slot.variables | gpu_variables(slot.gpus or slot.gpu_order * is_reordered, self.host.environ)
        if settings.distributed:
            env |= launch_modes.distributed_variables(settings, folder, port)
        order = replace(self._order(task, slot, folder), env=env, thaw=FREEZING in avoid)
        if THREADS in dict(self._recipe(task).env).keys() - dict(settings.env):
            order = replace(order, thread_limit="withdrawn" if THREADS in avoid else "ours")

        def say_slow(seconds: float) -> None:
            report(Remark(f"{job.module} has waited {seconds:.0f} s for its session's set-up", verbose=False))

        needs, confirms = self.hints.needs(job), self._suspects.should_confirm(job)
        return Start(job, order, settings, needs, self._recipe(task), avoid, say_slow, stop, confirms)

    def _watch(
        self, task: Task, slot: Slot, start: Start, report: Callable[[Progress], None], meter: Meter
    ) -> tuple[Supervisor, Fork | None, float]:
        """Run the attempt's processes to their end. Also returns their server, and what their slot's set-up took."""
        host, slots, order, settings, stop = self.host, self._slots, start.order, start.settings, start.stop

        def find_server() -> Fork | None:
            if not launch_modes.may_fork(settings) or task.restarts >= _MOST_RESTARTS or stop.requested:
                return None
            variables = launch_modes.rank_variables(order, settings)
            avoid = [*start.avoid, *slots.avoided(start.recipe)]
            return host.servers.fork_for(start.recipe, task.job.id, start.needs, variables, avoid)

        process, fork = slots.start(slot.number, start, find_server, may_share=not settings.distributed)
        for remark in host.servers.take_remarks():
            report(Remark(remark))
        if not process:
            supervisor = host.start(order, settings, start.recipe, fork, report, stop)
            meter.states = supervisor.states
            host.watch(supervisor, fork)
            return supervisor, fork, 0.0
        setup = slots.setup_seconds(slot.number)
        supervisor = Supervisor([process], [order.files], settings.timeout, report, stop)
        meter.states = supervisor.states
        supervisor.watch()
        state = supervisor.states[0]
        if parent := slots.processes().get(slot.number):  # the monitor may not have looked since its set-up
            meter.in_slot = max(meter.in_slot, state.inherited - parent.inherited)
        if not (state.stale and state.troubled and meter.blames_others(state.troubled)):
            self._doubt(task.job, state)
        slots.conclude(slot.number, start, supervisor, is_first=not (task.number or task.restarts))
        return supervisor, fork, setup

    def _avoided(self, task: Task) -> dict[str, str]:
        """The preload steps that the task must do without, each with the reason."""
        return {**self.hints.unwanted_by(task.job), **task.avoid}

    def _why_cold(self, task: Task, fork: Fork | None) -> str:
        reasons = (reason for reason in self._avoided(task).values() if reason != FAILED_IN_SLOT)
        note = next(reasons, fork.note if fork else self.host.servers.trouble)
        return note if launch_modes.may_fork(task.settings) else ""

    def _doubt(self, job: Job, state: ProcessState) -> None:
        """A case's first failure in a slot makes its module start again there, and not yet alone."""
        is_failure = state.stale and state.stale.reason == FAILED_IN_SLOT
        if is_failure and state.troubled and not self._suspects.is_repeated(job, state.troubled):
            state.stale = Stale(AGAIN, FAILED_IN_SLOT)

    def _order(self, task: Task, slot: Slot, folder: str) -> Order:
        host, needs = self.host, self.hints.needs(task.job)
        order = orders.for_task(task, self.invocation, self.survey, needs, host.root, host.scratch, folder)
        named = sorted(implicit_submodules.named_by(task.job, self.hints.sources))
        order = replace(order, dotted_names=named, worker_input=slot.worker_input)
        if slot.worker_input and self.survey.knows_xdist:  # otherwise the job's own hooks set them again
            order = replace(order, session_env=self.survey.assume)
        return order

    def _learn(self, task: Task, supervisor: Supervisor, fork: Fork | None, slot_setup: float) -> None:
        state = supervisor.states[0]
        if stale := supervisor.stale:
            # Remember the step, so that later runs avoid it from the start.
            is_kept = fork and stale.step in fork.server.interpreter.servers[0].labels
            if state.collections and stale.step not in (*SLOT_LABELS, THREADS) and not is_kept:
                self.hints.learn_unwanted(task.job, stale.step, stale.reason)
        elif fork and state.finished and task.purpose == "first":
            seconds = sum(each.seconds for each in state.collections)
            self.hints.learn(task.job.module, state.finished.imports)
            # A slot moves to a server with further imports only if they outweigh its own set-up.
            least = HEAVY if slot_setup >= COSTLY_SECONDS else 0
            imports = {name: size for name, size in state.finished.imports.items() if size >= least}
            fork.preloader.learn(fork.branch, self.hints.needs(task.job), imports, seconds)

    def _recipe(self, task: Task) -> Recipe:
        """Return the task's recipe. It is cached, as the scheduler checks each waiting task every turn."""
        if (key := (task.job.id, task.marked)) not in self._recipes:
            invocation, seeds = self.invocation, task.job.seeds
            if seeds and seeds.hash != invocation.hash_seed:
                invocation = msgspec.structs.replace(invocation, hash_seed=seeds.hash)
            self._recipes[key] = self.host.recipe(task.settings, invocation, self.survey)
        return self._recipes[key]


def _to_avoid(stale: Stale) -> dict[str, str]:
    """The pool of slots remembers the other things that a job has asked of it."""
    return {stale.step: stale.reason} if stale.step == ALONE or stale.step not in SLOT_LABELS else {}


def _ending(supervisor: Supervisor, fork: Fork | None, note: str, began: float) -> Ending:
    states, stale = supervisor.states, supervisor.stale
    return Ending(
        forked=fork is not None,
        note=note,
        ending=supervisor.odd_exit,
        stopped=next((state.stopped for state in states if state.stopped), ""),
        by_failures=any(state.by_failures for state in states),
        must_restart=supervisor.must_restart,
        avoid=_to_avoid(stale) if stale else {},
        waited=supervisor.began - began,
        leftovers=supervisor.leftovers,
        borrowed=tuple(each.submodule for each in states[0].borrowed),
        logs=tuple(full_log(state.files) for state in states),
    )
