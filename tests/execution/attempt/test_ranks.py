"""Launched ranks on real gloo, and the variables, backends and ports of distributed jobs."""

import json
import socket
from contextlib import suppress

import pytest
import rank_faults
from support import Project

RULE = """
[tool.pytest.ini_options]
[[tool.testrunner.rule]]
match = ["*.py"]
launch = "ranks"
backends = ["gloo"]
world-size = 2
"""
WORLD = """
    import os, socket, torch, torch.distributed as dist

    rank = int(os.environ["RANK"])

    def total(value):
        tensor = torch.tensor([value])
        dist.all_reduce(tensor)
        return tensor.item()

    def join():
        if os.environ["INIT_METHOD"] != "env://":
            return dist.init_process_group("gloo", os.environ["INIT_METHOD"], rank=rank, world_size=2)
        # As env:// does, except that it would listen on every interface.
        address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        listener = None if rank else socket.create_server(address).detach()
        store = dist.TCPStore(*address, 2, rank == 0, master_listen_fd=listener)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
"""
SUM = "import world\n\ndef test_sum():\n    world.join()\n    assert world.total(1) == 2\n"
ECHO = """
    import time, torch.distributed as dist, world

    def test_echo(group):
        if world.rank == 0:
            world.total(1)
        dist.destroy_process_group()
        time.sleep(0.3)  # so rank 0 reports the lost connection first
        raise KeyError("the real failure")
"""


@rank_faults.needs_torch
class TestFaults(rank_faults.Verdicts):
    @pytest.fixture(scope="class")
    @staticmethod
    def cases(tmp_path_factory):
        rules = f'{RULE}init-methods = ["file"]\n{rank_faults.HANG_RULE}'
        project = Project(tmp_path_factory.mktemp("gloo") / "project")
        project.write({**rank_faults.FILES, "world.py": WORLD, "test_echo.py": ECHO, "pyproject.toml": rules})
        run = project.run("--continue-through-error", "-j", 4)
        assert run.code == 1, run.output
        assert all(attempt.forked and not attempt.leftovers for attempt in run.attempts)
        return rank_faults.by_name(run)

    def test_a_lost_connection_is_not_taken_for_the_cause(self, cases):
        assert cases["test_echo"].reason == "rank 1: KeyError: 'the real failure'"
        assert "by peer" in cases["test_echo"].ranks[1].detail


@rank_faults.needs_torch
@pytest.mark.thorough
def test_two_runners_share_a_machine_where_port_29500_is_taken(project):
    project.write({"pyproject.toml": RULE, "world.py": WORLD, **{f"test_{n}.py": SUM for n in range(4)}})
    with socket.socket() as taken:
        with suppress(OSError):  # then something else has it
            taken.bind(("127.0.0.1", 29500))
        started = [project.start("-j", 8, env={"MASTER_PORT": "29500"}) for _ in range(2)]
        for run in [project.finish(*each) for each in started]:
            assert list(run.outcomes.values()) == ["passed"] * 4, run.output


def test_a_forked_rank_reaches_for_the_store_only_once_it_listens(project):
    test = """
        import os, socket, threading, torch.distributed.rendezvous

        def test():
            address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
            if os.environ["RANK"] == "1":
                listeners = []
                threading.Timer(0.01, lambda: listeners.append(socket.create_server(address))).start()
                torch.distributed.rendezvous._create_c10d_store(*address, 1)
    """
    store = "import socket\ndef _create_c10d_store(*args):\n    socket.create_connection(args[:2]).close()"
    files = rank_faults.made_up_torch(["gloo"])
    files["torch/distributed/rendezvous.py"] = store
    run = project.write({**files, "pyproject.toml": RULE, "test_a.py": test}).run()
    assert run.outcomes == {"test_a.py::test@gloo": "passed"}, run.output


@pytest.fixture
def gloo_only(project):
    """A project whose torch only answers the probe, for tests that form no group."""
    return project.write(rank_faults.made_up_torch(["gloo"]))


def rule(*lines):
    return {"pyproject.toml": "\n".join(["[[tool.testrunner.rule]]", 'match = ["test_dist.py"]', *lines])}


