"""Whatever order hooks and plugins give to the cases, each verdict lands on its own case."""

import pytest

TWO = "def test_broken(): assert False\ndef test_fine(): pass"
LOOPS = {
    "a hook reverses the items": """
        @pytest.hookimpl(tryfirst=True)
        def pytest_runtestloop(session): session.items.reverse()
    """,
    "a wrapper reverses the items": """
        @pytest.hookimpl(wrapper=True)
        def pytest_runtestloop(session):
            session.items.reverse()
            return (yield)
    """,
    "a loop runs each item twice": """
        def pytest_runtestloop(session):
            for item in session.items[::-1] * 2:
                item.ihook.pytest_runtest_protocol(item=item, nextitem=None)
            return True
    """,
}


@pytest.mark.parametrize("name", LOOPS)
def test_each_verdict_is_on_its_own_case(project, name):
    conftest = "\n        import pytest" + LOOPS[name]
    project.write({"test_a.py": TWO, "conftest.py": conftest, "quarantine": "test_a.py::test_fine"})
    run = project.run("--quarantine", "quarantine", "-n", 2)
    assert (run.code, run.by_name) == (1, {"test_broken": "failed", "test_fine": "passed"})


def test_one_failure_decides_for_an_item_that_runs_twice(project):
    module = """
        calls = []
        def test_first_time(): calls.append(1); assert calls.count(1) == 2
        def test_second_time(): calls.append(2); assert calls.count(2) == 1
    """
    project.write({"test_a.py": module, "conftest.py": LOOPS["a loop runs each item twice"]})
    run = project.run("--retries", 1)
    assert (run.code, run.by_name) == (1, {"test_first_time": "failed", "test_second_time": "failed"})
    assert [len(case.earlier) for case in run.cases.values()] == [1, 1]


def test_a_plugins_reruns_are_tries_of_the_case(project):
    module = """
        import collections, pytest

        pytestmark = pytest.mark.flaky(reruns=2)
        calls = collections.Counter()

        def call(name):
            calls[name] += 1
            return calls[name]

        @pytest.fixture
        def shaky():
            yield
            assert call("teardown") > 1

        def test_steady(): pass
        def test_plain(): assert call("plain") > 2
        def test_call_and_teardown(shaky): assert call("both") > 1
        def test_hopeless(): assert False
        def test_subtest(subtests):
            with subtests.test(): assert call("subtest") > 1
    """
    if not hasattr(pytest, "Subtests"):
        module = module.partition("        def test_subtest")[0]
    run = project.write({"test_a.py": module}).run("--", "-p", "pytest_rerunfailures")
    tries = {
        case.id.partition("::")[2]: (case.outcome.value, len(case.earlier)) for case in run.cases.values()
    }
    assert tries == {
        "test_steady": ("passed", 0),
        "test_plain": ("passed", 2),
        "test_call_and_teardown": ("passed", 1),
        "test_hopeless": ("failed", 2),
        **({"test_subtest": ("passed", 1)} if "subtests" in module else {}),
    }
    assert "assert 1 > 2" in run.cases["test_a.py::test_plain"].earlier[0].reason


CREATE = "import pytest\n@pytest.mark.dependency({})\ndef test_create(): pass"
USE = "import pytest\nNAME = 'create'\n@pytest.mark.dependency(depends=[{}], scope='session')\ndef test_use(): 1 / 0"
LONER = "import pytest\n@pytest.mark.order(1)\ndef test_alone(): pass"
PLUGINS = "[pytest]\naddopts = -p pytest_dependency -p pytest_order.plugin"


@pytest.mark.parametrize(
    ("offered", "needed"),
    [("name='create'", "'create'"), ("", "'tests/test_a.py::test_create'"), ("name='create'", "NAME")],
)
def test_a_case_that_depends_on_another_modules_runs(project, offered, needed):
    modules = {"test_a.py": CREATE.format(offered), "test_b.py": USE.format(needed), "test_c.py": LONER}
    project.write({"pytest.ini": PLUGINS, **{f"tests/{name}": text for name, text in modules.items()}})
    run = project.run("-n", 2)
    assert run.by_name == {"test_create": "passed", "test_use": "failed", "test_alone": "passed"}
    assert len(run.record.results) == 2 and "Batched 2 modules" in run.stdout


