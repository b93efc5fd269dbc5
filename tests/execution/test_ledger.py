"""Every collected case ends with exactly one verdict, whatever becomes of its attempts."""

from records import case

from testrunner.execution.ledger import MOST_CRASHES, Ledger
from testrunner.execution.tasks import Ending
from testrunner.model import Job, Settings
from testrunner.protocol.journal import Collected
from testrunner.record import Attempt

ABC = ("a", "b", "c")
STALE = Ending(must_restart=True, avoid={"libraries x": "x reads MODE"})


def ledger_of(quarantined=(), splittable=False, **settings):
    return Ledger(Job("m.py", settings=Settings(**settings), splittable=splittable), quarantined.__contains__)


def hear(ledger, task, outcomes, cases=ABC, **collected):
    listed = cases if task.only is None else None
    ledger.collected(task, Collected("", len(cases), listed, tuple(task.only or cases), **collected))
    for name, outcome in outcomes.items():
        ledger.record(task, case(name, outcome))


def end(ledger, task, **ending):
    """The tasks of the next round."""
    ledger.ended(task, Ending(**ending), Attempt(0.0, 1.0))
    return ledger.next_round(lambda settings: (settings, None))[0]


def outcomes(ledger):
    return [(each.id, each.outcome.value) for each in ledger.close("it was stopped").cases]


def test_the_cases_after_a_crash_are_resumed():
    ledger = ledger_of()
    hear(ledger, first := ledger.issue(), {"a": "passed", "b": "crashed"})
    [second] = end(ledger, first)
    assert (second.purpose, second.only) == ("resume", {"c": 2})
    hear(ledger, second, {"c": "passed"})
    assert end(ledger, second) == []
    assert outcomes(ledger) == [("a", "passed"), ("b", "crashed"), ("c", "passed")]


def test_a_case_without_a_verdict_did_not_run():
    ledger = ledger_of()
    hear(ledger, ledger.issue(), {"b": "passed"})
    assert outcomes(ledger) == [("a", "not run"), ("b", "passed"), ("c", "not run")]


def test_a_job_that_never_collected_is_not_green():
    assert outcomes(ledger_of()) == [("m.py", "not run")]


def test_a_pass_on_retry_is_flaky_and_a_skip_on_retry_is_still_a_failure():
    ledger = ledger_of(retries=1)
    hear(ledger, first := ledger.issue(), dict.fromkeys(ABC, "failed"))
    [retry] = end(ledger, first)
    hear(ledger, retry, {"a": "passed", "b": "skipped", "c": "failed"})
    assert (retry.purpose, end(ledger, retry)) == ("retry", [])
    assert outcomes(ledger) == [("a", "passed"), ("b", "failed"), ("c", "failed")]
    assert ledger.close("").cases[0].flaky


def test_one_failure_decides_a_case_that_ran_twice():
    ledger = ledger_of()
    task = ledger.issue()
    for outcome in ("passed", "failed", "passed"):
        hear(ledger, task, {"a": outcome}, cases=("a",))
    assert outcomes(ledger) == [("a", "failed")]


def test_attempts_that_get_nowhere_end():
    ledger = ledger_of()
    tasks = [ledger.issue()]
    while tasks:
        hear(ledger, tasks[0], {})
        tasks = end(ledger, tasks[0])
    assert {each.reason for each in ledger.close("").cases} == {"no new process got as far as this case"}


def test_a_module_that_keeps_crashing_is_given_up():
    ledger, cases = ledger_of(), tuple(map(str, range(100)))
    tasks = [ledger.issue()]
    while tasks:
        hear(ledger, tasks[0], {next(iter(tasks[0].only or cases)): "crashed"}, cases)
        tasks = end(ledger, tasks[0])
    assert [each for _, each in outcomes(ledger)].count("crashed") == MOST_CRASHES + 1


def test_a_quarantined_failure_does_not_let_exitfirst_stop_the_module():
    for quarantined, further in ((["a"], 1), ([], 0)):
        ledger = ledger_of(quarantined)
        hear(ledger, task := ledger.issue(), {"a": "failed"})
        assert len(end(ledger, task, stopped="-x", by_failures=True)) == further


def test_green_cases_whose_coverage_was_lost_run_again():
    ledger = ledger_of()
    hear(ledger, task := ledger.issue(), {"a": "passed", "b": "failed"})
    assert list(end(ledger, task, lost=True, redo=True)[0].only) == ["a", "c"]


def test_marked_cases_get_ranks():
    ledger = ledger_of()
    hear(ledger, task := ledger.issue(), {"a": "passed", "c": "passed"}, ranked={"b": ("gloo", 2)})
    [ranked] = end(ledger, task)
    assert (ranked.only, ranked.settings.backend, ranked.settings.world_size) == ({"b": 1}, "gloo", 2)


def test_dependent_cases_run_again_before_a_retry():
    ledger = ledger_of(retries=1)
    hear(ledger, task := ledger.issue(), {"a": "passed", "b": "failed", "c": "skipped"}, dependent=True)
    assert tuple(end(ledger, task)[0].only) == ABC


def test_a_restart_is_the_same_attempt_and_earlier_cases_keep_their_verdict():
    ledger = ledger_of()
    hear(ledger, task := ledger.issue(), {"a": "passed"})
    again = ledger.restart(task, STALE)
    assert (again.number, again.restarts, again.avoid) == (0, 1, STALE.avoid)
    hear(ledger, again, {"a": "failed", "b": "failed"})
    assert ledger.restart(again, Ending()) is None
    assert end(ledger, again)[0].avoid == STALE.avoid
    assert outcomes(ledger) == [("a", "passed"), ("b", "failed"), ("c", "not run")]


def test_independent_cases_are_resumed_and_not_repeated():
    ledger = ledger_of(splittable=True)
    hear(ledger, task := ledger.issue(), {"a": "passed"})
    assert ledger.restart(task, STALE) is None
    [rest] = end(ledger, task)
    assert (list(rest.only), rest.avoid) == (["b", "c"], STALE.avoid)


def test_a_crash_counts_even_in_a_case_that_is_only_repeated():
    ledger = ledger_of()
    hear(ledger, task := ledger.issue(), {"a": "passed"})
    hear(ledger, ledger.restart(task, STALE), {"a": "crashed"})
    assert outcomes(ledger)[0] == ("a", "crashed")
