"""Crashes, hangs, early exits and retries: every case ends with one verdict, and none is falsely green."""

import pytest

ALL = "--continue-through-error"
# Holds the GIL in C, and ignores SIGTERM.
HANG = "import ctypes, signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); ctypes.PyDLL(None).sleep(600)"


@pytest.mark.parametrize("isolation", ["fork", "spawn"], indirect=True)
def test_a_crash_fails_its_case_and_the_rest_run_once(project, isolation):
    project.write(
        {
            "test_crash.py": """
                import ctypes, os, pytest

                @pytest.fixture(autouse=True)
                def count(request):
                    with open("ran", "a") as ran:
                        ran.write(request.node.name + "\\n")

                def test_before(): pass
                def test_segfault():
                    print("last words")
                    ctypes.string_at(0)
                def test_abort(): os.abort()
                def test_killed(): os.kill(os.getpid(), 9)
                def test_exit_zero(): os._exit(0)
                def test_after(): pass
            """
        }
    )
    run = project.run(*isolation)
    assert run.code == 1
    assert [(case.outcome.value, case.reason) for case in run.cases.values()] == [
        ("passed", ""),
        ("crashed", "killed by SIGSEGV"),
        ("crashed", "killed by SIGABRT"),
        ("crashed", "killed by SIGKILL"),
        ("crashed", "exited with status 0"),
        ("passed", ""),
    ]
    segfault = run.cases["test_crash.py::test_segfault"]
    assert "in test_segfault" in segfault.detail and "last words" in segfault.output
    assert run.cases["test_crash.py::test_abort"].output == ""
    assert (project.root / "ran").read_text().split() == list(run.by_name)


def test_a_module_fails_when_it_dies_or_hangs_outside_its_cases(project, isolation):
    passing = "\ndef test_it(): pass"
    project.write(
        {
            "pyproject.toml": '[[tool.testrunner.rule]]\nmatch = ["*hangs*", "*blocks*"]\ntimeout = 3',
            "test_import_dies.py": "import os; os.abort()" + passing,
            "test_import_exits.py": "import os; os._exit(0)" + passing,
            "test_import_hangs.py": HANG + passing,
            "test_exit_dies.py": "import atexit, os; atexit.register(os.abort)" + passing,
            "test_exit_blocks.py": """
                import threading
                def test_it(): threading.Thread(target=threading.Event().wait).start()
            """,
            "test_forces_zero.py": "import atexit, os; atexit.register(os._exit, 0)\ndef test_it(): assert 0",
        }
    )
    run = project.run(ALL, "-j", 4, *isolation)
    assert (run.code, run.outcomes) == (
        1,
        {
            "test_import_dies.py": "crashed",
            "test_import_exits.py": "crashed",
            "test_import_hangs.py": "timed out",
            "test_exit_dies.py::test_it": "passed",
            "test_exit_dies.py": "crashed",
            "test_exit_blocks.py::test_it": "passed",
            "test_exit_blocks.py": "timed out",
            "test_forces_zero.py::test_it": "failed",
        },
    )
    assert len(run.attempts) == 6
    assert run.cases["test_import_dies.py"].reason == "killed by SIGABRT while it was imported"
    assert "on its way out" in run.cases["test_exit_blocks.py"].reason


def test_a_hang_in_c_times_out_with_the_stack_of_every_thread(project, isolation):
    project.write(
        {
            "pyproject.toml": '[[tool.testrunner.rule]]\nmatch = ["*.py"]\ntimeout = 3',
            "test_hang.py": f"""
                import threading, time

                def bystander(): time.sleep(600)

                def test_hangs():
                    threading.Thread(target=bystander, daemon=True).start()
                    {HANG}

                def test_after(): pass
            """,
        }
    )
    run = project.run(*isolation)
    assert run.by_name == {"test_hangs": "timed out", "test_after": "passed"}
    stacks = run.cases["test_hang.py::test_hangs"].detail
    assert "in test_hangs" in stacks and "in bystander" in stacks
    assert run.stdout.index("SLOW") < run.stdout.index("TIMEOUT")


@pytest.mark.thorough
def test_restarts_are_bounded(project):
    crashes = "import os, pytest\n@pytest.mark.parametrize('n', range(55))\ndef test_it(n): os._exit(3)"
    run = project.write({"test_many.py": crashes}).run("-j", 1)
    assert list(run.outcomes.values()) == ["crashed"] * 51 + ["not run"] * 4
    assert "more than 50 times" in run.cases["test_many.py::test_it[54]"].reason


