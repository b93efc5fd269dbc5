"""This machine as the executor of one run: it turns each task into supervised processes, forked or spawned."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property

import msgspec

from testrunner.errors import RunnerError
from testrunner.execution import gpus, questions
from testrunner.execution.attempt import launch_modes, orders, rendezvous
from testrunner.execution.attempt.prerequisites import Prerequisites
from testrunner.execution.attempt.supervisor import Supervisor
from testrunner.execution.host import Host
from testrunner.execution.recipes import Invocation, Recipe
from testrunner.execution.servers.hints import PreloadHints
from testrunner.execution.servers.pool import Fork
from testrunner.execution.servers.tree import HEAVY
from testrunner.execution.tasks import Ending, Finished, Machine, Progress, Remark, Slot, Stop, Task
from testrunner.model import Hardware, Job
from testrunner.project import implicit_submodules
from testrunner.protocol.clipping import clipped_file
from testrunner.protocol.journal import Survey
from testrunner.protocol.requests import FREEZING

_LOG_LIMIT = 1_000_000
_MOST_RESTARTS = 10  # after that many, the attempt runs in a fresh interpreter with nothing preloaded


class LocalExecutor:
    def __init__(self, host: Host, invocation: Invocation, survey: Survey, hints: PreloadHints) -> None:
        self.host, self.survey, self.hints = host, survey, hints
        self.invocation = msgspec.structs.replace(invocation, pytest_cov=survey.pytest_cov)
        self._prerequisites = Prerequisites(host.root, host.scratch.path, host.environ)
        self._recipes: dict[tuple[str, bool], Recipe] = {}
        host.warm_spawn.sources = hints.sources
        if survey.assume:  # the libraries that were imported during the survey have not seen these variables
            host.servers.forget_guesses()

    @cached_property
    def hardware(self) -> Hardware:
        return questions.hardware(self.host, self.invocation)

    def machines(self) -> Mapping[str, Machine]:
        return {"": Machine(self.host.cores, self.hardware.gpus if "hardware" in vars(self) else ())}

    def prepare(self, jobs: Sequence[Job]) -> None:
        by_recipe: dict[Recipe, list[Job]] = defaultdict(list)
        for job in jobs:
            if launch_modes.may_fork(job.settings) and not job.skip:
                by_recipe[self._recipe(Task(job, job.settings))].append(job)
        fair_share = sum(job.estimate for own in by_recipe.values() for job in own) / self.host.cores
        self.host.servers.expect(
            {recipe: self.hints.demand(own, self.survey, fair_share) for recipe, own in by_recipe.items()}
        )

    def would_wait(self, task: Task) -> bool:
        preloader = self.host.servers.find(self._recipe(task))
        return preloader is not None and preloader.would_wait(task.job.id)

    def foresee(self, task: Task, imports: Sequence[str]) -> None:
        """Have the task's server preload `imports`, which several jobs on the cluster imported late."""
        if preloader := self.host.servers.find(self._recipe(task)):
            preloader.foresee(task.job.id, dict.fromkeys(imports, HEAVY))

    def stranded(self, task: Task) -> None:
        raise RunnerError(f"{task.job.id} needs {task.settings.gpus} GPUs, and no machine has as many.")

    def run(self, task: Task, slot: Slot, report: Callable[[Progress], None], stop: Stop) -> Ending:
        host, job, settings, began = self.host, task.job, task.settings, time.monotonic()
        with host.scratch.folder() as folder, ExitStack() as held:
            if failure := self._prerequisites.check(settings, folder, stop):
                report(Finished((msgspec.structs.replace(failure, id=job.module),)))
                return Ending(stopped=failure.reason)
            env = slot.variables | gpus.gpu_variables(slot.gpus, host.environ)
            if settings.distributed:
                port = held.enter_context(rendezvous.reserved_port())
                env |= launch_modes.distributed_variables(settings, folder, port)
            needs, recipe = self.hints.needs(job), self._recipe(task)
            avoid = {**self.hints.unwanted_by(job), **task.avoid}
            order = orders.for_task(
                task, self.invocation, self.survey, needs, host.root, host.scratch, folder
            )
            named = sorted(implicit_submodules.named_by(job, self.hints.sources))
            order = replace(
                order, env=env, dotted_names=named, thaw=FREEZING in avoid, worker_input=slot.worker_input
            )
            if slot.worker_input and self.survey.knows_xdist:  # otherwise the job's own hooks set them again
                order = replace(order, session_env=self.survey.assume)

            fork = None
            if launch_modes.may_fork(settings) and task.restarts < _MOST_RESTARTS and not stop.requested:
                fork = host.servers.fork_for(
                    recipe, job.id, needs, launch_modes.rank_variables(order, settings), avoid
                )
            for remark in host.servers.take_remarks():
                report(Remark(remark))
            supervisor = host.start(order, self.invocation.timed(settings), recipe, fork, report, stop)
            host.watch(supervisor, fork)
            host.scratch.remove_tmp_paths(order.temp_name)

            if not supervisor.must_restart and (results := supervisor.conclude(job.module)):
                report(Finished(tuple(results)))
            for submodule, lender in supervisor.states[0].borrowed:
                text = f"{job.module} uses {submodule} without importing it"
                report(Remark(f"{text}, which works only because {lender} does", verbose=False))
            self._learn(task, supervisor, fork)
            note = next(iter(avoid.values()), fork.note if fork else host.servers.trouble)
            return _ending(supervisor, fork, note if launch_modes.may_fork(settings) else "", began)

    def _learn(self, task: Task, supervisor: Supervisor, fork: Fork | None) -> None:
        state = supervisor.states[0]
        if stale := supervisor.stale:
            if state.collections:  # remember the step, so that later runs avoid it from the start
                self.hints.learn_unwanted(task.job, stale.step, stale.reason)
        elif fork and state.finished and task.purpose == "first":
            seconds = sum(each.seconds for each in state.collections)
            self.hints.learn(task.job.module, state.finished.imports)
            fork.preloader.learn(fork.branch, self.hints.needs(task.job), state.finished.imports, seconds)

    def _recipe(self, task: Task) -> Recipe:
        """Return the task's recipe. It is cached, as the scheduler checks each waiting task every turn."""
        if (key := (task.job.id, task.marked)) not in self._recipes:
            self._recipes[key] = self.host.recipe(task.settings, self.invocation, self.survey)
        return self._recipes[key]


def _ending(supervisor: Supervisor, fork: Fork | None, note: str, began: float) -> Ending:
    states, stale = supervisor.states, supervisor.stale
    return Ending(
        forked=fork is not None,
        note=note,
        ending=supervisor.odd_exit,
        stopped=next((state.stopped for state in states if state.stopped), ""),
        by_failures=any(state.by_failures for state in states),
        must_restart=supervisor.must_restart,
        avoid={stale.step: stale.reason} if stale else {},
        waited=supervisor.began - began,
        leftovers=supervisor.leftovers,
        borrowed=tuple(each.submodule for each in states[0].borrowed),
        logs=tuple(clipped_file(state.files.log, limit=_LOG_LIMIT) for state in states),
    )
