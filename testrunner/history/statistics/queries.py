"""The questions that `stats` answers: what is slow, what is flaky, and what became slower."""

from typing import Any

import numpy as np
import pandas as pd

from testrunner.history.runs import OUTCOMES
from testrunner.history.statistics import step_detection
from testrunner.history.statistics.frames import FAILURES, History
from testrunner.protocol.journal import Outcome

RECENT = 10  # measurements whose median says how long something takes now
CHUNK = 1_000_000  # results that are grouped at once, which bounds the memory
USABLE = [outcome for outcome in OUTCOMES if outcome.has_usable_duration]
CUT_SHORT = [Outcome.CRASHED, Outcome.TIMED_OUT, Outcome.NOT_RUN]
TREND_COLUMNS = ["job", "before", "after", "ratio", "last_fast", "first_slow", "cases_before", "cases_after"]


def slowest_jobs(history: History) -> pd.DataFrame:
    """The jobs by recent median time, slowest first.

    Columns: job, seconds, share, cases, runs, and the recent peaks in bytes: memory, gpu_memory.
    """
    # A project may give pytest some option in every run, so filtered runs stand in where there are no others.
    samples = _job_samples(history, ~history.jobs["filtered"])
    others = ~history.jobs["job"].isin(samples["job"])
    samples = pd.concat([samples, _job_samples(history, others)]) if others.any() else samples
    recent = samples.groupby("job", observed=True).head(RECENT)
    table = recent.groupby("job", observed=True).agg(
        seconds=("seconds", "median"), cases=("cases", "first"), runs=("seconds", "size")
    )
    measured = history.jobs.dropna(subset="memory").groupby("job", observed=True).head(RECENT)
    peaks = measured.groupby("job", observed=True)[["memory", "gpu_memory"]].max().astype("Int64")
    return _ranked(table.join(peaks).reset_index())


def slowest_cases(history: History) -> pd.DataFrame:
    """The cases by recent median time, slowest first. Columns: case, variant, seconds, share, runs."""
    usable = history.has_outcome(USABLE) & history.for_each_result(_comparable(history.jobs, history))
    recent = history.results[:0]
    for start in range(0, len(usable), CHUNK):  # newest first
        part = history.results[start : start + CHUNK]
        lacking = np.bincount(recent["case"], minlength=len(history.names)) < RECENT
        wanted = part[usable[start : start + CHUNK] & lacking[part["case"]]]
        recent = pd.concat([recent, wanted]).groupby("case").head(RECENT)
    table = recent.groupby("case").agg(seconds=("seconds", "median"), runs=("seconds", "size"))
    return _ranked(history.names[["case", "variant"]].join(table, how="inner"))


def _ranked(table: pd.DataFrame) -> pd.DataFrame:
    share = (table["seconds"] / table["seconds"].sum()).fillna(0.0)
    table.insert(list(table.columns).index("seconds") + 1, "share", share)
    return table.sort_values("seconds", ascending=False, kind="stable", ignore_index=True)


def flaky_cases(history: History) -> pd.DataFrame:
    """Cases that passed on a retry, or that both passed and failed on clean checkouts of one commit.

    Columns: case, variant, flakes (runs in which it flaked), runs, rate, commits, last_seen, last_commit.
    """
    runs, results = history.runs, history.results
    case, retried = results["case"].to_numpy(), results["flaky"].to_numpy()
    run = history.for_each_result(history.jobs["run"])
    # Runs share a number when they tested the same code, which is known only of clean checkouts.
    known = runs["clean"] & (runs["commit"] != "")
    code = np.where(known, pd.factorize(runs["commit"])[0], len(runs) + runs.index).astype(np.int64)

    def identity(rows: Any) -> "pd.Series[int]":
        return pd.Series(code[run[rows]] * len(history.names) + case[rows])

    passed, failed = history.has_outcome([Outcome.PASSED]), history.has_outcome(FAILURES)
    suspects = np.zeros(len(history.names), dtype=bool)
    suspects[case[failed]] = True
    failures, passes = identity(failed), identity(passed & suspects[case])
    contradicted = failures.isin(passes[passes.isin(failures)]).to_numpy()
    rows = np.union1d(np.flatnonzero(failed)[contradicted], np.flatnonzero(retried))
    flakes = runs.iloc[run[rows]].assign(case=case[rows])
    table = flakes.groupby("case").agg(
        flakes=("commit", "size"),
        commits=("commit", "nunique"),
        last_seen=("started", "first"),
        last_commit=("commit", "first"),
    )
    table.insert(1, "runs", np.bincount(case[passed | failed], minlength=len(history.names))[table.index])
    table.insert(2, "rate", table["flakes"] / table["runs"])
    named = history.names[["case", "variant"]].join(table, how="inner")
    return named.sort_values(["flakes", "rate"], ascending=False, kind="stable", ignore_index=True)


