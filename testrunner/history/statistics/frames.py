"""Stored runs as pandas tables, compact enough for ten million results."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from testrunner.history.runs import OUTCOMES, StoredRun
from testrunner.protocol.case_ids import module_of
from testrunner.protocol.journal import Outcome

FAILURES = [outcome for outcome in OUTCOMES if outcome.is_failure]
RUN_COLUMNS = ["id", "started", "commit", "branch", "clean", "instrumented"]
JOB_TYPES = {
    "run": "int32",
    "job": "category",
    "module": "category",
    "variant": "category",
    "cases": "int64",
    "collected": "int64",
    "seconds": "float64",
    "overhead": "float64",
    "piece": "bool",
    "filtered": "bool",
    "memory": "float64",  # the peak in bytes, or NaN
    "gpu_memory": "float64",
}
_job_fields = attrgetter("key", *list(JOB_TYPES)[2:-2])


@dataclass(frozen=True)
class History:
    """Four tables, newest run first. Their columns `run` and `case` are positions in `runs` and `names`."""

    runs: pd.DataFrame  # RUN_COLUMNS
    jobs: pd.DataFrame  # JOB_TYPES; each job owns the next `cases` rows of `results`
    results: pd.DataFrame  # case, outcome (an index into OUTCOMES), seconds, flaky
    names: pd.DataFrame  # case, module, variant

    def for_each_result(self, of_jobs: "pd.Series[Any] | NDArray[Any]") -> NDArray[Any]:
        """Turn one value for each job into one for each result, by repeating it for the job's cases."""
        return np.repeat(np.asarray(of_jobs), self.jobs["cases"].to_numpy())

    def sum_by_job(self, of_results: NDArray[Any]) -> NDArray[np.float64]:
        counts = self.jobs["cases"].to_numpy()
        sums = np.zeros(len(counts))
        starts = (counts.cumsum() - counts)[counts > 0]
        sums[counts > 0] = np.add.reduceat(of_results, starts, dtype=np.float32)
        return sums

    def has_outcome(self, wanted: list[Outcome]) -> NDArray[np.bool_]:
        table: NDArray[np.bool_] = np.isin(OUTCOMES, wanted)
        return table[self.results["outcome"].to_numpy()]


class _Numbering:
    """Gives each (case, variant) a number. If a job has the same ids as last time, its numbers are reused."""

    def __init__(self) -> None:
        self.numbers: dict[tuple[str, str], int] = {}
        self._last: dict[str, tuple[tuple[str, ...], array[int]]] = {}

    def of(self, key: str, variant: str, ids: tuple[str, ...]) -> "array[int]":
        last = self._last.get(key)
        if last is None or last[0] != ids:
            numbers = [self.numbers.setdefault((case, variant), len(self.numbers)) for case in ids]
            last = self._last[key] = ids, array("i", numbers)
        return last[1]


def tabulate(newest_first: Iterable[StoredRun]) -> History:
    runs, jobs, flaky_rows = [], [], []
    cases, outcomes, seconds = array("i"), bytearray(), bytearray()
    numbering = _Numbering()
    for number, run in enumerate(newest_first):
        runs.append((run.id, run.started, run.commit, run.branch, run.clean, run.instrumented))
        flaky_rows += [len(outcomes) + row for row in run.flaky]
        outcomes += run.outcomes
        seconds += run.seconds
        start = 0
        for job in run.jobs:
            cases += numbering.of(job.key, job.variant, run.ids[start : start + job.cases])
            start += job.cases
            peaks = (job.peaks.memory, job.peaks.gpu_memory) if job.peaks else (np.nan, np.nan)
            jobs.append((number, *_job_fields(job), *peaks))
    flaky = np.zeros(len(outcomes), dtype=bool)
    flaky[flaky_rows] = True
    results = {
        "case": np.frombuffer(cases, np.intc),
        "outcome": np.frombuffer(outcomes, np.int8),
        "seconds": np.frombuffer(seconds, "<f4"),
        "flaky": flaky,
    }
    run_table = pd.DataFrame(runs, columns=RUN_COLUMNS).astype({"clean": bool, "instrumented": bool})
    run_table["started"] = pd.to_datetime(run_table["started"].astype(float), unit="s", utc=True).dt.floor(
        "s"
    )
    names = [(case, module_of(case), variant) for case, variant in numbering.numbers]
    return History(
        run_table,
        pd.DataFrame(jobs, columns=list(JOB_TYPES)).astype(JOB_TYPES),
        pd.DataFrame(results, copy=False),
        pd.DataFrame(names, columns=["case", "module", "variant"]),
    )


def case_frame(history: History) -> pd.DataFrame:
    """One row for each result, with names in place of positions."""
    results = history.results
    columns = {
        **_looked_up(
            history.runs.rename(columns={"id": "run"}), history.for_each_result(history.jobs["run"])
        ),
        **_looked_up(history.names[["module", "variant", "case"]], results["case"].to_numpy()),
        "outcome": pd.Categorical.from_codes(results["outcome"], pd.Index(map(str, OUTCOMES))),
        "seconds": results["seconds"],
        "flaky": results["flaky"],
    }
    return pd.DataFrame(columns, copy=False)


def job_frame(history: History) -> pd.DataFrame:
    """One row for each job of each run."""
    jobs = history.jobs
    failed = history.sum_by_job(history.has_outcome(FAILURES))
    runs = pd.DataFrame(_looked_up(history.runs.rename(columns={"id": "run"}), jobs["run"].to_numpy()))
    own = jobs[["job", "module", "variant", "piece", "filtered", "seconds", "cases", "memory", "gpu_memory"]]
    return pd.concat([runs, own], axis=1).assign(failed=failed.astype(int))


def _looked_up(table: pd.DataFrame, positions: NDArray[Any]) -> dict[str, object]:
    """The table's columns at the rows `positions`. Text becomes categorical, which saves memory."""
    return {
        str(name): (column.astype("category") if column.dtype.kind == "O" else column).array[positions]
        for name, column in table.items()
    }
