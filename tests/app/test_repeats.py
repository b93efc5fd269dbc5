"""--repeat, --until-failure and --shuffle, and the rerun command that repeats a failure."""

import re

import pytest

LOG = """
    import pytest

    @pytest.fixture(autouse=True)
    def log(request):
        with open(f"{request.module.__name__}.log", "a") as stream:
            print(request.node.name, file=stream)
"""
CASES = "".join(f"def test_{number}(): pass\n" for number in range(6))
CLASS = "class TestIt:\n" + "".join(f"    def test_in_{number}(self): pass\n" for number in range(3))


def logged(project, module="test_a"):
    names = (path := project.root / f"{module}.log").read_text().split()
    path.unlink()
    return names


def rerun_of(run):
    return re.search(r"Rerun (.*)", run.stdout)[1]


def test_repeat_gives_each_case_once_with_its_rate(project):
    flaky = """
        import itertools, os

        def test_every_third():
            for number in itertools.count():
                try:
                    os.mkdir(str(number))
                    break
                except FileExistsError:
                    pass
            assert number % 3 != 2
    """
    run = project.write({"test_a.py": flaky, "test_b.py": "def test_it(): pass"}).run("--repeat", 12, "-j", 2)

    assert [(case.runs, case.failures) for case in run.cases.values()] == [(12, 4), (12, 0)]
    assert run.code == 1 and "failed in 4 of 12 runs (33%)" in run.stdout and run.stdout.count("Rerun") == 1
    kept = {log for attempt in run.attempts for log in attempt.logs}
    assert len(kept) == 3 and kept == {f"logs/{path.name}" for path in run.report.glob("logs/test_*")}


def test_until_failure_stops_there_and_its_command_draws_the_same_numbers(project):
    test = """
        import random, numpy

        AT_IMPORT = random.random()

        def test_draws():
            numpy.random.rand()

        def test_it():
            assert random.random() < 0.8, (AT_IMPORT, numpy.random.rand(), hash("a"))
    """
    run = project.write({"test_a.py": test}).run("--until-failure")
    failure = run.cases["test_a.py::test_it"]
    assert run.code == 1 and 0 < failure.failures <= run.record.cores and len(run.cases) == 2

    for flags in ("", " --isolation spawn"):
        assert failure.reason in project.shell(rerun_of(run) + flags).stdout


@pytest.mark.thorough
def test_a_rerun_draws_the_same_numbers_from_torch(project):
    test = "import torch\ndef test_it(): assert 0, torch.rand(1).item()"
    run = project.write({"test_a.py": test, "test_b.py": test}).run("--keep-going", "-j", 1)
    first, second = (case.reason for case in run.cases.values())
    assert first != second and first in project.shell(rerun_of(run) + " --isolation spawn").stdout


def test_shuffle_keeps_classes_and_ordered_modules_together_and_is_in_the_rerun_command(project):
    ordered = f"import pytest\npytestmark = pytest.mark.incremental\n{CASES}"
    project.write(
        {"conftest.py": LOG, "test_a.py": f"{CASES}{CLASS}def test_fails(): assert 0", "test_b.py": ordered}
    )
    run = project.run("--shuffle", 7, "--keep-going")
    order = logged(project)

    assert logged(project, "test_b") == [f"test_{number}" for number in range(6)]
    assert [name for name in order if name[-2:-1] == "_" and "in" not in name] != [
        f"test_{n}" for n in range(6)
    ]
    assert "III" in "".join("I" if "_in_" in name else "." for name in order) and "seed 7" in run.stdout
    project.shell(rerun_of(run))
    assert logged(project) == order[: order.index("test_fails") + 1] != ["test_fails"]

    assert project.run("--shuffle", "test_a.py").modules == {"test_a.py"} and logged(project) != order


def test_a_rerun_has_only_the_cases_of_the_failure_s_own_process(project):
    test = f"import os\ndef test_crashes(): os._exit(1)\n{CASES}def test_fails(): assert 0"
    run = project.write({"conftest.py": LOG, "test_a.py": test}).run("-k", "not 3")
    logged(project)
    assert run.cases["test_a.py::test_fails"].after == "2-6"

    project.shell(re.findall(r"Rerun (.*)", run.stdout)[1])
    assert logged(project) == [*(f"test_{number}" for number in (0, 1, 2, 4, 5)), "test_fails"]
