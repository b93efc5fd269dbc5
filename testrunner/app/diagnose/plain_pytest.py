"""Running the project's own pytest as its users do, and reading what became of each case."""

import json
import os
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import testrunner
from testrunner.app.options import Options
from testrunner.errors import ExitCode, UsageError
from testrunner.execution.attempt import launcher, verdicts
from testrunner.execution.scratch import Scratch
from testrunner.masking import Masker
from testrunner.protocol.clipping import clipped_file
from testrunner.protocol.requests import Boot
from testrunner.reporting.findings import Result

_PLUGIN = "testrunner_plain_results"
_USAGE_ERROR = 4


class PlainRun(NamedTuple):
    results: dict[str, Result]  # by id as a run gives it, in the order of running
    seconds: float
    problem: str  # why it did not get to the end


def arguments_from(options: Options) -> list[str]:
    return [*options.passthrough, *options.filters, "--maxfail=0"]


def run(
    root: Path,
    cwd: Path,
    arguments: Sequence[str],
    timeout: float,
    masker: Masker,
    tick: Callable[[], None],
    env: Mapping[str, str] = {},
) -> PlainRun:
    """It is ended once no case has begun or ended for `timeout` seconds."""
    scratch = Scratch()
    try:
        (folder := scratch.new_path()).mkdir()
        plugin = shutil.copy(
            Path(testrunner.__file__).parent / "worker/plugin/plain_results.py", folder / f"{_PLUGIN}.py"
        )
        (lines := Path(f"{plugin}.jsonl")).touch()
        path = os.pathsep.join(
            filter(None, [env.get("PYTHONPATH", os.environ.get("PYTHONPATH")), str(folder)])
        )
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-p",
            _PLUGIN,
            "--continue-on-collection-errors",
            *arguments,
        ]
        log, began = str(folder / "log"), time.monotonic()
        process = launcher.start(
            Boot(str(root), str(scratch.path), command=command),
            cwd,
            {**os.environ, **env, "PYTHONPATH": path},
            log,
        )
        try:
            while (status := process.poll()) is None and time.time() - lines.stat().st_mtime < timeout:
                tick()
                launcher.readable([process], 0.1)
        finally:
            process.close()
        seconds = time.monotonic() - began
        if status == _USAGE_ERROR:
            raise UsageError(f"plain pytest cannot start:\n{clipped_file(log).strip()}")
        ending = f"hung for {timeout:g} s" if status is None else verdicts.describe_status(status)
        is_whole = status in (ExitCode.PASSED, ExitCode.FAILED, ExitCode.NO_TESTS)
        results = _results(root, lines)
        masked = dict(zip(masker.ids(results), results.values(), strict=True))
        return PlainRun(masked, seconds, "" if is_whole else ending)
    finally:
        scratch.remove()


def _results(root: Path, lines: Path) -> dict[str, Result]:
    """A case that has begun and not ended has crashed or hung. A repeated id is numbered as in a run."""
    results: dict[str, Result | None] = {}
    latest: dict[str, str] = {}
    starts = Counter[str]()
    module_of = cache(lambda path: Path(os.path.relpath(path, root)).as_posix())
    with lines.open(encoding="utf-8") as stream:
        for path, rest, outcome in (json.loads(line) for line in stream if line.endswith("\n")):
            case = (module_of(path) + rest).encode("utf-8", "backslashreplace").decode()
            if outcome == "started":
                starts[case] += 1
                latest[case] = case if starts[case] == 1 else f"{case} #{starts[case]}"
                results[latest[case]] = None
            elif results.get(name := latest.get(case, case)) != "failed":
                results[name] = outcome
    return {case: result or "failed" for case, result in results.items()}
