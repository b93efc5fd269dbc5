"""Trying one case again and again under chosen conditions, on the same servers and scheduler as a run."""

import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from testrunner.app.diagnose import plain_pytest
from testrunner.app.options import Options
from testrunner.app.steps import chance, run_history, secrets, session
from testrunner.app.steps.discovery import Discovered
from testrunner.app.steps.startup import Startup
from testrunner.app.workspace import Workspace
from testrunner.errors import UsageError
from testrunner.events import CaseStarted, JobFinished
from testrunner.execution.dispatcher import Dispatcher, Policy
from testrunner.execution.relay import Relay
from testrunner.execution.tasks import Stop
from testrunner.model import Job, Seeds, Timings
from testrunner.planning import estimates
from testrunner.planning.admission import Admission
from testrunner.protocol.case_ids import lies_under, module_of
from testrunner.protocol.journal import Outcome
from testrunner.protocol.requests import GENERATOR
from testrunner.record import CaseResult, JobResult, RunRecord
from testrunner.reporting.findings import EarlierStep, Result, result_of
from testrunner.reporting.terminal.status_line import StatusLine
from testrunner.reporting.text import plural


class OutOfTime(Exception):
    """The budget is spent, or the user has interrupted. The arguments are the longest running case and its seconds."""


@dataclass(frozen=True)
class Subject:
    job: Job
    case: str  # an id, which may stand for a function, a class or the module
    shuffle: int | None = None

    @property
    def module(self) -> str:
        return module_of(self.case)


@dataclass(frozen=True)
class Probe:
    """The conditions of one try."""

    steps: tuple[EarlierStep, ...] = ()  # what else happens in its process
    is_fresh: bool = False  # it gets a new interpreter
    hash: int | None = None  # None for the servers' own
    seed: int | None = None  # None for a new one


@dataclass(frozen=True)
class Trial:
    probe: Probe
    seeds: Seeds
    result: Result
    case: CaseResult | None  # the subject's, or the worst of them
    job: JobResult

    @property
    def generators(self) -> set[tuple[str, str]]:
        """The name of each random generator, with a digest of its state at the case's start."""
        noted = self.case.properties if self.case else ()
        return {(key.removeprefix(GENERATOR), value) for key, value in noted if key.startswith(GENERATOR)}


