"""The observers that follow code from a server into its jobs: the tracer and coverage."""

import os
from typing import TYPE_CHECKING, Protocol

from testrunner.protocol.requests import Boot, Order

if TYPE_CHECKING:
    from testrunner.protocol.coverage_requests import CovOptions
    from testrunner.worker.observe.coverage_meter import CoverageMeter
    from testrunner.worker.observe.tracer import Tracer

# The variables that instruments set in each job for its children. A server imports without them.
INSTRUMENT_VARIABLES = ("COVERAGE_PROCESS_CONFIG", "PYTHONPATH", "TESTRUNNER_TRACE")


class Instrument(Protocol):
    """The tracer or the coverage meter. Each is created before any of the project's code is imported."""

    def checkpoint(self) -> None:
        """A server has finished importing, and will fork."""

    def enter(self, folder: str) -> None:
        """This process is now a job's, whose results go in `folder`."""

    def pause(self) -> None:
        """A slot is about to fork. Save what it has done, and leave the forks out until they enter."""

    def finish(self) -> None:
        """The job's process is about to end."""


class Instruments:
    def __init__(self, boot: Boot) -> None:
        self._folder = ""  # the job's artifacts folder; empty in a server
        self._tracer: Tracer | None = None
        self._meter: CoverageMeter | None = None
        if "trace" in boot.instruments:
            from testrunner.worker.observe import tracer

            self._tracer = tracer.Tracer(boot.root, boot.artifacts)
        self.reboot(boot)

    def reboot(self, boot: Boot) -> None:
        """A kept server's fork calls this again. Only the tracer has to be there before the libraries."""
        self._boot = boot
        if "coverage" in boot.instruments:
            self._start_measuring(None)

    @property
    def _all(self) -> list[Instrument]:
        """The tracer enters last and finishes first, so that it takes none of coverage's work for the job's."""
        return [instrument for instrument in (self._meter, self._tracer) if instrument]

    def pytest_plugin(self) -> object:
        """The plugin through which pytest-cov's options start coverage, even without -c."""
        from testrunner.worker.plugin.pytest_cov import CovPlugin

        allowed = "no coverage" not in self._boot.instruments
        return CovPlugin(self._start_measuring if allowed else None, measuring=self._meter is not None)

    def _start_measuring(self, options: "CovOptions | None") -> "CoverageMeter":
        from testrunner.worker.observe.coverage_meter import CoverageMeter

        if self._meter:
            self._meter.discard()
        self._meter = CoverageMeter(self._boot.root, self._boot.artifacts, options)
        if self._folder:
            self._enter(self._meter)
        return self._meter

    def checkpoint(self) -> None:
        for instrument in self._all:
            instrument.checkpoint()

    def enter(self, order: Order) -> None:
        is_new, self._folder = order.artifacts not in ("", self._folder), order.artifacts
        for instrument in self._all if is_new else ():
            self._enter(instrument)

    def pause(self) -> None:
        for instrument in reversed(self._all) if self._folder else ():
            instrument.pause()
        self._folder = ""

    def _enter(self, instrument: Instrument) -> None:
        os.makedirs(self._folder, exist_ok=True)
        instrument.enter(self._folder)

    def save_trace(self) -> None:
        """This process may be killed from now on, and what it still does will be done again."""
        if self._tracer:
            self._tracer.save()

    def stop_tracing(self) -> None:
        if self._tracer and self._folder:
            self._tracer.finish()

    def finish(self) -> None:
        for instrument in reversed(self._all) if self._folder else ():
            instrument.finish()
