"""If a library drops a private name that we use, tests still get their verdicts."""

import sys

import pytest

SUITE = {
    "tests/conftest.py": "import pytest\n\n@pytest.fixture\ndef answer():\n    return 42",
    "tests/test_a.py": """
        import atexit, multiprocessing

        atexit.register(lambda: open("exited", "w").close())

        def test_passes(answer, tmp_path):
            child = multiprocessing.get_context("spawn").Process(target=tmp_path.joinpath("made").touch)
            child.start()
            child.join()
            assert answer == 42 and tmp_path.joinpath("made").exists()

        def test_fails():
            assert False
    """,
    "tests/test_b.py": "def test_other(): pass",
}
# Each takes the name from us, as a rename would. The library's own code has bound it by now.
RENAMES = {
    "conftests": """
        import inspect, pytest
        pytest.PytestPluginManager._loadconftestmodules.__signature__ = inspect.Signature()
    """,
    "exit": "import atexit\ndel atexit._run_exitfuncs",
    "fixtures": "from testrunner.worker.compat import pytest_fixtures\npytest_fixtures.getfixturemarker = None",
    "spawn": "from multiprocessing import spawn\ndel spawn._main",
}


@pytest.mark.parametrize("name", RENAMES)
def test_the_runner_takes_the_slower_way(project, name):
    project.write({**SUITE, "rename.py": RENAMES[name]})
    run = project.run("--continue-through-error", "--", "-p", "rename")
    assert run.by_name == {"test_passes": "passed", "test_fails": "failed", "test_other": "passed"}
    assert (project.root / "exited").exists()


def test_plain_pytest_survives_the_plugin(project):
    renamed = """
        import _pytest.fixtures

        kept = _pytest.fixtures.getfixturemarker
        del _pytest.fixtures.getfixturemarker
        import testrunner.worker.compat.pytest_fixtures
        _pytest.fixtures.getfixturemarker = kept
    """
    cases = """
        import pytest

        @pytest.mark.distributed("a mark of the project's own")
        def test_it(): pass
    """
    project.write({"renamed.py": renamed, "test_a.py": cases})
    done = project.shell(f"{sys.executable} -m pytest -p renamed -p testrunner.pytest_plugin")
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr
