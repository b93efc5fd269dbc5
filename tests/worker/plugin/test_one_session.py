"""A run is one pytest session: jobs are xdist's workers, and one controller hears of every case."""

import json
import socket
import sys
from xml.etree import ElementTree

import pytest

PASS = "def test_it(): pass"
TWO = {"test_a.py": PASS, "test_b.py": PASS}
SERVICE = """
    import os

    def note(text):
        with open("hooks.log", "a") as log:
            print(text, file=log)

    def pytest_configure(config):
        if not hasattr(config, "workerinput"):
            os.environ["SERVICE_URL"] = "here"
            note("up")

    def pytest_unconfigure(config):
        if not hasattr(config, "workerinput"):
            note("down")
"""
LISTENER = """
    seen = []

    def pytest_runtest_logreport(report):
        if report.when == "call" or not report.passed:
            seen.append(f"{report.nodeid} {report.outcome}")

    def pytest_sessionfinish(session):
        if not hasattr(session.config, "workerinput"):
            with open("seen.txt", "w") as stream:
                stream.write("\\n".join(sorted(seen)))
"""


def lines(project, name):
    return (project.root / name).read_text().splitlines()


def test_controller_hooks_run_once_and_their_variables_reach_the_jobs(project, isolation):
    case = "import os\ndef test_it():\n    assert os.environ['SERVICE_URL'] and open('hooks.log').read() == 'up\\n'"
    run = project.write({"conftest.py": SERVICE, "test_a.py": case, "test_b.py": case}).run(*isolation)
    assert run.code == 0, run.output
    assert lines(project, "hooks.log") == ["up", "down"]


def test_a_mistake_in_a_selector_still_stops_the_service(project):
    assert project.write({"conftest.py": SERVICE, **TWO}).run("test_nothing").code == 2
    assert lines(project, "hooks.log") == ["up", "down"]


@pytest.mark.parametrize("command", [["--dry-run"], ["why", "test_a"], ["plan", "--shards", 2]])
def test_planning_starts_no_service(project, command):
    assert project.write({"conftest.py": SERVICE, **TWO}).run(*command).code == 0
    assert not (project.root / "hooks.log").exists()


def test_a_hook_that_judges_the_whole_session_counts(project):
    budget = """
        skipped = []

        def pytest_runtest_logreport(report):
            skipped.extend([report] * report.skipped)

        def pytest_sessionfinish(session):
            if len(skipped) > 1:
                session.exitstatus = 1
    """
    skip = "import pytest\ndef test_it(): pytest.skip()"
    project.write({"conftest.py": budget, "test_a.py": skip, "test_b.py": skip, "known.txt": "test_c.py"})
    assert project.run("test_a").code == 0
    run = project.write({"test_c.py": "def test_it(): assert 0"}).run("--quarantine", "known.txt")
    assert run.code == 1 and "failed the session" in run.record.problems[0]


def test_a_hook_that_fails_a_job_counts_beside_an_excused_failure(project):
    conftest = """
        import pytest

        def named(session, word):
            return any(word in item.nodeid for item in session.items)

        @pytest.hookimpl(wrapper=True)
        def pytest_runtestloop(session):
            result = yield
            session.testsfailed += named(session, "counted")
            return result

        def pytest_sessionfinish(session):
            if named(session, "assigned"):
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
    """
    flaky = """
        import os

        def test_it(snapshot):
            first = not os.path.exists(__name__)
            open(__name__, "w").close()
            assert not first and snapshot == 1
    """
    used, unused = (f"# name: test_{name}\n  1\n# ---\n" for name in ("it", "gone"))
    project.write(
        {
            "conftest.py": conftest,
            "known.txt": "test_assigned.py::test_it\ntest_counted.py::test_it",
            **dict.fromkeys(["test_assigned.py", "test_counted.py"], "def test_it(): assert 0"),
            **dict.fromkeys(["test_clean.py", "test_unused.py"], flaky),
            "__snapshots__/test_clean.ambr": f"# serializer version: 1\n{used}",
            "__snapshots__/test_unused.ambr": f"# serializer version: 1\n{unused}{used}",
        }
    )
    run = project.run("-p", "syrupy", "--retries", 1, "--quarantine", "known.txt", "--keep-going")
    blocking = {name for name, case in run.cases.items() if case.blocks}
    assert (run.code, blocking) == (1, {"test_assigned.py", "test_counted.py", "test_unused.py"}), run.output