def test_retries_use_a_new_process_and_keep_every_try(project, isolation):
    project.write(
        {
            "test_retry.py": """
                import os, pathlib, pytest

                def first_time(name):
                    mark = pathlib.Path(name)
                    if mark.exists():
                        assert mark.read_text() != str(os.getpid())
                        return False
                    return mark.write_text(str(os.getpid()))

                def test_flaky(): assert not first_time("a")
                def test_crashes_once(): first_time("b") and os.abort()
                def test_then_skips():
                    assert not first_time("c")
                    pytest.skip("gone")
                def test_broken(): assert False
            """
        }
    )
    run = project.run("--retries", 1, *isolation)
    assert [(c.outcome.value, [e.outcome.value for e in c.earlier]) for c in run.cases.values()] == [
        ("passed", ["failed"]),
        ("passed", ["crashed"]),
        ("failed", ["skipped"]),
        ("failed", ["failed"]),
    ]
    assert run.code == 1 and "2 flaky" in run.stdout


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("test_q.py::TestNet::test_fails\ntest_q.py::*crash*\n", 0),
        ("\ufeff# known\r\n\r\n .\\test_q.py::TestNet  # see the tracker\r\n", 0),
        (
            '{"test_fails (__main__.TestNet)": [1, "", []], "test_crashes (__main__.TestNet)": [2, "", ["linux"]]}',
            0,
        ),
        (
            '{"test_fails (__main__.TestNet)": [1, "", []], "test_crashes (__main__.TestNet)": [2, "", ["win"]]}',
            1,
        ),
        ("test_q.py::TestNet::test_f\ntest_q.py::*crash*\n", 1),
    ],
)
def test_quarantined_cases_run_but_do_not_fail_the_run(project, text, code):
    cases = "import os\nclass TestNet:\n def test_fails(self): assert 0\n def test_crashes(self): os.abort()"
    run = project.write({"test_q.py": cases, "known": text}).run("--quarantine", "known")
    assert (run.code, run.by_name) == (code, {"test_fails": "failed", "test_crashes": "crashed"})


def test_results_arrive_whatever_cases_do_to_their_process(project, isolation):
    project.write(
        {
            "test_mocks.py": """
                import builtins, json, os, time, pytest
                from unittest import mock

                @pytest.fixture(scope="module")
                def mocked():
                    names = "os.write os.open os.close os.getpid time.monotonic builtins.open json.dumps"
                    patches = [mock.patch(name, side_effect=OSError) for name in names.split()]
                    for patch in patches:
                        patch.start()
                    yield
                    mock.patch.stopall()

                def test_one(mocked): pass
                def test_two(mocked): pass
            """,
            "test_moves.py": "import os\ndef test_moves(): os.chdir('/')\ndef test_fails(): assert 0",
            "test_closes.py": "import os\ndef test_first(): pass\ndef test_closes(): os.closerange(3, 1024)",
            "test_forks.py": "import os\ndef test_forks(): os.fork() and os.wait()\ndef test_next(): pass",
        }
    )
    outcomes = project.run(ALL, *isolation).by_name
    passed = ("test_one", "test_two", "test_moves", "test_first", "test_forks", "test_next")
    assert {name: outcomes[name] for name in passed} == dict.fromkeys(passed, "passed")
    assert outcomes["test_fails"] == "failed"
    assert outcomes["test_closes"] == "failed"  # as in plain pytest, whose capture it has closed


def test_reports_hold_the_head_and_tail_of_huge_output(project, isolation):
    loud = "def test_it():\n print('HEAD' + 'x' * 20_000_000 + 'TAIL')\n assert 0"
    run = project.write({"test_loud.py": loud}).run(*isolation)
    output = run.cases["test_loud.py::test_it"].output
    assert "HEAD" in output and "TAIL" in output and "left out" in output
    assert sum(path.stat().st_size for path in run.report.rglob("*")) + len(run.output) < 2_000_000


def test_a_full_disk_is_never_green(project, isolation):
    project.write(
        {
            "test_full.py": """
                import resource, signal

                def test_fills():
                    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
                    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

                def test_after(): pass
            """
        }
    )
    run = project.run(*isolation)
    assert run.code == 1 and run.by_name["test_fills"] != "passed" and run.by_name["test_after"] == "passed"


def test_a_timeout_in_a_call_that_a_signal_interrupts_runs_no_case_twice(project, isolation):
    module = """
        import ctypes

        def test_hangs(): ctypes.PyDLL(None).sleep(60)
        def test_next(): open("ran", "a").write("once")
    """
    run = project.write({"test_a.py": module}).run("--timeout", 2, *isolation)
    assert run.by_name == {"test_hangs": "timed out", "test_next": "passed"}
    assert (project.root / "ran").read_text() == "once"
    assert "in test_hangs" in run.cases["test_a.py::test_hangs"].detail
