"""Turning Ctrl-C and SIGTERM into an orderly stop."""

import signal
from collections.abc import Callable
from types import FrameType

from testrunner.execution.tasks import Stop


class Signals:
    """Handles SIGINT and SIGTERM. They raise KeyboardInterrupt until `defer`, and then only set `stop`."""

    def __init__(self) -> None:
        self.received = 0
        self.stop = Stop()
        self._on_stop: Callable[[], None] | None = None

    def __enter__(self) -> "Signals":
        self._earlier = {
            number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)
        }
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, handler)
        if kind is KeyboardInterrupt:
            raise SystemExit(128 + (self.received or signal.SIGINT))

    def defer(self, on_stop: Callable[[], None]) -> None:
        self._on_stop = on_stop

    def _handle(self, number: int, _: FrameType | None) -> None:
        self.stop.urgent = self.stop.requested
        self.stop.requested = True
        self.received = self.received or number
        if self._on_stop is None:
            raise KeyboardInterrupt
        self._on_stop()
