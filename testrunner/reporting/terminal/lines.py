"""The look of terminal output: a colored label, a time and a name on each line."""

import io
import os
import re
import shutil
import sys
from collections import Counter
from collections.abc import Sequence

from testrunner.model import Job
from testrunner.record import CaseResult, JobResult, Purpose
from testrunner.reporting import overview
from testrunner.reporting.text import duration, inline

RED, GREEN, YELLOW, CYAN, BOLD, DIM = "1;31", "1;32", "1;33", "36", "1", "2"
LABEL_WIDTH = 8
LONGEST_REASON = 160
INDENT = "    "
NEXT_LINE = "\n" + " " * (LABEL_WIDTH - 1)
STATUS_LABELS = {
    "passed": ("PASS", GREEN),
    "failed": ("FAIL", RED),
    "errored": ("ERROR", RED),
    "crashed": ("CRASH", RED),
    "timed out": ("TIMEOUT", RED),
    "not run": ("NOT RUN", YELLOW),
    "flaky": ("FLAKY", YELLOW),
    "quarantined": ("QUARANT", YELLOW),
    "xfailed": ("XFAIL", CYAN),
    "skipped": ("SKIP", CYAN),
}


def on_terminal() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def write(lines: Sequence[str]) -> None:
    """Print the lines and flush, since a CI log shows only what is flushed."""
    text = "".join(f"{line}\n" for line in lines)
    if os.environ.get("GITHUB_ACTIONS"):
        # Escape `::command` after any indentation and `##[command]` anywhere, which GitHub would execute.
        text = re.sub(r"(?m)^((?:[^\S\n]|\x1b\[[0-9;]*m)*):(?=:)", r"\1\\x3a", text).replace("##[", r"##\x5b")
    sys.stdout.write(text)
    sys.stdout.flush()


class Style:
    """Formats lines. Callers must escape control characters in what they give to `line`, `aside` and `paint`."""

    def __init__(self, color: bool, width: int = 0) -> None:
        self.color = color
        self.width = width  # 0 where lines are not wrapped

    @classmethod
    def for_stdout(cls) -> "Style":
        """The style for standard output. Also sets the stream up for colors and unencodable characters."""
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        if sys.platform == "win32":
            import colorama  # pytest depends on it there

            colorama.just_fix_windows_console()
        color = not os.environ.get("NO_COLOR") and (on_terminal() or bool(os.environ.get("FORCE_COLOR")))
        return cls(color, shutil.get_terminal_size().columns if on_terminal() else 0)

    def paint(self, text: str, code: str) -> str:
        return f"\x1b[{code}m{text}\x1b[0m" if self.color else text

    def line(self, label: str, code: str, text: str, seconds: float | None = None) -> str:
        clock = "" if seconds is None else self.paint(f"[{duration(seconds):>6}] ", DIM)
        return f"{self.paint(label.rjust(LABEL_WIDTH), code)} {clock}{text}"

    def aside(self, text: str) -> str:
        return self.paint(f"  {text}", DIM) if text else ""

    def entry(self, label: str, code: str, name: str, remark: str, seconds: float | None = None) -> str:
        """A line with a name and a dim remark on it. It escapes both."""
        return self.line(label, code, inline(name) + self.aside(inline(remark)), seconds)

    def note(self, text: str) -> str:
        return self.line("Note", CYAN, inline(text))

    def counts(self, counts: Counter[str]) -> str:
        return overview.describe(counts, lambda text, status: self.paint(text, STATUS_LABELS[status][1]))

    def case(self, job: Job, case: CaseResult, explain: bool = True, label: str = "") -> str:
        """A case's line with the start of its reason, which moves to the next line on a narrow terminal."""
        usual, code = STATUS_LABELS[overview.status(case)]
        name, why = overview.case_name(job, case), overview.reason(case) if explain else ""
        longest = LONGEST_REASON
        if why and self._overflows(name, why[:longest]):
            name += NEXT_LINE
            longest = max(40, self.width - LABEL_WIDTH - 1)
        short = why if len(why) <= longest else f"{why[: longest - 3]}..."
        return self.line(label or usual, YELLOW if label else code, name + self.aside(short), case.seconds)

    def job(self, result: JobResult) -> str:
        counts, name = overview.tally(result.cases), inline(result.job.id)
        if self._overflows(name, overview.describe(counts)):
            name += NEXT_LINE
        label, code = STATUS_LABELS[overview.job_status(counts)]
        return self.line(label, code, f"{name}  {self.counts(counts)}", overview.span(result))

    def _overflows(self, name: str, rest: str) -> bool:
        return 0 < self.width < LABEL_WIDTH + len(f" [ 0.00s] {name}  {rest}")

    def failure(self, job: Job, case: CaseResult, purposes: Sequence[Purpose], rerun: str) -> list[str]:
        """The full report of a failed case. For a flaky case, it shows the last failed try."""
        shown = case.earlier[-1] if case.flaky else case
        sections = overview.sections(shown)
        told = not case.flaky and any(case.reason in section.detail for section in sections[:1])
        lines = [self.case(job, case, explain=not told)]
        for section in sections:
            if section.title:
                lines.append(INDENT + self.paint(f"--- {section.title} ---", BOLD))
            lines += [INDENT + self._traceback_line(line) for line in section.detail.splitlines()]
            if section.output:
                if not section.output.startswith("---"):  # pytest's own headings
                    lines.append(INDENT + self.paint("--- output ---", DIM))
                lines += [INDENT + line for line in section.output.splitlines()]
        lines += [self.line("Note", YELLOW, remark) for remark in overview.remarks(job, case, purposes)]
        return [*lines, self.line("Rerun", CYAN, inline(rerun)), ""]

    def _traceback_line(self, line: str) -> str:
        if line.startswith("E "):
            return self.paint(line, RED)
        return self.paint(line, BOLD) if line.startswith("> ") else line
