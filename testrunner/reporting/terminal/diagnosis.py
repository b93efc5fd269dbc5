"""Printing what `diagnose` has found."""

from collections.abc import Sequence

from testrunner.reporting.findings import Finding, Wording
from testrunner.reporting.terminal import lines
from testrunner.reporting.terminal.lines import BOLD, CYAN, DIM, GREEN, RED, YELLOW, Style
from testrunner.reporting.text import inline, rough_duration

_MOST_ALIKE = 5


def print_finding(found: Finding, words: Wording, difference: str, alike: Sequence[str]) -> None:
    """`alike` are further cases for which the same cause holds."""
    cases = [f"{found.case}  {difference}".strip(), *alike[:_MOST_ALIKE]]
    if len(alike) > _MOST_ALIKE:
        cases.append(f"and {len(alike) - _MOST_ALIKE:,} more")
    untried = list(dict.fromkeys(found.unchecked))
    if untried and not found.was_interrupted:
        untried.append("Give a larger --budget.")
    stuck = ""
    if found.stuck:
        case, seconds = found.stuck
        stuck = f"{case} was still running after {rough_duration(seconds)}. If it hangs, give --timeout."
    finding = [words.finding, *(f"  {name}" for name in words.names)]
    rows = [
        ("Case", BOLD, cases),
        ("Reason", RED, [found.reason]),
        ("Finding" if found.is_sure else "Perhaps", YELLOW, finding),
        ("Evidence", DIM, [words.evidence]),
        ("Untried", YELLOW, untried),
        ("Stuck", RED, [stuck]),
        ("See it", CYAN, [words.command]),
        ("Repair", GREEN, [words.repair, *(f"  {line}" for line in words.rule.splitlines())]),
    ]
    style = Style.for_stdout()
    text = [
        style.line("" if place else label, color, inline(line))
        for label, color, texts in rows
        for place, line in enumerate(filter(None, texts))
    ]
    lines.write([*text, ""])


def print_line(label: str, text: str, seconds: float | None = None, *, is_good: bool = True) -> None:
    lines.write([Style.for_stdout().line(label, GREEN if is_good else RED, inline(text), seconds)])
