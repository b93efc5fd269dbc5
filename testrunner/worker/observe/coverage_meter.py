"""Measuring coverage in a server, in its jobs, and in every Python process that they start.

A server saves what each batch of imports ran, and a job takes a copy of those files. So a job's folder holds
all that a fresh interpreter would have measured: data files, and a request that says how they were made.
"""

import json
import os
import shutil
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict

import coverage
from coverage.config import CoverageConfig

from testrunner.protocol import coverage_run, origins
from testrunner.protocol.coverage_requests import (
    DATA_FILES,
    REQUEST_VERSION,
    CoverageRequest,
    CovOptions,
    in_project,
    version_problem,
)
from testrunner.worker.compat import other_plugins

_VARIABLE = "COVERAGE_PROCESS_CONFIG"  # coverage.py's .pth file starts it in any interpreter that has this


class CoverageMeter:
    def __init__(self, root: str, artifacts: str, options: CovOptions | None) -> None:
        """The first process to bring `options` sets them for the run, since all its data must combine."""
        if problem := version_problem(coverage.__version__):
            import pytest  # only here, since a script must not find it imported

            raise pytest.UsageError(problem)
        other_plugins.speed_up_coverage()
        self._root = root
        self._artifacts = artifacts
        self._request = os.path.join(artifacts, f"coverage.{zlib.crc32(os.fsencode(root)):08x}.json")
        self._options = self._agree_on(options)
        self._saved: list[str] = []  # folders with the data that was measured in the server
        with in_project(root), warnings.catch_warnings(action="ignore"):  # the runner shows them, once
            self._config = _for_measuring(coverage.Coverage(**self._options.arguments).config)
        self._start_stage()

    def _agree_on(self, options: CovOptions | None) -> CovOptions:
        if options:
            self._write_request(options, self._request)
        for path in (self._request, os.path.join(self._artifacts, coverage_run.SETTINGS_FILE)):
            with suppress(FileNotFoundError), open(path, encoding="utf-8") as stream:
                return CovOptions(**json.load(stream)["options"])
        return CovOptions()

    def _write_request(self, options: CovOptions, path: str) -> None:
        """Write the request file atomically, unless it already exists."""
        draft = os.path.join(self._artifacts, f"draft-{os.urandom(8).hex()}")
        with open(draft, "w", encoding="utf-8") as stream:
            json.dump(asdict(CoverageRequest(REQUEST_VERSION, self._root, options)), stream)
        with suppress(FileExistsError):
            os.link(draft, path)
        os.unlink(draft)

    def checkpoint(self) -> None:
        self.finish()
        self._saved.append(self._folder)
        self._start_stage()

    def enter(self, folder: str) -> None:
        self.discard()
        self._write_request(self._options, os.path.join(folder, os.path.basename(self._request)))
        for saved in filter(os.path.isdir, self._saved):
            for name in os.listdir(saved):
                if not os.path.exists(os.path.join(folder, name)):  # ranks and attempts share the folder
                    shutil.copyfile(os.path.join(saved, name), os.path.join(folder, name))
        self._start(folder, self._config)

    def pause(self) -> None:
        self.finish()
        self._start_stage()

    def finish(self) -> None:
        self.cov.stop()
        self.cov.save()

    def discard(self) -> None:
        """Stop, and forget what has run since the last checkpoint."""
        self.cov.stop()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.cov.stop()
        try:
            yield
        finally:
            with warnings.catch_warnings(action="ignore"):
                self.cov.start()

    def _start_stage(self) -> None:
        """Start measuring in a server, without saving on exit or SIGTERM, which keepers would inherit."""
        quiet = self._config.copy()
        quiet.patch, quiet.sigterm = [], False
        self._start(os.path.join(self._artifacts, "preloaded", os.urandom(8).hex()), quiet)

    def _start(self, folder: str, config: CoverageConfig) -> None:
        self._folder = folder
        config.data_file = os.path.join(folder, DATA_FILES.removesuffix(".*"))
        with in_project(self._root), warnings.catch_warnings(action="ignore"):
            os.environ[_VARIABLE] = config.serialize()
            cov = coverage.process_startup(force=True)
        assert cov is not None
        other_plugins.forget_exit_hook(cov)
        self.cov = cov


def _for_measuring(config: CoverageConfig) -> CoverageConfig:
    """The project's settings, made to hold in any process and any working directory."""
    config.parallel, config.relative_files = True, False
    config.patch = ["_exit", *{"execv"}.intersection(config.patch)]
    config.concurrency = [kind for kind in config.concurrency if kind != "multiprocessing"]
    for patterns in (config.run_include, config.run_omit):
        patterns += [os.path.abspath(pattern) for pattern in patterns if not pattern.startswith(("*", "?"))]
    if not (config.source or config.source_pkgs or config.source_dirs or config.run_include):
        config.run_omit.append(os.path.join(origins.RUNNER, "*"))
    return config
