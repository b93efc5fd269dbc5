"""Printing what `diagnose` has found."""

from collections.abc import Sequence

from testrunner.reporting.findings import Finding, Wording
from testrunner.reporting.terminal import lines
from testrunner.reporting.terminal.lines import BOLD, CYAN, DIM, GREEN, RED, YELLOW, Style
from testrunner.reporting.text import inline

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
        ("Finding", YELLOW, [words.finding, *(f"  {name}" for name in words.names)]),
        ("Evidence", DIM, [words.evidence]),
        ("No time", YELLOW, [f"to try it {text}" for text in dict.fromkeys(found.unchecked)]),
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