class Lab:
    def __init__(
        self, workspace: Workspace, options: Options, started: Startup, found: Discovered, stop: Stop
    ) -> None:
        """Tries need to be inside `opened`."""
        self.is_serial = False  # tries run one at a time
        self.doing = ""  # for the progress line
        self.tries = 0
        self.first_seed = 0  # tries with this seed keep the session's seed for pytest-randomly
        self._running: dict[str, tuple[str, float]] = {}  # by job: its latest case, and when that began
        self.cores, self.hash_seed = started.host.cores, started.invocation.hash_seed
        self._started, self._found = started, found
        self._interruption, self._stop = stop, Stop(within=stop)  # the second is also for the budget
        self._admission = Admission(options.backend, options.require_backend, lambda: found.local.hardware)
        self.masker = secrets.masker(workspace, options, started.host.scratch.path)
        jobs = estimates.estimate(found.selection.jobs, run_history.recall(workspace, options), found.sources)
        self.jobs = (
            session.share_port(jobs, found.local.survey.port) if started.controller.left_its_port else jobs
        )
        self._workspace, self._arguments = workspace, plain_pytest.arguments_from(options)
        self._numbers = itertools.count(1)
        self._broken: set[str] = set()  # modules that cannot be imported, and would stop pytest's collection
        self._lister, self._listings = ThreadPoolExecutor(1), dict[str, Future[list[str]]]()
        self._status = StatusLine("Trying")
        self._began = time.monotonic()

    @contextmanager
    def opened(self, subjects: Sequence[Subject], budget: float) -> Iterator[None]:
        """`budget` is in seconds."""
        self.budget, self._began = budget, time.monotonic()
        (self._started.host.scratch.path / "logs").mkdir()
        self._started.hints.is_saved = False  # a try's modules are seldom those of a real job
        copies = [self._job(each, Probe()) for each in subjects for _ in range(self.cores + 1)]
        timer = threading.Timer(min(budget, threading.TIMEOUT_MAX), self._stop.request)
        timer.start()
        try:
            with closing(self._found.local.share_sessions(copies, self._stop)), self._lister:
                self._found.local.prepare(copies)
                yield
        finally:
            timer.cancel()
            self.pause()

    def pause(self) -> None:
        """Call it before printing."""
        self._status.clear()

    @property
    def seconds_left(self) -> float:
        return self.budget - (time.monotonic() - self._began)

    @property
    def was_interrupted(self) -> bool:
        return self._interruption.requested

    @property
    def at_once(self) -> int:
        return 1 if self.is_serial else self.cores

    def cases_before(self, subject: Subject) -> list[str]:
        """The ids of the subject's job in the order of running, up to the subject."""
        cases = self.listing(subject).result() or [
            each.id for each in self._run([self._whole(subject)])[0].cases
        ]
        ours = [place for place, case in enumerate(cases) if lies_under(case, {subject.case})]
        return cases[: ours[0]] if ours else []

    def listing(self, subject: Subject) -> Future[list[str]]:
        """The job's cases, collected in the last slot while tries go on. None are given if that needs set-up."""
        if subject.job.key not in self._listings:
            self._listings[subject.job.key] = self._lister.submit(
                self._found.list_cases, self._whole(subject), self.cores - 1, self._stop
            )
        return self._listings[subject.job.key]

    def _whole(self, subject: Subject) -> Job:
        return replace(self._job(subject, Probe()), select=())

    def run(self, subject: Subject, probes: Sequence[Probe]) -> list[Trial]:
        while True:
            results = self._run([self._job(subject, probe) for probe in probes])
            trials = [_trial(subject, probe, result) for probe, result in zip(probes, results, strict=True)]
            failures = (case.id for each in results for case in each.cases if case.outcome.is_failure)
            broken = {name for name in failures if "::" not in name} - {*subject.job.modules, *self._broken}
            if not (broken and any(trial.result == "unknown" for trial in trials)):
                return trials
            self._broken |= broken

    def run_beside(
        self, subject: Subject, probe: Probe, neighbours: Sequence[Job]
    ) -> list[tuple[Trial, list[Job]]]:
        """Try the subject for as long as these jobs take. Returns each try with the jobs that it has met."""
        waiting = (
            self._copy(job, Probe(), None) for job in self._admission.admit_all(neighbours) if not job.skip
        )
        first = list(itertools.islice(waiting, self.cores - 1))
        ours, theirs = list[JobResult](), list[JobResult]()
        running, own = {job.id for job in first}, self._job(subject, probe)

        def go_on(result: JobResult) -> list[Job]:
            if result.job.id not in running:
                ours.append(result)
                return [self._job(subject, probe)] * bool(running)
            theirs.append(result)
            further = list(itertools.islice(waiting, 1))
            running.symmetric_difference_update(job.id for job in (result.job, *further))
            return further

        self._run([*first, own], go_on)
        return [(_trial(subject, probe, each), [o.job for o in theirs if _overlap(each, o)]) for each in ours]

    def under_plain_pytest(self, subject: Subject, steps: Sequence[EarlierStep]) -> Result:
        """One try without testrunner. It has the subject's whole module if there are steps."""
        root, rules = self._workspace.root, subject.job.settings
        cwd, has_secret = root / rules.cwd, "${" in subject.case  # pytest does not know the masked id
        path, separator, rest = (subject.module if steps or has_secret else subject.case).partition("::")
        target = os.path.relpath(root / path, cwd) + separator + rest
        arguments = [*self._arguments, *rules.args, *self._found.local.survey.repeat_args, target]
        env = {**rules.env, "PYTHONHASHSEED": str(self.hash_seed)}

        def keep_to_budget() -> None:
            if self._stop.requested:
                raise OutOfTime("", 0.0)

        with suppress(UsageError), self._status.ticking(lambda: self.doing):
            plain = plain_pytest.run(root, cwd, arguments, self.budget, self.masker, keep_to_budget, env)
            return plain.results.get(subject.case, "unknown")
        return "unknown"

    def own_conftests(self, subject: Subject, steps: Sequence[EarlierStep]) -> list[str]:
        """The conftest files that only these steps bring in."""
        needs, root = self._started.hints.needs, self._workspace.root
        folders = {folder for step in steps for folder in needs(Job(step.module)).conftests}
        new = sorted(folders.difference(needs(subject.job).conftests))
        return [Path(os.path.relpath(folder, root), "conftest.py").as_posix() for folder in new]

    def _job(self, subject: Subject, probe: Probe) -> Job:
        job, steps = subject.job, [step for step in probe.steps if step.module not in self._broken]
        others = dict.fromkeys(step.module for step in steps if step.module not in job.modules)
        settings = replace(
            job.settings,
            isolation="spawn" if probe.is_fresh else job.settings.isolation,
            group=job.settings.group or "diagnose" * self.is_serial,
        )
        select = (*(step.name for step in steps if step.kind == "run"), subject.case)
        job = replace(job, settings=settings, batched=(*job.batched, *others), select=select, deselect=())
        return self._copy(self._admission.admit_all([job])[0], probe, subject.shuffle)

    def _copy(self, job: Job, probe: Probe, shuffle: int | None) -> Job:
        hashes = self.hash_seed if probe.hash is None else probe.hash
        seeds = Seeds(hashes, chance.new_seed() if probe.seed is None else probe.seed, shuffle, is_fixed=True)
        # pytest-randomly's seed also decides the order, which tries with steps must keep.
        if self._found.local.survey.repeat_args and not probe.steps and seeds.random != self.first_seed:
            seeds = replace(seeds, plugin=seeds.random)
        settings = replace(job.settings, retries=0)
        return replace(job, settings=settings, seeds=seeds, repeat=next(self._numbers), splittable=False)

    def _run(
        self, jobs: Sequence[Job], more: Callable[[JobResult], Sequence[Job]] | None = None
    ) -> tuple[JobResult, ...]:
        def show(event: object) -> None:
            if isinstance(event, CaseStarted):
                self._running[event.job.id] = event.case, time.monotonic()
            elif isinstance(event, JobFinished) and not self._stop.requested:
                self.tries += 1
                self._running.pop(event.result.job.id, None)

        local, scratch = self._found.local, self._started.host.scratch.path
        policy = Policy(
            None, lambda _: False, self._admission.admit, Timings(), self.masker, scratch, scratch, more
        )
        local.prepare(jobs)
        nobody = Relay(lambda *_: None, {})  # the project's reports should not hear of tries
        dispatcher = Dispatcher(
            jobs, local, self._started.controller, nobody, policy, show, self._stop, self._began
        )
        with self._status.ticking(lambda: f"{self.doing}; {plural(self.tries, 'run')} so far"):
            results = dispatcher.run()
        if dispatcher.error:
            raise dispatcher.error
        if self._stop.requested:
            case, since = min(self._running.values(), key=lambda each: each[1], default=("", math.inf))
            raise OutOfTime(case, min(self.budget, max(0.0, time.monotonic() - since)))
        return results


def _trial(subject: Subject, probe: Probe, result: JobResult) -> Trial:
    """A module or class that fails or skips as a whole counts for each of its cases."""
    own = [case for case in result.cases if lies_under(case.id, {subject.case})]
    own = own or [case for case in result.cases if lies_under(subject.case, {case.id})]
    worst = max(own, key=lambda case: (case.outcome.is_failure, case.outcome is Outcome.PASSED), default=None)
    assert result.job.seeds
    return Trial(probe, result.job.seeds, result_of(worst.outcome) if worst else "absent", worst, result)


def ran_beside(record: RunRecord, result: JobResult) -> set[str]:
    """The keys of the jobs that were running at the same time as this one."""
    return {each.job.key for each in record.results if each is not result and _overlap(result, each)}


def _overlap(one: JobResult, other: JobResult) -> bool:
    return any(
        a.start < b.start + b.seconds and b.start < a.start + a.seconds
        for a in one.attempts
        for b in other.attempts
    )
