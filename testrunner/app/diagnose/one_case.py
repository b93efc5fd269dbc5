"""`diagnose CASE`, from top to bottom: find the case and its last failure, investigate, and report."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from typing import NamedTuple

from testrunner.app.diagnose.investigation import investigate
from testrunner.app.diagnose.lab import Lab, Subject, ran_beside
from testrunner.app.diagnose.tries import Clues, Narrower
from testrunner.app.options import Options
from testrunner.app.steps import discovery, rerun_command, secrets, startup
from testrunner.app.steps.discovery import Discovered
from testrunner.app.steps.signals import Signals
from testrunner.app.workspace import Workspace
from testrunner.errors import ExitCode, UsageError
from testrunner.protocol.case_ids import lies_under
from testrunner.record import CaseResult, JobResult, RerunCommand
from testrunner.reporting import findings, folder, overview, rerun_commands
from testrunner.reporting.findings import Finding
from testrunner.reporting.terminal import diagnosis


@dataclasses.dataclass(frozen=True)
class Bench:
    """All that an investigation needs."""

    lab: Lab
    found: Discovered
    rerun: RerunCommand
    python: str  # as it is typed here

    def show(self, found: Finding, difference: str = "", alike: Sequence[str] = ()) -> None:
        self.lab.pause()
        words = findings.wording(found, self.rerun, self.python)
        if difference and found.kind == "steady":
            words = words._replace(
                finding="No cause was found. Under testrunner, every try had the same result."
            )
        diagnosis.print_finding(found, words, difference, alike)


@contextmanager
def open_bench(workspace: Workspace, options: Options, signals: Signals) -> Iterator[Bench]:
    options.notes_generators = True
    with startup.start(workspace, options) as started:
        survey = discovery.ask_pytest(workspace, options, started, to_run=True)
        found = discovery.discover(workspace, options, started, survey, to_run=True)
        lab = Lab(workspace, options, started, found, signals.stop)
        signals.defer(started.host.abandon)
        rerun = rerun_command.rerun_command(workspace.root, options, survey, lab.masker)
        yield Bench(lab, found, rerun, rerun_command.python_here(workspace.root))


class _Failure(NamedTuple):
    result: JobResult
    case: CaseResult
    neighbours: set[str]  # the keys of the jobs that ran beside it
    plugin_seed: str  # of pytest-randomly


def explain(workspace: Workspace, options: Options, budget: float) -> int:
    selector = secrets.hide_in_selectors(workspace, options).selectors[0]
    path = startup.locate(workspace, selector)
    last = _last_failure(workspace, path + "".join(selector.partition("::")[1:])) if path else None
    everything = copy(options)  # other modules are among the possible causes
    everything.selectors = []
    if last and last.case.seeds and not options.run_seed:
        everything.run_seed = (last.case.seeds.hash, last.case.seeds.random)
        everything.run_after = options.run_after or last.case.after
        everything.shuffle = last.case.seeds.shuffle if options.shuffle is None else options.shuffle
    if last and last.plugin_seed and not any("--randomly-seed" in each for each in options.passthrough):
        everything.passthrough = [*options.passthrough, f"--randomly-seed={last.plugin_seed}"]
    with Signals() as signals:
        while True:
            with open_bench(workspace, everything, signals) as bench:
                if path and not everything.selectors and not bench.found.selectors.find(path):
                    everything.selectors = [path]  # it lies outside pytest's `testpaths`
                    continue
                if not path and (named := _as_path(bench, selector)) and _last_failure(workspace, named):
                    options.selectors = [named]  # start again, with that failure's seeds
                    break
                bench.show(_investigate(bench, selector, everything, last, budget))
            return ExitCode(128 + signals.received) if signals.received else ExitCode.PASSED
    return explain(workspace, options, budget)


def _as_path(bench: Bench, selector: str) -> str:
    """A name such as `test_a.test_it`, spelled with its module's full path. Empty unless it names one module."""
    match = bench.found.selectors.resolve(selector)
    return (match.case or match.modules[0]) if len(match.modules) == 1 else ""


def _investigate(
    bench: Bench, selector: str, options: Options, last: _Failure | None, budget: float
) -> Finding:
    match = bench.found.selectors.resolve(selector)
    jobs = [job for job in bench.lab.jobs if match.modules[0] in job.modules]
    if len(match.modules) > 1 or not jobs:
        raise UsageError(
            f"{selector!r} is not one module that would run. Give a case, or a folder to compare."
        )
    job = next((job for job in jobs if last and job.key == last.result.job.key), jobs[0])
    subject = Subject(job, last.case.id if last else match.case or match.modules[0], options.shuffle)
    clues = Clues(
        seed=options.run_seed[1] if options.run_seed else None,
        after=options.run_after,
        neighbours=[job for job in bench.lab.jobs if last and job.key in last.neighbours],
    )
    with bench.lab.opened([subject], budget):
        listing = bench.lab.listing(subject)
        while True:
            try:
                found = investigate(bench.lab, subject, clues)
            except Narrower as narrower:
                subject = dataclasses.replace(subject, case=narrower.args[0])
                continue
            if found.usual == "absent":
                discovery.check_case(subject.case, listing.result())
                raise UsageError(f"pytest finds no case for {selector!r} with these options.")
            return found


def _last_failure(workspace: Workspace, selector: str) -> _Failure | None:
    """The newest in the report folders that are still there."""
    for report in sorted((workspace.state / "reports").glob("*"), reverse=True):
        if not folder.may_hold_failure(report, selector):
            continue
        with suppress(UsageError):
            record = folder.read_record(report)
            for result, case in overview.failures(record):
                if lies_under(case.id, {selector}):
                    beside = ran_beside(record, result)
                    seed = rerun_commands.PLUGIN_SEED.search(
                        rerun_commands.rerun(record.rerun_command, result.job, case)
                    )
                    return _Failure(
                        result, case.earlier[-1] if case.flaky else case, beside, seed[1] if seed else ""
                    )
    return None