def test_a_hook_can_excuse_an_empty_run_but_no_failure(project):
    project.write({"conftest.py": "def pytest_sessionfinish(session):\n    session.exitstatus = 0", **TWO})
    assert project.run("-k", "nothing").code == 0
    assert project.write({"test_a.py": "def test_it(): assert 0"}).run().code == 1


@pytest.mark.parametrize(
    ("fault", "said"), [("os._exit(0)", "session failed"), ("raise KeyError('oops')", "KeyError")]
)
def test_a_controller_that_fails_is_an_error(project, fault, said):
    hook = f"import os\ndef pytest_runtest_logreport():\n    if 'TESTRUNNER_SLOT' not in os.environ:\n        {fault}"
    run = project.write({"conftest.py": hook, **TWO}).run()
    assert (run.code, set(run.outcomes.values())) == (1, {"passed"})
    assert said in run.stdout


def test_each_case_is_reported_once_whatever_became_of_it(project):
    cases = """
        import os, time

        def test_flaky():
            first = not os.path.exists("tried")
            open("tried", "w").close()
            assert not first

        def test_crash(): os._exit(1)
        def test_after(): pass
    """
    script = "import unittest\nclass T(unittest.TestCase):\n    def test_it(self): pass\nunittest.main()"
    rule = '[tool.pytest.ini_options]\n[[tool.testrunner.rule]]\nmatch = ["check.py"]\nframework = "script"'
    project.write({"conftest.py": LISTENER, "test_a.py": cases, "check.py": script, "pyproject.toml": rule})
    project.run("--retries", 1, "--keep-going")
    assert lines(project, "seen.txt") == [
        "check.py::T::test_it passed",
        "test_a.py::test_after passed",
        "test_a.py::test_crash failed",
        "test_a.py::test_flaky passed",
    ]


@pytest.mark.parametrize("xdist", [[], ["-p", "xdist.plugin"]], ids=["absent", "installed"])
def test_running_jobs_have_different_slots_also_at_import(project, xdist):
    conftest = "import os\nWORKER = os.environ.get('PYTEST_XDIST_WORKER')"
    case = """
        import conftest, os, time

        def test_it(request, worker_id, testrun_uid, tmp_path_factory):
            assert conftest.WORKER == worker_id == request.config.workerinput["workerid"]
            assert worker_id == "gw" + os.environ["TESTRUNNER_SLOT"] and worker_id in ("gw0", "gw1", "gw2")
            assert os.environ["PYTEST_XDIST_WORKER_COUNT"] == "3"
            os.mkdir(worker_id)
            time.sleep(0.1)
            os.rmdir(worker_id)
            with open("runs.txt", "a") as runs:
                print(testrun_uid, tmp_path_factory.getbasetemp().parent, file=runs)
    """
    run = project.write({"conftest.py": conftest, **{f"test_{n}.py": case for n in range(6)}}).run(
        "-j", 3, *xdist
    )
    assert run.code == 0, run.output
    assert len(set(lines(project, "runs.txt"))) == 1


def test_a_node_is_configured_once_and_gets_the_output_of_all_its_jobs(project):
    conftest = """
        import os

        AT_IMPORT = os.environ.get("SERVICE"), os.environ.get("DEVICE")

        def pytest_xdist_setupnodes(config, specs):
            os.environ["SERVICE"] = os.environ.get("SERVICE", "") + "up"
            for spec in specs:
                spec.env["DEVICE"] = spec.id

        def pytest_xdist_newgateway(gateway):
            os.environ["GATEWAY"] = gateway.id

        def pytest_configure_node(node):
            node.workerinput["database"] = ("db", node.gateway.id)

        def pytest_sessionfinish(session):
            if hasattr(session.config, "workerinput"):
                session.config.workeroutput.update(cases=session.testscollected, names=[session.items[0].nodeid])

        def pytest_testnodedown(node, error):
            with open("down.txt", "a") as log:
                print(node.workeroutput["cases"], sorted(node.workeroutput["names"]), error, file=log)
    """
    case = """
        import conftest, os

        def test_it(request):
            assert request.config.workerinput["database"] == ("db", "gw0")
            assert (*conftest.AT_IMPORT, os.environ["GATEWAY"]) == ("up", "gw0", "gw0")
    """
    assert (
        project.write({"conftest.py": conftest, "test_a.py": case, "test_b.py": case}).run("-j", 1).code == 0
    )
    assert lines(project, "down.txt") == ["2 ['test_a.py::test_it', 'test_b.py::test_it'] None"]


