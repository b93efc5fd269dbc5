"""What differs in other builds of Python and on other systems, brought about here by a sitecustomize."""

import pytest
from support import REPOSITORY

from testrunner import system

pytestmark = pytest.mark.skipif(not system.LINUX, reason="the others are simulated on Linux")


def run_with(project, sitecustomize, **env):
    project.write({"site/sitecustomize.py": sitecustomize})
    return project.run(env={"PYTHONPATH": f"{project.root}/site:{REPOSITORY}", **env})


def test_conda_forges_build_spawns_warm_and_a_forkserver_is_no_leak(project):
    files = {
        "site/slow_exit.py": "import atexit, time\natexit.register(time.sleep, 0.5)",
        "test_spawn.py": """
            import multiprocessing, sys
            import iniconfig  # a child is warm only if it needs a library

            def exit_if_cold():
                sys.exit("testrunner.worker.server.spawned_child" not in sys.modules)

            def test_warm():
                child = multiprocessing.get_context("spawn").Process(target=exit_if_cold)
                child.start()
                child.join()
                assert child.exitcode == 0
        """,
        "test_forkserver.py": """
            import multiprocessing

            def test_pool():
                multiprocessing.set_forkserver_preload(["slow_exit"])
                with multiprocessing.get_context("forkserver").Pool(1) as pool:
                    assert pool.map(abs, [-1]) == [1]
        """,
    }
    lacking = "import os\nfor name in ('memfd_create', 'pidfd_open'):\n    vars(os).pop(name, None)"
    run = run_with(project.write(files), lacking)
    assert run.by_name == {"test_warm": "passed", "test_pool": "passed"}, run.output
    assert [attempt.leftovers for attempt in run.attempts] == [(), ()]


def test_outside_linux_no_test_runs_in_a_fork_without_exec(project):
    elsewhere = """
        import os
        from testrunner import system

        system.LINUX = system.CAN_FORK_WARM = False
        STARTED_AS = os.getpid()
    """
    test = "import os, sitecustomize\ndef test(): assert sitecustomize.STARTED_AS == os.getpid()"
    rule = '[[tool.testrunner.rule]]\nmatch = ["test_ranks.py"]\nlaunch = "mpiexec"\nworld-size = 2'
    project.write({"test_one.py": test, "test_ranks.py": test, "pyproject.toml": rule})
    project.write({"torch.py": "raise ImportError('not installed')"})  # or the probe for ranks imports it
    run = run_with(project, elsewhere, TESTRUNNER_MPIEXEC="mpiexec.gforker")
    assert run.outcomes == {"test_one.py::test": "passed", "test_ranks.py::test": "passed"}, run.output
