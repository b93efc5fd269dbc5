"""`diagnose` without a case, from top to bottom: run testrunner and plain pytest, and explain what differs."""

import os
import subprocess
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from testrunner import system
from testrunner.app.diagnose import differences, plain_pytest
from testrunner.app.diagnose.differences import Difference, Results
from testrunner.app.diagnose.investigation import investigate
from testrunner.app.diagnose.lab import OutOfTime, Probe, Subject, ran_beside
from testrunner.app.diagnose.one_case import Bench, open_bench
from testrunner.app.diagnose.tries import Clues
from testrunner.app.options import Options
from testrunner.app.steps import secrets, startup
from testrunner.app.steps.signals import Signals
from testrunner.app.workspace import Workspace
from testrunner.errors import ExitCode, RunnerError, UsageError
from testrunner.model import Settings
from testrunner.protocol.case_ids import module_of
from testrunner.protocol.command_line import OUR_PREFIX, cut_at_dashes
from testrunner.record import JobResult, RunRecord
from testrunner.reporting import folder, overview, rerun_commands
from testrunner.reporting.findings import EarlierStep, Finding, result_of
from testrunner.reporting.terminal import diagnosis
from testrunner.reporting.terminal.status_line import StatusLine
from testrunner.reporting.text import plural

_MOST_UNEXPLAINED = 20


def compare(workspace: Workspace, options: Options, arguments: Sequence[str], budget: float) -> int:
    """`arguments` are those for the run. It goes first, so that pytest gets the warmer caches."""
    with Signals() as signals:
        record, seconds = _run_ours(workspace, arguments)
        diagnosis.print_line("Isolated", overview.describe(overview.tally_run(record)), seconds)
        if record.exit_code is ExitCode.NO_TESTS:
            raise UsageError("no test matches the selection, so there is nothing to compare.")
        _keep_seeds(options, record)
        plain = _run_plain(workspace, options, record)
        diagnosis.print_line("pytest", overview.describe(Counter(plain.results.values())), plain.seconds)
        ours, theirs = _comparable_results(record, plain)
        if different := differences.between(ours, theirs):
            print()
            order = list(dict.fromkeys(module_of(case) for case in theirs))
            with open_bench(workspace, options, signals) as bench:
                _explain_all(bench, record, different, order, budget)
    total = plural(len(ours) + sum(each.ours == "absent" for each in different), "case")
    verdict = f"{len(different):,} of {total}" if different else total
    verdict += ", as far as pytest got" if plain.problem else ""
    is_same = not (different or plain.problem)
    diagnosis.print_line(
        "Differ" if different else "Same", f"{verdict}; {_speed(seconds, plain.seconds)}", is_good=is_same
    )
    return ExitCode(128 + signals.received) if signals.received else ExitCode(not is_same)


def _keep_seeds(options: Options, record: RunRecord) -> None:
    """The tries get the run's hash seed. pytest gets that of pytest-randomly too, and so the same order."""
    options.run_seed = next(((each.job.seeds.hash, None) for each in record.results if each.job.seeds), None)
    options.passthrough += [
        seed[0] for seed in rerun_commands.PLUGIN_SEED.finditer(record.rerun_command.arguments)
    ]


def _speed(ours: float, plain: float) -> str:
    if (ratio := max(ours, plain) / min(ours, plain)) < 1.05:
        return "both took about as long"
    return f"testrunner was {ratio:.1f}x {'faster' if ours < plain else 'slower'}"


def _run_ours(workspace: Workspace, arguments: Sequence[str]) -> tuple[RunRecord, float]:
    """As a whole command, so that its time is what the user would see."""
    report = workspace.state / "reports" / f"{datetime.now(UTC):%Y%m%dT%H%M%S.%f}-diagnose"
    flags = [f"{OUR_PREFIX}report-dir={report}", "--maxfail=0"]
    ours, rest = cut_at_dashes(arguments)
    status, began = StatusLine("Running"), time.monotonic()
    command = [*system.own_program(), *ours, *flags, *rest]
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as child:
        try:
            while child.returncode is None:
                status.show("testrunner")
                with suppress(subprocess.TimeoutExpired):
                    errors = child.communicate(timeout=0.1)[1]
        finally:
            child.terminate()
            status.clear()
    if child.returncode not in (ExitCode.PASSED, ExitCode.FAILED, ExitCode.NO_TESTS):
        kind = UsageError if child.returncode == ExitCode.USAGE else RunnerError
        raise kind(errors.strip().removeprefix("error: ") or "the run was stopped.")
    seconds = time.monotonic() - began
    return folder.read_record(report), seconds


