"""What a run tells GitHub Actions: annotations on failures, a step summary, and a plan's matrix."""

import html
import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from testrunner.errors import RunnerError, UsageError
from testrunner.model import Job
from testrunner.protocol.case_ids import module_of
from testrunner.record import CaseResult, RunRecord
from testrunner.reporting import overview, text

ANNOTATIONS = 10  # GitHub shows no more errors for one step
DETAILED = 20  # failures in the summary, which must stay under GitHub's 1 MiB
DETAIL_CHARACTERS = 3000
MATRIX_LIMIT = 256


def publish(record: RunRecord, root: Path, environ: Mapping[str, str]) -> None:
    if environ.get("GITHUB_ACTIONS") != "true":
        return
    failures = [(job, case) for job, case in record.cases() if case.outcome.is_failure and case.blocks]
    checkout = Path(environ.get("GITHUB_WORKSPACE") or root).resolve()
    folder = root.resolve().relative_to(checkout) if root.resolve().is_relative_to(checkout) else Path()
    errors = [_command(problem, title="testrunner") for problem in record.problems]
    errors += [_annotation(job, case, folder) for job, case in failures[:ANNOTATIONS]]
    for line in errors[:ANNOTATIONS]:
        print(line)
    try:
        _append(environ.get("GITHUB_STEP_SUMMARY"), "\n".join(_summary(record, failures)) + "\n\n")
    except RunnerError as error:
        print(f"warning: {error}", file=sys.stderr)


def check_matrix(count: int, environ: Mapping[str, str]) -> None:
    if count > MATRIX_LIMIT and environ.get("GITHUB_OUTPUT"):
        raise UsageError(
            f"{count} shards are over GitHub's limit of {MATRIX_LIMIT} jobs in a matrix. Ask for fewer."
        )


def set_matrix(plan: str, count: int, environ: Mapping[str, str]) -> None:
    matrix = json.dumps({"shard": list(range(1, count + 1))})
    _append(environ.get("GITHUB_OUTPUT"), f"plan={plan}\nshards={count}\nmatrix={matrix}\n")


def _append(path: str | None, content: str) -> None:
    if not path:
        return
    try:
        with open(path, "a", encoding="utf-8") as stream:
            stream.write(content)
    except OSError as error:
        raise RunnerError(f"cannot write {path}: {error.strerror}.") from error


def _annotation(job: Job, case: CaseResult, folder: Path) -> str:
    place = {"file": (folder / module_of(case.id)).as_posix()}
    if case.line:
        place["line"] = str(case.line)
    return _command(_explanation(case), **place, title=overview.case_name(job, case))


def _command(message: str, **properties: str) -> str:
    """An `::error` workflow command, escaped as actions/toolkit does so that text cannot inject another."""

    def escaped(value: str, special: str) -> str:
        return text.printable(value).translate({ord(mark): f"%{ord(mark):02X}" for mark in special})

    settings = ",".join(name + "=" + escaped(value, "%\r\n:,") for name, value in properties.items())
    return f"::error {settings}::" + escaped(message, "%\r\n")


def _explanation(case: CaseResult) -> str:
    detail = case.detail or next((rank.detail for rank in case.ranks), "")
    return f"{case.reason[:DETAIL_CHARACTERS] or case.outcome}\n\n{detail[-DETAIL_CHARACTERS:]}".strip()


def _summary(record: RunRecord, failures: list[tuple[Job, CaseResult]]) -> Iterator[str]:
    tally = overview.describe(overview.tally_run(record))
    yield f"### {overview.verdict(record)}: {tally} in {text.duration(record.seconds)}\n"
    for sentence in (*record.problems, *record.notes)[:DETAILED]:
        yield f"<p>{_html(sentence[:DETAIL_CHARACTERS])}</p>"
    for job, case in failures[:DETAILED]:
        name = _html(overview.case_name(job, case)[:300])
        yield (
            f"<details><summary><b>{case.outcome}</b> <code>{name}</code></summary>"
            f"<pre>{_html(_explanation(case))}</pre></details>"
        )
    if len(failures) > DETAILED:
        yield f"<p>{len(failures) - DETAILED} more failures are in the report.</p>"


def _html(value: str) -> str:
    """Escape text as HTML on one line, because GitHub goes back to Markdown after an empty line."""
    return html.escape(text.printable(value)).replace("\r", "").replace("\n", "&#10;")
