"""Which waiting task starts next, and where."""

import random

from msgspec.structs import replace

from testrunner.execution import scheduler
from testrunner.execution.resources.forecast import Forecast
from testrunner.execution.resources.room import Holder
from testrunner.execution.tasks import Machine, Slot, Task, Usage
from testrunner.model import Job, Peaks, Settings

G = 2**30
FOUR = {"": Machine(4, ("0", "1"))}
MEASURED = {"": Machine(16, ("0", "1"), 10 * G, {"0": 10 * G, "1": 10 * G})}
ON_CPU, UNKNOWN = Peaks(gpus=0), Peaks()


def task(estimate=1.0, peaks=ON_CPU, **settings):
    rules = Settings(**settings)
    return Task(Job("test_a.py", settings=rules, estimate=estimate, peaks=peaks), rules)


def holder(lanes, remaining=10.0, gpus=(), **settings):
    return Holder(task(gpus=len(gpus), **settings), Slot("", lanes, gpus), remaining, ON_CPU)


def place(waiting, running, machines, **more):
    return scheduler.place(waiting, running, machines, lambda each: each.job.peaks, **more)


def started(waiting, machines=MEASURED):
    """The slots of those that start at once, by their place among the waiting."""
    left, running, slots = dict(enumerate(waiting)), [], {}
    while placed := place(list(left.values()), running, machines):
        number = list(left)[placed[0]]
        slots[number], each = placed[1], left.pop(number)
        running.append(Holder(each, placed[1], 1.0, each.job.peaks))
    return slots


def test_the_first_task_takes_the_first_free_cores_and_gpus():
    running = [holder((0, 2), gpus=("0",))]
    assert place([task(cpus=2, gpus=1), task()], running, FOUR) == (0, Slot("", (1, 3), ("1",)))


def test_memory_limits_how_many_start_but_one_always_does():
    assert list(started([task(peaks=Peaks(3 * G, gpus=0))] * 5)) == [0, 1, 2]
    assert list(started([task(peaks=Peaks(99 * G, gpus=0)), task()])) == [0]


def test_only_quick_tasks_pass_one_that_waits_for_memory_and_none_one_that_runs_alone():
    large = task(peaks=Peaks(6 * G, gpus=0))
    assert list(started([large, large, task(5), task(0.5)])) == [0, 3]
    assert list(started([task(), replace(task(), alone=True), task(0.5)])) == [0]
    assert started([replace(task(), alone=True), task()])[0].lanes == tuple(range(16))


def test_tasks_without_a_rule_are_spread_see_all_devices_and_fill_none():
    slots = started([task(peaks=Peaks(0, 4 * G, 1))] * 6 + [task()])
    assert [each.gpu_order for each in slots.values()] == [("0", "1"), ("1", "0")] * 2 + [("0", "1")]
    assert list(slots) == [0, 1, 2, 3, 6]


def test_a_reserved_device_is_shared_with_no_task_that_might_use_it():
    others = [task(peaks=each) for each in (UNKNOWN, Peaks(0, G, 2), Peaks(0, G, 1), ON_CPU)]
    slots = started([task(gpus=1), *others])
    assert (slots[0].gpus, slots[3].gpu_order, list(slots)) == (("0",), ("1", "0"), [0, 3, 4])
    assert list(started([task(peaks=UNKNOWN), task(gpus=1), task(peaks=UNKNOWN)])) == [0]


def test_shares_add_up_to_one_device_and_leave_their_memory_to_nobody_else():
    for machines in (MEASURED, {"": Machine(16, ("0", "1"))}):
        slots = started([task(gpus=0.1)] * 10 + [task(gpus=1), task(gpus=0.1)], machines)
        assert [each.gpus for each in slots.values()] == [("0",)] * 10 + [("1",)]
    assert list(started([task(gpus=0.75), task(gpus=0.75), task(peaks=Peaks(0, 3 * G, 1))])) == [0, 1]


