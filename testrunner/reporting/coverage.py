"""Combining coverage data, writing the reports that a project asks for, and judging the total.

A report folder's `coverage/` holds one run's data, with paths from the project's root so that shards from
any checkout combine, and the options that it was measured with.
"""

import io
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from coverage import Coverage, CoverageData
from coverage.exceptions import CoverageException, CoverageWarning, DataError, NoDataError
from coverage.results import display_covered, should_fail_under

from testrunner.errors import RunnerError
from testrunner.files import write_atomically
from testrunner.protocol.coverage_requests import REQUEST_VERSION, CoverageRequest, CovOptions, in_project
from testrunner.reporting.terminal import lines
from testrunner.reporting.text import plural, printable

_DATA = "testrunner.data"
_REQUEST = "testrunner.json"


@dataclass
class Conclusions:
    """What the run is to say about coverage."""

    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    written: list[str] = field(default_factory=list)  # the reports' paths, from the project's root


def combine(root: Path, data_folders: Sequence[Path], report_dir: Path) -> tuple[list[str], list[str]]:
    """Combine the shards' coverage data and write its reports. Returns the notes and the problems."""
    folders = [folder for folder in data_folders if (folder / _REQUEST).exists()]
    if not folders:
        return [], []
    with collecting() as conclusions:
        requests = [read_request(folder / _REQUEST) for folder in folders]
        files = [folder / _DATA for folder in folders]
        if lost := gather(files, requests, requests[0].options, report_dir):
            raise DataError(f"{lost[0]} is missing or damaged. Run that shard again")
        publish(root, report_dir, requests[0].options, conclusions, reports=True, judge=True)
        _copy([root / place for place in conclusions.written], report_dir / "coverage" / "reports")
    return conclusions.notes, conclusions.problems


def _copy(reports: Sequence[Path], folder: Path) -> None:
    """CI keeps only the report folder, so it gets a copy of each report that the project put elsewhere."""
    for path in reports:
        if _overlap(path.resolve(), folder.resolve()):
            continue
        folder.mkdir(exist_ok=True)
        if path.is_dir():
            shutil.copytree(path, folder / path.name, dirs_exist_ok=True)
        elif path.is_file():
            shutil.copy(path, folder)


def _overlap(one: Path, other: Path) -> bool:
    return one.is_relative_to(other) or other.is_relative_to(one)


@contextmanager
def collecting() -> Iterator[Conclusions]:
    """Turns coverage.py's warnings into notes and its errors into problems: the run still gets its report."""
    conclusions = Conclusions()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", CoverageWarning)
        try:
            yield conclusions
        except (CoverageException, RunnerError, OSError) as error:
            conclusions.problems.append(f"No coverage report: {error}")
        except ImportError as error:
            conclusions.problems.append(
                f"No coverage report: a plugin in coverage.py's settings cannot be imported ({error}). "
                "Install the project's test dependencies here too."
            )
    conclusions.notes[:0] = dict.fromkeys(f"coverage.py: {warning.message}" for warning in warned)


def read_request(path: Path) -> CoverageRequest:
    try:
        request = msgspec.json.decode(path.read_bytes(), type=CoverageRequest)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is damaged ({error}). Run that shard again") from error
    if request.version != REQUEST_VERSION:
        raise DataError(f"{path} comes from another version of testrunner. Use one version everywhere")
    return request


def gather(
    files: Sequence[Path], requests: Sequence[CoverageRequest], options: CovOptions, report_dir: Path
) -> list[Path]:
    """Merge data files into the report folder's data file. Returns the files that could not be read."""
    folder = report_dir / "coverage"
    write_atomically(folder / _REQUEST, msgspec.json.encode(CoverageRequest(REQUEST_VERSION, "", options)))
    roots = sorted({os.path.join(r.root, "") for r in requests if r.root}, key=len, reverse=True)

    def from_root(path: str) -> str:
        inside = (path.removeprefix(root).replace(os.sep, "/") for root in roots if path.startswith(root))
        return next(inside, path)

    return _join(files, folder / _DATA, from_root)


