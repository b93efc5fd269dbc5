"""`diagnose CASE` on planted causes. Each command that it offers is run, and must show what it says."""

import re
import signal

import pytest
from support import wait_for

FILLERS = "".join(f"def test_{number}(): pass\n" for number in range(20))


def diagnose(project, files, *args, budget="30s"):
    run = project.write(files).run("diagnose", *args or ["test_a.py::test_it"], "-j", 2, "--budget", budget)
    assert run.code == 0, run.output
    return run.stdout


def shown(project, output):
    """The exit code of the command that it offers."""
    return project.shell(re.search(r"See it (.*)", output)[1]).returncode


def named(output):
    return re.findall(r"(?m)^ {11}((?:the import of )?test_\S+)$", output)


def test_it_always_fails(project):
    output = diagnose(
        project, {"test_a.py": "def test_ok(): pass\ndef test_it(): assert 1 == 2"}, "test_a.py"
    )
    assert "Case test_a.py::test_it" in output and "It always fails." in output and "assert 1 == 2" in output


def test_it_fails_after_two_cases_together(project):
    steps = [
        f"def test_adds_{name}(): seen.append(1)\n{FILLERS.replace('test_', f'test_{name}')}" for name in "ab"
    ]
    output = diagnose(
        project, {"test_a.py": f"seen = []\n{''.join(steps)}def test_it(): assert len(seen) < 2"}
    )
    assert "It fails when it comes after these" in output
    assert (
        named(output) == ["test_a.py::test_adds_a", "test_a.py::test_adds_b"] and shown(project, output) == 1
    )


def test_it_fails_after_a_case_that_comes_first_only_in_a_shuffled_run(project):
    project.write(
        {"test_a.py": f"seen = []\ndef test_it(): assert not seen\n{FILLERS}def test_adds(): seen.append(1)"}
    )
    assert project.shell("testrunner --shuffle 1 --repeat 8").returncode == 1
    output = diagnose(project, {})
    assert named(output) == ["test_a.py::test_adds"] and shown(project, output) == 1


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ("import state\nstate.is_ready = True\ndef test_x(): pass", "the import of test_0.py"),
        (f"import state\n{FILLERS}def test_x(): state.is_ready = True", "test_0.py::test_x"),
    ],
    ids=["import", "case"],
)
def test_it_needs_another_module(project, other, cause):
    files = {
        "state.py": "is_ready = False",
        "test_0.py": other,
        "test_1.py": FILLERS,
        "test_broken.py": "1 / 0",
    }
    output = diagnose(project, files | {"test_a.py": "import state\ndef test_it(): assert state.is_ready"})
    assert (
        "It passes when it comes after this" in output
        and named(output) == [cause]
        and shown(project, output) == 0
    )
    rule = output[output.index("[[tool") :]
    assert project.write({"pyproject.toml": rule}).run("test_0.py", "test_a.py").code == 0


def test_it_fails_beside_another_job(project):
    holder = """
        import os, time

        def test_holds():
            os.mkdir("lock")
            time.sleep(0.4)
            os.rmdir("lock")
    """
    victim = "import os\ndef test_it(): assert not os.path.exists('lock')"
    output = diagnose(project, {"test_a.py": victim, "test_b.py": FILLERS, "test_holder.py": holder})
    assert "while this job runs beside it" in output and named(output) == ["test_holder.py"]
    assert 'group = "apart"' in output


@pytest.mark.thorough
def test_a_case_that_collides_only_with_its_own_copies_is_not_called_random(project):
    test = "import os, time\ndef test_it():\n    os.mkdir('own')\n    time.sleep(0.03)\n    os.rmdir('own')"
    assert "beside a copy of itself" in diagnose(project, {"test_a.py": test})


def test_it_depends_on_the_hash_seed(project):
    test = "def test_it(): assert hash('a') % 4"
    seeds = (
        seed
        for seed in range(1, 99)
        if project.shell("python -c 'exit(hash(\"a\") % 4 == 0)'", PYTHONHASHSEED=str(seed)).returncode
    )
    seed = next(seeds)
    assert (
        project.write({"test_a.py": test})
        .run("--run-seed", seed, "--report-dir", ".testrunner/reports/1")
        .code
    )
    output = diagnose(project, {}, "test_a.test_it")  # it starts from the seeds of that failure
    assert (
        "It depends on the hash seed" in output
        and f"--run-seed {seed}" in output
        and shown(project, output) == 1
    )


