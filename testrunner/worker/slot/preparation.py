"""Setting a fixture up in a slot, without a case, and judging whether jobs can be forked from there afterwards."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import pytest

from testrunner.protocol.slot_requests import COSTLY_SECONDS, FAILS, Want
from testrunner.worker.compat import django_databases, pytest_session
from testrunner.worker.server import collection_streams
from testrunner.worker.slot.folders import Folders
from testrunner.worker.slot.held_fixtures import Held, HeldFixtures


class Preparation:
    def __init__(
        self,
        session: pytest.Session,
        fixtures: HeldFixtures,
        folders: Folders,
        hazard: Callable[[], str],
        tear_down: Callable[[list[Held]], None],
    ) -> None:
        """`hazard` says what keeps the process from forking, if anything does."""
        self.refused: dict[str, str] = {}  # these three are as in `SlotState`
        self.unforkable = ""
        self.runs_jobs = False
        self.latest: list[Held] = []  # what the last set-up has added
        self.is_for_all = False  # every case uses the fixture that was last asked for
        self._session, self._fixtures, self._folders = session, fixtures, folders
        self._hazard, self._tear_down = hazard, tear_down

    def set_up(self, want: Want, *, may_run_jobs: bool) -> None:
        known = len(self._fixtures.held)
        try:
            self._request(want)
        except _ReadCases:
            self.refused[want.name] = "reads the session's cases"
        except (Exception, pytest.fail.Exception, pytest.skip.Exception):
            self.refused[want.name] = FAILS
        self.latest = new = self._fixtures.held[known:]
        if hazard := self._hazard():
            self.runs_jobs = may_run_jobs and sum(each.seconds for each in new) >= COSTLY_SECONDS
            if not self.runs_jobs:
                self.refused[want.name] = hazard
                self._tear_down(new)
                hazard = self._hazard()
            slowest = max(new, key=lambda each: each.seconds).name if new else want.name
            self.unforkable = hazard and f"the session fixture {slowest} {hazard}"
        elif any(each.params and each.finalizers and each.footprint.is_shared for each in new):
            self.refused[want.name] = "has parameters whose values may use the same files or addresses"
            self._tear_down(new)

    def _request(self, want: Want) -> None:
        session = self._session
        self._fixtures.databases = want.databases
        self._folders.show(want.folders[-1] if want.folders else os.sep)
        with ExitStack() as stack:
            stack.enter_context(collection_streams.as_in_a_case(session.config))
            stack.enter_context(django_databases.choosing(want.databases))
            stack.enter_context(pytest.MonkeyPatch.context()).setattr(session, "items", _NoCases())
            stack.callback(self._folders.show, os.sep)
            stack.callback(pytest_session.tear_down, session)
            request = pytest_session.stand_in_request(self._folders.enter(want.folders), want.params)
            self.is_for_all = not want.folders and want.name in request.fixturenames
            for name in (*(name for name in want.after if name not in self.refused), want.name):
                request.getfixturevalue(name)


class _ReadCases(BaseException):
    """A fixture has looked at the session's cases, which differ between jobs."""


class _NoCases(list[pytest.Item]):
    def _refuse(self, *_: object) -> Any:
        raise _ReadCases

    __iter__ = __len__ = __getitem__ = __contains__ = _refuse
