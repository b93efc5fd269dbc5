from msgspec.structs import replace
from records import case, record, result

from testrunner.model import Settings
from testrunner.record import Attempt
from testrunner.reporting.hints import hint


def module(name, seconds, cases=10, **job):
    return result(*(case(f"{name}::t{index}", seconds=seconds / cases) for index in range(cases)), **job)


def in_a_row(count, seconds, settings=Settings(), **attempt):  # noqa: B008
    """Jobs that spend one second in their cases."""
    attempts = [[Attempt(index * seconds, seconds, **attempt)] for index in range(count)]
    return record(*(module(f"{own[0].start}.py", 1, attempts=own, settings=settings) for own in attempts))


def test_a_module_that_bounds_the_run():
    text = hint(record(module("long.py", 60), module("short.py", 4), cores=4))
    assert text.startswith("long.py bounds the run.")
    assert "split = true" in text
    assert text.endswith("about 44s.")


def test_a_module_that_must_stay_whole_is_to_be_divided():
    ordered = replace(module("long.py", 60), ordered=True)
    for whole in (ordered, module("long.ipynb", 60)):
        assert "Divide it." in hint(record(whole, module("short.py", 4), cores=4))


def test_a_case_that_bounds_the_run():
    assert "One case, long.py::t0," in hint(record(module("long.py", 60, cases=1, splittable=True), cores=2))


def test_a_session_fixture_that_every_module_pays():
    assert "10 jobs spent 30s setting up session fixtures" in hint(in_a_row(10, 4, shared_setup=3))


def test_jobs_that_had_to_be_spawned():
    text = hint(in_a_row(10, 4, forked=False, note="conftest.py starts a thread"))
    assert "10 jobs could not share the preloaded imports: conftest.py starts a thread." in text


def test_no_hint_where_little_is_to_be_gained():
    assert not hint(record())
    assert not hint(record(module("long.py", 60), cores=1))
    assert not hint(record(module("a.py", 60), module("b.py", 55), cores=2))
    assert not hint(record(module("quick.py", 3), cores=8))
    assert not hint(in_a_row(10, 100, shared_setup=3))


def test_no_hint_against_the_users_choice():
    assert not hint(record(module("long.py", 60, settings=Settings(serial=True)), cores=4))
    assert not hint(record(module("long.py", 60, settings=Settings(split=False)), cores=4))
    assert not hint(in_a_row(10, 4, Settings(isolation="spawn"), forked=False, note="as asked"))
