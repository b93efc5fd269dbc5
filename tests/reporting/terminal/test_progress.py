import pytest
from records import case

from testrunner import events
from testrunner.model import Job, Settings
from testrunner.record import Attempt, JobResult
from testrunner.reporting.terminal.lines import Style
from testrunner.reporting.terminal.live import frame
from testrunner.reporting.terminal.progress import RunTracker


def started(jobs, running, cores=2):
    progress = RunTracker(events.RunStarted(tuple(jobs), cores))
    for job in jobs[:running]:
        progress.follow(events.AttemptStarted(job, 0, "first"), 0)
    return progress


def equal_jobs(count, **fields):
    return [Job(f"tests/test_{index}.py", estimate=100, **fields) for index in range(count)]


def test_time_left_spreads_the_work_over_the_cores():
    assert started(equal_jobs(4), running=2).snapshot(30).left == 170


def test_time_left_knows_serial_and_long_jobs():
    assert started(equal_jobs(4, settings=Settings(serial=True)), running=1).snapshot(30).left == 370
    assert started(equal_jobs(1), running=1).snapshot(30).left == 70


def test_time_left_learns_that_the_machine_is_slower():
    jobs = equal_jobs(3)
    progress = started(jobs, running=1, cores=1)
    progress.follow(events.AttemptFinished(jobs[0], 0, Attempt(0, 200)), 200)
    progress.follow(events.JobFinished(JobResult(jobs[0], ())), 200)
    assert progress.snapshot(200).left == pytest.approx(400, rel=0.1)


def test_no_time_is_promised_once_the_estimates_are_used_up():
    assert started(equal_jobs(2), running=2).snapshot(150).left is None


@pytest.mark.parametrize("width", [60, 200])
def test_the_frame_fits_the_terminal(width):
    jobs = equal_jobs(64)
    progress = started(jobs, running=32, cores=32)
    progress.follow(events.CaseStarted(jobs[0], 0, f"tests/{'deep/' * 60}test_0.py::test_\x1b[2Jname"), 1)
    progress.follow(events.CaseFinished(jobs[1], case("t.py::a", "failed"), will_retry=True), 1)
    progress.follow(events.CaseFinished(jobs[1], case("t.py::b")), 1)
    rows = frame(progress.snapshot(10), Style(color=False), width, height=24)
    assert max(map(len, rows)) < width
    assert len(rows) <= 13
    assert rows[1].endswith("0/64 jobs, about 3m10s left")
    assert rows[2].endswith("Cases 1 passed")
    assert rows[3].endswith(r"test_0.py::test_\x1b[2Jname")
    assert rows[-1].endswith("and 23 more")
