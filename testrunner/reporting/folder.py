"""The report folder of a run or a merge: run.json, junit.xml and report.html."""

import codecs
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from testrunner import files, versioned
from testrunner.errors import ExitCode, RunnerError, UsageError
from testrunner.record import RECORD_VERSION, RunRecord
from testrunner.reporting import junit, overview
from testrunner.reporting.pages import run_page

RECORD = "run.json"
JUNIT = "junit.xml"
PAGE = "report.html"
_LARGEST_COUNT = 100_000  # of shards
_END_OF_TIME = 1e10


def write_reports(record: RunRecord, report_dir: Path, junit_xml: Path | None) -> None:
    _write(record, report_dir, junit_xml, lambda: run_page.of_run(record))


def finish_pytests_outputs(
    record: RunRecord, report_dir: Path, log: str, junit_xml: Path | None, mask: Callable[[str], str]
) -> None:
    """Keep the controller's log, and complete the JUnit file that pytest has written."""
    if log:
        files.write_atomically(report_dir / "logs" / "controller.log", mask(log).encode(errors="replace"))
    if junit_xml and not (junit_xml.exists() and not files.is_stored(junit_xml)):
        completed = junit.complete(junit_xml.read_bytes(), record, mask) if junit_xml.exists() else None
        files.write_atomically(junit_xml, completed or junit.render(record))


def write_merged(
    records: Sequence[RunRecord],
    problems: Sequence[str],
    report_dir: Path,
    junit_xml: Path | None,
    notes: Sequence[str] = (),
) -> RunRecord:
    """Write the shards' records, of which there is at least one, as one run, and return that."""
    merged = overview.join(records, problems, notes)
    _write(merged, report_dir, junit_xml, lambda: run_page.of_merge(merged, records))
    return merged


def _write(
    record: RunRecord, report_dir: Path, junit_xml: Path | None, render_page: Callable[[], bytes]
) -> None:
    """Write all the reports, even if one cannot be written. The first error is raised at the end."""
    errors = []

    def write(data: bytes, *paths: Path | None) -> None:
        for path in filter(None, paths):
            try:
                files.write_atomically(path, data)
            except RunnerError as error:
                errors.append(error)

    write(msgspec.json.encode(record), report_dir / RECORD)
    write(junit.render(record), report_dir / JUNIT, junit_xml)
    write(render_page(), report_dir / PAGE)
    if errors:
        raise errors[0]


def read_record(report_dir: Path) -> RunRecord:
    path = report_dir / RECORD
    if not path.is_file():
        raise UsageError(
            f"{report_dir} holds no {RECORD}. Give the folder that a run wrote with --report-dir."
        )
    fix = "Copy it again, or rerun its shard."
    try:
        # The limit for other inputs does not apply: a record is as large as its run's failures make it.
        data = path.read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise UsageError(f"cannot read the record {path}: {error.strerror}. Check the path.") from error
    record = versioned.decode(data, RunRecord, RECORD_VERSION, str(path), fix)
    if not _has_valid_numbers(record):
        raise UsageError(f"{path} is damaged: it holds a number that no run can have. {fix}")
    return record


def may_hold_failure(report_dir: Path, prefix: str) -> bool:
    """Whether some try failed of a case whose id starts with `prefix`. It searches the text, and parses nothing."""
    try:
        start = re.escape(msgspec.json.encode(prefix).removesuffix(b'"'))
        data = (report_dir / RECORD).read_bytes()
    except (OSError, UnicodeError):
        return False
    failing = "|".join(overview.FAILING).encode()
    return bool(re.search(rb'"id":%b(?:[^"\\]|\\.)*+","outcome":"(?:%b)"' % (start, failing), data))


def _has_valid_numbers(record: RunRecord) -> bool:
    attempts = [attempt for result in record.results for attempt in result.attempts]
    times = [
        record.started,
        record.seconds,
        *(time for each in attempts for time in (each.start, each.seconds)),
    ]
    return (
        1 <= record.shard[0] <= record.shard[1] <= _LARGEST_COUNT
        and record.cores >= 1
        and record.signal in (0, ExitCode.INTERRUPTED - 128, ExitCode.TERMINATED - 128)
        and all(abs(time) < _END_OF_TIME for time in times)
        and all(abs(case.seconds) < _END_OF_TIME and case.attempt >= 0 for _, case in record.cases())
    )
