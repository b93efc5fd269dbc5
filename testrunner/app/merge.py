"""Making one verdict, one set of reports and one coverage total from all shards."""

import os
from pathlib import Path

from testrunner.app.options import Options
from testrunner.app.steps import report_folder, run_history, secrets
from testrunner.app.workspace import Workspace
from testrunner.errors import ExitCode, RunnerError, UsageError
from testrunner.history import runs
from testrunner.planning import linked_modules
from testrunner.planning.sharding import fingerprint
from testrunner.protocol import case_ids
from testrunner.reporting import folder, github, logs, merge
from testrunner.reporting.merge import Report
from testrunner.reporting.terminal import summary


class NothingToMerge(RunnerError):
    exit_code = ExitCode.FAILED


def merge_reports(folders: list[Path], report_dir: Path | None, junit_xml: Path | None) -> int:
    workspace = Workspace.open()
    report_dir = report_dir or workspace.state / "merged"
    if report_dir.resolve() in [path.resolve() for path in folders]:
        raise UsageError(f"{report_dir} is both read and written. Give another --report-dir.")
    report_folder.prepare(workspace.state, "", report_dir, [junit_xml])
    reports, problems = _read(folders, report_dir)
    if not reports:
        raise NothingToMerge(f"every shard is missing. {' '.join(problems)}")
    chosen, gaps, notes = merge.verify(reports, fingerprint, lambda ids: case_ids.digest(sorted(ids)))
    problems += gaps
    if measured := [path for report in chosen if (path := Path(report.place, "coverage")).is_dir()]:
        from testrunner.reporting import coverage

        totals, shortfalls = coverage.combine(workspace.root, measured, report_dir)
        notes += totals
        problems += shortfalls
    problems += [
        f"{report.place} has lost its coverage data. Copy all of that folder."
        if report.record.has_coverage
        else f"{report.place} holds no coverage data, though other shards do."
        for report in chosen
        if Path(report.place, "coverage") not in measured
        and (measured or report.record.has_coverage)
        and any(result.attempts for result in report.record.results)
    ]
    records = []
    for report in chosen:
        with_logs, lost = logs.copy(report.record, Path(report.place), report_dir)
        records.append(with_logs)
        notes += lost
    missed = linked_modules.missed(pair for record in records for pair in record.cases())
    problems += [text for text in missed if not any(text in record.problems for record in records)]
    notes += run_history.try_to_keep(workspace, [runs.condense(record) for record in records])
    problems, notes = secrets.masker(workspace, Options()).value((problems, notes))
    record = folder.write_merged(records, problems, report_dir, junit_xml, notes)
    github.publish(record, workspace.root, os.environ)
    summary.print_merged(record, records, report_dir, notes)
    return ExitCode.FAILED if problems else record.exit_code


def _read(given: list[Path], output: Path) -> tuple[list[Report], list[str]]:
    """Return the reports in these folders, and a message for each folder whose report cannot be read."""
    reports, problems = [], []
    for path in given:
        inside = [] if (path / "run.json").exists() else sorted(path.glob("*/run.json"))
        for place in [file.parent for file in inside] or [path]:
            if place.resolve() == output.resolve():
                continue  # an earlier merge's own result
            try:
                reports.append(Report(str(place), folder.read_record(place)))
            except RunnerError as error:
                problems.append(f"No report: {error}")
    return reports, problems
