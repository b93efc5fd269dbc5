"""Modules under a real mpiexec, with mpi4py and without torch."""

import os
import re
import shutil

import psutil
import pytest
import rank_faults
from support import Project, environment, wait_for

from testrunner.execution.attempt import rendezvous

# This launcher and these transports open no socket.
MPICH = {"TESTRUNNER_MPIEXEC": "mpiexec.gforker", "UCX_TLS": "self,sm", "FI_PROVIDER": "shm"}
RULE = """
[tool.pytest.ini_options]
[[tool.testrunner.rule]]
match = ["*.py"]
launch = "mpiexec"
world-size = 2
"""
FILES = {
    "pyproject.toml": RULE,
    "torch.py": "raise ImportError('not installed')",
    "world.py": """
        from mpi4py import MPI

        rank = MPI.COMM_WORLD.rank

        def total(value):
            return MPI.COMM_WORLD.allreduce(value)

        def join():
            MPI.COMM_WORLD.Barrier()
    """,
}


class TestFaults(rank_faults.Verdicts):
    @pytest.fixture(scope="class")
    @staticmethod
    def cases(tmp_path_factory):
        project = Project(tmp_path_factory.mktemp("mpi") / "project")
        project.write({**rank_faults.FILES, **FILES, "pyproject.toml": RULE + rank_faults.HANG_RULE})
        run = project.run("--continue-through-error", "-j", 4, env=MPICH)
        assert run.code == 1, run.output
        return rank_faults.by_name(run)


def test_a_script_runs_on_each_rank_and_an_abort_is_explained(project):
    files = {
        "pyproject.toml": RULE + '[[tool.testrunner.rule]]\nmatch = ["check.py"]\nframework = "script"\n',
        "check.py": """
            import unittest, world

            class Sum(unittest.TestCase):
                def test_right(self):
                    self.assertEqual(world.total(1), 2)

                def test_wrong(self):
                    self.assertEqual(world.rank, 0)

            unittest.main()
        """,
        "test_abort.py": """
            import time, world

            def test_abort():
                if world.rank == 1:
                    world.MPI.COMM_WORLD.Abort(7)
                    time.sleep(600)  # MPICH's abort returns
                world.total(1)
        """,
    }
    cases = rank_faults.by_name(project.write({**FILES, **files}).run("--continue-through-error", env=MPICH))
    assert cases["test_right"].outcome == "passed"
    assert cases["test_wrong"].reason == "rank 1: AssertionError: 1 != 0"
    assert cases["test_abort"].outcome == "crashed"
    assert any("MPI_Abort" in rank.output for rank in cases["test_abort"].ranks if rank.rank == 1)


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_no_rank_outlives_the_runner(project, ending):
    waits = """
        import os, pathlib, time, world

        def test_waits():
            pathlib.Path(f"{os.getpid()}.pid").touch()
            time.sleep(600)
    """
    process, report = project.write({**FILES, "test_waits.py": waits}).start(env=MPICH)
    wait_for(lambda: len(list(project.root.glob("*.pid"))) == 2 or process.poll() is not None)
    assert process.poll() is None, project.finish(process, report).output
    getattr(process, ending)()
    run = project.finish(process, report)
    wait_for(lambda: not any(psutil.pid_exists(int(path.stem)) for path in project.root.glob("*.pid")))
    if ending == "terminate":
        assert (run.code, run.outcomes) == (143, {"test_waits.py::test_waits": "not run"})


def test_killed_ranks_leave_no_shared_memory(project):
    test = """
        import os, shutil, world

        def test_crashes():
            shutil.copyfile("/proc/self/maps", f"maps{world.rank}")
            world.total(1)
            if world.rank == 1:
                os.abort()
            world.total(1)
    """
    assert project.write({**FILES, "test_a.py": test}).run(env=MPICH).code == 1
    mapped = re.findall(r"/dev/shm/mpich\S+", (project.root / "maps0").read_text())
    assert mapped and not any(map(os.path.exists, mapped))


def test_without_mpiexec_the_module_is_skipped(project):
    run = project.write({**FILES, "test_a.py": "def test(): pass"}).run(env={"TESTRUNNER_MPIEXEC": "absent"})
    assert run.code == 0
    assert (run.cases["test_a.py"].outcome, run.cases["test_a.py"].reason) == (
        "skipped",
        "absent is not on PATH",
    )


def test_open_mpi_gets_its_flags_and_a_failed_launch_shows_its_words(project):
    launcher = """
        #!/bin/sh
        [ "$1" = --version ] && echo "mpiexec (Open MPI) 5.0.7" && exit
        echo "no slots: $*"
        exit 9
    """
    project.write({**FILES, "test_a.py": "def test(): pass", "launcher": launcher})
    (project.root / "launcher").chmod(0o755)
    case = project.run(env={"TESTRUNNER_MPIEXEC": str(project.root / "launcher")}).cases["test_a.py"]
    assert case.outcome == "crashed" and "exited with status 9" in case.reason
    assert "no slots: --allow-run-as-root --oversubscribe --bind-to none -n 2" in case.output


def real_launcher(kind):
    if kind == "MPICH":
        return rendezvous.find_program("mpiexec.hydra")
    info = shutil.which("ompi_info")
    return info and (shutil.which("mpiexec.openmpi") or shutil.which("mpiexec", path=os.path.dirname(info)))


@pytest.mark.parametrize("kind", ["MPICH", "Open MPI"])
def test_ranks_stay_on_this_machine_inside_a_slurm_allocation(project, kind):
    if not (launcher := real_launcher(kind)):
        pytest.skip(f"{kind} is not installed")
    # These launchers listen on every interface, so they get a network that has only loopback.
    isolated = """unshare -n sh -c 'ip link set lo up && exec "$@"' sh"""
    if project.shell(f"{isolated} true").returncode:
        pytest.skip("this user cannot make a network namespace")
    records = f"""
        #!/bin/sh
        [ "$1" = --version ] && echo slurm 24.05.0 && exit
        echo "$@" >> {project.root}/left
        exit 1
    """
    programs = {
        "bin/srun": records,
        "bin/ssh": records,
        "bin/launcher": f'#!/bin/sh\nexec {isolated} {launcher} "$@"\n',
    }
    test = """
        import os, pathlib

        def test_rank():
            pathlib.Path(f"rank{os.environ['RANK']}").write_text(os.environ["SLURM_JOB_ID"])
    """
    project.write({**FILES, **programs, "test_a.py": test})
    for name in programs:
        (project.root / name).chmod(0o755)
    allocation = {
        **dict.fromkeys(["SLURM_JOBID", "SLURM_JOB_ID"], "7"),
        **dict.fromkeys(["SLURM_NODELIST", "SLURM_JOB_NODELIST"], "first.invalid,second.invalid"),
        **dict.fromkeys(["SLURM_TASKS_PER_NODE", "SLURM_JOB_CPUS_PER_NODE"], "1(x2)"),
        "SLURM_NNODES": "2",
        "HYDRA_BOOTSTRAP": "slurm",
        "PMI_RANK": "5",  # as under srun
    }
    path = f"{project.root}/bin{os.pathsep}{environment()['PATH']}"
    run = project.run("--timeout", 20, env={**allocation, "PATH": path, "TESTRUNNER_MPIEXEC": "launcher"})
    assert not (project.root / "left").exists(), (project.root / "left").read_text()
    assert run.outcomes == {"test_a.py::test_rank": "passed"}, run.output
    assert {each.name: each.read_text() for each in project.root.glob("rank*")} == {
        "rank0": "7",
        "rank1": "7",
    }
