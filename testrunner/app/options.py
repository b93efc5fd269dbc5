"""What the user asks of `run`, `plan` and `why`."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from testrunner.protocol import command_line

if TYPE_CHECKING:
    from testrunner.model import Isolation
    from testrunner.record import JobResult


SHOWING_FLAGS = {"--co", "--collect-only", "--fixtures", "--fixtures-per-test", "--markers", "--setup-plan"}
_OUTPUT_FLAGS = (
    "-q",
    "-r",
    "-l",
    "--tb=",
    "--durations=",
    "--color=",
    "--showlocals",
    "--maxfail=",
    "--testrunner",
)


# These make pytest choose cases from the previous run, so a trace would not hold next time.
_STATEFUL = {"--lf", "--last-failed", "--sw", "--stepwise", "--sw-skip", "--stepwise-skip", "--testmon"}


class Options(argparse.Namespace):
    """The parsed command line. `cli/options.py` defines the flag and the help text for each attribute."""

    selectors: list[str] = []
    include: list[str] = []
    exclude: list[str] = []
    first: str | None = None
    last: str | None = None
    keyword: str | None = None
    marker: str | None = None
    last_failed: bool = False
    tag: list[str] = []
    exclude_tag: list[str] = []
    jit: bool = False
    exclude_jit_executor: bool = False
    ignore_win_blocklist: bool = False
    determine_from: Path | None = None
    changed_since: str | None = None
    changed: bool = False
    run_all: bool = False
    audit: bool = False
    record: bool = False
    shard: list[int] | None = None
    shard_from_env: bool = False
    times: Path | None = None
    plan: Path | None = None
    store: str | None = None
    history_key: str | None = None
    export_past_test_times: str | None = None  # "" stands for the times-file setting
    jobs: int | None = None
    memory: str | None = None
    numprocesses: int | str | None = None  # "auto" and "logical" mean all cores
    dist: str | None = None
    bring_to_front: list[str] = []
    continue_through_error: bool = False
    pytest: bool = False
    isolation: "Isolation | None" = None
    timeout: float | None = None
    retries: int | None = None
    repeat: int | None = None
    until_failure: bool = False
    shuffle: int | None = None
    run_seed: tuple[int, int | None] | None = None  # for hashes, and for random numbers
    run_after: str = ""
    notes_generators: bool = False  # for `diagnose`, as in `Order`
    quarantine: Path | None = None
    backend: list[str] = []
    require_backend: list[str] = []
    cluster: str | None = None
    cluster_env: list[str] = []
    coverage: bool = False
    no_capture: bool = False
    pdb: bool = False
    verbose: int = 0
    dry_run: bool = False
    json: bool = False
    report_dir: Path | None = None
    junit_xml: Path | None = None
    maxfail: int | None = None
    controller: Path | None = (
        None  # under `pytest --testrunner`: the folder with that pytest's journal and inbox
    )
    root: Path | None = None  # that pytest's rootdir
    keep_warm: float | None = None
    outcome: Path | None = None  # under `watch`: the file in which it expects to hear how the run has ended
    waits: bool = False  # under `watch`: the run is started ahead of the save
    only: list[str] | None = None  # under `watch`: selectors in place of those that were typed
    coverage_run: Path | None = None  # under `coverage run`: the folder for its settings and the jobs' data
    output: Path | None = None  # the file that `plan` writes
    pytest_options: list[list[str]] = []  # typed without `--`, each with the words after it, until resolved
    typed: int = 0  # how many of the `passthrough` arguments came from there
    passthrough: list[str] = []
    starts_here: bool = False  # pytest starts in this subfolder, since a typed value may be a path from it
    our_words: list[str] = []  # the typed words that we took, as they were spelled
    project_options: Sequence[str] = ()  # from the survey, once it has answered

    @property
    def interactive(self) -> bool:
        return self.no_capture or self.pdb

    @property
    def repeats(self) -> bool:
        return bool(self.repeat or self.until_failure)

    @property
    def selects_by_change(self) -> bool:
        return bool(self.determine_from or self.changed_since) and not self.run_all

    @property
    def traces(self) -> bool:
        return self.record or self.changed

    @property
    def needs_a_session(self) -> bool:
        """Whether the command has something to do even if every job is unchanged."""
        reports = self.report_dir or self.junit_xml or self.controller or self.coverage
        return bool(reports or self.run_all or self.dry_run or self.require_backend or self.outcome)

    @property
    def is_stateful(self) -> bool:
        is_unusual = self.last_failed or self.repeats or self.shuffle is not None
        return is_unusual or not _STATEFUL.isdisjoint(self.pytest_arguments())

    @property
    def what_to_run(self) -> tuple[object, ...]:
        """The flags that choose jobs."""
        by_name = (
            self.selectors,
            self.include,
            self.exclude,
            self.first,
            self.last,
            self.tag,
            self.exclude_tag,
        )
        return (*by_name, self.jit, self.exclude_jit_executor, self.ignore_win_blocklist, self.backend)

    @property
    def filters(self) -> list[str]:
        """-k and -m, as pytest takes them."""
        return [f"{flag}={text}" for flag, text in (("-k", self.keyword), ("-m", self.marker)) if text]

    def pytest_arguments(self, *, that_matter: bool = False) -> list[str]:
        """What every job's pytest gets from the command line and PYTEST_ADDOPTS, perhaps without flags like -q."""
        given = [*self.passthrough, *os.environ.get("PYTEST_ADDOPTS", "").split()]
        return [
            *self.filters,
            *(each for each in given if not (that_matter and each.startswith(_OUTPUT_FLAGS))),
        ]

    @property
    def paths(self) -> list[Path]:
        """The files and folders that flags name. The runner reads or writes them, and tests do not."""
        given = (self.report_dir, self.junit_xml, self.determine_from, self.plan, self.times, self.output)
        return [path for path in given if path]

    def spelled(self, flag: str) -> str:
        """How to type one of our long flags in this project."""
        return command_line.spelled(flag, self.project_options)

    def may_have_filtered(self, results: "Sequence[JobResult]") -> bool:
        """Whether this command may have dropped cases that the project's usual run has."""
        typed = (
            self.keyword
            or self.marker
            or self.last_failed
            or self.shuffle is not None  # or history would take its order for the file's
            or any(not a.startswith(_OUTPUT_FLAGS) for a in self.passthrough)
        )
        return bool(typed or (os.environ.get("PYTEST_ADDOPTS") and any(r.deselected for r in results)))
