"""The report folder of a run or a merge: run.json, junit.xml and report.html."""

from collections.abc import Sequence
from pathlib import Path

import msgspec

from testrunner import files
from testrunner.errors import UsageError
from testrunner.model import RECORD_VERSION, RunRecord, Value
from testrunner.reporting import digest, junit, page

RECORD = "run.json"
JUNIT = "junit.xml"
PAGE = "report.html"


class _Versioned(Value, frozen=True):
    version: int


def write_reports(
    record: RunRecord, report_dir: Path, junit_xml: Path | None, rerun: digest.Rerun = digest.plain_rerun
) -> None:
    _write(record, report_dir, junit_xml)
    files.write_atomically(report_dir / PAGE, page.of_run(record, rerun))


def write_merged(
    records: Sequence[RunRecord], problems: Sequence[str], report_dir: Path, junit_xml: Path | None
) -> RunRecord:
    """Write the shards' records, of which there is at least one, as one run, and return that."""
    merged = digest.join(records, problems)
    _write(merged, report_dir, junit_xml)
    files.write_atomically(report_dir / PAGE, page.of_merge(merged, records))
    return merged


def _write(record: RunRecord, report_dir: Path, junit_xml: Path | None) -> None:
    files.write_atomically(report_dir / RECORD, msgspec.json.encode(record))
    xml = junit.render(record)
    files.write_atomically(report_dir / JUNIT, xml)
    if junit_xml:
        files.write_atomically(junit_xml, xml)


def read_record(report_dir: Path) -> RunRecord:
    path = report_dir / RECORD
    if not path.is_file():
        raise UsageError(
            f"{report_dir} holds no {RECORD}. Give the folder that a run wrote with --report-dir."
        )
    data = files.read_text(path, "the record")
    try:
        version = msgspec.json.decode(data, type=_Versioned).version
        if version > RECORD_VERSION:
            raise UsageError(
                f"{path} has format {version}, and this testrunner reads up to {RECORD_VERSION}. Upgrade it."
            )
        return msgspec.json.decode(data, type=RunRecord)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: {error}. Copy it again, or rerun its shard.") from error
