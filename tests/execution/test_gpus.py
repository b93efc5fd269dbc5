"""GPUs as a scheduled resource, on made-up device lists; and NCCL and forking near CUDA, on real devices."""

import json
import os
import sys
from itertools import combinations

import made_up_gpus
import pytest
import rank_faults
from made_up_gpus import using

from testrunner.execution.resources.nvidia import Devices

HOLD = """
    import json, os, time

    def test_hold():
        start = time.monotonic()
        time.sleep(0.2)
        names = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "WORLD_SIZE")
        with open(f"{__name__}.json", "w") as stream:
            json.dump([start, time.monotonic(), *map(os.environ.get, names)], stream)
"""
needs_gpu = pytest.mark.skipif(not os.path.exists("/dev/nvidia0"), reason="there is no NVIDIA GPU")


def rules(**settings):
    tables = [
        f'[[tool.testrunner.rule]]\nmatch = ["test_{name}*"]\n{text}' for name, text in settings.items()
    ]
    return {"pyproject.toml": "\n".join(tables)}


def held(project):
    return {path.stem: json.loads(path.read_text()) for path in project.root.glob("*.json")}


@pytest.fixture
def made_up(project):
    return project.write(rank_faults.made_up_torch(["nccl"]))


def test_jobs_of_1_2_and_4_gpus_share_an_inherited_list(made_up):
    needs = {"test_1a": 1, "test_4a": 4, "test_2a": 2, "test_1b": 1, "test_1c": 1, "test_2b": 2, "test_1d": 1}
    made_up.write({f"{name}.py": HOLD for name in [*needs, "test_5"]})
    made_up.write(rules(**{str(count): f"gpus = {count}" for count in (1, 2, 4, 5)}))
    devices = ["7", "2", "GPU-8f0a", "4"]
    run = made_up.run("-j", 4, env={"CUDA_VISIBLE_DEVICES": ", ".join(devices)})
    assert run.code == 0, run.output
    assert run.cases["test_5.py"].reason == "it needs 5 GPUs, and this machine has 4"
    seen = {
        name: (start, end, set(cuda.split(","))) for name, (start, end, cuda, *_) in held(made_up).items()
    }
    assert {name: len(gpus.intersection(devices)) for name, (*_, gpus) in seen.items()} == needs
    for (start, end, gpus), (other_start, other_end, others) in combinations(seen.values(), 2):
        assert end < other_start or other_end < start or not gpus & others


def test_narrow_jobs_do_not_starve_a_wide_one(made_up):
    narrow = [f"test_1{letter}" for letter in "abcdefgh"]
    made_up.write(
        {f"{name}.py": HOLD for name in [*narrow, "test_4"]} | rules(**{"1": "gpus = 1", "4": "gpus = 4"})
    )
    front = ["--bring-to-front", "test_1a", "test_4"]
    assert made_up.run("-j", 4, *front, env={"CUDA_VISIBLE_DEVICES": "0,1,2,3"}).code == 0
    seen = held(made_up)
    assert sum(seen[name][0] > seen["test_4"][1] for name in narrow) >= 4


@pytest.mark.parametrize(
    ("inherited", "given"),
    [
        ({"CUDA_VISIBLE_DEVICES": "5,3"}, "5,3"),
        ({"HIP_VISIBLE_DEVICES": "5,3", "CUDA_VISIBLE_DEVICES": "0"}, "5,3"),
        ({"ROCR_VISIBLE_DEVICES": "5,3"}, "0,1"),
    ],
)
def test_nccl_takes_a_gpu_for_each_rank_on_cuda_and_rocm(made_up, inherited, given):
    made_up.write({"test_a.py": HOLD, **rules(a='backends = ["nccl"]')})
    assert made_up.run(env={"CUDA_VISIBLE_DEVICES": None, **inherited}).code == 0
    hip = None if list(inherited) == ["CUDA_VISIBLE_DEVICES"] else given
    assert held(made_up)["test_a"][2:] == [given, hip, "2"]


def test_a_missing_gpu_is_a_skip_unless_the_backend_is_required(made_up):
    made_up.write({"test_a.py": HOLD, **rules(a='backends = ["nccl"]\nworld-size = 2\ngpus = 1')})
    run = made_up.run(env={"CUDA_VISIBLE_DEVICES": "0"})
    assert (run.code, run.cases["test_a.py@nccl"].reason) == (0, "it needs 2 GPUs, and this machine has 1")
    for devices, words in {"0": "it needs 2 GPUs", "": "there is no GPU"}.items():
        run = made_up.run("--require-backend", "nccl", env={"CUDA_VISIBLE_DEVICES": devices})
        assert run.code == 2 and words in run.stderr


def overlap(one, other):
    return one[0] < other[1] and other[0] < one[1]


def test_a_reservation_keeps_out_jobs_without_a_rule_and_hides_nothing_from_them(made_up):
    made_up.write({f"test_{name}.py": HOLD for name in "abc"} | rules(b="gpus = 1"))
    assert made_up.run("-j", 3, "--bring-to-front", "test_a", env={"CUDA_VISIBLE_DEVICES": "0,1"}).code == 0
    a, b, c = (held(made_up)[f"test_{name}"] for name in "abc")
    assert not overlap(a, b) and not overlap(b, c)
    assert [a[2], b[2], c[2]] == ["0,1", "0", "0,1"]


@pytest.fixture
def measured(project):
    """Runs on two made-up devices of 10G, which a stand-in for nvidia-ml-py shows."""
    project.write(made_up_gpus.FILES | {"torch.py": "raise ImportError('this project uses JAX')"})
    env = {"PYTHONPATH": str(project.root.parent / "site-packages"), "CUDA_VISIBLE_DEVICES": None}
    return lambda *args: project.run("-j", 6, *args, env=env)