def test_the_guess_for_new_jobs_follows_what_the_others_have_used():
    jobs = [Job(f"test_{number}.py") for number in range(10)]
    forecast, new = Forecast(jobs, MEASURED.values()), Task(jobs[0], Settings())
    assert forecast.need(new) == Peaks(G, 10 * G // 8)
    forecast.hear(jobs[1], Usage(Peaks(1), is_settled=False))
    assert forecast.need(new).memory == G
    for job in jobs[1:]:
        forecast.hear(job, Usage(ON_CPU, is_settled=True))
    assert forecast.need(new) == Peaks(G // 10, G // 8)
    assert forecast.need(Task(jobs[1], Settings(memory=5))) == Peaks(5, 0, None)
    assert forecast.need(Task(jobs[0], Settings(env={"CUDA_VISIBLE_DEVICES": ""}))).gpus == 0


def test_a_full_machine_starts_nothing():
    assert place([task()], [holder((0, 1, 2, 3))], FOUR) is None


def test_only_tasks_that_end_in_time_pass_a_wide_one():
    waiting = [task(serial=True), task(estimate=20), task(estimate=5)]
    assert place(waiting, [holder((0,), remaining=10)], FOUR)[0] == 2
    assert place(waiting[:2], [holder((0,), remaining=10)], FOUR) is None


def test_a_task_that_waits_for_gpus_does_not_hold_up_work_on_the_cpu():
    waiting = [task(gpus=2), task(estimate=20, gpus=1), task(estimate=20)]
    assert place(waiting, [holder((0,), gpus=("0",))], FOUR)[0] == 2


def test_a_group_runs_one_task_at_a_time():
    assert place([task(group="db"), task(group="port")], [holder((0,), group="db")], FOUR)[0] == 1


def test_a_task_that_no_machine_can_run_reserves_nothing():
    assert place([task(gpus=3), task(estimate=99, gpus=1)], [], FOUR)[0] == 1


def test_a_task_that_is_held_back_is_passed():
    waiting = [task(estimate=2), task()]
    assert place(waiting, [], FOUR, held_back=lambda each: each.job.estimate == 2)[0] == 1


def test_work_on_the_cpu_leaves_the_gpu_machine_free():
    assert place([task()], [], {"gpu": Machine(8, ("0",)), "cpu": Machine(2)})[1].machine == "cpu"


def test_random_tasks_all_run_and_never_get_more_than_there_is():
    draw, running = random.Random(1), []

    def peaks():
        return Peaks(draw.randint(0, 4) * G, draw.randint(0, 4) * G, draw.choice([None, 0, 1, 2]))

    kinds = [0, 0, 0, 0.25, 0.5, 1, 2]
    waiting = [
        task(draw.random(), peaks(), cpus=draw.randint(1, 6), gpus=draw.choice(kinds)) for _ in range(300)
    ]
    while waiting:
        if placed := place(waiting, running, MEASURED):
            each = waiting.pop(placed[0])
            running.append(Holder(each, placed[1], draw.random(), each.job.peaks))
        else:
            running.pop(draw.randrange(len(running)))
        lanes = [lane for each in running for lane in each.slot.lanes]
        assert len(lanes) == len(set(lanes)) and sum(each.need.memory for each in running) <= 10 * G
        for device in "01":
            shares = [min(1, each.task.settings.gpus) for each in running if device in each.devices]
            assert sum(shares) <= 1 and (1 not in shares or shares == [1])


def test_no_more_slots_start_than_pay_for_their_set_up():
    assert scheduler.slots_that_pay([(30.0, 0.1)] * 60, 64) == 9
    assert scheduler.slots_that_pay([(2.5, 0.3)] * 24, 2) == 2
    assert scheduler.slots_that_pay([(30.0, 0.01)] * 24, 2) == 1
    assert scheduler.slots_that_pay([(0.1, 0.001)] * 24, 8) >= 8
