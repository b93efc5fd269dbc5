"""The pytest plugin that notices when a hook fails a job's session in which a case has failed too.

pytest's exit status is 1 for either. But the case may be quarantined or pass on a retry, and the hook's verdict
must then still count. So the status that the cases alone have earned is a 1 that can be told from any other.
"""

from collections.abc import Generator
from enum import IntEnum

import pytest

from testrunner.protocol.journal import Journal, Objected
from testrunner.worker.compat import other_plugins


class _ByCases(IntEnum):
    TESTS_FAILED = 1

    def __or__(self, other: int) -> int:
        """syrupy writes `session.exitstatus |= exitstatus | its_own_status`."""
        return self if other is self or not other else int(self) | int(other)

    __ror__ = __or__


def reached_maxfail(session: pytest.Session) -> bool:
    """Whether pytest's own -x or --maxfail has stopped the session, and no hook."""
    return 0 < (session.config.option.maxfail or 0) <= session.testsfailed


class Objections:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._session: pytest.Session | None = None
        self._failed: set[str] = set()
        self._counted = 0  # pytest's count of failures after the latest report

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed and self._session:
            self._failed.add(report.nodeid)
            self._counted = self._session.testsfailed

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        self._session = session
        try:
            result = yield
        except session.Failed:
            if reached_maxfail(session):
                self._mark_status(session)
            raise
        self._mark_status(session)
        return result

    def _mark_status(self, session: pytest.Session) -> None:
        """pytest sets the status and hands it to the hooks in one step, so only its assignment can be changed."""
        if not self._failed or session.testsfailed > self._counted:
            return
        other_plugins.excuse_snapshots(session.config, self._failed)
        plain = type(session)

        def assign(_: object, status: int) -> None:
            session.__class__ = plain
            session.exitstatus = _ByCases.TESTS_FAILED if status == pytest.ExitCode.TESTS_FAILED else status

        marking = property(lambda _: pytest.ExitCode.TESTS_FAILED, assign)
        session.__class__ = type(plain.__name__, (plain,), {"exitstatus": marking})

    @pytest.hookimpl(trylast=True)
    def pytest_unconfigure(self) -> None:
        if self._session and self._failed and self._session.exitstatus is not _ByCases.TESTS_FAILED:
            self._journal.write(Objected())
