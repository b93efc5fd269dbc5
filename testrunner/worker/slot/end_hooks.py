"""Who runs the hooks that end a session: each job, or its slot once.

The project's hooks wait for the slot's end if they may undo something that the start has done outside the process,
or if they were written for xdist, which calls them once in each worker. Otherwise each job ends the session as if it
had started it. Installed plugins always end with each job.
"""

import dis
from itertools import pairwise
from typing import Any

import pytest

from testrunner.protocol import origins
from testrunner.worker.compat import pytest_session
from testrunner.worker.slot.footprint import Footprint

_NAMES = ("pytest_sessionfinish", "pytest_terminal_summary", "pytest_unconfigure")


class EndHooks:
    def __init__(
        self, session: pytest.Session, start: Footprint, usual_names: set[str], knows_xdist: bool
    ) -> None:
        """`usual_names` are the attributes that the session and its config had before any plugin added some."""
        self.are_the_slots = start.by_project or knows_xdist
        self._must_wait = start.by_project
        self._session, self._config, self._usual_names = session, session.config, usual_names
        self._last_calls = start.last_calls
        if not self._must_wait:
            self._add_last_calls()

    def roots(self) -> list[object]:
        """What the slot's own hooks can reach."""
        callers = (getattr(self._config.pluginmanager.hook, name) for name in _NAMES)
        hooks = [
            hook.function for each in callers for hook in each.get_hookimpls() if self._is_the_slots(hook)
        ]
        attributes = (vars(self._config) | vars(self._session)).items() if hooks else ()
        added = [value for name, value in attributes if name not in self._usual_names]
        return [*hooks, *added, *self._last_calls]

    def keep_the_jobs(self) -> None:
        pytest_session.drop_hooks(self._config, _NAMES, self._is_the_slots)

    def keep_the_slots(self, *, and_the_jobs: bool) -> None:
        self._add_last_calls()
        if not and_the_jobs:
            pytest_session.drop_hooks(self._config, _NAMES, self._is_the_jobs)

    def _add_last_calls(self) -> None:
        while self._last_calls:
            self._config.add_cleanup(self._last_calls.pop(0))

    def _is_the_slots(self, hook: Any) -> bool:
        if not self.are_the_slots or origins.is_library(pytest_session.file_of(hook.function)):
            return False
        return self._must_wait or not _reads_the_cases(hook.function)

    def _is_the_jobs(self, hook: Any) -> bool:
        path = pytest_session.file_of(hook.function)
        return not (self._is_the_slots(hook) or origins.is_pytests(path) or origins.is_standard(path))


def _reads_the_cases(function: object) -> bool:
    """Whether it uses what only the session of a job has."""
    steps = [step.argval for step in dis.get_instructions(pytest_session.code_of(function))]
    return any(
        "session" in str(owner) and name in ("items", "testsfailed") for owner, name in pairwise(steps)
    )
