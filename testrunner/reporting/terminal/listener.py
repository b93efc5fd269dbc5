"""Turns the events of a run into terminal output."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from msgspec.structs import replace
from typing_extensions import override

from testrunner import events
from testrunner.model import Job
from testrunner.protocol.journal import Outcome
from testrunner.record import Attempt, CaseResult, JobResult, Purpose, RunRecord
from testrunner.reporting import overview, rerun_commands
from testrunner.reporting.terminal import lines, summary
from testrunner.reporting.terminal.lines import BOLD, CYAN, GREEN, YELLOW, Style
from testrunner.reporting.text import plural, printable, rough_duration

if TYPE_CHECKING:
    from testrunner.reporting.terminal.live import LiveDisplay


class Terminal:
    """A listener that prints a line for each job and a report of each failure. `interactive` says that
    the jobs own the terminal: then nothing is redrawn, and a job's cases are shown once it has ended."""

    def __init__(
        self, verbose: int, interactive: bool, rerun: rerun_commands.Rerun, notes: Sequence[str] = ()
    ) -> None:
        self._verbose = verbose
        self._interactive = interactive
        self._rerun = rerun
        self._notes = notes
        self._style = Style.for_stdout()
        self._live: LiveDisplay | None = None
        # For each unfinished job: the purposes of its attempts, and the cases that were shown.
        self._purposes: dict[str, list[Purpose]] = {}
        self._shown: dict[str, set[str]] = {}

    def __enter__(self) -> Self:
        lines.write([self._style.note(note) for note in self._notes])
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_display()

    def __call__(self, event: events.Event) -> None:
        if self._live:
            self._live.follow(event)
        elif isinstance(event, events.RunStarted) and lines.on_terminal() and not self._interactive:
            from testrunner.reporting.terminal.live import LiveDisplay

            self._live = LiveDisplay(self._style, event)
        if text := self._describe(event):
            (self._live or lines).write(text)

    def show_pytest(self, text: Sequence[str]) -> None:
        """Print the lines of pytest's header or summary."""
        self._stop_display()
        lines.write([printable(line) for line in text])

    def summary(self, record: RunRecord, report_dir: Path, notes: Sequence[str] = ()) -> None:
        self._stop_display()
        lines.write(summary.of_run(self._style, record, report_dir, notes))

    def _stop_display(self) -> None:
        if self._live:
            self._live.close()
            self._live = None

    def _describe(self, event: events.Event) -> list[str]:
        line, entry = self._style.line, self._style.entry
        match event:
            case events.CaseFinished(job, case, will_retry=False):
                return [] if self._interactive else self._case(job, case)
            case events.CaseFinished(job, case):
                return [self._style.case(job, case, label="RETRY")]
            case events.RunStarted(jobs, cores) if jobs:
                return [line("Starting", GREEN, f"{plural(len(jobs), 'job')} on {plural(cores, 'core')}")]
            case events.AttemptStarted(job, attempt, purpose):
                known = self._purposes.setdefault(job.id, [])
                known += ["first"] * (attempt + 1 - len(known))
                known[attempt] = purpose
                if self._verbose > (purpose == "first"):
                    return [entry("START", BOLD, job.id, overview.PURPOSES[purpose])]
            case events.CaseSlow(job, name, seconds):
                how_long = f"still running after {rough_duration(seconds)}"
                return [entry("SLOW", YELLOW, overview.name_in_variant(name, job), how_long)]
            case events.AttemptFinished(job, _, attempt_summary):
                return self._attempt(job, attempt_summary)
            case events.JobFinished(result):
                return self._job(result)
            case events.Notice(text, verbose) if self._verbose or not verbose:
                return [self._style.note(text)]
        return []

    def _case(self, job: Job, case: CaseResult) -> list[str]:
        failed = case.outcome.is_failure or case.flaky
        if not (failed or self._verbose):
            return []
        self._shown.setdefault(job.id, set()).add(case.id)
        if self._interactive and case.outcome is Outcome.FAILED and not case.ranks:
            case = replace(case, detail="", output="")  # the job has printed them itself
        if failed and (self._verbose or overview.status(case) != "quarantined"):
            return self._style.failure(job, case, self._purposes.get(job.id, ()), self._rerun(job, case))
        return [self._style.case(job, case)]

    def _attempt(self, job: Job, attempt: Attempt) -> list[str]:
        entry, text = self._style.entry, []
        if self._verbose and attempt.note:
            text.append(entry("COLD" if attempt.forked else "SPAWN", CYAN, job.id, attempt.note))
        return text + [entry("LEAK", YELLOW, job.id, f"ended leftover {each}") for each in attempt.leftovers]

    def _job(self, result: JobResult) -> list[str]:
        job, style = result.job, self._style
        shown = self._shown.get(job.id, set())
        text = [line for case in result.cases if case.id not in shown for line in self._case(job, case)]
        self._shown.pop(job.id, None)
        self._purposes.pop(job.id, None)
        if job.skip and not job.broken and not self._verbose:
            text.append(style.entry("SKIP", CYAN, job.id, job.skip))
        elif result.attempts and (result.cases or self._verbose):
            text.append(style.job(result))
        return text


class NotesOnly(Terminal):
    """For `pytest --testrunner`, where pytest shows the cases, and then adds what this has printed to its summary."""

    @override
    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.Notice):
            super().__call__(event)

    @override
    def show_pytest(self, text: Sequence[str]) -> None:
        pass

    @override
    def summary(self, record: RunRecord, report_dir: Path, notes: Sequence[str] = ()) -> None:
        flaky = [self._style.case(job, case) for job, case in record.cases() if case.flaky]
        lines.write(flaky + summary.remarks(self._style, record, notes))