def timelines(history: History) -> pd.DataFrame:
    """Each job's median time on each commit on which it passed, in the order in which commits first ran.

    Columns: job, commit, seconds, cases.
    """
    samples = _job_samples(history, ~history.jobs["filtered"])
    samples = samples[samples["green"] & samples["clean"] & (samples["commit"] != "")]
    commits = pd.Index(history.runs["commit"][::-1].unique())
    ordered = samples.assign(commit=pd.Categorical(samples["commit"], commits))
    points = ordered.groupby(["job", "commit"], observed=True)
    return points.agg(seconds=("seconds", "median"), cases=("cases", "first")).reset_index()


def slowdowns(points: pd.DataFrame) -> pd.DataFrame:
    """The lasting rises in `timelines`, the largest first. Columns: TREND_COLUMNS."""
    seconds, cases, commits = (points[column].to_numpy() for column in ("seconds", "cases", "commit"))
    series = {
        str(job): np.asarray(rows)
        for job, rows in points.groupby("job", observed=True).indices.items()
        if len(rows) >= 2 * step_detection.LEAST_POINTS
    }
    noises = {job: step_detection.noise(seconds[rows]) for job, rows in series.items()}
    usual = float(np.median(list(noises.values()) or 0))  # a floor, as a short series can look calm by luck
    found: list[tuple[Any, ...]] = []
    for job, rows in series.items():
        for step in step_detection.rises(seconds[rows], max(noises[job], usual)):
            ends = rows[[step.last_fast, step.first_slow]]
            ratio = step.after / max(step.before, 0.001)
            found.append((job, step.before, step.after, ratio, *commits[ends], *cases[ends]))
    found.sort(key=lambda row: row[1] - row[2])
    return pd.DataFrame(found, columns=TREND_COLUMNS)


def _comparable(jobs: pd.DataFrame, history: History) -> "pd.Series[bool]":
    """Mark the rows of each job's usual kind of run: instrumented (coverage, tracing) or not."""
    slowed = pd.Series(history.runs["instrumented"].to_numpy()[jobs["run"]], jobs.index)
    return slowed == (slowed.groupby(jobs["job"], observed=True).transform("mean") > 0.5)


def _job_samples(history: History, wanted: "pd.Series[bool]") -> pd.DataFrame:
    """Each complete measurement among the `wanted` jobs, newest first. Its time is the cases plus one start-up.

    Columns: run, job, commit, clean, green, cases, seconds.
    """
    jobs = history.jobs.join(history.runs[["commit", "clean"]], on="run")
    inside = history.sum_by_job(history.results["seconds"].to_numpy())
    measured = np.where(jobs["cases"] > 0, history.sum_by_job(history.has_outcome(USABLE)), jobs["seconds"])
    whole = (measured > 0) & (history.sum_by_job(history.has_outcome(CUT_SHORT)) == 0) & wanted
    jobs = jobs.assign(
        inside=np.where(jobs["cases"] > 0, inside, jobs["seconds"]),
        green=history.sum_by_job(history.has_outcome(FAILURES)) == 0,
        overhead=jobs["overhead"].where(jobs["cases"] > 0, 0.0).fillna(0.0),
    )[whole]
    jobs = jobs[_comparable(jobs, history)]
    samples = pd.concat([jobs[~jobs["piece"]], _joined(jobs[jobs["piece"]])])
    samples = samples.assign(seconds=samples["inside"] + samples["overhead"]).sort_values(
        "run", kind="stable"
    )
    return samples[["run", "job", "commit", "clean", "green", "cases", "seconds"]]


def _joined(pieces: pd.DataFrame) -> pd.DataFrame:
    """Add up a split job's pieces for each commit. Keeps only totals that cover the module N whole times."""
    how = {
        "run": "min",
        "clean": "all",
        "green": "all",
        "cases": "sum",
        "inside": "sum",
        "overhead": "median",
    }
    joined = pieces.groupby(["job", "commit", "collected"], observed=True).agg(how).reset_index()
    rounds = joined["cases"] / joined["collected"]
    return joined.assign(inside=joined["inside"] / rounds, cases=joined["collected"])[rounds % 1 == 0]
