"""The live display: finished lines scroll above a progress bar and the running jobs."""

import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from testrunner import events
from testrunner.reporting import overview
from testrunner.reporting.terminal import lines
from testrunner.reporting.terminal.lines import BOLD, CYAN, DIM, GREEN, RED, Style
from testrunner.reporting.terminal.progress import RunStatus, RunTracker
from testrunner.reporting.text import inline, rough_duration

if TYPE_CHECKING:
    from rich.live import Live

DELAY = 0.7  # a run that ends sooner never pays for importing rich
TICK = 0.2
MOST_ROWS = 12


class LiveDisplay:
    """Draws from its own thread, which takes the lines to print in batches."""

    def __init__(self, style: Style, started: events.RunStarted) -> None:
        self._style = style
        self._progress = RunTracker(started)
        self._began = time.monotonic()
        self._pending: list[str] | None = None  # None while nothing is drawn
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="display", daemon=True)
        self._thread.start()

    def follow(self, event: events.Event) -> None:
        with self._lock:
            self._progress.follow(event, time.monotonic() - self._began)

    def write(self, text: Sequence[str]) -> None:
        with self._lock:
            if self._pending is None:
                lines.write(text)
            else:
                self._pending += text

    def close(self) -> None:
        self._closing.set()
        self._thread.join()
        lines.write(self._pending or ())

    def _run(self) -> None:
        if self._closing.wait(DELAY):
            return
        from rich.console import Console
        from rich.live import Live

        with self._lock:
            self._pending = []
        console = Console(force_terminal=True, force_interactive=True)
        with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
            console.show_cursor(True)  # a killed or suspended runner could not bring it back
            shown: list[str] = []
            while not self._closing.is_set():
                shown = self._draw(live, shown)
                self._closing.wait(TICK)

    def _draw(self, live: "Live", shown: list[str]) -> list[str]:
        from rich.segment import Segment, Segments
        from rich.text import Text

        with self._lock:
            pending, self._pending = self._pending, []
            snapshot = self._progress.snapshot(time.monotonic() - self._began)
        screen = live.console.options
        rows = frame(snapshot, self._style, screen.size.width, screen.size.height, screen.ascii_only)
        if rows != shown:
            drawn = Text.from_ansi("\n".join(rows), no_wrap=True, overflow="crop")
            live.update(drawn, refresh=not pending)
        if pending:
            live.console.print(Segments([Segment("\n".join(pending) + "\n")]), crop=False, end="")
        return rows


def frame(now: RunStatus, style: Style, width: int, height: int, ascii_only: bool = False) -> list[str]:
    """The rows below the scrolling lines."""
    clock = style.paint(f"[{rough_duration(now.elapsed):>6}]", DIM)
    jobs = f"{now.done}/{now.jobs} jobs"
    left = "" if now.left is None else f", about {rough_duration(max(1, now.left))} left"
    room = width - lines.LABEL_WIDTH - len(" [      ] ") - len("^C")
    length = min(40, room - len(f" {now.jobs}/{now.jobs} jobs, about 00m00s left"))
    filled = length * now.done // max(1, now.jobs)
    full, empty = "=-" if ascii_only else "━─"
    code = RED if any(now.counts[status] for status in overview.FAILING) else GREEN
    bar = f"{style.paint(full * filled, code)}{style.paint(empty * (length - filled), DIM)} "
    rows = ["", style.line("Running", code, f"{clock} {bar if length >= 5 else ''}{jobs}{left}")]
    if now.counts:
        rows.append(style.line("Cases", BOLD, style.counts(now.counts)))
    most = max(1, min(MOST_ROWS, height // 2 - len(rows)))
    for activity in now.running[:most]:
        job = activity.job
        name = overview.name_in_variant(activity.case, job) if activity.case else inline(job.id)
        if len(name) > room:
            name = "..." + name[len(name) - room + 3 :]
        age = style.paint(f"[{rough_duration(now.elapsed - activity.since):>6}]", DIM)
        rows.append(style.line(">", CYAN, f"{age} {name}"))
    if len(now.running) > most:
        rows.append(style.line(">", CYAN, f"and {len(now.running) - most} more"))
    return rows
