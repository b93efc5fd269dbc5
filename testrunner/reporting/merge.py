"""Proving, from the shards' records alone, that every planned case ran exactly once."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

from testrunner.model import Job
from testrunner.record import JobResult, RunRecord

Fingerprint = Callable[[Iterable[Iterable[Job]]], str]  # of each shard's jobs, as in a plan's id
Digest = Callable[[list[str]], str]  # of case ids, as in a job's result


class Report(NamedTuple):
    place: str
    record: RunRecord


class Proof(NamedTuple):
    reports: list[Report]  # the latest attempt of each shard, in shard order
    problems: list[str]  # gaps, each of which fails the merge
    notes: list[str]


def verify(reports: Sequence[Report], fingerprint: Fingerprint, digest: Digest) -> Proof:
    """Check one or more shard reports for gaps. The plan that most shards followed is taken as right."""
    ordered = sorted(reports, key=lambda report: (report.record.started, report.place))
    votes = Counter(run for run, _ in {(_run_key(r.record), r.record.shard) for r in ordered})
    model = max(reversed(ordered), key=lambda report: votes[_run_key(report.record)]).record
    proof = Proof([], [], [])
    attempts: dict[int, list[Report]] = {number: [] for number in range(1, model.shard[1] + 1)}
    from_other_plans = []
    for report in ordered:
        if _run_key(report.record) == _run_key(model) and report.record.shard[0] in attempts:
            attempts[report.record.shard[0]].append(report)
        else:
            from_other_plans.append(report)
    proof.problems.extend(_describe_mismatch(report, model) for report in from_other_plans)
    for number, tries in attempts.items():
        _choose_latest(f"Shard {number} of {len(attempts)}", tries, proof)

    if len(proof.reports) == len(attempts):
        shards = [[result.job for result in report.record.results] for report in proof.reports]
        if fingerprint(shards) != model.plan.partition("-")[0]:
            proof.problems.append(f"The jobs in the reports are not those of plan {model.plan}.")
        by_key: dict[str, list[JobResult]] = {}
        for report in proof.reports:
            for result in report.record.results:
                by_key.setdefault(result.job.key, []).append(result)
        for key, results in by_key.items():
            _check_cases(key, results, digest, proof)
    return proof


def _run_key(record: RunRecord) -> tuple[str, int, str, str]:
    """What the shards of one run have in common."""
    return record.plan, record.shard[1], record.commit, record.history_key


def _describe_mismatch(report: Report, model: RunRecord) -> str:
    labels = ("plan", "shard count", "commit", "history key")
    differences = [
        f"its {label} is {theirs or 'unknown'}, not {ours or 'unknown'}"
        for label, theirs, ours in zip(labels, _run_key(report.record), _run_key(model), strict=True)
        if theirs != ours
    ]
    return (
        f"Shard {report.record.shard[0]} in {report.place} is from another plan: {'; '.join(differences)}. "
        "Run all shards on one commit, with the same options."
    )


def _choose_latest(shard: str, attempts: list[Report], proof: Proof) -> None:
    """Add a shard's latest report to `proof`. No report, a duplicate or overlapping runs are problems."""
    if not attempts:
        proof.problems.append(f"{shard} is missing. Run it, or give its report folder.")
        return
    for earlier, later in pairwise(attempts):
        places = f"{earlier.place} and {later.place}"
        if earlier.record.id == later.record.id:
            proof.problems.append(f"{shard} is doubled: {places} hold the same run. Give it once.")
        elif later.record.started < earlier.record.started + earlier.record.seconds:
            proof.problems.append(f"{shard} is doubled: {places} ran at the same time. Check each --shard.")
        else:
            proof.notes.append(f"{shard} was rerun: {later.place} replaces {earlier.place}.")
    proof.reports.append(attempts[-1])
    if attempts[-1].record.signal:
        proof.problems.append(f"{shard} in {attempts[-1].place} was cancelled. Rerun it.")


def _check_cases(key: str, results: list[JobResult], digest: Digest, proof: Proof) -> None:
    """Compare the cases that a job's pieces ran with those that they collected."""
    rest = next((result for result in results if result.job.piece and result.job.piece.rest), results[0])
    if not any(result.collected for result in results) or any(map(_stopped_early, results)):
        return
    ran = [case.id for case in rest.cases] if len(results) == 1 else _cases_of_pieces(results)
    # Ids that differ only in a secret are equal once it is masked.
    if twice := [case for case, count in Counter(ran).items() if count > 1 and "***" not in case]:
        proof.problems.append(f"{key}: {len(twice)} of its cases ran more than once, such as {twice[0]}.")
    elif len({result.digest for result in results}) > 1:
        # If ids differ between processes, the `rest` piece runs them all, so its digest is the proof.
        if len({result.collected for result in results}) == 1 and digest(ran) == rest.digest:
            proof.notes.append(f"{key} has case ids that differ between shards. Set `split = false` for it.")
        else:
            proof.problems.append(
                f"{key} was split, and its shards collected different cases, so some may not have run. "
                "Make its cases the same on every machine, or set `split = false` for it."
            )
    elif len(ran) < rest.collected:
        proof.problems.append(f"{key}: the shards account for {len(ran)} of its {rest.collected} cases.")


def _stopped_early(result: JobResult) -> bool:
    """Whether the job failed before it collected any case, which already fails the merge."""
    return not result.collected and any(case.blocks for case in result.cases)


def _cases_of_pieces(results: list[JobResult]) -> list[str]:
    """The ids that the pieces ran, except a whole module's or class's failure or skip, which each repeats."""
    unpassed = [{case.id for case in r.cases if not case.outcome.has_usable_duration} for r in results]
    repeated = set.intersection(*unpassed) | set(results[0].job.modules)
    return [case.id for result in results for case in result.cases if case.id not in repeated]
