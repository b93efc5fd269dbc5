"""The last lines of a run or a merge: what failed, the verdict, and where the report is."""

import os
from collections.abc import Sequence
from pathlib import Path

from testrunner.errors import ExitCode
from testrunner.record import RunRecord
from testrunner.reporting import folder, hints, isolation_notes, overview, rerun_commands
from testrunner.reporting.terminal import lines, unchanged
from testrunner.reporting.terminal.lines import BOLD, CYAN, DIM, GREEN, RED, YELLOW, Style
from testrunner.reporting.text import duration, inline, plural

MOST_FAILURES = 20
MOST_REASONS = 5


def of_run(style: Style, record: RunRecord, report_dir: Path, notes: Sequence[str]) -> list[str]:
    text = _findings(style, record, notes)
    if hint := hints.hint(record):
        text.append(style.line("Hint", CYAN, hint))
    return text + _verdict(style, record, report_dir)


def print_merged(
    merged: RunRecord, records: Sequence[RunRecord], report_dir: Path, notes: Sequence[str] = ()
) -> None:
    style, rerun = Style.for_stdout(), rerun_commands.rerun_in(records)
    text = []
    for result, case in overview.failures(merged)[:MOST_FAILURES]:
        if case.blocks:
            text += style.failure(result.job, case, overview.purposes(result), rerun(result.job, case))
    for record in records:
        planned = overview.expected_seconds(record)
        counts = style.counts(overview.tally_run(record)) + style.aside(f"planned {duration(planned)}")
        text.append(style.line("Shard", BOLD, "{}/{}  ".format(*record.shard) + counts, record.seconds))
    lines.write(text + _findings(style, merged, notes) + _verdict(style, merged, report_dir))


def _findings(style: Style, record: RunRecord, notes: Sequence[str]) -> list[str]:
    failures = overview.failures(record)
    text = [style.paint("-" * lines.LABEL_WIDTH, DIM)]
    text += [style.case(result.job, case) for result, case in failures[:MOST_FAILURES]]
    if len(failures) > MOST_FAILURES:
        text.append(style.line("", DIM, f"and {len(failures) - MOST_FAILURES:,} more, in the report"))
    return text + remarks(style, record, notes)


def remarks(style: Style, record: RunRecord, notes: Sequence[str]) -> list[str]:
    """What did not run, the notes, and the problems of the whole run."""
    text = [style.line("NOT RUN", YELLOW, why) for why in overview.reasons_not_run(record)[:MOST_REASONS]]
    leaky = sum(any(attempt.leftovers for attempt in result.attempts) for result in record.results)
    if leaky:
        text.append(style.line("LEAK", YELLOW, f"{plural(leaky, 'job')} left processes, which were ended"))
    text += [style.note(note) for note in (*isolation_notes.notes(record), *notes)]
    return text + [style.line("Problem", RED, problem) for problem in overview.problems(record)]


def _verdict(style: Style, record: RunRecord, report_dir: Path) -> list[str]:
    code = record.exit_code
    counts = style.counts(overview.tally_run(record))
    if code is ExitCode.NO_TESTS:
        counts = "no test matches the selection"
    if skipped := sum(each.step == "unchanged" for each in record.omissions):
        if not record.results and code is ExitCode.PASSED:
            return [unchanged.line(style, skipped)]
        counts += style.aside(f"{plural(skipped, 'job')} unchanged")
    shard = style.aside("shard {} of {}".format(*record.shard)) if record.shard[1] > 1 else ""
    page = Path(os.path.abspath(report_dir), folder.PAGE)
    if page.is_relative_to(here := Path.cwd()):
        page = page.relative_to(here)
    label, color = ("Passed", GREEN) if code is ExitCode.PASSED else ("Failed", RED)
    return [
        style.line("Report", BOLD, inline(str(page))),
        style.line("Stopped" if record.signal else label, color, counts + shard, record.seconds),
    ]
