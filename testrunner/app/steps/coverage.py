"""The steps of a run that concern coverage: checking its settings, and concluding from the jobs' data."""

import os
import warnings
from dataclasses import replace
from pathlib import Path

from coverage import Coverage, __version__
from coverage.exceptions import CoverageException

from testrunner.app.options import Options
from testrunner.app.workspace import Workspace
from testrunner.errors import UsageError
from testrunner.protocol import coverage_run
from testrunner.protocol.coverage_requests import (
    DATA_FILES,
    REQUEST_FILES,
    CovOptions,
    in_project,
    version_problem,
)
from testrunner.protocol.journal import Outcome
from testrunner.record import RunRecord
from testrunner.reporting import coverage, overview
from testrunner.reporting.text import plural


def check(workspace: Workspace) -> None:
    """Refuse a version or settings with which no test process could start."""
    if problem := version_problem(__version__):
        raise UsageError(problem)
    try:
        with in_project(str(workspace.root)), warnings.catch_warnings(action="ignore"):
            Coverage()
    except (CoverageException, UnicodeError) as error:
        raise UsageError(
            f"coverage.py cannot read its settings: {error}. Correct them, or drop -c."
        ) from error


def conclude(
    workspace: Workspace, options: Options, record: RunRecord, artifacts: Path, report_dir: Path
) -> tuple[list[str], list[str]]:
    """Combine the jobs' data, and return notes and problems. A shard leaves the reports to `merge`."""
    with coverage.collecting() as findings:
        paths = [*artifacts.glob(REQUEST_FILES), *sorted(artifacts.glob(f"*/{REQUEST_FILES}"))]
        requests = [coverage.read_request(path) for path in paths]
        asked = next((r.options for r in requests if r.options != CovOptions()), CovOptions())
        asked = replace(
            asked,
            reports={"html": None, **asked.reports}
            if options.coverage and not options.coverage_run
            else asked.reports,
            append=asked.append or os.environ.get("PYTORCH_COLLECT_COVERAGE") == "1",
        )
        # Each job has a copy of what its server measured, under the same name.
        files = {path.name: path for path in artifacts.glob(f"*/{DATA_FILES}")}
        complete = [path for name, path in sorted(files.items()) if not name.endswith("-journal")]
        lost = coverage.gather(complete, requests, asked, report_dir)

        counts, whole = record.counts(), record.shard[1] == 1
        failed = any(case.blocks for _, case in record.cases())
        reports = whole and not record.signal and not (failed and asked.no_cov_on_fail)
        is_partial = any(each.step == "unchanged" for each in record.omissions)
        judge = bool(counts) and not (counts[Outcome.NOT_RUN] or is_partial)
        if is_partial and counts:
            findings.notes.append("Coverage lacks the unchanged jobs, so its threshold is not checked.")
        if options.coverage_run:
            coverage.export(workspace.root, report_dir, options.coverage_run / coverage_run.DATA_FILE)
        if asked.reports or not options.coverage_run:  # `coverage run` leaves both to `coverage report`
            coverage.publish(workspace.root, report_dir, asked, findings, reports=reports, judge=judge)
        if lost or counts[Outcome.CRASHED] or counts[Outcome.TIMED_OUT]:
            killed = max(len(lost), counts[Outcome.CRASHED] + counts[Outcome.TIMED_OUT])
            findings.notes.append(f"Coverage lacks what ran in {plural(killed, 'killed interpreter')}.")
        if not whole:
            findings.notes.append(overview.SHARD_COVERAGE)
    return findings.notes, findings.problems
