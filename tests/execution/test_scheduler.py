"""Which waiting task starts next, and where."""

import random

from testrunner.execution import scheduler
from testrunner.execution.scheduler import Holder, place
from testrunner.execution.tasks import Machine, Slot, Task
from testrunner.model import Job, Settings

FOUR = {"": Machine(4, ("0", "1"))}


def task(estimate=1.0, **settings):
    rules = Settings(**settings)
    return Task(Job("test_a.py", settings=rules, estimate=estimate), rules)


def holder(lanes, remaining=10.0, gpus=(), **settings):
    return Holder(task(**settings), Slot("", lanes, gpus), remaining)


def test_the_first_task_takes_the_first_free_cores_and_gpus():
    running = [holder((0, 2), gpus=("0",))]
    assert place([task(cpus=2, gpus=1), task()], running, FOUR) == (0, Slot("", (1, 3), ("1",)))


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


def test_random_tasks_all_run_and_never_share_a_core_or_a_gpu():
    draw = random.Random(1)
    waiting = [task(draw.random(), cpus=draw.randint(1, 6), gpus=draw.randint(0, 2)) for _ in range(300)]
    running = []
    while waiting:
        if placed := place(waiting, running, FOUR):
            running.append(Holder(waiting.pop(placed[0]), placed[1], draw.random()))
        else:
            running.pop(draw.randrange(len(running)))
        held = [part for each in running for part in (*each.slot.lanes, *each.slot.gpus)]
        assert len(held) == len(set(held))


def test_no_more_slots_start_than_pay_for_their_set_up():
    assert scheduler.slots_that_pay([(30.0, 0.1)] * 60, 64) == 9
    assert scheduler.slots_that_pay([(2.5, 0.3)] * 24, 2) == 2
    assert scheduler.slots_that_pay([(30.0, 0.01)] * 24, 2) == 1
    assert scheduler.slots_that_pay([(0.1, 0.001)] * 24, 8) >= 8
