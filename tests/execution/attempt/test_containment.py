"""Nothing outlives its job, however the job, the warm server or the runner ends."""

import os
import signal
import subprocess

import psutil
import pytest
from support import is_running, wait_for

DETACH = """
    import os, pathlib, subprocess, time, pytest

    def detach(name):
        child = subprocess.Popen(["sh", "-c", "trap '' TERM INT; exec sleep 600"], start_new_session=True)
        pathlib.Path("new").write_text(f"{os.getpid()} {child.pid}")
        os.rename("new", name)
"""
HELD = f"""{DETACH}
    @pytest.fixture
    def resource():
        yield
        pathlib.Path("torn down").touch()
        if "SLOW_TEARDOWN" in os.environ:
            time.sleep(8)
            pathlib.Path("late").touch()

    def test_before(): pass
    def test_held(resource):
        detach("pids")
        time.sleep(600)
    def test_after(): pass
"""


def pids(project):
    wait_for((project.root / "pids").exists)
    return [int(pid) for pid in (project.root / "pids").read_text().split()]


def family(process):
    return [child.pid for child in psutil.Process(process.pid).children(recursive=True)]


@pytest.mark.parametrize("isolation", ["fork", "spawn"], indirect=True)
def test_a_detached_child_is_ended_and_reported(project, isolation):
    project.write({"test_leaves.py": DETACH + '\n    def test_it(): detach("pids")'})
    with subprocess.Popen(["sleep", "600"]) as unrelated:
        run = project.run(*isolation, "--", "--capture=no")
        survived = unrelated.poll() is None
        unrelated.kill()
    assert run.code == 0 and survived and not any(map(is_running, pids(project)))
    assert run.attempts[0].leftovers == ("sleep 600",) and "sleep 600" in run.stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_allows_teardown_and_gives_a_partial_report(project, isolation, number):
    process, report = project.write({"test_held.py": HELD}).start("-j", 1, *isolation)
    started = [*pids(project), *family(process)]
    process.send_signal(number)
    run = project.finish(process, report)
    assert (run.code, run.by_name) == (
        128 + number,
        {"test_before": "passed", "test_held": "not run", "test_after": "not run"},
    )
    assert (project.root / "torn down").exists() and (report / "junit.xml").exists()
    assert not any(map(is_running, started))


def test_a_second_interrupt_does_not_wait_for_teardown(project, isolation):
    process, report = project.write({"test_held.py": HELD}).start(*isolation, env={"SLOW_TEARDOWN": "1"})
    started = pids(project)
    process.send_signal(signal.SIGINT)
    wait_for((project.root / "torn down").exists)
    process.send_signal(signal.SIGINT)
    assert project.finish(process, report).code == 130
    assert not (project.root / "late").exists() and not any(map(is_running, started))


def test_a_killed_runner_leaves_no_process_and_no_folder(project, isolation, tmp_path):
    (temp := tmp_path / "temp").mkdir()
    process, _ = project.write({"test_held.py": HELD}).start(*isolation, env={"TMPDIR": str(temp)})
    started = [*pids(project), *family(process)]
    process.kill()
    process.communicate()
    assert wait_for(lambda: not any(map(is_running, started)) and not os.listdir(temp))


def test_a_dead_warm_server_is_replaced(project):
    counted = "import decimal\ndef test_it(): open('ran', 'a').write(__name__ + '\\n')"
    waits = """
        import os, time
        def test_it():
            open("waiting", "w")
            while not os.path.exists("go"):
                time.sleep(0.01)
    """
    conftest = """
        import os
        def pytest_sessionstart(session):
            if not hasattr(session.config, "workerinput"):
                open("controller", "w").write(str(os.getpid()))
    """
    project.write(
        {"conftest.py": conftest, "test_0.py": waits, **{f"test_{n}.py": counted for n in range(1, 5)}}
    )
    process, report = project.start("-j", 1, "-v", "--bring-to-front", "test_0.py")
    wait_for((project.root / "waiting").exists)
    descendants = psutil.Process(process.pid).children(recursive=True)
    job = max(descendants, key=lambda each: (len(each.parents()), each.create_time()))
    controller = psutil.Process(int((project.root / "controller").read_text()))
    spared = {job, job.parent(), controller, controller.parent(), *psutil.Process(process.pid).children()}
    for server in set(descendants) - spared:
        server.kill()
    (project.root / "go").touch()
    run = project.finish(process, report)
    assert (run.code, len(run.outcomes)) == (0, 5), run.output
    assert sorted((project.root / "ran").read_text().split()) == [f"test_{n}" for n in range(1, 5)]
    assert all(attempt.forked for attempt in run.attempts)