@pytest.mark.parametrize("trouble", ["assert False", "os.abort()"])
def test_cases_that_depend_on_others_still_run_after_a_retry(project, trouble):
    steps = f"""
        import os, pytest
        @pytest.mark.dependency()
        def test_create(): pass
        @pytest.mark.dependency(depends=["test_create"])
        def test_unsteady():
            if not os.path.exists("tried"):
                open("tried", "w").close()
                {trouble}
        @pytest.mark.dependency(depends=["test_unsteady"])
        def test_last(): 1 / 0
    """
    run = project.write({"pytest.ini": PLUGINS, "test_a.py": steps}).run("--retries", 1)
    assert run.by_name == {"test_create": "passed", "test_unsteady": "passed", "test_last": "failed"}


@pytest.mark.parametrize("flags", [("--retries", 1), ("--isolation", "case")])
def test_an_ordered_step_never_runs_without_the_steps_before_it(project, flags):
    steps = """
        import pytest
        CART = []
        @pytest.mark.order(1)
        def test_add(): CART.append(1)
        @pytest.mark.order(2)
        def test_empty(): assert not CART
    """
    run = project.write({"pytest.ini": PLUGINS, "test_a.py": steps}).run(*flags)
    assert (run.code, run.by_name) == (1, {"test_add": "passed", "test_empty": "failed"})


def test_a_dependency_that_the_text_does_not_show_fails_the_run(project):
    mark = (
        "import pytest\nneeds = pytest.mark.dependency(depends=['test_a.py::test_create'], scope='session')"
    )
    user = "from marks import needs\n@needs\ndef test_use(): 1 / 0"
    project.write(
        {"pytest.ini": PLUGINS, "test_a.py": CREATE.format(""), "marks.py": mark, "test_b.py": user}
    )
    shards = [project.run("--shard", index, 2) for index in (1, 2)]
    for run in (project.run(), project.run("merge", *(shard.report for shard in shards))):
        assert run.code == 1 and "the same `batch`" in run.output


@pytest.mark.parametrize("flags", [("--retries", 1), ("--quarantine", "known.txt")])
def test_pytests_exitfirst_does_not_stop_at_an_excused_failure(project, flags):
    once = "import os\ndef test_unsteady(): assert os.path.exists('tried') or os.mkdir('tried')\ndef test_next(): pass"
    project.write(
        {"pytest.ini": "[pytest]\naddopts = -x", "test_a.py": once, "known.txt": "*::test_unsteady"}
    )
    run = project.run(*flags)
    assert (run.code, run.by_name["test_next"]) == (0, "passed"), run.output


def test_modules_that_order_each_other_go_to_one_shard(project):
    later = """
        import sys, pytest
        @pytest.mark.order(after="test_b.py::test_first")
        def test_later(): assert sys.first_ran
    """
    first = "import sys\ndef test_first(): sys.first_ran = True"
    project.write({"pytest.ini": PLUGINS, "test_a.py": later, "test_b.py": first, "test_c.py": LONER})
    shards = [project.run("--shard", index, 2) for index in (1, 2)]
    assert sorted(sorted(shard.modules) for shard in shards) == [["test_a.py", "test_b.py"], ["test_c.py"]]
    assert project.run("merge", *(shard.report for shard in shards)).code == 0


def test_linked_modules_with_different_rules_are_refused(project):
    rule = "[[tool.testrunner.rule]]\nmatch = ['test_a.py']\nvariants.x = {}"
    modules = {"test_a.py": CREATE.format("name='create'"), "test_b.py": USE.format("'create'")}
    run = project.write({"pytest.ini": PLUGINS, "pyproject.toml": rule, **modules}).run()
    assert run.code == 2 and "test_a.py and test_b.py must share a process" in run.stderr


def test_loadgroup_keeps_a_group_in_one_process(project):
    module = "import pytest\n@pytest.mark.xdist_group({!r})\ndef test_it(): pass"
    groups = {"test_a.py": "db", "test_b.py": "gpu", "test_c.py": "db"}
    project.write({name: module.format(group) for name, group in groups.items()})
    run = project.run("-n", 2, "--dist", "loadgroup")
    assert {result.job.modules for result in run.record.results} == {
        ("test_a.py", "test_c.py"),
        ("test_b.py",),
    }
