"""Giving an error that concerns test processes its true cause, and none of their secrets."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from testrunner.app.steps import secrets
from testrunner.app.workspace import Workspace
from testrunner.cli.options import Options
from testrunner.errors import RunnerError
from testrunner.execution.scratch import lack_of_room


@contextmanager
def explaining(workspace: Workspace, options: Options, scratch: Path) -> Iterator[None]:
    """Enter it while the host's `scratch` folder exists, since both answers are found there."""
    try:
        yield
    except RunnerError as error:
        if full := lack_of_room(scratch):
            raise full from None
        error.args = secrets.masker(workspace, options, scratch).value(error.args)
        raise
