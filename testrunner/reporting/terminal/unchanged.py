"""The last line of a run in which no job had to run."""

from testrunner.errors import ExitCode
from testrunner.reporting.terminal import lines
from testrunner.reporting.terminal.lines import CYAN, Style
from testrunner.reporting.text import plural


def line(style: Style, jobs: int) -> str:
    return style.line("Nothing", CYAN, f"to run: {plural(jobs, 'job')} unchanged")


def show(jobs: int) -> ExitCode:
    lines.write([line(Style.for_stdout(), jobs)])
    return ExitCode.PASSED