def test_each_process_gets_its_own_variables(gloo_only, isolation):
    dump = """
        import json, os

        def test_dump():
            temp = os.environ.get("TEMP_DIR")
            assert not temp or sorted(os.listdir(temp)) == ["barrier", "test_dir"]
            with open(f"{os.getpid()}.json", "w") as stream:
                json.dump(dict(os.environ), stream)
    """
    variants = 'variants = {own = {}, launched = {launch = "ranks"}}'
    settings = rule('backends = ["gloo", "test"]', 'init-methods = ["env", "file"]', variants)
    run = gloo_only.write({**settings, "test_dist.py": dump, "test_plain.py": dump}).run("-j", 2, *isolation)
    assert list(run.outcomes.values()) == ["passed"] * 9, run.output
    seen = [json.loads(path.read_text()) for path in gloo_only.root.glob("*.json")]
    (plain,) = [env for env in seen if "BACKEND" not in env]
    assert not plain.keys() & {"WORLD_SIZE", "TEMP_DIR", "MASTER_PORT", "RANK", "INIT_METHOD"}
    seen.remove(plain)
    names = ("BACKEND", "WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    worlds = ["gloo 3 - - -", "gloo 3 0 0 3", "gloo 3 1 1 3", "gloo 3 2 2 3", "test 1 - - -", "test 1 0 0 1"]
    assert sorted(" ".join(env.get(name, "-") for name in names) for env in seen) == sorted(worlds * 2)
    assert len({env["TEMP_DIR"] for env in seen}) == 8
    assert sum(env["INIT_METHOD"] == "env://" for env in seen) == 6
    assert sum(env["INIT_METHOD"] == f"file://{env['TEMP_DIR']}/shared_init_file" for env in seen) == 6
    assert all(env["TEST_REPORT_SOURCE_OVERRIDE"] == f"dist-{env['BACKEND']}" for env in seen)
    assert {len(attempt.logs) for attempt in run.attempts} == {1, 3}


def test_a_missing_backend_is_skipped_unless_required(gloo_only):
    gloo_only.write({**rule('backends = ["gloo", "nccl"]'), "test_dist.py": "def test(): pass"})
    run = gloo_only.run()
    assert (run.code, run.outcomes) == (
        0,
        {"test_dist.py::test@gloo": "passed", "test_dist.py@nccl": "skipped"},
    )
    assert run.cases["test_dist.py@nccl"].reason == "torch 0.0 was built without nccl"
    for flag in ("--require-backend", "--backend"):
        run = gloo_only.run(flag, "nccl")
        assert (
            run.code == 2 and "nccl backend is required, but torch 0.0 was built without nccl" in run.stderr
        )
    assert gloo_only.run("--backend", "gloo").outcomes == {"test_dist.py::test@gloo": "passed"}


def test_other_backends_report_after_the_first_fails(gloo_only):
    test = "import os\ndef test(): assert os.environ['BACKEND'] != 'gloo'"
    gloo_only.write({**rule('backends = ["gloo", "test"]', 'launch = "ranks"'), "test_dist.py": test})
    run = gloo_only.run("-j", 1, "--continue-through-error")
    assert run.outcomes == {"test_dist.py::test@gloo": "failed", "test_dist.py::test@test": "passed"}


def test_a_retry_gets_new_ranks(gloo_only):
    test = """
        import os

        def test():
            if os.environ["RANK"] == "1" and not os.path.exists("tried"):
                open("tried", "w").close()
                os.abort()
    """
    run = gloo_only.write({**rule('launch = "ranks"'), "test_dist.py": test}).run("--retries", 1)
    case = run.cases["test_dist.py::test"]
    assert run.code == 0 and case.flaky and case.earlier[0].reason == "rank 1: killed by SIGABRT"


def test_a_rank_that_hangs_while_it_is_imported_is_named(gloo_only):
    test = "import os, time\nif os.environ['RANK'] == '2':\n    time.sleep(600)\ndef test(): pass"
    run = gloo_only.write({**rule('launch = "ranks"', "timeout = 3"), "test_dist.py": test}).run()
    module = run.cases["test_dist.py"]
    assert module.reason.startswith("rank 2: timed out") and module.reason.endswith("while it was imported")
    assert "time.sleep(600)" in module.detail
