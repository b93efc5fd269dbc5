"""This machine as an executor: it turns a task into supervised processes, forked or spawned."""

import itertools
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import msgspec

from testrunner import system
from testrunner.errors import RunnerError, UsageError
from testrunner.execution.attempt import environment, launcher, orders, rendezvous
from testrunner.execution.attempt.environment import Invocation, Recipe
from testrunner.execution.attempt.launcher import Process
from testrunner.execution.attempt.prerequisites import Prerequisites
from testrunner.execution.attempt.supervisor import Supervisor, launcher_log
from testrunner.execution.attempt.verdicts import describe_status
from testrunner.execution.servers.hints import Needs, NeedsReader
from testrunner.execution.servers.interpreter import Interpreter
from testrunner.execution.servers.lazy_imports import LazyImports
from testrunner.execution.servers.pool import ServerPool, Start
from testrunner.execution.servers.preloader import Preloader
from testrunner.execution.servers.warm_spawn import Spawner
from testrunner.execution.tasks import Ending, Finished, Machine, Progress, Remark, Slot, Stop, Task
from testrunner.files import slug
from testrunner.janitor import Janitor
from testrunner.model import Hardware, Job, Settings, Source, Survey
from testrunner.project.implicit_submodules import Borrowing
from testrunner.protocol.journal import clipped_file
from testrunner.protocol.requests import FREEZING, Boot, Order, as_argument
from testrunner.worker.plugin import temp_folders

_LOG_LIMIT = 1_000_000
_NO_TESTS = 5


