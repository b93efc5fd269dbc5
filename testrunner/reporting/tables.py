"""The answers of `stats` as a terminal table, CSV, JSON and a page."""

import csv
import io
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from msgspec.structs import replace

from testrunner.model import Value
from testrunner.reporting.pages import html
from testrunner.reporting.terminal.lines import BOLD, Style
from testrunner.reporting.text import duration, inline, size

STATS_VERSION = 1

Row = dict[str, Any]
Topic = Literal["jobs", "cases", "flaky", "trend"]


class JobTimes(Value, frozen=True):
    """One job's time, commit after commit."""

    job: str
    commits: list[str]
    seconds: list[float]


class StatsTable(Value, frozen=True):
    question: Topic
    source: str  # a description of the runs that the table was computed from
    columns: list[str]
    rows: list[Row]
    total: int  # rows before --top cut them
    remark: str = ""
    series: Sequence[JobTimes] = ()


def first(answer: StatsTable, count: int | None) -> StatsTable:
    return replace(answer, rows=answer.rows[:count])


def _name(row: Row) -> str:
    name = row.get("job") or row["case"]
    return inline(f"{name}@{row['variant']}" if row.get("variant") else name)


def _commit_range(row: Row) -> str:
    return inline(f"{row['last_fast'][:10]}..{row['first_slow'][:10]}")


def _cases(row: Row) -> str:
    return f"{row['cases']:,}" if row["cases"] else "-"  # some imported files time only modules


def _case_counts(row: Row) -> str:
    return " -> ".join(f"{count:,}" for count in dict.fromkeys([row["cases_before"], row["cases_after"]]))


Cells = dict[str, Callable[[Row], str]]
_TIMES: Cells = {"Time": lambda row: duration(row["seconds"]), "Share": lambda row: f"{row['share']:.1%}"}
_RUNS: Cells = {"Runs": lambda row: f"{row['runs']:,}"}
_PEAKS = {"Memory": "memory", "GPU memory": "gpu_memory"}
# For each question: its title, and the cells of a row. The name is last, so a long one shifts no column.
VIEWS: dict[Topic, tuple[str, Cells]] = {
    "jobs": ("Slowest jobs", {**_TIMES, "Cases": _cases, **_RUNS, "Job": _name}),
    "cases": ("Slowest cases", {**_TIMES, **_RUNS, "Case": _name}),
    "flaky": (
        "Flaky cases",
        {
            "Flakes": lambda row: f"{row['flakes']:,}",
            **_RUNS,
            "Rate": lambda row: f"{row['rate']:.1%}",
            "Last seen": lambda row: row["last_seen"][:10],
            "Case": _name,
        },
    ),
    "trend": (
        "Jobs that became slower",
        {
            "Before": lambda row: duration(row["before"]),
            "After": lambda row: duration(row["after"]),
            "Change": lambda row: f"{row['ratio']:.1f}x",
            "Cases": _case_counts,
            "Commits": _commit_range,
            "Job": _name,
        },
    ),
}


def _view(answer: StatsTable) -> tuple[str, Cells]:
    """The title and cells, with a column for each kind of memory that some row has used."""
    title, cells = VIEWS[answer.question]
    *front, name = cells.items()
    used = [(heading, key) for heading, key in _PEAKS.items() if any(row.get(key) for row in answer.rows)]
    return title, dict([*front, *((heading, partial(_peak, key)) for heading, key in used), name])


def _peak(key: str, row: Row) -> str:
    return size(row[key]) if row[key] else "-"


def as_lines(answer: StatsTable, style: Style) -> list[str]:
    title, cells = _view(answer)
    text = [style.paint(title, BOLD) + style.aside(inline(answer.source))]
    if answer.rows:
        grid = [list(cells), *([cell(row) for cell in cells.values()] for row in answer.rows)]
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        head, *body = ("  ".join([*map(str.rjust, line[:-1], widths), line[-1]]) for line in grid)
        text += ["", style.paint(head, BOLD), *body]
    closing = " ".join(filter(None, [_cut(answer), answer.remark]))
    return [*text, "", inline(closing)] if closing else text


def _cut(answer: StatsTable) -> str:
    hidden = answer.total - len(answer.rows)
    return f"{hidden:,} more not shown: give --top N." if hidden else ""


def as_json(answer: StatsTable) -> dict[str, object]:
    return {"version": STATS_VERSION, "source": answer.source, "total": answer.total, "rows": answer.rows}


def as_csv(answer: StatsTable) -> bytes:
    def cell(value: object) -> object:
        if not isinstance(value, str):
            return value
        text = inline(value)
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

    output = io.StringIO()
    rows = ([cell(row[column]) for column in answer.columns] for row in answer.rows)
    # Quoted, so that a spreadsheet that splits at semicolons cannot start a new cell inside a name.
    csv.writer(output, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows([answer.columns, *rows])
    return output.getvalue().encode()


def as_page(answer: StatsTable) -> bytes:
    title, cells = _view(answer)
    measure = {"flaky": "flakes", "trend": "ratio"}.get(answer.question, "seconds")
    steps: dict[str, list[Row]] = {}
    for row in answer.rows if answer.question == "trend" else ():
        ends = {
            "from": inline(row["last_fast"]),
            "to": inline(row["first_slow"]),
            "range": _commit_range(row),
        }
        steps.setdefault(row["job"], []).append({"before": row["before"], "after": row["after"], **ends})
    data = {
        "title": title,
        "source": inline(answer.source),
        "remarks": [inline(text) for text in (_cut(answer), answer.remark) if text],
        "headings": list(cells),
        "rows": [
            {"cells": [cell(row) for cell in cells.values()], "size": row[measure]} for row in answer.rows
        ],
        "charts": [
            {
                "name": inline(each.job),
                "commits": [inline(commit) for commit in each.commits],
                "seconds": each.seconds,
                "steps": steps.get(each.job, []),
            }
            for each in answer.series
        ],
    }
    return html.render("stats.js", data)
