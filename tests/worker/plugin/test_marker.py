"""The `distributed` marker and the `dist` fixture, under the runner and under plain pytest."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest
import rank_faults
from support import Project, environment

MARKED = """
    import os, pytest, torch, torch.distributed as d

    @pytest.fixture(scope="module")
    def base():
        return 10

    @pytest.fixture
    def mine(dist):
        yield torch.tensor([dist.rank + 1], device=dist.device)
        d.barrier()

    def test_ordinary(base):
        assert "RANK" not in os.environ and not d.is_initialized()

    @pytest.mark.parametrize("factor", [1, 2])
    @pytest.mark.distributed(world_size=2, backends=["gloo", "nccl"])
    def test_sum(dist, mine, base, factor):
        d.all_reduce(mine := mine * factor * base)
        assert (mine.item(), dist.world_size, dist.backend) == (30 * factor, 2, d.get_backend())

    @pytest.mark.distributed(world_size=2)
    def test_fails(dist):
        print("words of rank", dist.rank)
        assert dist.rank == 0, "the real failure"
        d.barrier()

    @pytest.mark.distributed
    class TestClass:
        def test_default(self, dist):
            assert (d.get_rank(), d.get_world_size()) == (dist.rank, 2)

        def test_without_the_fixture(self):
            assert "RANK" not in os.environ

        @pytest.mark.skip(reason="later")
        def test_skipped(self, dist): pass

        @pytest.mark.xfail(reason="known")
        def test_expected(self, dist):
            assert dist.rank == 0

    @pytest.mark.distributed(5)
    def test_more_ranks_than_cores(dist, mine):
        d.all_reduce(mine)
        assert mine.item() == 15

    def test_unmarked(dist): pass
