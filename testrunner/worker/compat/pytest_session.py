"""The private parts of pytest's session that a slot needs. If any is gone, each job starts its own session."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, SimpleNamespace
from typing import Any

import pytest

Finalizer = Callable[[], object]


def is_supported(session: pytest.Session) -> bool:
    stack = getattr(getattr(session, "_setupstate", None), "stack", None)
    source = getattr(pytest.FixtureDef.__init__, "__code__", SimpleNamespace(co_names=())).co_names
    return (
        isinstance(stack, dict)
        and {"cached_result", "_finalizers", "_scope", "baseid"} <= set(source)
        and hasattr(session, "_fixturemanager")
        and hasattr(session.config.hook.pytest_sessionfinish, "_remove_plugin")
    )


def definitions(item: Any, name: str) -> list[Any]:
    """The definitions of a fixture that the case can see, the one that overrides the others last."""
    known = item._fixtureinfo.name2fixturedefs.get(name)
    return list(known or item.session._fixturemanager.getfixturedefs(name, item) or ())


def case_of(request: Any) -> Any:
    return request._pyfuncitem


def stand_in_request(parent: pytest.Collector, params: Mapping[str, int]) -> pytest.FixtureRequest:
    """The request of a made-up case, with the chosen parameters of its fixtures. End it with `tear_down`."""
    item: Any = pytest.Function.from_parent(parent, name="session set-up", callobj=lambda: None)
    chosen = {name: with_params(item, name) for name in params}
    item.callspec = SimpleNamespace(
        params={name: parameter(each, params[name]) for name, each in chosen.items()},
        indices=dict(params),
        _arg2scope={name: each._scope for name, each in chosen.items()},
    )
    # Without the nodes' own set-up, which would call a package's `setup_module`.
    item.session._setupstate.stack.update({node: ([], None) for node in item.listchain()})
    request: pytest.FixtureRequest = item._request
    return request


def with_params(item: Any, name: str) -> Any:
    return next((each for each in reversed(definitions(item, name)) if each.params is not None), None)


def parameter(definition: Any, index: int) -> object:
    given = definition.params[index]
    return given.values[0] if isinstance(given, type(pytest.param())) else given


def tear_down(session: Any) -> None:
    session._setupstate.teardown_exact(None)


def forget_failures(session: pytest.Session) -> None:
    vars(session).update(
        testsfailed=0, _shouldfail=False, _shouldstop=False, shouldfail=False, shouldstop=False
    )


def supply(definition: Any, request: pytest.FixtureRequest, value: object) -> None:
    """Make `value` the fixture's value, as setting it up would."""
    definition.cached_result = (value, definition.cache_key(request), None)


def take_finalizers(definition: Any, request: Any, *, keep: Iterable[Finalizer]) -> list[Finalizer]:
    """Remove what the fixture's own code has registered for its teardown, other than `keep`."""
    taken, kept = [], set(map(id, keep))
    for finalizers in _finalizer_lists(definition, request):
        own = [each for each in finalizers if id(each) not in kept and not _is_bookkeeping(each)]
        finalizers[:] = [each for each in finalizers if not any(each is other for other in own)]
        taken += own
    return taken


def finalizers_of(definition: Any, request: Any) -> list[Finalizer]:
    return [each for finalizers in _finalizer_lists(definition, request) for each in finalizers]


def _finalizer_lists(definition: Any, request: Any) -> Iterator[list[Finalizer]]:
    stack = request.session._setupstate.stack
    yield from (stack[node][0] for node in request.node.listchain() if node in stack)
    yield definition._finalizers


def _is_bookkeeping(finalizer: Any) -> bool:
    """Whether it only makes pytest forget a fixture's value."""
    return isinstance(getattr(getattr(finalizer, "func", None), "__self__", None), pytest.FixtureDef)


def code_of(function: Any) -> CodeType:
    """That of a fixture or hook. Another kind of callable counts as the runner's own code."""
    code: CodeType = getattr(inspect.unwrap(function), "__code__", code_of.__code__)
    return code


def file_of(function: Any) -> str:
    return code_of(function).co_filename


def drop_hooks(config: pytest.Config, names: Iterable[str], is_dropped: Callable[[Any], bool]) -> None:
    """Remove the implementations of these hooks for which `is_dropped` holds."""
    for name in names:
        caller = getattr(config.pluginmanager.hook, name)
        for plugin in {
            id(each.plugin): each.plugin for each in caller.get_hookimpls() if is_dropped(each)
        }.values():
            caller._remove_plugin(plugin)
