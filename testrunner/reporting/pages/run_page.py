"""The data behind report.html, which assets/report.js draws."""

from collections.abc import Sequence

from testrunner.model import Peaks
from testrunner.record import Attempt, CaseResult, JobResult, RunRecord
from testrunner.reporting import hints, isolation_notes, overview, rerun_commands
from testrunner.reporting.pages import html
from testrunner.reporting.text import inline, printable, size

Data = dict[str, object]


def of_run(record: RunRecord) -> bytes:
    return _render(record, [record], hint=hints.hint(record), missing=[])


def of_merge(merged: RunRecord, shards: Sequence[RunRecord]) -> bytes:
    missing = set(range(1, shards[0].shard[1] + 1)).difference(record.shard[0] for record in shards)
    return _render(merged, shards, hint="", missing=sorted(missing))


def _render(whole: RunRecord, shards: Sequence[RunRecord], hint: str, missing: Sequence[int]) -> bytes:
    rerun = rerun_commands.rerun_in(shards)
    places = {id(result): index for index, result in enumerate(whole.results)}
    data = {
        "verdict": overview.verdict(whole),
        "started": whole.started,
        "seconds": whole.seconds,
        "commit": inline(whole.commit),
        "clean": whole.clean,
        "branch": inline(whole.branch),
        "historyKey": inline(whole.history_key),
        "problems": overview.problems(whole),
        "notes": [inline(note) for note in (*whole.notes, *isolation_notes.notes(whole))],
        "hint": hint,
        "statuses": overview.STATUSES,
        "failing": overview.FAILING,
        "shards": [_shard(record) for record in shards],
        "missing": missing,
        "failures": [
            {"job": places[id(result)], **_failure(result, case, rerun)}
            for result, case in overview.failures(whole)
        ],
        "warnings": [(printable(each.text), inline(each.place), each.count) for each in whole.warnings],
        "omissions": [(inline(each.name), inline(each.reason)) for each in whole.omissions],
    }
    return html.render("report.js", data)


def _shard(record: RunRecord) -> Data:
    return {
        "index": record.shard[0],
        "count": record.shard[1],
        "cores": record.cores,
        "folder": inline(record.rerun_command.folder),
        "seconds": record.seconds,
        "planned": overview.expected_seconds(record),
        "jobs": [_job(result) for result in record.results],
    }


def _job(result: JobResult) -> Data:
    job = result.job
    peaks = result.peaks or Peaks()
    why = " and ".join(isolation_notes.why_alone(result))
    return {
        "name": inline(job.id),
        "label": inline(job.id.removeprefix(job.module.rpartition("/")[0] + "/")),
        "planned": round(job.estimate, 3),
        "seconds": round(sum(attempt.seconds for attempt in result.attempts), 3),
        "status": overview.job_status(overview.tally(result.cases)),
        "memory": _amount(peaks.memory),
        "gpuMemory": _amount(peaks.gpu_memory),
        "remark": inline(f"{why}, so the job ran again alone") if why else "",
        "attempts": [_attempt(attempt) for attempt in result.attempts],
        "cases": [
            (
                overview.case_name(job, case),
                overview.status(case),
                round(case.seconds, 3),
                overview.reason(case),
            )
            for case in result.cases
        ],
    }


def _amount(count: int) -> Data | None:
    return {"bytes": count, "text": size(count)} if count else None


def _attempt(attempt: Attempt) -> Data:
    peaks = attempt.peaks or Peaks()
    facts = [
        overview.PURPOSES[attempt.purpose],
        peaks.memory and f"peak memory {size(peaks.memory)}",
        peaks.gpu_memory and f"peak GPU memory {size(peaks.gpu_memory)}",
        attempt.note and f"{'started cold' if attempt.forked else 'spawned'}: {attempt.note}",
        attempt.ending,
        *(f"ended leftover {process}" for process in attempt.leftovers),
    ]
    return {
        "start": round(attempt.start, 3),
        "seconds": round(attempt.seconds, 3),
        "worker": inline(attempt.worker),
        "lane": attempt.lane,
        "cores": attempt.cores,
        "gaveWay": attempt.gave_way,
        "facts": [inline(fact) for fact in facts if fact],
    }


def _failure(result: JobResult, case: CaseResult, rerun: rerun_commands.Rerun) -> Data:
    """The data for one failure, with a tab for each rank of each failed try, the last try first."""
    tries = [*case.earlier, case]
    tabs = []
    for number, each in reversed(list(enumerate(tries, 1))):
        for section in overview.sections(each) if each.outcome.is_failure else ():
            title = ", ".join(filter(None, [f"try {number}" if case.earlier else "", section.title]))
            tabs.append({"title": title or "verdict", "detail": section.detail, "output": section.output})
    used = sorted({each.attempt for each in tries if each.attempt < len(result.attempts)})
    return {
        "name": overview.case_name(result.job, case),
        "status": overview.status(case),
        "seconds": case.seconds,
        "reason": overview.reason(case),
        "remarks": overview.remarks(result.job, case, overview.purposes(result)),
        "rerun": inline(rerun(result.job, case)),
        "tabs": tabs,
        "logs": _logs([result.attempts[index] for index in used]),
    }


def _logs(attempts: Sequence[Attempt]) -> list[tuple[str, str]]:
    """A short label and the path of each process's log."""
    found = []
    for number, attempt in enumerate(attempts, 1):
        for rank, path in enumerate(attempt.logs):
            parts = [f"try {number}"] * (len(attempts) > 1) + [f"rank {rank}"] * (len(attempt.logs) > 1)
            found.append((", ".join(parts) or "open", inline(path)))
    return found
