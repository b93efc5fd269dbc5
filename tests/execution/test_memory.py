"""Scheduling by memory, with jobs that really take it, and under a real control group where one can be made."""

import os
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import pytest
from support import Run, wait_for

from testrunner import system
from testrunner.execution.resources import out_of_memory
from testrunner.execution.resources.host_memory import HostMemory
from testrunner.project import sizes
from testrunner.protocol.journal import Outcome
from testrunner.record import CaseResult

M = 2**20
HUNGRY = """
    import time

    steps = []

    def test_before():
        steps.append(1)

    def test_hungry():
        held = b"x" * ({megabytes} * 2**20)
        time.sleep(0.4)

    def test_after():
        assert steps == [1]
"""


def hungry(count, megabytes):
    return {f"test_{number}.py": HUNGRY.format(megabytes=megabytes) for number in range(count)}


def most_at_once(run):
    spans = [(each.start, each.start + each.seconds) for each in run.attempts]
    return max(sum(start <= moment < end for start, end in spans) for moment, _ in spans)


@pytest.fixture
def cgroup():
    """Makes a group below our own with a limit, and returns the keywords that start a command in it."""
    folders = [Path(each) for each in system.cgroup_folders("memory")]
    own = next((each for each in reversed(folders) if list(each.glob("memory.stat"))), Path("/nonexistent"))
    group = own / f"testrunner-test-{os.getpid()}"

    def limited(size):
        try:
            group.mkdir()
            next(
                each for name in ("max", "limit_in_bytes") for each in group.glob(f"memory.{name}")
            ).write_text(str(size))
        except (OSError, StopIteration):
            pytest.skip("no control group with a memory limit can be made here")
        for swap in group.glob("memory.swap[.p][mi]*[xs]"):  # memory.swap.max, or memory.swappiness
            swap.write_text("0")
        return {"preexec_fn": lambda: (group / "cgroup.procs").write_text("0")}

    def is_removed():
        with suppress(OSError):
            group.rmdir()
        return not group.exists()

    yield limited
    wait_for(is_removed)


@pytest.mark.parametrize("limit", ["cgroup", "flag"])
@pytest.mark.thorough(but=1)
def test_twelve_jobs_pass_where_three_fit_and_three_keep_going(project, cgroup, limit):
    project.write(hungry(12, 200))
    flags, settings = ([], cgroup(850 * M)) if limit == "cgroup" else (["--memory", "850M"], {})
    first, later = (project.run("-j", 12, *flags, **settings) for _ in range(2))

    assert (first.code, later.code) == (0, 0), first.output + later.output
    assert (most_at_once(later), len(later.attempts)) == (3, 12)
    assert all(195 * M < each.peaks.memory < 245 * M for each in later.attempts)


@pytest.mark.parametrize("limit", ["flag", "cgroup"])
@pytest.mark.thorough(but=1)
def test_jobs_that_outgrow_their_history_run_again_alone_and_whole(project, cgroup, limit):
    assert project.write(hungry(3, 1)).run("-j", 3).code == 0
    flags, settings = ([], cgroup(500 * M)) if limit == "cgroup" else (["--memory", "500M"], {})
    run = project.write(hungry(3, 300)).run("-j", 3, *flags, **settings)

    assert list(run.outcomes.values()) == ["passed"] * 9, run.output
    assert not any(case.flaky for case in run.cases.values())
    assert "ran out of memory beside other jobs, and ran again alone: test_" in run.stdout


def test_a_job_that_is_too_large_even_alone_fails_with_the_cause(project, cgroup):
    project.write(hungry(2, 1) | {"test_large.py": HUNGRY.format(megabytes=600)})
    run = project.run("-j", 3, "--keep-going", **cgroup(400 * M))

    assert (
        run.cases["test_large.py::test_hungry"].reason == "killed by SIGKILL (the system ran out of memory)"
    )
    assert run.code == 1 and run.cases["test_0.py::test_hungry"].outcome == "passed"


def test_only_a_refused_allocation_beside_other_jobs_gets_a_further_try(project):
    once = """
        import os

        def test_first():
            pass

        def test_it():
            if not os.path.exists(__name__):
                open(__name__, "w").close()
                {}
    """
    faults = {
        "gpu": "raise RuntimeError('CUDA out of memory. Tried to allocate 2.00 GiB')",
        "killed": "os.kill(os.getpid(), 9)",
        "words": "assert 'CUDA out of memory' == 'MemoryError'",
    }
    project.write({f"test_{name}.py": once.format(fault) for name, fault in faults.items()})
    later = "import pytest\n@pytest.fixture(autouse=True)\ndef later():\n    yield\n    raise MemoryError\n"
    project.write(
        {
            "test_first.py": later.replace("raise", "if os.environ.pop('WAS_FIRST', 0): raise")
            + textwrap.dedent(once.format("assert os.environ.setdefault('WAS_FIRST', '1') == 'real bug'"))
        }
    )
    project.write({"test_always.py": "def test_it():\n    bytearray(2**60)\n"})
    run = project.run("-j", 5, "--keep-going")

    verdicts = {name: run.outcomes[f"test_{name}.py::test_it"] for name in (*faults, "always")}
    assert verdicts == {"gpu": "passed", "killed": "crashed", "words": "failed", "always": "failed"}
    first, alone = run.attempts_of("test_always.py")
    assert (first.gave_way, alone.gave_way, alone.cores) == (True, False, 5)
    assert "real bug" in run.cases["test_first.py::test_it"].reason