class Host:
    def __init__(
        self,
        root: Path,
        cache: Path,
        invocation: Invocation,
        defaults: Settings,
        sources: Mapping[str, Source],
        cores: int,
        environ: Mapping[str, str] = os.environ,
    ) -> None:
        """`defaults` are the settings of a job that no rule matches. Call `close` when done."""
        self._root = root
        self.invocation = invocation
        self.defaults = defaults
        self.sources = sources
        self._cores = cores
        self._environ = environ
        self.scratch = Path(tempfile.mkdtemp(prefix="testrunner-")).resolve()
        self._janitor = Janitor(self.scratch)
        self.artifacts = self.scratch / "artifacts"
        self.artifacts.mkdir()
        self._numbers = itertools.count()
        self._failure = ""  # why the last question got no answer
        self._remarks: deque[str] = deque()
        self._survey = Survey(())
        self.borrowing = Borrowing((), sources)
        self._needs = NeedsReader(root, sources)
        self._prerequisites = Prerequisites(root, self.scratch, environ)
        self.lazy_imports = LazyImports(cache / "lazy-imports.json")
        self._warmth = ServerPool(self._start_preloader, self.lazy_imports, cores)
        if _may_fork(defaults):
            self._warmth.open(self._recipe(defaults))
        self._spawner = Spawner(root, self.scratch, sources)

    def anticipate(self, modules: Sequence[str]) -> None:
        """Have the libraries of these modules imported while the survey runs."""
        if modules and _may_fork(self.defaults):
            needs = [self._needs.of((module,), "pytest") for module in modules]
            self._warmth.anticipate(self._recipe(self.defaults), needs, self.defaults.timeout)

    def survey(self, drop_args: Sequence[str] = ()) -> Survey:
        """Ask pytest for the project's test modules."""
        supervisor = self._ask("survey", msgspec.structs.replace(self.defaults, drop_args=tuple(drop_args)))
        state = supervisor.states[0]
        if state.answer is None or not state.finished or state.finished.status not in (0, 1, 2, _NO_TESTS):
            raise UsageError(
                f"pytest cannot start here. `python -m pytest --collect-only` will fail too:\n{self._failure}"
            )
        self._survey = msgspec.convert(state.answer, Survey)
        pytest_cov = any(self.artifacts.glob("coverage.*"))
        self.invocation = msgspec.structs.replace(self.invocation, pytest_cov=pytest_cov)
        self._warmth.surveyed(self._survey, state.finished.imports)
        return self._survey

    def focus(self, modules: Sequence[str]) -> None:
        """Name the selected modules, those of other shards included."""
        self.borrowing = Borrowing(modules, self.sources)

    @cached_property
    def hardware(self) -> Hardware:
        answer = self._ask("probe", self.defaults).states[0].answer
        if answer is None:
            raise RunnerError(f"cannot ask torch for its backends and GPUs:\n{self._failure}")
        unavailable = dict(answer["unavailable"])
        if not rendezvous.find_program(rendezvous.mpiexec_name()):
            unavailable["mpiexec"] = f"{rendezvous.mpiexec_name()} is not on PATH"
        return Hardware(environment.visible_gpus(answer["gpus"], self._environ), unavailable)

    def _ask(self, kind: orders.Question, settings: Settings) -> Supervisor:
        with self._folder() as folder:
            recipe = self._recipe(settings)
            supervisor, _ = self._supervise(
                Order(kind, folder), settings, recipe, None, lambda _: None, Stop()
            )
            words = [
                f"{result.reason}\n{result.detail}\n{result.output}" for result in supervisor.conclude("")
            ]
            log = clipped_file(supervisor.states[0].files.log)
            self._failure = (log if supervisor.states[0].finished else "\n".join(words)).strip()
            return supervisor

    def machines(self) -> Mapping[str, Machine]:
        return {"": Machine(self._cores, self.hardware.gpus if "hardware" in vars(self) else ())}

    def prepare(self, jobs: Sequence[Job]) -> None:
        forked = [job for job in jobs if _may_fork(job.settings) and not job.skip]
        self._warmth.expect([(job, self._recipe(job.settings), self.needs(job)) for job in forked])

    def would_wait(self, task: Task) -> bool:
        return self._warmth.would_wait(self._recipe(task.settings), task.job.id)

    def foresee(self, task: Task, imports: Sequence[str]) -> None:
        """Have the task wait until its server has what several jobs elsewhere had to import for themselves."""
        self._warmth.foresee(self._recipe(task.settings), task.job.id, imports)

    def stranded(self, task: Task) -> None:
        raise RunnerError(f"{task.job.id} needs {task.settings.gpus} GPUs, and no machine has as many.")

    def run(self, task: Task, slot: Slot, report: Callable[[Progress], None], stop: Stop) -> Ending:
        job, settings, began = task.job, task.settings, time.monotonic()
        with self._folder() as folder, ExitStack() as held:
            if failure := self._prerequisites.check(settings, folder, stop):
                report(Finished((msgspec.structs.replace(failure, id=job.module),)))
                return Ending(stopped=failure.reason)
            recipe = self._recipe(settings)
            order = orders.for_task(task, self.invocation, self._survey, self._root, folder, self.scratch)
            env = environment.gpu_variables(slot.gpus, self._environ)
            if settings.distributed:
                env |= environment.distributed_variables(
                    settings, folder, held.enter_context(rendezvous.reserved_port())
                )
            needs = self.needs(job)
            order = replace(
                order,
                env=env,
                first_imports=[step.name.replace(":", ".") for step in needs.prefix],
                own_modules=list(needs.own_modules),
                dotted_names=sorted(self.borrowing.named_by(job)),
                artifacts=str(self.artifacts / slug(job.id)),
            )
            supervisor, start = self._supervise(order, settings, recipe, job, report, stop)
            states = supervisor.states
            if not supervisor.stale and (results := supervisor.conclude(job.module)):
                report(Finished(tuple(results)))
            if start.fork and states[0].finished and task.purpose == "first":
                seconds = sum(each.seconds for each in states[0].collections)
                self._warmth.learn(start.fork, job.module, needs, states[0].finished.imports, seconds)
            for each in states[0].borrowed:
                self.borrowing.used.add(each.submodule)
                text = f"{job.module} uses {each.submodule} without importing it"
                report(Remark(f"{text}, which works only because {each.lender} does", verbose=False))
            odd = next(
                (
                    state.status
                    for state in states
                    if state.status and (state.status < 0 or not state.finished)
                ),
                0,
            )
            return Ending(
                forked=start.fork is not None,
                note=start.note,
                ending=describe_status(odd) if odd else "",
                stopped=next((state.stopped for state in states if state.stopped), ""),
                by_failures=any(state.by_failures for state in states),
                waited=supervisor.began - began,
                leftovers=supervisor.leftovers,
                logs=tuple(clipped_file(state.files.log, limit=_LOG_LIMIT) for state in states),
            )

    def _supervise(
        self,
        order: Order,
        settings: Settings,
        recipe: Recipe,
        job: Job | None,
        report: Callable[[Progress], None],
        stop: Stop,
    ) -> tuple[Supervisor, Start]:
        """Run the order, starting over if the server has died or proves too warm for it."""
        avoid = dict(self.lazy_imports.unwanted_by(job.module)) if job else {}
        timeout = float("inf") if self.invocation.pdb else settings.timeout
        under_mpi = environment.under_mpi(settings)
        report = once = _EachResultOnce(report)
        for round_ in itertools.count():
            start = Start(None)
            if _may_fork(settings) and not stop.requested:
                env = orders.rank_variables(order, settings)
                start = self._warmth.start_for(
                    recipe, job.id if job else "", self.needs(job) if job else None, env, avoid
                )
                start = replace(start, note=next(iter(avoid.values()), start.note))
            while self._remarks:
                report(Remark(self._remarks.popleft()))
            order = replace(order, thaw=FREEZING in avoid)
            ranks = orders.for_ranks(order, settings, os.path.join(order.folder, str(round_)))
            if recipe.framework == "pytest":
                ranks = [replace(rank, args=self._pytest_args(recipe)) for rank in ranks]
            processes = self._launch(ranks, recipe, start, under_mpi)
            supervisor = Supervisor(
                processes, [rank.files for rank in ranks], timeout, report, stop, under_mpi=under_mpi
            )
            supervisor.watch()
            if start.fork and not stop.requested and not all(process.pid for process in processes):
                self._warmth.died(start.fork.preloader)
                report(Remark("a warm server died, and is being replaced"))
            elif stale := supervisor.stale:
                avoid[stale.step] = stale.reason
                if job and supervisor.states[0].collections:
                    self.lazy_imports.learn_unwanted(job.module, stale.step, stale.reason)
                    if order.claim:  # its cases are independent, so a further attempt can take the rest
                        break
                once.start_again()
            else:
                break
        return supervisor, start

    def _launch(self, ranks: list[Order], recipe: Recipe, start: Start, under_mpi: bool) -> list[Process]:
        if fork := start.fork:
            return [fork.preloader.interpreter.fork(fork.server, rank) for rank in ranks]
        boot, env = self._boot(recipe)
        cwd = self._root / recipe.cwd
        if under_mpi:
            rank = launcher.python_command(replace(boot, order=vars(ranks[0]), under_mpi=True))
            env = rendezvous.open_mpi_variables(ranks[0].folder) | env
            boot = replace(boot, command=[*rendezvous.mpiexec(), "-n", str(len(ranks)), *rank])
            return [launcher.start(boot, cwd, env | ranks[0].env, launcher_log(ranks[0].files))]
        return [launcher.start(replace(boot, order=vars(r)), cwd, env | r.env, r.files.log) for r in ranks]

    def _start_preloader(self, recipe: Recipe) -> Preloader:
        boot, env = self._boot(recipe)
        args = self._pytest_args(recipe) if recipe.framework == "pytest" else None
        log = str(self.scratch / f"server-{next(self._numbers)}.log")
        interpreter = Interpreter(
            replace(boot, imports_pytest=args is not None), self._root / recipe.cwd, env, log
        )
        return Preloader(interpreter, args, self.defaults.timeout, self._remarks.append)

    def _boot(self, recipe: Recipe) -> tuple[Boot, dict[str, str]]:
        env = {**self._environ, **dict(recipe.env)}
        seeded = env.get("PYTHONHASHSEED", "").isdigit()
        boot = Boot(
            root=str(self._root),
            scratch=str(self.scratch),
            hidden_env=[] if seeded else ["PYTHONHASHSEED"],
            interactive=self.invocation.interactive,
            instruments=list(recipe.instruments),
            artifacts=str(self.artifacts),
        )
        return boot, env if seeded else {**env, "PYTHONHASHSEED": str(self.invocation.hash_seed)}

    def _pytest_args(self, recipe: Recipe) -> list[str]:
        targets = [str(self._root / target) for target in self.invocation.targets]
        if recipe.cwd:  # pytest's defaults depend on where it starts
            targets = list(self._survey.targets)
        cwd = str(self._root / recipe.cwd)
        moved = [f"--rootdir={self._survey.rootdir or self._root}"] if recipe.cwd else []
        return [*moved, *recipe.args, *(as_argument(t, cwd) for t in targets)]

    def needs(self, job: Job) -> Needs:
        return self._needs.of(job.modules, job.settings.framework)

    def _recipe(self, settings: Settings) -> Recipe:
        return environment.recipe(settings, self.invocation, self._cores, self._environ)

    @contextmanager
    def _folder(self) -> Iterator[str]:
        folder = self.scratch / str(next(self._numbers))
        try:
            folder.mkdir()
            yield str(folder)
        except OSError as error:
            raise RunnerError(
                f"cannot run a job: {error}. Check the free space in {self.scratch.parent}."
            ) from error
        finally:
            temp_folders.remove(folder)

    def abandon(self) -> None:
        """Stop every wait for a warm server."""
        self._warmth.abandon()
        self._spawner.interrupt()

    def wind_down(self) -> None:
        """Start ending the servers, so that `close` need not wait for them."""
        self._warmth.kill()

    def close(self) -> None:
        self._spawner.close()
        self._warmth.close()
        temp_folders.release(self.scratch)
        temp_folders.remove(self.scratch)
        self._janitor.dismiss()


class _EachResultOnce:
    """A module that starts again in the middle runs its earlier cases again, since later ones may build on them."""

    def __init__(self, report: Callable[[Progress], None]) -> None:
        self._report = report
        self._reported: list[str] = []
        self._earlier: set[str] = set()

    def __call__(self, news: Progress) -> None:
        if isinstance(news, Finished):
            news = Finished(tuple(result for result in news.results if result.id not in self._earlier))
            self._reported += [result.id for result in news.results]
        self._report(news)

    def start_again(self) -> None:
        self._earlier = set(self._reported)


def _may_fork(settings: Settings) -> bool:
    return system.CAN_FORK_WARM and settings.isolation == "fork" and not environment.under_mpi(settings)
