"""One line of progress: redrawn on a terminal, and elsewhere printed now and then."""

import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from testrunner.reporting.terminal import lines
from testrunner.reporting.terminal.lines import CYAN, Style
from testrunner.reporting.text import inline

_REDRAW, _IN_LOGS = 0.1, 15.0  # seconds between two lines


class StatusLine:
    def __init__(self, label: str) -> None:
        """Call `clear` before anything else is printed."""
        self._label, self._style = label, Style.for_stdout()
        self._began = self._shown_at = time.monotonic()
        self._is_drawn = False

    def show(self, text: str) -> None:
        now, redraws = time.monotonic(), lines.on_terminal()
        if now - self._shown_at < (_REDRAW * self._is_drawn if redraws else _IN_LOGS):
            return
        self._shown_at, self._is_drawn = now, redraws
        room = shutil.get_terminal_size().columns - 2 * lines.LABEL_WIDTH - 4 if redraws else None
        line = self._style.line(self._label, CYAN, inline(text)[:room], now - self._began)
        if redraws:
            print(f"\r\x1b[K{line}", end="", flush=True)
        else:
            lines.write([line])

    @contextmanager
    def ticking(self, text: Callable[[], str]) -> Iterator[None]:
        """Keep the line and its clock fresh while the block runs."""
        is_over = threading.Event()

        def tick() -> None:
            while not is_over.wait(_REDRAW):
                self.show(text())

        self.show(text())
        (thread := threading.Thread(target=tick)).start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()

    def clear(self) -> None:
        if self._is_drawn:
            sys.stdout.write("\r\x1b[K")
            self._is_drawn = False