def test_jobs_without_a_rule_are_spread_and_limited_by_what_they_used(project, measured):
    project.write({f"test_{name}.py": using(4) for name in "abcdef"} | {"test_cpu.py": using(0)})
    peaks = {each.job.module: each.peaks for each in measured().record.results}
    assert (peaks["test_a.py"].gpu_memory, peaks["test_a.py"].gpus, peaks["test_cpu.py"].gpus) == (
        2**32,
        1,
        0,
    )

    assert measured("-x", "test_cpu").code == 0
    seen = [each for name, each in held(project).items() if name != "test_cpu"]
    assert {tuple(visible) for *_, visible in seen} == {("0", "1"), ("1", "0")}
    beside = [
        sum(each[0] <= start < each[1] and each[2] == visible for each in seen) for start, _, visible in seen
    ]
    assert max(beside) == 2
    assert "4.0G  test_a.py" in project.run("stats", "slowest").stdout


def test_a_job_that_begins_to_use_a_reserved_gpu_gives_way(project, measured):
    project.write({"test_a.py": using(1, 1), "test_b.py": using(0, 0), **rules(a="gpus = 2")})
    assert measured().code == 0
    run = project.write({"test_b.py": using(1, 0.6)}) and measured()

    assert run.code == 0 and [each.gave_way for each in run.attempts_of("test_b.py")] == [True, False]
    assert "1 module used a GPU that another job had reserved, and ran again alone: test_b.py" in run.stdout
    assert not overlap(*held(project).values())


def test_shares_fill_one_device_before_the_next(project, measured):
    project.write({f"test_{name}.py": using(1, 0.5) for name in "abcd"} | rules(**{"": "gpus = 0.3"}))
    assert measured().code == 0
    assert sorted(visible for *_, visible in held(project).values()) == [["0"], ["0"], ["0"], ["1"]]


@pytest.mark.parametrize(
    ("models", "variables", "names"),
    [
        ("A,A", {}, ("0", "1")),
        ("A,A", {"CUDA_VISIBLE_DEVICES": "GPU-1f, 0"}, ("GPU-1f", "0")),
        ("A,A", {"CUDA_VISIBLE_DEVICES": ""}, ()),
        ("A,A", {"CUDA_VISIBLE_DEVICES": "MIG-1"}, ()),
        ("A,B", {}, ()),
        ("A,B", {"CUDA_VISIBLE_DEVICES": "1"}, ()),
        ("A,B", {"CUDA_VISIBLE_DEVICES": "1", "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, ("1",)),
        ("no driver", {}, ()),
    ],
)
def test_only_devices_that_are_alike_and_surely_named_are_measured(
    project, monkeypatch, models, variables, names
):
    monkeypatch.syspath_prepend(project.write(made_up_gpus.FILES).root.parent / "site-packages")
    monkeypatch.setenv("MODELS", models)
    sys.modules.pop("pynvml", None)
    assert Devices(variables).names == names
    sys.modules.pop("pynvml", None)


@needs_gpu
def test_real_jobs_that_fill_a_gpu_pass_and_are_then_kept_apart(project):
    pytest.importorskip("pynvml")
    test = """
        import time, torch

        def test_it():
            size = torch.cuda.get_device_properties(0).total_memory * 2 // 5
            held = torch.empty(size, dtype=torch.uint8, device="cuda")
            time.sleep(3)
    """
    project.write({f"test_{name}.py": test for name in "abcd"})
    first, second = (project.run("-j", 4, env={"CUDA_VISIBLE_DEVICES": "0"}) for _ in range(2))
    assert (first.code, second.code) == (0, 0), first.output + second.output
    assert any(each.gave_way for each in first.attempts) and not any(
        each.gave_way for each in second.attempts
    )
    assert all(each.peaks.gpu_memory > 2**30 and each.peaks.gpus == 1 for each in second.attempts)


@needs_gpu
@pytest.mark.parametrize("size", [1, 2])
def test_nccl_sums_and_survives_a_failure(project, size):
    test = f"""
        import pytest, torch, torch.distributed as d

        @pytest.mark.parametrize("fails", [True, False])
        @pytest.mark.distributed({size}, ["nccl"])
        def test_sum(fails, dist):
            assert not (fails and dist.rank == {size} - 1), "the real failure"
            d.all_reduce(one := torch.ones(1, device=dist.device))
            assert one.item() == {size} == torch.cuda.device_count()
    """
    run = project.write({"test_a.py": test}).run("--continue-through-error", env={"NCCL_SOCKET_IFNAME": "lo"})
    failing, passing = run.cases.values()
    if passing.outcome == "skipped":
        pytest.skip(passing.reason)
    assert "the real failure" in failing.reason and passing.outcome == "passed", run.output


@needs_gpu
@pytest.mark.parametrize(
    "touch", ["torch.cuda.is_available()", "torch.cuda.device_count()", "torch.ones(1).cuda()"]
)
@pytest.mark.parametrize("where", ["conftest.py", "library/__init__.py"])
def test_an_import_that_touches_cuda_poisons_no_fork(project, where, touch):
    test = """
        import torch, torch.multiprocessing as mp, library

        def use(_=0):
            assert torch.ones(2, device="cuda").sum().item() == 2 and torch.cuda.device_count() == 1

        def test_here():
            use()

        def test_in_a_child():
            mp.spawn(use)
    """
    project.write(
        {"library/__init__.py": "", "test_a.py": test, "test_b.py": test, **rules(**{"": "gpus = 1"})}
    )
    run = project.write({where: f"import torch\n{touch}"}).run()
    if set(run.outcomes.values()) == {"skipped"}:
        pytest.skip("torch has no CUDA")
    assert list(run.outcomes.values()) == ["passed"] * 4, run.output
