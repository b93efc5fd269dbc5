"""Running the query for a `stats` topic, and turning its data frame into a table for the reports."""

import msgspec
import pandas as pd

from testrunner.history.statistics import queries, step_detection
from testrunner.history.statistics.frames import History
from testrunner.reporting.tables import JobTimes, Row, StatsTable, Topic

CHARTS = 10  # if no job became slower, this many of the longest jobs get a chart
NOTHING_MEASURED = "Nothing was measured yet. That takes a run in which cases pass."


def answer(history: History, question: Topic, source: str, charts: bool) -> StatsTable:
    series = []
    match question:
        case "jobs":
            table = queries.slowest_jobs(history)
            remark = NOTHING_MEASURED if table.empty else "For single cases, give --cases."
        case "cases":
            table = queries.slowest_cases(history)
            remark = "No case has passed yet." if table.empty else ""
        case "flaky":
            table = queries.flaky_cases(history)
            remark = "No case has both passed and failed on one commit." if table.empty else ""
        case "trend":
            points = queries.timelines(history)
            table = queries.slowdowns(points)
            remark = _no_trend(points) if table.empty else "Give a range to git log to list its commits."
            series = _series(points, table) if charts else []
    return StatsTable(question, source, list(table.columns), _rows(table), len(table), remark, series)


def _no_trend(points: pd.DataFrame) -> str:
    commits, needed = points["commit"].nunique(), 2 * step_detection.LEAST_POINTS
    if commits < needed:
        return (
            f"A trend needs passing runs on clean checkouts of {needed} commits. There are {commits} so far."
        )
    return f"No job became slower in these {commits:,} commits."


def _series(points: pd.DataFrame, slower: pd.DataFrame) -> list[JobTimes]:
    by_job = points.groupby("job", observed=True)
    jobs = by_job["seconds"].last().nlargest(CHARTS).index if slower.empty else slower["job"].unique()
    groups = {job: by_job.get_group(job) for job in jobs}
    return [
        JobTimes(job, list(own["commit"]), own["seconds"].round(3).tolist()) for job, own in groups.items()
    ]


def _rows(table: pd.DataFrame) -> list[Row]:
    """Convert the data frame to rows of plain Python values, with times in ISO format."""
    text = table.to_json(orient="records", date_format="iso", date_unit="s", double_precision=4)
    return msgspec.json.decode(text, type=list[Row])
