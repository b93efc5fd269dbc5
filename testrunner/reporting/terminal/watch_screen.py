"""What `watch` prints around each run."""

import sys
from collections.abc import Mapping

from testrunner.reporting.terminal import lines
from testrunner.reporting.terminal.lines import BOLD, CYAN, DIM, GREEN, RED, YELLOW, Style
from testrunner.reporting.text import inline, plural

_MOST_FAILURES = 8
_CLEAR = "\x1b[H\x1b[2J"


class Screen:
    def __init__(self) -> None:
        self._style = Style.for_stdout()

    def before_run(self, label: str, cause: str, failures: Mapping[str, str]) -> None:
        sys.stdout.write(_CLEAR if lines.on_terminal() else "\n")
        lines.write([self._style.line(label, BOLD, inline(cause)), *self._failures(failures)])

    def after_run(self, still_failing: Mapping[str, str], gone: int, *, was_stopped: bool) -> None:
        """`still_failing` are earlier failures that have not run again. `gone` counts those that are over."""
        line = self._style.line
        cleared = [line("Cleared", GREEN, plural(gone, "earlier failure"))] * bool(gone)
        stopped = [line("Stopped", YELLOW, "Enter runs the rest")] * was_stopped
        lines.write([*stopped, *cleared, *self._failures(still_failing)])

    def status(self, scope: str, *, has_failures: bool, has_keys: bool) -> None:
        keys = ["a all", *["f failures only", "d debug"] * has_failures, "/ filter", "q quit"]
        text = "  ".join(self._style.paint(key[0], BOLD) + self._style.paint(key[1:], DIM) for key in keys)
        lines.write([self._style.line("Watching", CYAN, inline(scope) + f"   {text}" * has_keys)])

    def ask_for_filter(self) -> None:
        sys.stdout.write(self._style.line("Filter", CYAN, "a path, or words as for -k; empty for none: "))
        sys.stdout.flush()

    def _failures(self, failures: Mapping[str, str]) -> list[str]:
        style, text = self._style, []
        for case, reason in list(failures.items())[:_MOST_FAILURES]:
            taken = lines.LABEL_WIDTH + len(inline(case)) + 4
            room = style.width - taken if style.width else lines.LONGEST_REASON
            text.append(style.entry("Failing", RED, case, reason[:room] if room > 10 else ""))
        if len(failures) > _MOST_FAILURES:
            text.append(style.line("", DIM, f"and {plural(len(failures) - _MOST_FAILURES, 'more failure')}"))
        return text