def test_it_depends_on_a_random_seed_that_another_module_sets(project):
    files = {
        "test_0.py": "import numpy\ndef test_seeds(): numpy.random.seed(1)\ndef test_other(): pass",
        "test_a.py": "import numpy\ndef test_it(): assert numpy.random.rand() < 0.5",
    }
    output = diagnose(project, files)
    assert "It depends on the random seed" in output and "which seeds numpy" in output
    assert named(output) == ["test_0.py::test_seeds"] and shown(project, output) == 1


def test_it_fails_only_when_forked(project):
    library = {"../site-packages/native.py": "import ctypes\nPID = ctypes.CDLL(None).getpid()"}
    project.write(
        library | {"test_a.py": "import native, os\ndef test_it(): assert native.PID == os.getpid()"}
    )
    env = {"PYTHONPATH": str(project.root.parent / "site-packages")}
    output = project.run("diagnose", "test_a.py::test_it", "--budget", "30s", env=env).stdout
    assert "It fails only when its process is forked" in output and 'isolation = "spawn"' in output


def test_a_case_that_fails_at_random_is_not_blamed_on_another(project):
    test = f"import os\n{FILLERS}def test_it(): assert os.urandom(1)[0] > 100"
    output = diagnose(project, {"test_a.py": test, "test_0.py": FILLERS})
    percent = re.search(r"It fails at random: in \d+ of \d+ runs \((\d+)%\)", output)
    assert percent and 0 < int(percent[1]) < 100 and not named(output)


@pytest.mark.thorough
def test_a_case_that_pollutes_only_at_times_is_named_alone(project):
    polluter = "def test_adds(): seen.extend([1] * (os.urandom(1)[0] < 128))\n"
    more = FILLERS.replace("test_", "test_b")
    test = f"import os\nseen = []\n{FILLERS}{polluter}{more}def test_it(): assert not seen"
    assert named(diagnose(project, {"test_a.py": test}, "test_a.py::test_it", budget="3m")) == [
        "test_a.py::test_adds"
    ]


def test_the_seed_of_pytest_randomly_varies_and_is_in_the_commands(project):
    project.write({"pyproject.toml": "[tool.pytest.ini_options]\naddopts = '-p pytest_randomly'"})
    run = project.write({"test_a.py": "import random\ndef test_it(): assert random.random() < 0.5"}).run(
        "--repeat", 30
    )
    case = run.cases["test_a.py::test_it"]
    assert (
        0 < case.failures < 30
        and case.reason in project.shell(re.search(r"Rerun (.*)", run.stdout)[1]).stdout
    )
    output = diagnose(project, {})
    assert "It depends on the random seed" in output and shown(project, output) == 1


@pytest.mark.thorough
def test_it_fails_only_under_testrunner(project):
    test = "import os\ndef test_it(): assert 'TESTRUNNER_SLOT' not in os.environ"
    assert "It fails only under testrunner" in diagnose(project, {"test_a.py": test})


def test_it_leaves_something_behind(project):
    assert "leaves something behind" in diagnose(
        project, {"test_a.py": "import os\ndef test_it(): os.mkdir('made')"}
    )


def test_it_cannot_be_made_to_fail_and_a_wrong_name_is_refused(project):
    output = diagnose(project, {"test_a.py": "def test_it(): pass"})
    assert re.search(r"It could not be made to fail in \d\d+ runs", output)
    run = project.run("diagnose", "test_a.py::test_if")
    assert run.code == 2 and "test_it" in run.stderr


def test_it_keeps_to_its_budget(project):
    project.write({"test_a.py": "import time\ndef test_it(): time.sleep(200)"})
    run = project.run("diagnose", "test_a.py::test_it", "--budget", "0.3s")
    assert run.code == 0 and "The time ran out" in run.stdout


@pytest.mark.parametrize("quick_tries", [0, 1])
def test_an_interruption_is_not_blamed_on_the_budget(project, quick_tries):
    test = f"""
        import os, time
        def test_it():
            with open("tries", "a") as tries:
                tries.write(".")
            if os.path.getsize("tries") > {quick_tries}:
                time.sleep(200)
    """
    process, report = project.write({"test_a.py": test, "tries": ""}).start("diagnose", "test_a.py::test_it")
    wait_for(lambda: (project.root / "tries").stat().st_size > quick_tries)
    process.send_signal(signal.SIGINT)
    run = project.finish(process, report)
    assert run.code == 130 and "--budget" not in run.stdout
    assert ("Untried" if quick_tries else "It was interrupted") in run.stdout
