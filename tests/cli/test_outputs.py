"""Outputs that lead elsewhere or fail, and a machine that runs short: the report, the true cause, nothing left."""

import json
import os
import resource
import shlex
import stat
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from support import RUN_TESTS, wait_for

PASSES = "def test_a(): pass"
COMMAND = shlex.join([sys.executable, str(RUN_TESTS)])


@pytest.fixture
def temp(tmp_path):
    (tmp_path / "temp").mkdir()
    return tmp_path / "temp"


def test_every_output_is_written_through_a_link(project):
    project.write({"test_a.py": PASSES, "real/junit.xml": "old", "real/times.json": ""})
    (project.root / "real/times.json").chmod(0o640)
    (project.root / "report").mkdir()
    links = {
        "junit.xml": "junit.xml",
        "times.json": "times.json",
        "plan.json": "plan.json",
        "report/run.json": "run",
    }
    for link, target in links.items():
        (project.root / link).symlink_to(project.root / "real" / target)
    assert project.run("--junit-xml", "junit.xml", "--report-dir", "report").code == 0
    assert project.run("--export-past-test-times", "times.json").code == 0
    assert project.run("plan", "--shards", 1, "-o", "plan.json").code == 0
    assert all((project.root / link).is_symlink() for link in links)
    assert {path.name for path in (project.root / "real").iterdir() if "test_a" in path.read_text()} == set(
        links.values()
    )
    assert stat.S_IMODE((project.root / "real/times.json").stat().st_mode) == 0o640


def test_a_pipe_is_written_to_and_stays_a_pipe(project):
    pipe = project.write({"test_a.py": PASSES}).root / "pipe"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert project.run("--junit-xml", pipe).code == 0
        assert ElementTree.fromstring(reader.read()).get("tests") == "1"
    assert pipe.is_fifo()


def test_a_report_on_standard_output_joins_the_log(project):
    # The link stands in for /dev/stdout, which a faulty version would replace for the whole machine.
    (project.write({"test_a.py": PASSES}).root / "stdout").symlink_to("/dev/fd/1")
    assert project.shell(f"{COMMAND} --junit-xml stdout > log").returncode == 0
    log = (project.root / "log").read_text()
    assert log.index("Starting") < log.index("<?xml") < log.index("</testsuites>") < log.index("Passed")


def test_one_report_that_cannot_be_written_costs_nothing_else(project):
    run = project.write({"test_a.py": "def test_a(): assert 0", "test_b.py": PASSES}).run(
        "--junit-xml", "test_a.py/x"
    )
    assert (run.code, "cannot write test_a.py/x" in run.stderr) == (3, True)
    assert (run.report / "report.html").exists() and "1 failed" in run.stdout.splitlines()[-1]
    assert project.run("--lf").by_name == {"test_a": "failed"}


@pytest.mark.parametrize(("outcome", "code"), [("passed", 0), ("failed", 1)])
def test_a_reader_that_leaves_changes_nothing(project, temp, outcome, code):
    test = f"import sys, os, time\ndef test_a():\n while not os.path.exists('go'): time.sleep(0.01)\n assert not {code}"
    process, report = project.write({"test_a.py": test}).start(env={"TMPDIR": str(temp)})
    process.stdout.readline()
    process.stdout.close()
    (project.root / "go").touch()
    with process:
        assert (process.stderr.read(), process.wait()) == ("", code)
    assert json.loads((report / "run.json").read_text())["results"][0]["cases"][0]["outcome"] == outcome
    assert list(temp.iterdir()) == []


@pytest.mark.parametrize("streams", [">&-", "<&- >&- 2>&-"])
def test_closed_streams_change_nothing(project, streams):
    done = project.write({"test_a.py": PASSES}).shell(f"{COMMAND} --report-dir report {streams}")
    assert (done.returncode, done.stderr) == (0, "")
    assert ElementTree.parse(project.root / "report/junit.xml").getroot().get("tests") == "1"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_full_standard_output_is_named_and_the_report_is_written(project):
    project.write({"test_a.py": PASSES})
    for arguments in ("--report-dir report", "--dry-run --json"):
        done = project.shell(f"{COMMAND} {arguments} > /dev/full")
        assert (done.returncode, done.stderr) == (
            3,
            "error: cannot write to standard output: No space left on device.\n",
        )
    assert (project.root / "report/report.html").exists()