def _run_plain(workspace: Workspace, options: Options, record: RunRecord) -> plain_pytest.PlainRun:
    root, given = workspace.root, [*options.selectors, *options.include]
    paths: Sequence[str | None] = [startup.locate(workspace, selector) for selector in given]
    if None in paths or any(each.step in ("exclude", "slice") for each in record.omissions):
        paths = sorted({module for result in record.results for module in result.job.modules})
    cwd = Path.cwd() if options.starts_here else root
    targets = [os.path.relpath(root / path, cwd) for path in paths or ["."] * options.starts_here if path]
    arguments, status = [*plain_pytest.arguments_from(options), *targets], StatusLine("Running")
    timeout, masker = workspace.config.timeout or Settings().timeout, secrets.masker(workspace, options)
    try:
        return plain_pytest.run(root, cwd, arguments, timeout, masker, lambda: status.show("plain pytest"))
    finally:
        status.clear()


def _comparable_results(record: RunRecord, plain: plain_pytest.PlainRun) -> tuple[Results, Results]:
    """Our results and pytest's, as far as they can be compared. It prints what is left out, and why."""
    left_out = {each.name for each in record.omissions if each.step == "platform"}
    for job in (result.job for result in record.results):
        if job.skip or job.settings.distributed or job.settings.framework == "script":
            left_out.update(job.modules)
    for problem in overview.problems(record):
        diagnosis.print_line("Problem", problem, is_good=False)
    if plain.problem:
        text = f"pytest ended early ({plain.problem}). Its later cases are not compared."
        diagnosis.print_line("Problem", text, is_good=False)
    if left_out:
        modules = plural(len(left_out), "module")
        diagnosis.print_line(
            "Note", f"Not compared: {modules} that a rule skips, or runs as a script or on ranks."
        )
    theirs = {case: result for case, result in plain.results.items() if module_of(case) not in left_out}
    cases = (case for job, case in record.cases() if left_out.isdisjoint(job.modules))
    worst_last = sorted(cases, key=lambda case: case.outcome.is_failure)  # a case may have several variants
    ours = {case.id: result_of(case.outcome) for case in worst_last if case.id in theirs or not plain.problem}
    return ours, theirs


def _explain_all(
    bench: Bench, record: RunRecord, different: list[Difference], order: Sequence[str], budget: float
) -> None:
    """`order` is that of the modules under plain pytest."""
    results = {
        module: each
        for each in sorted(record.results, key=lambda each: not each.passed)
        for module in each.job.modules
    }
    jobs = {job.key: job for job in bench.lab.jobs}
    subjects = {
        each.case: Subject(jobs[result.job.key], each.case)
        for each in different
        if (result := results.get(module_of(each.case))) and result.job.key in jobs
    }
    left = list(different)
    with (
        bench.lab.opened(list({each.module: each for each in subjects.values()}.values()), budget),
        suppress(OutOfTime),
    ):
        while first := next((each for each in left if each.case in subjects), None):
            subject = subjects[first.case]
            found = investigate(
                bench.lab, subject, _clues(bench, record, results[subject.module], first, order)
            )
            if found.kind == "unfinished":
                break
            left.remove(first)
            alike = _alike(bench, subject, found, left)
            left = [each for each in left if each.case not in alike]
            bench.show(found, _contrast(first), alike)
    for each in left[:_MOST_UNEXPLAINED]:
        diagnosis.print_line("Case", f"{each.case}  {_contrast(each)}", is_good=False)
    cases = plural(len(left), "case")
    if left and bench.lab.was_interrupted:
        diagnosis.print_line("Stopped", f"with {cases} unexplained.", is_good=False)
    elif left:
        diagnosis.print_line("No time", f"to explain {cases}. Give a larger --budget.", is_good=False)


def _clues(
    bench: Bench, record: RunRecord, result: JobResult, difference: Difference, order: Sequence[str]
) -> Clues:
    """Under both runners, the case comes after the earlier ones of its module."""
    ids = [case.id for case in result.cases]
    place = ids.index(difference.case) if difference.case in ids else None
    seeds = None if place is None else result.cases[place].seeds or result.job.seeds
    beside = ran_beside(record, result)
    return Clues(
        results=(difference.ours, difference.plain),
        base=tuple(EarlierStep("run", case) for case in ids[: place or 0]),
        seed=seeds.random if seeds else None,
        neighbours=[job for job in bench.lab.jobs if job.key in beside],
        order=order,
        is_comparison=True,
    )


def _alike(bench: Bench, subject: Subject, found: Finding, left: Sequence[Difference]) -> list[str]:
    """The module's further cases that get plain pytest's result from the same steps."""
    same_module = [each for each in left if module_of(each.case) == subject.module]
    if found.kind != "steps" or not same_module:
        return []
    with suppress(OutOfTime):
        cases = bench.lab.run(Subject(subject.job, subject.module), [Probe(found.steps)])[0].job.cases
        now = {case.id: result_of(case.outcome) for case in cases}
        return [each.case for each in same_module if now.get(each.case, "absent") == each.plain]
    return []


def _contrast(difference: Difference) -> str:
    return f"(here: {difference.ours}; pytest: {difference.plain})".replace("unknown", "not run")
