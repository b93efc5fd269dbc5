"""Faults of one rank among two, with the verdicts that they must get on gloo and on MPI alike.

A project gives them `world.py`: `rank`, `total(value)`, which is a collective, and `join()`.
"""

from importlib.util import find_spec

import pytest

needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="torch is not installed")
FILES = {
    "conftest.py": """
        import pytest

        @pytest.fixture(scope="module")
        def group():
            import world
            world.join()
    """,
    "test_faults.py": """
        import os, signal, pytest, world

        pytestmark = pytest.mark.usefixtures("group")

        @pytest.fixture
        def meet_at_teardown():
            yield
            world.total(1)

        def test_first():
            assert world.total(world.rank + 1) == 3
            assert (os.environ["RANK"], os.environ["WORLD_SIZE"]) == (str(world.rank), "2")

        def test_fails_in_collective():
            print("words of rank", world.rank)
            assert world.rank == 0, "the real failure"
            world.total(1)

        def test_fails_before_teardown(meet_at_teardown):
            assert world.rank == 0, "the real failure"
            world.total(1)
            world.total(1)

        def test_fails_while_other_tears_down(request):
            if world.rank == 0:
                request.addfinalizer(lambda: world.total(1))
            assert world.rank == 0, "the real failure"

        def test_fails_while_other_passes():
            print("words of rank", world.rank)
            assert world.rank == 0, "the real failure"

        def test_crashes():
            if world.rank == 1:
                os.kill(os.getpid(), signal.SIGSEGV)
            world.total(1)

        def test_leaves():
            if world.rank == 1:
                os._exit(0)
            world.total(1)

        def test_skips_while_other_passes():
            if world.rank == 1:
                pytest.skip("not here")

        def test_all_skip():
            pytest.skip("nowhere")

        def test_all_fail():
            raise ValueError("everywhere")

        @pytest.mark.xfail(strict=True, reason="known")
        def test_expected():
            assert world.rank == 0

        @pytest.mark.xfail(reason="known")
        def test_expected_in_collective():
            assert world.rank == 0
            world.total(1)

        def test_last():
            assert world.total(1) == 2
    """,
    "test_skip.py": """
        import time, pytest, world

        def test_skips_while_other_waits(group):
            if world.rank == 1:
                pytest.skip("not here")
            time.sleep(600)  # in a collective, MPI would spin
    """,
    "test_hang.py": """
        import time, world

        def test_hangs(group):
            if world.rank == 1:
                time.sleep(600)
            world.total(1)

        def test_next(group):
            assert world.total(1) == 2
    """,
    "test_differs.py": """
        import os

        def test_common(): pass

        if os.environ["RANK"] == "1":
            def test_extra(): pass
    """,
    "test_import.py": """
        import os

        if os.environ["RANK"] == "1":
            raise OSError("only here")

        def test_never(): pass
    """,
}
HANG_RULE = '[[tool.testrunner.rule]]\nmatch = ["test_hang.py"]\ntimeout = 6\n'


class Verdicts:
    """A test class derives from this, and has a fixture `cases`: results by the last part of their id."""

    @pytest.mark.parametrize(
        "name", ["in_collective", "before_teardown", "while_other_tears_down", "while_other_passes"]
    )
    def test_the_failing_rank_comes_first_with_its_own_traceback(self, cases, name):
        case = cases[f"test_fails_{name}"]
        assert (case.outcome, case.reason) == ("failed", "rank 1: AssertionError: the real failure")
        assert [rank.rank for rank in case.ranks] == [1, 0]
        assert '>       assert world.rank == 0, "the real failure"' in case.ranks[0].detail

    def test_a_waiting_rank_shows_where_it_waited(self, cases):
        assert (
            "in test_fails_in_collective\n    world.total(1)"
            in cases["test_fails_in_collective"].ranks[1].detail
        )
        assert "in <lambda>" in cases["test_fails_while_other_tears_down"].ranks[1].detail

    @pytest.mark.parametrize("name", ["in_collective", "while_other_passes"])
    def test_each_rank_keeps_its_output(self, cases, name):
        for rank in cases[f"test_fails_{name}"].ranks:
            assert rank.output.count("words of rank") == 1
            assert f"words of rank {rank.rank}" in rank.output

    def test_the_next_case_gets_a_new_group(self, cases):
        assert [cases[name].outcome for name in ("test_first", "test_last", "test_next")] == ["passed"] * 3

    def test_a_crash_names_its_rank(self, cases):
        case = cases["test_crashes"]
        assert (case.outcome, case.reason) == ("crashed", "rank 1: killed by SIGSEGV")
        assert all("test_crashes" in rank.detail for rank in case.ranks)

    def test_a_rank_that_leaves_quietly_is_no_pass(self, cases):
        case = cases["test_leaves"]
        assert (case.outcome, case.reason) == ("crashed", "rank 1: exited with status 0")

    def test_a_hang_names_the_rank_that_is_not_waiting(self, cases):
        case = cases["test_hangs"]
        assert case.outcome == "timed out" and case.reason.startswith("rank 1: timed out")
        assert "time.sleep(600)" in case.ranks[0].detail
        assert "world.total(1)" in case.ranks[1].detail

    @pytest.mark.parametrize("name", ["passes", "waits"])
    def test_a_lone_skip_fails(self, cases, name):
        case = cases[f"test_skips_while_other_{name}"]
        assert (case.outcome, case.reason) == ("failed", "rank 1 skipped while others did not: not here")
        assert name == "passes" or "time.sleep(600)" in case.ranks[1].detail

    def test_what_all_ranks_do_names_none(self, cases):
        assert (cases["test_all_skip"].outcome, cases["test_all_skip"].reason) == ("skipped", "nowhere")
        assert cases["test_all_fail"].reason == "every rank: ValueError: everywhere"

    def test_one_rank_can_meet_an_expected_failure(self, cases):
        assert cases["test_expected"].outcome == cases["test_expected_in_collective"].outcome == "xfailed"
        assert "test_faults.py" not in cases

    def test_ranks_that_collect_different_cases_run_none(self, cases):
        module = cases["test_differs.py"]
        assert (module.outcome, module.reason) == ("errored", "rank 1 collected different cases from rank 0")
        assert module.detail == "only on rank 1: test_differs.py::test_extra"
        assert (cases["test_common"].outcome, cases["test_common"].reason) == ("not run", module.reason)

    def test_an_import_that_fails_on_one_rank(self, cases):
        module = cases["test_import.py"]
        assert (module.outcome, module.reason) == ("errored", "rank 1: OSError: only here")
        assert cases["test_never"].outcome == "not run"


def by_name(run):
    return {case.id.rpartition("::")[2]: case for _, case in run.record.cases()}


def made_up_torch(backends):
    """Files that shadow torch with a package that has these backends, and a GPU for each visible device."""
    return {
        "torch/__init__.py": "from torch import cuda\n__version__ = '0.0'",
        "torch/cuda.py": """
            import os

            def device_count():
                names = ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
                devices = next((os.environ[name] for name in names if name in os.environ), "")
                return len(devices.split(",")) if devices else 0
        """,
        "torch/distributed/__init__.py": "is_available = lambda: True\n"
        + "".join(f"is_{name}_available = lambda: {name in backends}\n" for name in ("gloo", "nccl", "mpi")),
    }