"""
OWN_MEANING = {
    "own/conftest.py": "import pytest\n\n@pytest.fixture\ndef dist():\n    return 'normal'",
    "own/test_own.py": """
        import pytest

        @pytest.mark.distributed("any", thing=1)
        def test_own_fixture(dist):
            assert dist == "normal"
    """,
    "test_parameter.py": """
        import pytest

        @pytest.mark.distributed
        @pytest.mark.parametrize("dist", ["uniform"])
        def test_parameter(dist):
            assert dist == "uniform"
    """,
}
EXPECTED = {
    **dict.fromkeys(
        ["test_ordinary", "test_sum[gloo-1]", "test_sum[gloo-2]", "test_default[gloo]"], "passed"
    ),
    **dict.fromkeys(["test_without_the_fixture", "test_more_ranks_than_cores[gloo]"], "passed"),
    **dict.fromkeys(["test_own_fixture", "test_parameter[uniform]"], "passed"),
    **dict.fromkeys(["test_sum[nccl-1]", "test_sum[nccl-2]", "test_skipped[gloo]"], "skipped"),
    "test_fails[gloo]": "failed",
    "test_expected[gloo]": "xfailed",
    "test_unmarked": "errored",
}
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    settings = "[pytest]\naddopts = --strict-markers\n"
    files = {"pytest.ini": settings, "test_marked.py": MARKED, **OWN_MEANING}
    return Project(tmp_path_factory.mktemp("marked") / "project").write(files)


def plain_pytest(project, *args, cwd=""):
    command = [sys.executable, "-m", "pytest", "-p", "testrunner", *args]
    return subprocess.run(
        command,
        cwd=project.root / cwd,
        env=environment(**NO_GPU),
        capture_output=True,
        text=True,
        timeout=240,
    )


@rank_faults.needs_torch
def test_marked_cases_run_on_ranks_beside_ordinary_ones(marked):
    run = marked.run("--continue-through-error", "-j", 2, env=NO_GPU)
    cases = rank_faults.by_name(run)
    assert {name: case.outcome for name, case in cases.items()} == EXPECTED, run.output
    assert cases["test_fails[gloo]"].reason == "rank 1: AssertionError: the real failure"
    assert run.stdout.index("rank 1: failed") < run.stdout.index("rank 0: stopped")
    assert "the dist fixture needs @pytest.mark.distributed" in cases["test_unmarked"].reason


@rank_faults.needs_torch
@pytest.mark.thorough
def test_plain_pytest_gives_the_same_outcomes(marked, tmp_path):
    done = plain_pytest(marked, f"--junitxml={tmp_path}/junit.xml", "-W", "error::pytest.PytestWarning")
    words = {"failure": "failed", "error": "errored", "pytest.skip": "skipped", "pytest.xfail": "xfailed"}
    outcomes = [
        (case.get("name"), next((words[child.get("type", child.tag)] for child in case), "passed"))
        for case in ElementTree.parse(tmp_path / "junit.xml").iter("testcase")
    ]
    assert sorted(outcomes) == sorted(EXPECTED.items()), done.stdout
    assert done.returncode == 1
    assert "rank 1: AssertionError: the real failure" in done.stdout
    assert "words of rank 0" in done.stdout and "words of rank 1" in done.stdout


@rank_faults.needs_torch
def test_an_editor_can_name_one_case_from_a_subfolder(project):
    test = "import pytest\n@pytest.mark.distributed\ndef test_a(dist): pass\ndef test_b(): assert False"
    project.write({"tests/test_one.py": test})
    done = plain_pytest(project, f"--rootdir={project.root}", "test_one.py::test_a[gloo]", cwd="tests")
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout


def test_the_plugin_loads_nothing_for_a_run_without_marked_cases(project):
    test = """
        import sys

        def test():
            ours = {name for name in sys.modules if name.startswith(("testrunner", "torch", "msgspec"))}
            assert len(ours) < 8 and not any(name.startswith("testrunner.app") for name in ours)
    """
    done = plain_pytest(project.write({"test_a.py": test}), "-W", "error")
    assert done.returncode == 0, done.stdout


def test_another_plugin_keeps_its_dist_fixture(project):
    project.write(
        {"theirs.py": OWN_MEANING["own/conftest.py"], "test_own.py": OWN_MEANING["own/test_own.py"]}
    )
    project.write({"pytest.ini": "[pytest]\naddopts = -p theirs\nmarkers = distributed"})
    assert "1 passed" in plain_pytest(project).stdout
    assert project.run().outcomes == {"test_own.py::test_own_fixture": "passed"}


def test_a_bad_marker_says_how_to_write_it(project):
    mistakes = {
        "world_size=0": "world_size is 0",
        "backends=['glo']": "backends is ['glo']",
        "ranks=2": "'ranks'",
    }
    for number, arguments in enumerate(mistakes):
        test = f"import pytest\n@pytest.mark.distributed({arguments})\ndef test(dist): pass"
        project.write({f"test_{number}.py": test})
    cases = project.run("--continue-through-error").cases
    for number, words in enumerate(mistakes.values()):
        case = cases[f"test_{number}.py"]
        assert case.outcome == "errored" and words in case.reason and "Write it as" in case.reason


def test_a_required_backend_that_lacks_gpus_fails_a_marked_case(project):
    test = "import pytest\n@pytest.mark.distributed(2, ['nccl', 'gloo'])\ndef test(dist): pass"
    project.write({**rank_faults.made_up_torch(["nccl"]), "test_a.py": test})
    run = project.run("--backend", "nccl", "--continue-through-error", env={"CUDA_VISIBLE_DEVICES": "0"})
    assert run.outcomes == {"test_a.py::test[nccl]": "errored", "test_a.py::test[gloo]": "skipped"}
    assert "it needs 2 GPUs, and this machine has 1" in run.cases["test_a.py::test[nccl]"].reason


def test_ranks_share_their_jobs_slot_and_are_one_case_to_plugins(project):
    conftest = """
        def pytest_terminal_summary(terminalreporter):
            terminalreporter.write_line(f"heard of {len(terminalreporter.stats.get('passed', []))}")
    """
    case = """
        import pytest, torch.distributed as d

        @pytest.mark.distributed(world_size=2, backends=["gloo"])
        def test_it(dist, worker_id):
            d.all_gather_object(everyones := [None, None], worker_id)
            assert everyones == [worker_id] * 2 and worker_id.startswith("gw")
    """
    run = project.write({"conftest.py": conftest, "test_a.py": case}).run()
    assert run.code == 0 and "heard of 1" in run.stdout, run.output
