"""What `[tool.testrunner]` does to jobs."""

import json
import shutil
from itertools import combinations

import pytest
from support import REPOSITORY

PASS = "def test_it(): pass"
NAP = "import time\ndef test_it(): time.sleep(0.25)"


def rules(*tables):
    return "".join(f"[[tool.testrunner.rule]]\n{table}\n" for table in tables)


def overlap(one, other):
    return one.start < other.start + other.seconds - 0.01 and other.start < one.start + one.seconds - 0.01


def test_later_rules_win_and_nothing_reaches_other_jobs(project, isolation):
    project.write(
        {
            "pyproject.toml": rules(
                'match = ["test_a", "test_b"]\nenv = { A = "first", B = "kept" }',
                'match = ["test_b"]\nenv = { A = 2 }\ncwd = "data"\nargs = ["-k", "not dropped"]',
            ),
            "data/here.txt": "",
            "test_a.py": "import os\ndef test_it(): assert os.environ['A'] == 'first'",
            "test_b.py": """
                import os
                def test_it():
                    assert (os.environ["A"], os.environ["B"]) == ("2", "kept")
                    assert os.path.exists("here.txt")
                def test_dropped(): assert False
            """,
            "test_c.py": "import os\ndef test_it(): assert 'A' not in os.environ",
        }
    )
    assert project.run(*isolation).outcomes == {f"test_{n}.py::test_it": "passed" for n in "abc"}


def test_each_variant_is_set_up_and_judged_apart(project):
    project.write(
        {
            "pyproject.toml": rules("""
                match = ["test_ext"]
                group = "build"
                setup = ["echo \\"kind = '$KIND'\\" > built.py"]
                variants.one = { env = { KIND = "one" } }
                variants.three = { env = { KIND = "three" } }
                variants.lacking = { requires = ["no-such-program"] }
                variants.broken = { setup = ["echo cannot build; exit 3"] }
            """),
            "test_ext.py": "import os, built\ndef test_it(): assert built.kind == os.environ['KIND']",
        }
    )
    run = project.run("--continue-through-error")
    assert run.code == 1
    assert run.outcomes == {
        "test_ext.py::test_it@one": "passed",
        "test_ext.py::test_it@three": "passed",
        "test_ext.py@lacking": "errored",
        "test_ext.py@broken": "errored",
    }
    assert "no-such-program" in run.cases["test_ext.py@lacking"].reason
    assert "cannot build" in run.cases["test_ext.py@broken"].detail


def test_serial_jobs_run_alone_and_a_group_takes_turns(project):
    project.write({f"test_{name}.py": NAP for name in ("serial", "g1", "g2", "free1", "free2")})
    project.write(
        {
            "pyproject.toml": rules(
                'match = ["test_serial"]\nserial = true', 'match = ["test_g*"]\ngroup = "db"'
            )
        }
    )
    attempts = {result.job.module: result.attempts[0] for result in project.run("-j", 4).record.results}
    together = [{a, b} for a, b in combinations(attempts, 2) if overlap(attempts[a], attempts[b])]
    assert {"test_free1.py", "test_free2.py"} in together
    assert {"test_g1.py", "test_g2.py"} not in together
    assert not any("test_serial.py" in pair for pair in together)


def test_a_batch_pays_for_a_session_fixture_once(project, isolation):
    project.write(
        {
            "pyproject.toml": rules('match = ["test_db*"]\nbatch = true'),
            "conftest.py": """
                import pytest

                @pytest.fixture(scope="session")
                def db():
                    with open("made.txt", "a") as made:
                        made.write("x")
            """,
            "test_db1.py": "import os\ndef test_it(db): pass",
            "test_db2.py": "def test_it(db): pass",
            "test_db3.py": "import absent",
        }
    )
    assert project.run(*isolation).outcomes == {
        "test_db1.py::test_it": "passed",
        "test_db2.py::test_it": "passed",
        "test_db3.py": "errored",
    }
    assert (project.root / "made.txt").read_text() == "x"


def test_case_isolation_gives_each_case_an_interpreter(project):
    project.write(
        {
            "test_a.py": "seen = []\n"
            + "".join(f"def test_{n}():\n    assert not seen\n    seen.append(1)\n" for n in "abc")
        }
    )
    run = project.run("--isolation", "case")
    assert list(run.outcomes.values()) == ["passed"] * 3
    assert [attempt.forked for attempt in run.attempts] == [False] * 3