@pytest.mark.parametrize("moment", ["start", "case"])
def test_a_full_temporary_folder_is_named(project, temp, moment):
    def on_small_disk(size, command):
        script = f"mount -t tmpfs -o size={size} none {shlex.quote(str(temp))} && {command}"
        return project.shell(f"unshare -rm sh -c {shlex.quote(script)}", TMPDIR=str(temp))

    if on_small_disk("4k", "true").returncode:
        pytest.skip("needs a mount namespace of its own")
    fills = """
        import pytest

        @pytest.mark.parametrize("number", range(200))
        def test_fills(tmp_path, number):
            try:
                (tmp_path / "big").write_bytes(bytes(2**20))
            except OSError:
                pass
    """
    project.write({"test_a.py": fills})
    size = "4k" if moment == "start" else "512k"
    done = on_small_disk(
        size, f'{COMMAND} --report-dir report; echo "exit $?, left: $(ls -A "$TMPDIR" | grep -v pytest-of-)."'
    )
    assert done.stdout.endswith("exit 3, left: .\n"), done.stdout
    assert done.stderr.startswith(f"error: the temporary folder {temp} is full")
    assert (project.root / "report/run.json").exists() == (moment == "case")


@pytest.mark.parametrize("limit", [7, 12, 32])
def test_too_many_open_files_is_named(project, temp, limit):
    waits = "import time\ndef test_a(): time.sleep(1)"
    project.write({f"test_{number}.py": waits for number in range(30)}).commit()
    run = project.run(
        *("-j", 30),
        env={"TMPDIR": str(temp)},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit)),
    )
    assert run.code == 3, run.output
    assert run.stderr.startswith("error: Too many open files") and "ulimit -n" in run.stderr
    assert (run.report / "run.json").exists() or "Starting" not in run.stdout
    wait_for(lambda: not list(temp.iterdir()))


def test_a_kill_while_reports_are_written_leaves_nothing(project, temp, isolation):
    # Nobody reads the pipe, so the runner waits there, between two of its reports.
    os.mkfifo(project.write({"test_a.py": PASSES}).root / "pipe")
    process, report = project.start(*isolation, "--junit-xml", "pipe", env={"TMPDIR": str(temp)})
    with process:
        try:
            wait_for((report / "junit.xml").exists)
            assert list(temp.iterdir())
        finally:
            process.kill()
    wait_for(lambda: not list(temp.iterdir()))
    assert sorted(path.name for path in report.iterdir()) == ["junit.xml", "logs", "run.json"]


def test_a_kill_within_a_large_write_leaves_the_old_file_and_no_draft(tmp_path):
    script = """if 1:
        import os, pathlib, sys
        from testrunner import files

        sys.addaudithook(lambda event, _: event == "os.rename" and os.kill(os.getpid(), 9))
        files.write_atomically(pathlib.Path(sys.argv[1]), bytes(2**21))
    """
    (target := tmp_path / "run.json").write_text("old")
    assert subprocess.run([sys.executable, "-c", script, target], cwd=RUN_TESTS.parent).returncode == -9
    wait_for(lambda: list(tmp_path.iterdir()) == [target])
    assert target.read_text() == "old"


def test_a_killed_run_leaves_no_earlier_verdict(project):
    project.write(
        {"test_a.py": "import os, time\ndef test_a():\n open('began', 'w').close()\n time.sleep(60)"}
    )
    process, _ = project.write({"junit.xml": "<green/>"}).start("--junit-xml", "junit.xml")
    with process:
        try:
            wait_for((project.root / "began").exists)
        finally:
            process.kill()
    assert not (project.root / "junit.xml").exists()
