"""Which jobs each selector and flag keeps, in which order they start, and how mistakes are refused."""

import json
from importlib.metadata import version

import pytest

PASS = "def test_it(): pass"
ALL = [
    "test/distributed/test_c10d.py",
    *(f"test/test_{n}.py" for n in ("jit", "jit_legacy", "nn", "nn_init")),
]
C10D, JIT, LEGACY, NN, INIT = ALL


@pytest.fixture
def suite(project):
    return project.write(
        {
            **dict.fromkeys(ALL, PASS),
            NN: """
                import pytest

                class TestConv:
                    def test_forward(self): pass
                    @pytest.mark.slow
                    def test_backward(self): pass

                @pytest.mark.parametrize("size", ["1.5", "a b"])
                def test_size(size): pass
            """,
            "pyproject.toml": """
                [tool.pytest.ini_options]
                markers = ["slow"]

                [[tool.testrunner.rule]]
                match = ["test_jit_legacy"]
                tags = ["jit-executor"]

                [[tool.testrunner.rule]]
                match = ["test/distributed/**", "test_nn_init"]
                tags = ["heavy"]
            """,
        }
    )


def planned(project, *args, **settings):
    run = project.run("--dry-run", "--json", *args, **settings)
    assert run.code == 0, run.output
    return json.loads(run.stdout)


@pytest.mark.parametrize(
    ("args", "modules"),
    [
        ("", ALL),
        ("test_nn", [NN]),
        ("distributed/test_c10d ./test/test_jit.py", [C10D, JIT]),
        ("test/distributed/", [C10D]),
        ("test_nn*", [NN, INIT]),
        ("-i test_nn -i test_jit test_nn_init", [JIT, NN, INIT]),
        ("-x test_nn -x test_jit distributed", [LEGACY, INIT]),
        ("-f test_jit_legacy -l test_nn", [LEGACY, NN]),
        ("--jit", [JIT, LEGACY]),
        ("--jit --exclude-jit-executor", [JIT]),
        ("--tag heavy -x test_nn_init", [C10D]),
        ("--exclude-tag heavy", [JIT, LEGACY, NN]),
        ("test_nn --bring-to-front test_jit", [NN]),
    ],
)
def test_keeps_these_modules(suite, args, modules):
    plan = planned(suite, *args.split())
    assert sorted(job["module"] for job in plan["jobs"]) == modules
    assert all(omission["reason"] for omission in plan["omissions"])


@pytest.mark.parametrize(
    ("args", "cases"),
    [
        (["test_nn.TestConv"], ["TestConv::test_forward", "TestConv::test_backward"]),
        (
            ["test_nn.TestConv.test_forward", f"{NN}::test_size[a b]"],
            ["TestConv::test_forward", "test_size[a b]"],
        ),
        (["test_nn", "-x", "test_nn.TestConv"], ["test_size[1.5]", "test_size[a b]"]),
        (["-k", "forward"], ["TestConv::test_forward"]),
        (["-m", "slow"], ["TestConv::test_backward"]),
        (["test_nn", "--", "-f", "TestConv.test_backward"], ["TestConv::test_backward"]),
    ],
)
def test_keeps_these_cases(suite, args, cases):
    run = suite.run(*args)
    assert run.code == 0, run.output
    assert list(run.cases) == [f"{NN}::{case}" for case in cases]


def test_a_filter_must_match_somewhere(suite):
    assert suite.run("-k", "absent").code == 5
    assert suite.run("-k", "absent", "--shard", 1, 2).code == 0


