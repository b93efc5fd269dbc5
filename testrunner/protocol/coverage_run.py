"""Under `coverage run`, measuring the jobs with its settings, and giving it their data.

That command measures only its own process, which runs no test here.
"""

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from testrunner.protocol.coverage_requests import CovOptions

SETTINGS_FILE = "settings-of-coverage-run.json"  # the runner copies it to where test processes look for it
DATA_FILE = "data"


@contextmanager
def flags() -> Iterator[list[str]]:
    """Yield the flags for a runner that ends within the block. Without `coverage run`, there are none."""
    module = sys.modules.get("coverage")
    cov = module and module.Coverage.current()
    # coverage.py may also have started itself from a variable. It then does so in the jobs too.
    if not cov or cov is getattr(module and module.process_startup, "coverage", None):
        yield []
        return
    config = cov.config
    options = CovOptions(
        config.source,
        config.branch,
        config.config_file or CovOptions.config_file,
        include=config.run_include,
        omit=config.run_omit,
    )
    with tempfile.TemporaryDirectory(prefix="testrunner-") as folder:
        with open(os.path.join(folder, SETTINGS_FILE), "w", encoding="utf-8") as stream:
            json.dump({"options": asdict(options)}, stream)
        try:
            yield [f"--calling-coverage={folder}"]
        finally:
            if os.path.exists(data := os.path.join(folder, DATA_FILE)):
                # This process itself need not have run any of the measured code.
                config.disable_warnings += ["no-data-collected", "module-not-imported"]
                cov.combine([data])
