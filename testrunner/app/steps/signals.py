"""Turning Ctrl-C and SIGTERM into an orderly stop."""

import os
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from types import FrameType

from testrunner import system
from testrunner.execution.tasks import Stop


class Signals:
    """Handles SIGINT and SIGTERM. They raise KeyboardInterrupt until `defer`, and then only set `stop`."""

    def __init__(self, *, follow_parent_of: int = 0) -> None:
        """With `follow_parent_of`, the end of that process's parent counts as SIGTERM."""
        self._parent_now = (
            os.getppid if follow_parent_of == os.getpid() else partial(system.parent_of, follow_parent_of)
        )
        self._parent = self._parent_now() if follow_parent_of else 0
        self._is_over = False
        self.received = 0
        self.stop = Stop()
        self._on_stop: Callable[[], None] | None = None

    def __enter__(self) -> "Signals":
        self._earlier = {
            number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)
        }
        if self._parent:
            threading.Thread(target=self._await_parent, daemon=True).start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._is_over = True
        for number, handler in self._earlier.items():
            signal.signal(number, handler)
        if kind is KeyboardInterrupt:
            raise SystemExit(128 + (self.received or signal.SIGINT))

    def _await_parent(self) -> None:
        while self._parent_now() == self._parent:
            time.sleep(0.2)
        if not self._is_over:
            os.kill(os.getpid(), signal.SIGTERM)

    def defer(self, on_stop: Callable[[], None]) -> None:
        self._on_stop = on_stop

    def _handle(self, number: int, _: FrameType | None) -> None:
        self.stop.request(urgent=self.stop.requested)
        self.received = self.received or number
        if self._on_stop is None:
            raise KeyboardInterrupt
        self._on_stop()