def test_finds_the_project_from_a_subfolder(suite):
    assert suite.run("test_c10d.py", cwd="test/distributed").modules == {C10D}


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ("test_nnn", "Did you mean 'test_nn' or 'test_nn_init'"),
        ("test_n", "names no test module"),
        ("test_nn.TestConv.test_forwards", "TestConv::test_forward"),
        ("-x test_absent", "--exclude 'test_absent'"),
        ("--shard 4 3", "no shard 4 of 3"),
        ("--shard 0 3", "whole number from 1"),
        ("test_nn --first test_jit", "not among the selected"),
        ("-f test_nn -l test_jit", "Swap them"),
        ("--tag heavvy", "heavy"),
        ("--lf --shard 1 2", "Drop --lf"),
        ("--timeout 0", "positive number"),
        ("--quarantine absent.txt", "absent.txt"),
        ("--times absent.json --shard 1 2", "absent.json"),
        ("--determine-from absent.txt", "absent.txt"),
        ("-- --no-such-option", "--no-such-option"),
        ("-k ((", "(("),
    ],
)
def test_refuses_a_mistake_before_anything_runs(suite, args, words):
    run = suite.run(*args.split())
    assert (run.code, run.stdout) == (2, ""), run.output
    assert run.stderr.startswith("error: ")
    assert words in run.stderr
    assert not (run.report / "run.json").exists()


def test_refuses_an_ambiguous_name(project):
    run = project.write({"a/tests/test_x.py": PASS, "b/tests/test_x.py": PASS}).run("test_x")
    assert run.code == 2
    assert "a/tests/test_x.py, b/tests/test_x.py" in run.stderr


def test_first_failure_starts_no_new_job(suite):
    suite.write({JIT: "def test_it(): assert False"})
    run = suite.run("-j", 1, "--bring-to-front", "test_jit")
    assert run.code == 1
    assert run.outcomes == {f"{JIT}::test_it": "failed", **dict.fromkeys(set(ALL) - {JIT}, "not run")}
    assert "--keep-going" in run.cases[NN].reason

    run = suite.run("--continue-through-error")
    assert run.code == 1
    assert sorted(run.outcomes.values()) == ["failed", *["passed"] * 7]


def test_starts_the_front_then_changes_then_failures_then_the_longest(suite):
    suite.write({JIT: "def test_it(): assert False", C10D: "import time\ndef test_it(): time.sleep(1)"})
    suite.commit()
    suite.run("--continue-through-error")
    suite.git("switch", "-qc", "topic")
    suite.write({INIT: "def test_new(): pass"})
    jobs = planned(suite, "--bring-to-front", "test_jit_legacy")["jobs"]
    assert [job["module"] for job in jobs] == [LEGACY, INIT, JIT, C10D, NN]


def test_last_failed_reruns_only_the_failures(suite):
    suite.write({JIT: "def test_good(): pass\ndef test_bad(): assert False", INIT: "import absent"})
    suite.run("--continue-through-error")
    suite.write({JIT: "def test_good(): pass\ndef test_bad(): pass", INIT: PASS})
    assert suite.run("--lf").outcomes == {f"{JIT}::test_bad": "passed", f"{INIT}::test_it": "passed"}
    assert suite.run("--lf").modules == set(ALL)


def test_the_printed_command_reruns_the_failure(project):
    project.write(
        {
            "test_a.py": """
                import pytest

                @pytest.mark.parametrize("text", ["fine", "it's $(bad)"])
                def test_it(text): assert text == "fine"
            """
        }
    )
    line = next(line for line in project.run().stdout.splitlines() if line.lstrip().startswith("Rerun "))
    again = project.shell(line.split(maxsplit=1)[1])
    assert again.returncode == 1
    assert again.stdout.endswith("] 1 failed, 1 passed\n")


def test_no_capture_and_the_debugger_have_the_terminal(project, isolation):
    project.write(
        {"test_a.py": "def test_it():\n    local = 6 * 7\n    print('live words')\n    assert False"}
    )
    run = project.run("-s", *isolation)
    assert (run.code, run.stdout.count("live words\n")) == (1, 1)
    run = project.run("--pdb", *isolation, stdin="p 'seen', local\nc\n")
    assert run.code == 1
    assert "('seen', 42)" in run.stdout


def test_an_empty_project_exits_5(project):
    assert project.run().code == 5


def test_state_is_ignored_by_git(suite):
    suite.commit()
    assert suite.run("test_jit").code == 0
    assert (suite.root / ".testrunner").is_dir()
    assert suite.git("status", "--porcelain") == ""


def test_the_version_needs_no_project(project):
    run = project.run("--version")
    assert (run.code, run.stdout) == (0, f"testrunner {version('testrunner')}, pytest {pytest.__version__}\n")