def test_threads_are_budgeted_and_the_users_setting_wins(project, isolation):
    show = "import os, pytest\ndef test_it(): pytest.skip(os.environ['OMP_NUM_THREADS'])"
    project.write({f"test_{name}.py": show for name in ("plain", "wide", "serial")})
    project.write(
        {"pyproject.toml": rules('match = ["test_wide"]\ncpus = 2', 'match = ["test_serial"]\nserial = true')}
    )

    def threads(**env):
        run = project.run("-j", 4, "--continue-through-error", *isolation, env=env)
        return [case.reason[-1] for _, case in sorted(run.cases.items())]

    assert threads() == ["1", "4", "2"]
    assert threads(OMP_NUM_THREADS="3") == ["3"] * 3


def test_a_suite_that_forbids_a_thread_limit_passes_as_under_pytest(project, isolation):
    conftest = """
        import os, pytest

        @pytest.fixture(autouse=True)
        def no_leak():
            yield
            assert [name for name in ["OMP_NUM_THREADS", "MKL_NUM_THREADS"] if name in os.environ] == []
    """
    copies = "import os\ndef test_it():\n    open('tries', 'a').write('.')\n    assert not dict(os.environ)"
    project.write({f"strict/test_{n}.py": "def test_a(): pass\ndef test_b(): pass" for n in range(3)})
    project.write({"strict/conftest.py": conftest, "test_copies.py": copies})

    run = project.run("strict", "-j", 2, *isolation)
    assert list(run.outcomes.values()) == ["passed"] * 6, run.output
    assert project.run("strict", *isolation, env={"OMP_NUM_THREADS": "1"}).code == 1
    assert project.run("test_copies.py", *isolation).code == 1
    assert (project.root / "tries").read_text() == "."


def test_flags_beat_variables_which_beat_the_file(project):
    project.write(
        {"pyproject.toml": "[tool.testrunner]\nretries = 1", "test_a.py": "def test_it(): assert False"}
    )

    def tries(*args, **env):
        return len(project.run(*args, env=env).attempts)

    assert (tries(), tries(TESTRUNNER_RETRIES="2"), tries("--retries", 0, TESTRUNNER_RETRIES="2")) == (
        2,
        3,
        1,
    )


def test_skip_on_lists_the_module_with_its_reason(project):
    project.write(
        {"pyproject.toml": rules('match = ["test_a"]\nskip-on = ["linux", "macos"]'), "test_a.py": PASS}
    )
    run = project.run()
    assert (run.code, run.modules) == (0, set())
    assert "a rule skips it on" in run.record.omissions[0].reason


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[tool.testrunner]\ntimes_file = 'x'", "times-file"),
        (rules('match = ["a"]\nworldsize = 2'), "world-size"),
        (rules('match = ["a"]\nvariants.x = { enf = {} }'), "'enf'"),
        (rules('match = ["a"]\nbackends = ["glue"]'), "glue"),
        (rules("serial = true"), "match"),
        (rules('match = ["test_a"]\ncwd = "absent"'), "'absent'"),
        ("[tool.testrunner\n", "line 1"),
    ],
)
def test_refuses_a_wrong_configuration(project, text, words):
    run = project.write({"pyproject.toml": text, "test_a.py": PASS}).run()
    assert run.code == 2
    assert words in run.stderr


def test_the_pytorch_example_expresses_its_runners_lists(project):
    shutil.copy(REPOSITORY / "examples/pytorch/pyproject.toml", project.root)
    names = ["test_nn", "test_typing", "test_jit_legacy", "test_cpp_extensions_aot"]
    project.write({f"test/{name}.py": PASS for name in [*names, "distributed/test_distributed_spawn"]})
    plan = project.root.parent / "plan.json"
    assert project.run("plan", "--shards", 1, "--exclude-jit-executor", "-o", plan).code == 0
    jobs = {
        (job["module"][5:-3], job.get("variant", "")): job["settings"].get("framework", "pytest")
        for job in json.loads(plan.read_text())["shards"][0]
    }
    matrix = [backend + init for backend in ("test", "gloo", "nccl", "mpi") for init in ("", "-file")]
    assert jobs == {
        ("test_nn", ""): "script",
        ("test_typing", ""): "pytest",
        **{("test_cpp_extensions_aot", build): "script" for build in ("ninja", "no-ninja")},
        **{("distributed/test_distributed_spawn", variant): "script" for variant in matrix},
    }
