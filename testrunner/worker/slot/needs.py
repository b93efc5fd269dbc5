"""The pytest plugin with which a job gets its session fixtures from its slot, or finds that it cannot."""

from collections.abc import Collection, Generator, Iterator
from typing import Any

import pytest

from testrunner.protocol import messages, origins
from testrunner.protocol.journal import Journal
from testrunner.protocol.slot_requests import ALONE, COSTLY_SECONDS, RENEW, WANTS, Want
from testrunner.protocol.unmocked import real
from testrunner.worker.compat import django_databases, pytest_session
from testrunner.worker.job_process import JobProcess
from testrunner.worker.plugin import marker
from testrunner.worker.slot.held_fixtures import HeldFixtures

_PLAIN_MARKS = {"parametrize", "usefixtures", "filterwarnings"}
_SKIPPING_MARKS = {"skip", "skipif", "xfail"}


class FixtureNeeds:
    def __init__(self, job: JobProcess, fixtures: HeldFixtures, *, may_ask: bool) -> None:
        self._job, self._fixtures, self._plan = job, fixtures, job.order.slot
        self._may_ask = may_ask
        self._has_run = False  # a case has got past its set-up, so starting again would repeat it
        self._for_later: dict[object, list[Want]] = {}  # by the fixture's definition
        fixtures.on_missing = self._missing

    @pytest.hookimpl(trylast=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """Ask ahead for what the cases are sure to need. Any other fixture is asked for when it is requested."""
        self._fixtures.cases = session.items
        self._fixtures.databases = django_databases.wanted_by(session.items)
        if any(held.lacks(self._fixtures.databases) for held in self._fixtures.held):
            self._job.start_again(RENEW, "the slot lacks a database that the module needs")
        hooks = session.config.pluginmanager.hook.pytest_runtest_setup.get_hookimpls()
        may_skip = not all(origins.is_library(pytest_session.file_of(hook.function)) for hook in hooks)
        wants: dict[object, Want] = {}
        seen = set()
        for item in session.items if self._may_ask else ():
            marks = {mark.name for mark in item.iter_markers()} - _PLAIN_MARKS
            is_sure = not (marks & _SKIPPING_MARKS or (marks and may_skip) or marker.ranks_wanted(item))
            names = (*getattr(item, "fixturenames", ()), *django_databases.implied_by(item))
            if (
                is_sure
                and hasattr(item, "_fixtureinfo")
                and (key := (*names, *_wide_indices(item))) not in seen
            ):
                seen.add(key)
                for name in names:
                    for want in self._wants(item, pytest_session.definitions(item, name)):
                        wants.setdefault((want.name, *want.params.items()), want)
        if self._is_urgent(wants.values()):
            self._ask(list(wants.values()))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> Generator[None, object, object]:
        self._has_run |= call.when == "call"
        return (yield)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._job.doubt_failure()

    def _missing(self, request: pytest.FixtureRequest, definition: Any, difference: str) -> None:
        """The job is about to set up a session fixture by itself."""
        name, item = definition.argname, pytest_session.case_of(request)
        wants = list(self._wants(item, [definition])) if self._may_ask else []
        # Plugins often request a small fixture as a case runs, which is not worth breaking that case off.
        is_plugins = origins.is_library(pytest_session.file_of(definition.func))
        if self._is_urgent(wants) and (name in self._plan.elsewhere or not is_plugins):
            self._ask(wants)
        if any(held.definition is definition and held.is_exclusive for held in self._fixtures.held):
            self._job.start_again(ALONE, f"the session fixture {name} {difference}")
        if name in self._plan.elsewhere and not _is_in_module(item, definition):
            self._job.start_again(
                ALONE, f"the session fixture {name} needs a fixture that is another one here"
            )
        self._for_later[definition] = wants

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        """Tell the slot of a fixture that the job has set up by itself, so that its next job finds it ready."""
        start, value = real.clock(), (yield)
        for want in self._for_later.pop(fixturedef, ()):
            if not self._plan.shares_only_costly or real.clock() - start >= COSTLY_SECONDS:
                Journal.append(self._job.order.files.slot_notes, messages.encode(want) + b"\n")
        return value

    def _is_urgent(self, wants: Collection[Want]) -> bool:
        """Whether to start again for these, or else to set them up here."""
        is_free = not (self._has_run or self._plan.shares_only_costly)
        return any(is_free or want.name in self._plan.elsewhere for want in wants)

    def _ask(self, wants: list[Want]) -> None:
        self._job.start_again(WANTS, messages.encode(wants).decode())

    def _wants(self, item: Any, definitions: list[Any]) -> Iterator[Want]:
        """Yield a request for the last of these definitions, if a slot could hold it and this one does not."""
        definition = definitions[-1] if definitions else None
        if (
            definition is None
            or definition.argname in self._plan.settled
            or origins.is_pytests(pytest_session.file_of(definition.func))
        ):
            return
        if not (self._plan.may_ask or definition.argname in self._plan.elsewhere):
            return
        params = shared_params(item, definition)
        if params is None:
            return
        values = {name: item.callspec.params[name] for name in params}
        for held in self._fixtures.held:
            if held.definition is definition and all(held.params.get(n) is v for n, v in values.items()):
                return
        # Its arguments come first, so that the slot judges each of them by itself.
        for argument in sorted(set(definition.argnames) - {"request", definition.argname}):
            yield from self._wants(item, pytest_session.definitions(item, argument))
        earlier = item.fixturenames[: [*item.fixturenames, definition.argname].index(definition.argname)]
        after = [
            name
            for name in earlier
            if name not in self._plan.settled
            and any(shared_params(item, each) == {} for each in pytest_session.definitions(item, name)[-1:])
        ]
        yield Want(
            definition.argname,
            folders=_folders_for(item, [definition.argname, *after]),
            after=after,
            params=params,
            databases=self._fixtures.databases,
        )


def shared_params(item: Any, definition: Any) -> dict[str, int] | None:
    """The index of the parameter of the fixture and of each that it needs. None if it depends on the module."""
    name, callspec = definition.argname, getattr(item, "callspec", None)
    if definition.scope not in ("session", "package") or _is_in_module(item, definition):
        return None
    if {"sys", "modules"} <= set(pytest_session.code_of(definition.func).co_names):
        return None  # it looks at what has been imported
    params = {}
    if callspec and name in callspec.params:
        owner = pytest_session.with_params(item, name)
        values = [pytest_session.parameter(owner, i) for i in range(len(owner.params))] if owner else []
        index = next((i for i, value in enumerate(values) if value is callspec.params[name]), None)
        if index is None or _is_in_module(item, owner):
            return None
        params[name] = index
    for argument in set(definition.argnames) - {"request"}:
        visible = pytest_session.definitions(item, argument)
        if argument == name:  # it builds on the one that it overrides
            visible = visible[: visible.index(definition)] if definition in visible else []
        try:
            theirs = shared_params(item, visible[-1]) if visible else None
        except RecursionError:  # pytest will report the cycle
            return None
        if theirs is None:
            return None
        params |= theirs
    return params


def _folders_for(item: Any, names: list[str]) -> list[str]:
    """The folders on the way to the case, as far as they define these fixtures or any that those need."""
    places, seen = set(), set(names)
    for name in names:  # which grows
        for definition in pytest_session.definitions(item, name):
            places.add(definition.baseid)
            names += set(definition.argnames) - seen
            seen.update(definition.argnames)
    nodes = [node for node in item.listchain() if isinstance(node, pytest.Directory)]
    depth = max((depth for depth, node in enumerate(nodes, 1) if node.nodeid in places), default=0)
    return [str(node.path) for node in nodes[:depth]]


def _is_in_module(item: Any, definition: Any) -> bool:
    module = item.getparent(pytest.File)
    return module is not None and bool(f"{definition.baseid}::".startswith(f"{module.nodeid}::"))


def _wide_indices(item: Any) -> list[tuple[str, int]]:
    """The case's parameters for fixtures that have their own, as identities."""
    params = getattr(getattr(item, "callspec", None), "params", {})
    return [(name, id(value)) for name, value in params.items() if pytest_session.with_params(item, name)]
