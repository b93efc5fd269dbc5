"""Printing what `diagnose` has found."""

from collections.abc import Sequence

from testrunner.reporting.findings import Finding, Wording
from testrunner.reporting.terminal import lines
from testrunner.reporting.terminal.lines import BOLD, CYAN, DIM, GREEN, RED, YELLOW, Style
from testrunner.reporting.text import inline, rough_duration

_MOST_ALIKE = 5


def print_finding(found: Finding, words: Wording, difference: str = "", alike: Sequence[str] = ()) -> None:
    """`alike` are further cases for which the same cause holds."""
    style, more = Style.for_stdout(), len(alike) - _MOST_ALIKE
    rows = [
        (
            "Case",
            BOLD,
            [
                f"{found.case}  {difference}".strip(),
                *alike[:_MOST_ALIKE],
                *[f"and {more:,} more"] * (more > 0),
            ],
        ),
        ("Reason", RED, [found.reason]),
        (
            "Finding" if found.is_sure else "Perhaps",
            YELLOW,
            [words.finding, *(f"  {name}" for name in words.names)],
        ),
        ("Evidence", DIM, [words.evidence]),
        (
            "Untried",
            YELLOW,
            [*dict.fromkeys(found.unchecked), *["Give a larger --budget."] * bool(found.unchecked)],
        ),
        (
            "Stuck",
            RED,
            [
                f"{case} was still running after {rough_duration(seconds)}. If it hangs, give --timeout."
                for case, seconds in filter(None, [found.stuck])
            ],
        ),
        ("See it", CYAN, [words.command]),
        ("Repair", GREEN, [words.repair, *(f"  {line}" for line in words.rule.splitlines())]),
    ]
    text = [
        style.line("" if place else label, color, inline(line))
        for label, color, texts in rows
        for place, line in enumerate(filter(None, texts))
    ]
    lines.write([*text, ""])


def print_line(label: str, text: str, seconds: float | None = None, *, is_good: bool = True) -> None:
    lines.write([Style.for_stdout().line(label, GREEN if is_good else RED, inline(text), seconds)])
