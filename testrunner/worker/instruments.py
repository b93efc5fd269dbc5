"""The observers that follow code from a server into its jobs: the tracer and coverage."""

import importlib
from typing import Protocol

from testrunner.worker.protocol import Boot, Order

_CLASSES = {
    "trace": ("testrunner.worker.tracer", "Tracer"),
    "coverage": ("testrunner.worker.measure", "Measure"),
}


class Instrument(Protocol):
    """Made from the project's root and the run's artifacts folder, before anything else is imported."""

    def checkpoint(self) -> None:
        """A server has finished importing, and will fork."""

    def enter(self, folder: str) -> None:
        """This process is now a job's, whose results go in `folder`."""

    def finish(self) -> None:
        """The job's process is about to end."""


class Instruments:
    def __init__(self, boot: Boot) -> None:
        self._all: list[Instrument] = []
        self._entered: list[Instrument] = []
        for name in boot.instruments:
            module, kind = _CLASSES[name]
            self._all.append(getattr(importlib.import_module(module), kind)(boot.root, boot.artifacts))

    def checkpoint(self) -> None:
        for instrument in self._all:
            instrument.checkpoint()

    def enter(self, order: Order) -> None:
        self._entered = self._all if order.artifacts else []
        for instrument in self._entered:
            instrument.enter(order.artifacts)

    def finish(self) -> None:
        for instrument in reversed(self._entered):
            instrument.finish()