def test_a_group_that_a_hook_spreads_over_modules_is_refused(project):
    conftest = """
        import pytest

        @pytest.hookimpl(tryfirst=True)
        def pytest_collection_modifyitems(items):
            for item in items:
                item.add_marker(pytest.mark.xdist_group("db"))
    """
    run = project.write({"conftest.py": conftest, **TWO}).run("-n", 2, "--dist", "loadgroup")
    assert run.code == 1 and "'db'" in run.record.problems[0] and "`batch`" in run.record.problems[0]


def test_a_session_that_holds_a_fixed_port_lets_each_job_have_it(project):
    with socket.socket() as probe:
        port = next(port for port in range(19_100, 19_900) if probe.connect_ex(("127.0.0.1", port)))
    conftest = f"""
        import subprocess, sys

        SERVE = "import socket; s = socket.create_server(('127.0.0.1', {port})); print(flush=True); input()"
        cases = []

        def pytest_sessionstart(session):
            session.server = subprocess.Popen([sys.executable, "-c", SERVE], stdin=-1, stdout=-1)
            assert session.server.stdout.readline()

        def pytest_runtest_logfinish(nodeid):
            cases.append(nodeid)

        def pytest_sessionfinish(session):
            session.server.communicate(b"\\n")

        def pytest_terminal_summary(terminalreporter):
            terminalreporter.write_line(f"heard of {{len(cases)}} cases")
    """
    run = project.write({"conftest.py": conftest, **TWO}).run("-j", 2)
    assert run.code == 0 and "heard of 2 cases" in run.stdout, run.output


def test_header_summary_and_warnings_are_shown_and_recorded(project):
    conftest = """
        def pytest_report_header():
            return "device: none"

        def pytest_terminal_summary(terminalreporter):
            terminalreporter.write_line(f"{len(terminalreporter.stats['passed'])} went well")
    """
    case = "import old\ndef test_it():\n    old.call()"
    old = "import warnings\ndef call():\n    warnings.warn('call is old', DeprecationWarning)"
    run = project.write({"conftest.py": conftest, "old.py": old, "test_a.py": case, "test_b.py": case}).run()
    for expected in ("device: none", "2 went well", "warnings summary", "call is old"):
        assert expected in run.stdout
    assert "passed in" not in run.stdout and "session starts" not in run.stdout
    [warning] = run.record.warnings
    assert (warning.text, warning.place, warning.count) == ("DeprecationWarning: call is old", "old.py:3", 2)


def test_a_plain_run_shows_nothing_of_pytests(project):
    assert "==" not in project.write({**TWO, "test_c.py": "def test_it(): assert 0"}).run().stdout


@pytest.mark.parametrize(
    ("flag", "shown"),
    [
        ("-rp", "PASSED test_a.py::test_it"),
        ("--durations=1", "call     test_a.py::test_it"),
        ("-ra", "XPASS test_a.py::test_odd"),
    ],
)
def test_options_that_show_passed_cases_get_their_reports(project, flag, shown):
    cases = """
        import pytest, time

        def test_it():
            time.sleep(0.2)

        @pytest.mark.xfail
        def test_odd(): pass
    """
    run = project.write({"test_a.py": cases}).run(flag)
    assert run.code == 0 and shown in run.stdout, run.output


def test_the_seed_of_randomly_is_one_and_is_in_the_rerun_command(project):
    case = "import random\ndef test_it(request):\n    assert 0, request.config.getoption('randomly_seed')"
    run = project.write({"test_a.py": case, "test_b.py": case}).run("--keep-going", "-p", "pytest_randomly")
    [seed] = {each.reason.rpartition(" ")[2] for each in run.cases.values()}
    assert run.stdout.count(f"--randomly-seed={seed}") == 3