def _join(files: Sequence[Path], target: Path, map_path: Callable[[str], str]) -> list[Path]:
    joined, unreadable = CoverageData(target), []
    joined.erase()
    joined.measured_contexts()  # creates the file, even if no job ran
    for path in files:
        part = CoverageData(path)
        try:
            path.stat()
            part.read()
        except (DataError, OSError):
            unreadable.append(path)
        else:
            joined.update(part, map_path)
        part.close()
    joined.close()
    return unreadable


def export(root: Path, report_dir: Path, target: Path) -> None:
    """Write the report folder's data to a file, with this checkout's paths."""
    _join([report_dir / "coverage" / _DATA], target, lambda path: os.path.normpath(root / path))


def publish(
    root: Path, report_dir: Path, options: CovOptions, conclusions: Conclusions, *, reports: bool, judge: bool
) -> None:
    """Bring the report folder's data into the project's data file, and report on that."""
    report_dir = report_dir.absolute()
    with in_project(str(root)), tempfile.TemporaryDirectory() as scratch:
        cov = Coverage(**options.arguments)
        cov.set_option("run:parallel", False)
        cov.config.concurrency = []  # with multiprocessing, `erase` would delete other tools' files too
        if options.append:
            cov.load()
        else:
            cov.erase()
        here = Path(scratch, _DATA)
        export(root, report_dir, here)
        cov.combine([str(here)])  # applies the project's [paths] and relative_files
        cov.save()
        if reports:
            _report(cov, options, conclusions, judge)


def _report(cov: Coverage, options: CovOptions, conclusions: Conclusions, judge: bool) -> None:
    if options.precision is not None:
        cov.set_option("report:precision", options.precision)
    cov.set_option("report:ignore_errors", True)  # tests run code from files that they then remove
    precision = cov.config.precision
    try:
        total = _show_table(cov, options)
    except NoDataError:
        total = 0.0
        conclusions.notes.append("Coverage measured no file. Check `source`, `include` and `omit`, or --cov.")
    else:
        written = {kind: _write(cov, kind, place) for kind, place in options.reports.items()}
        conclusions.written = list(filter(None, written.values()))
        if "html" in written:
            written["html"] = os.path.join(written["html"], "index.html")
        places = ", ".join(dict.fromkeys(filter(None, written.values())))
        files = plural(len(cov.get_data().measured_files()), "file")
        summary = f"Coverage is {display_covered(total, precision)}% of {files}"
        conclusions.notes.append(f"{summary}: see {places}" if places else summary)
    least = cov.config.fail_under if options.fail_under is None else options.fail_under
    if judge and should_fail_under(total, least, precision):
        conclusions.problems.append(
            f"Coverage of {display_covered(total, precision)}% is under the required {least:g}%."
        )


def _show_table(cov: Coverage, options: CovOptions) -> float:
    """Print the table if it is wanted, and return the total. Each report analyses every file anew."""
    table, reports = io.StringIO(), options.reports
    skip_covered = "skip-covered" in reports.values()
    total = cov.report(
        file=table, show_missing="term-missing" in reports or None, skip_covered=skip_covered or None
    )
    if reports.keys() & {"term", "term-missing"}:
        lines.write(printable(table.getvalue()).splitlines())
    return total


def _write(cov: Coverage, kind: str, place: str | None) -> str:
    """Write one of pytest-cov's kinds of report to its file or folder. Returns that, or "" if it has none."""
    config = cov.config
    match kind:
        case "html":
            cov.html_report(directory=place)
            return place or config.html_dir
        case "xml":
            cov.xml_report(outfile=place)
            return place or config.xml_output
        case "json":
            cov.json_report(outfile=place)
            return place or config.json_output
        case "lcov":
            cov.lcov_report(outfile=place)
            return place or config.lcov_output
        case "annotate":
            cov.annotate(directory=place)
            return place or "the .py,cover files"
        case "markdown" | "markdown-append" if place:
            with open(place, "w" if kind == "markdown" else "a", encoding="utf-8") as stream:
                cov.report(file=stream, output_format="markdown")
            return place
    return ""
