"""GPUs as a scheduled resource, on made-up device lists; and NCCL and forking near CUDA, on real devices."""

import json
import os
from itertools import combinations

import pytest
import rank_faults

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


def test_jobs_of_1_2_and_4_gpus_share_an_inherited_list(made_up, isolation):
    needs = {"test_1a": 1, "test_4a": 4, "test_2a": 2, "test_1b": 1, "test_1c": 1, "test_2b": 2, "test_1d": 1}
    made_up.write({f"{name}.py": HOLD for name in [*needs, "test_5"]})
    made_up.write(rules(**{str(count): f"gpus = {count}" for count in (1, 2, 4, 5)}))
    devices = ["7", "2", "GPU-8f0a", "4"]
    run = made_up.run("-j", 4, *isolation, env={"CUDA_VISIBLE_DEVICES": ", ".join(devices)})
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
    hip = given if "HIP_VISIBLE_DEVICES" in inherited else None  # else ROCm obeys CUDA's variable
    assert held(made_up)["test_a"][2:] == [given, hip, "2"]


def test_a_missing_gpu_is_a_skip_unless_the_backend_is_required(made_up):
    made_up.write({"test_a.py": HOLD, **rules(a='backends = ["nccl"]\nworld-size = 2\ngpus = 1')})
    run = made_up.run(env={"CUDA_VISIBLE_DEVICES": "0"})
    assert (run.code, run.cases["test_a.py@nccl"].reason) == (0, "it needs 2 GPUs, and this machine has 1")
    for devices, words in {"0": "it needs 2 GPUs", "": "there is no GPU"}.items():
        run = made_up.run("--require-backend", "nccl", env={"CUDA_VISIBLE_DEVICES": devices})
        assert run.code == 2 and words in run.stderr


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