def test_pytest_split_stores_all_durations_and_its_groups_are_refused(project):
    project.write(TWO)
    assert project.run("-p", "pytest_split.plugin", "--store-durations").code == 0
    assert len(json.loads((project.root / ".test_durations").read_text())) == 2
    run = project.run("-p", "pytest_split.plugin", "--splits=2", "--group=1")
    assert run.code == 2 and "--shard" in run.stderr


@pytest.mark.parametrize("flag", ["--junitxml=out.xml", "--junit-xml=out.xml"])
def test_pytests_junit_settings_are_honoured(project, flag):
    settings = '[tool.pytest.ini_options]\njunit_suite_name = "shop"\njunit_logging = "system-out"'
    case = """
        import os

        def test_it(record_property):
            record_property("size", 3)
            print(os.environ["API_TOKEN"])
    """
    project.write({"pyproject.toml": settings, "tests/test_a.py": case})
    run = project.run(flag, "--junit-prefix=v2", env={"API_TOKEN": "hunter2hunter2"})
    root = ElementTree.parse(project.root / "out.xml")
    found = root.find("testsuite[@name='shop']/testcase")
    assert (found.get("classname"), found.get("file")) == ("v2.tests.test_a", "tests/test_a.py")
    assert "***" in found.find("system-out").text
    for each in (found, ElementTree.parse(run.report / "junit.xml").find(".//testcase[@file]")):
        assert each.find("properties/property").attrib == {"name": "size", "value": "3"}


def test_pytest_remembers_the_failures(project):
    project.write({**TWO, "test_c.py": "def test_it(): assert 0"}).run("--keep-going")
    assert (
        "1 failed" in (done := project.shell(f"{sys.executable} -m pytest --lf").stdout)
        and "passed" not in done
    )


def test_last_failed_has_the_failures_of_plain_pytest_that_still_exist(project):
    project.write({**TWO, "test_c.py": "def test_it(): assert 0"}).run("--keep-going")
    project.write({"test_a.py": "def test_it(): assert 0", "test_b.py": "def test_gone(): assert 0"})
    project.shell(f"{sys.executable} -m pytest test_a.py test_b.py")
    project.write({**TWO, "test_c.py": PASS})
    assert project.run("--lf").modules == {"test_a.py", "test_c.py"}
    run = project.run("--lf", "--lfnf", "none")
    assert (run.code, run.modules) == (5, set())


def test_a_breakpoint_names_the_flag_for_a_terminal(project):
    run = project.write({"test_a.py": "def test_it():\n    breakpoint()"}).run()
    assert run.code == 1 and "Run it with -s" in run.stdout


def test_a_change_to_what_only_the_controller_runs_selects_every_job(project):
    conftest = (
        "import service\ndef pytest_configure(config):\n    hasattr(config, 'workerinput') or service.start()"
    )
    project.write({"conftest.py": conftest, "service.py": "def start():\n    return 1", **TWO}).commit()
    assert project.run("--record").code == 0
    project.write({"service.py": "def start():\n    return 2"})
    assert project.run("--changed-since", "main").modules == set(TWO)


def test_outputs_that_cannot_be_added_all_reach_the_controller(project):
    conftest = """
        def pytest_sessionfinish(session):
            if hasattr(session.config, "workerinput"):
                session.config.workeroutput["first"] = session.items[0].nodeid

        def pytest_testnodedown(node):
            with open("down.txt", "a") as log:
                print(node.workeroutput["first"], file=log)
    """
    assert (
        project.write({"conftest.py": conftest, "test_a.py": PASS, "test_b.py": PASS}).run("-j", 1).code == 0
    )
    assert sorted(lines(project, "down.txt")) == ["test_a.py::test_it", "test_b.py::test_it"]


@pytest.mark.parametrize("objection", ["session.testsfailed += 1", "raise session.Failed('no')"])
def test_a_hook_around_the_controllers_loop_can_fail_the_run(project, objection):
    conftest = f"""
        import pytest

        @pytest.hookimpl(wrapper=True)
        def pytest_runtestloop(session):
            result = yield
            if not hasattr(session.config, "workerinput"):
                {objection}
            return result
    """
    assert project.write({"conftest.py": conftest, "test_a.py": PASS}).run().code == 1