@pytest.mark.thorough
def test_a_killed_worker_of_a_pool_counts_and_a_later_kill_by_a_test_does_not(project, cgroup):
    pool = """
        import multiprocessing, os, time

        def hold(megabytes):
            held = [b"x" * 2**20 for _ in range(megabytes) if not time.sleep(0.001)]

        def test_it():
            with multiprocessing.get_context("fork").Pool(1) as pool:
                pool.apply(hold, [1 if os.path.exists("tried") or open("tried", "w").close() else 900])
    """
    killer = "import os, time\ndef test_it():\n    os.mkdir('once')\n    time.sleep(6)\n    os.kill(os.getpid(), 9)"
    run = project.write({"test_pool.py": pool, "test_kill.py": killer}).run(
        "-j", 2, "--memory", "9G", "--keep-going", **cgroup(400 * M)
    )
    assert run.outcomes == {"test_pool.py::test_it": "passed", "test_kill.py::test_it": "crashed"}


def test_a_peak_has_spikes_children_and_session_fixtures_but_not_the_server(project):
    conftest = """
        import pytest, time

        PRELOADED = b"x" * 150 * 2**20

        @pytest.fixture(scope="session")
        def model():
            time.sleep(0.3)
            return b"x" * 100 * 2**20
    """
    child = """
        import multiprocessing, time

        def hold():
            held = b"x" * 100 * 2**20
            time.sleep(0.7)

        def test_it():
            (child := multiprocessing.get_context("{}").Process(target=hold)).start()
            child.join()
    """
    files = {
        "test_spike.py": "def test_it():\n    len(b'x' * 100 * 2**20)\n",
        "test_fixture.py": "def test_it(model):\n    pass\n",
        **{f"test_{method}.py": child.format(method) for method in ("fork", "spawn")},
    }
    run = project.write(files | {"conftest.py": conftest}).run(
        "-j", 1, "--bring-to-front", "test_spike", "test_fork", "test_spawn"
    )
    peaks = {each.job.module: each.peaks.memory // M for each in run.record.results}
    assert all(95 < peak < 160 for peak in peaks.values()), peaks


def test_a_job_counts_once_when_a_busy_runner_is_late_to_hear_of_its_process(project):
    late_runner = """
        import time

        from testrunner.cli import main
        from testrunner.execution.attempt.supervisor import Supervisor

        watch = Supervisor.watch
        Supervisor.watch = lambda self: (time.sleep(0.5), watch(self))
        main()
    """
    project.write(hungry(2, 100) | {"late_runner.py": late_runner})
    done = project.shell(f"{sys.executable} late_runner.py -j 1 --report-dir report")
    results = Run(done.returncode, done.stdout, done.stderr, project.root / "report").record.results
    assert [95 < each.peaks.memory // M < 160 for each in results] == [True, True]


def test_a_rule_says_what_a_job_needs(project):
    rule = '[tool.testrunner]\nmemory = "10 GiB"\n[[tool.testrunner.rule]]\nmatch = ["*.py"]\n{}'
    project.write(hungry(3, 1) | {"pyproject.toml": rule.format('memory = "4G"')})
    assert most_at_once(project.run("-j", 3)) == 2
    for line, words in {'memory = "4"': "such as 512M or 4G", "gpus = 1.5": "a share of one device"}.items():
        run = project.write({"pyproject.toml": rule.format(line)}).run()
        assert run.code == 2 and words in run.stderr


def test_sizes_as_people_type_them():
    assert {sizes.in_bytes(each) for each in ("1.5G", "1536M", " 1.5 gb", "1.5GiB", "1536Mi")} == {1536 * M}
    for wrong in ("", "4", "0G", "-1G", "4 gigs", "9" * 400 + "G"):
        with pytest.raises(ValueError, match="such as 512M"):
            sizes.in_bytes(wrong)


@pytest.mark.parametrize(
    "line",
    [
        "E   numpy._core._exceptions._ArrayMemoryError: Unable to allocate 8.00 GiB",
        "E       torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.",
        "torch.AcceleratorError: CUDA error: out of memory",
        "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "RuntimeError: [enforce fail at alloc_cpu.cpp:127] DefaultCPUAllocator: can't allocate memory",
        "jax.errors.JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 8 bytes.",
        "OSError: [Errno 12] Cannot allocate memory",
    ],
)
def test_the_words_in_which_libraries_run_out_of_memory(line):
    assert out_of_memory.was_refused(
        CaseResult("a", Outcome.FAILED, reason=line, detail=f"def test():\n{line}\n")
    )
    assert not out_of_memory.was_refused(CaseResult("a", Outcome.FAILED, detail=f">   expect({line!r})"))


def test_the_files_of_a_control_group_of_version_2(tmp_path, monkeypatch):
    """The limit is on a group above ours, as in Kubernetes."""
    stat = f"anon {600 * M}\nfile {300 * M}\nactive_file {60 * M}\ninactive_file {40 * M}\nslab_reclaimable {M}\n"
    pod = {"max": 1000 * M, "current": 900 * M, "stat": stat}
    for group, files in {"pod": pod, "pod/ours": {"max": "max", "events": "oom 3\noom_kill 0\n"}}.items():
        (tmp_path / group).mkdir()
        for name, text in files.items():
            (tmp_path / group / f"memory.{name}").write_text(f"{text}\n")
    monkeypatch.setattr(system, "cgroup_folders", lambda _: [f"{tmp_path}/pod", f"{tmp_path}/pod/ours"])

    memory = HostMemory()
    assert (memory.free(), memory.has_just_killed()) == (201 * M, False)
    (tmp_path / "pod/ours/memory.events").write_text("oom 4\noom_kill 1\n")
    assert memory.has_just_killed()
