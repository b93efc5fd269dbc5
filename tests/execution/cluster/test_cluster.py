"""`--cluster` through the real command, on a real Dask scheduler and workers."""

import shutil
import signal
from types import SimpleNamespace

import psutil
import pytest
import rank_faults
from coverage import CoverageData
from dask_cluster import THIS_TESTRUNNER, DaskCluster, free_port, tls_settings
from support import Project, is_running, wait_for

pytest.importorskip("distributed")

SETTINGS = "[tool.pytest.ini_options]\n[tool.testrunner]\n"
SPLIT = '[[tool.testrunner.rule]]\nmatch = ["*.py"]\nsplit = true\n'
PASSING = "def test_it():\n    pass\n"
# `hold` leaves a mark with its worker, itself and a detached child, and waits until the gate opens.
HELPERS = """
    import os, pathlib, subprocess, time

    def note(name, text=""):
        with open(pathlib.Path(os.environ["MARKS"], name), "a") as stream:
            stream.write(f"{text}\\n")

    def hold(name, traced=False):
        children = [] if traced else [subprocess.Popen(["sleep", "300"], start_new_session=True)]
        note(name, " ".join(map(str, [os.environ["WORKER"], os.getpid(), *(c.pid for c in children)])))
        while not pathlib.Path(os.environ["MARKS"], "gate").exists():
            time.sleep(0.02)
        for child in children:
            child.kill()
    """


def holding(name):
    return f"""
        import pytest
        from helpers import hold, note

        @pytest.fixture
        def resource():
            yield
            note("teardown")

        def test_before():
            note("before")

        def test_held(resource):
            hold({name!r})
        """


class Site:
    """The runner's project, the workers' checkouts at other paths, and a folder that their cases write to."""

    def __init__(self, project, cluster, checkouts):
        self.project, self.cluster, self.checkouts = project, cluster, checkouts
        self.marks = project.root.parent / "marks"
        self.marks.mkdir()

    def publish(self, files):
        self.project.write({"pyproject.toml": SETTINGS, "helpers.py": HELPERS, **files}).commit()
        for root in self.checkouts.values():  # emptied in place, since a worker may be standing in it
            root.mkdir(exist_ok=True)
            for path in root.iterdir():
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            self.project.clone(root)
        return self

    def start(self, *args, env=None):
        env = {**THIS_TESTRUNNER, "MARKS": str(self.marks), **(env or {})}
        return self.project.start(*args, "--cluster", self.cluster.address, "--cluster-env", "MARKS", env=env)

    def run(self, *args, env=None):
        return self.project.finish(*self.start(*args, env=env))

    def lines(self, name):
        path = self.marks / name
        return path.read_text().splitlines() if path.exists() else []

    def held(self, name, times=1):
        wait_for(lambda: len(self.lines(name)) >= times)
        worker, *pids = self.lines(name)[-1].split()
        return SimpleNamespace(worker=worker, pids=list(map(int, pids)))

    def open_gate(self):
        (self.marks / "gate").touch()


def wait_until_ended(pids):
    wait_for(lambda: not any(map(is_running, pids)))


@pytest.fixture(scope="module")
def standing(tmp_path_factory):
    """Workers that serve run after run. `a` has a nanny, and `b` has two cores."""
    folder = tmp_path_factory.mktemp("standing")
    checkouts = {name: Project(folder / name).root for name in "ab"}
    cluster = DaskCluster(folder, env={"WORKERS_TOKEN": "known-only-there"})
    try:
        workers = cluster.workers({"a": checkouts["a"]}, nanny=True)
        workers |= cluster.workers({"b": checkouts["b"]}, threads=2)
        yield cluster, checkouts, workers
    finally:
        cluster.close()


@pytest.fixture
def site(project, standing):
    return Site(project, *standing[:2])


@pytest.fixture
def own_site(project, tmp_path):
    """A scheduler without workers, for a test that harms them."""
    cluster = DaskCluster(tmp_path)
    yield Site(project, cluster, {name: tmp_path / name for name in "ab"})
    cluster.close()


def test_a_run_has_the_outcomes_logs_and_exit_code_of_a_local_one(site):
    site.publish(
        {
            "test_mixed.py": """
                import os, pytest

                def test_fails():
                    print("said")
                    assert 1 == 2

                def test_crashes():
                    os.abort()

                def test_skips():
                    pytest.skip("no")
                """,
            "test_broken.py": "import absent\n",
            **{f"test_{n}.py": PASSING for n in range(6)},
        }
    )
    flags = "--continue-through-error", "--retries", "1"
    remote, local = site.run(*flags), site.project.run(*flags)
    assert (remote.code, remote.outcomes) == (local.code, local.outcomes), remote.output
    assert set(remote.outcomes.values()) == {"passed", "failed", "crashed", "skipped", "errored"}
    failure = remote.cases["test_mixed.py::test_fails"]
    assert "said" in failure.output and len(failure.earlier) == 1
    assert {attempt.worker for attempt in remote.attempts} == {"a", "b"} and remote.record.cores == 3
    assert all(attempt.forked and (remote.report / attempt.logs[0]).exists() for attempt in remote.attempts)


def test_jobs_get_only_named_variables_and_secrets_are_masked(site):
    test = """
        import os

        def test_it():
            assert "UNNAMED" not in os.environ and "MALLOC_TRIM_THRESHOLD_" not in os.environ
            assert (os.environ["OMP_NUM_THREADS"], os.environ.get("PYTHONHASHSEED")) == ("2", None)
            raise Exception(os.environ["MY_TOKEN"], os.environ["WORKERS_TOKEN"], os.environ["PLAIN"])
        """
    rule = 'cluster-env = ["PLAIN", "UNSET"]\n[[tool.testrunner.rule]]\nmatch = ["*.py"]\ncpus = 2\n'
    site.publish({"test_1.py": test, "test_2.py": test, "pyproject.toml": SETTINGS + rule})
    env = {"UNNAMED": "1", "MY_TOKEN": "known-only-here", "PLAIN": "é b"}
    run = site.run("--cluster-env", "MY_TOKEN", "--continue-through-error", env=env)
    assert {case.reason for case in run.cases.values()} == {"Exception: ('***', '***', 'é b')"}, run.output
    assert {attempt.worker for attempt in run.attempts} == {"a", "b"}
    assert not any(b"known-only" in path.read_bytes() for path in run.report.rglob("*.*"))


def test_a_secret_that_only_the_worker_has_stays_out_of_ids(site):
    test = """
        import os, pytest

        @pytest.mark.parametrize("token", [os.environ["WORKERS_TOKEN"]])
        def test_it(token):
            assert not token
        """
    site.publish({"test_1.py": test, "pyproject.toml": SETTINGS})
    run = site.run("--retries", 1)
    assert run.by_name == {"test_it[${WORKERS_TOKEN}]": "failed"}, run.output
    assert [len(case.earlier) for case in run.cases.values()] == [1]


def test_spawned_children_are_warm_on_a_worker(site):
    test = """
        import multiprocessing, sys, msgspec

        def child():
            assert "testrunner.worker.server.spawned_child" in sys.modules

        def test_it():
            process = multiprocessing.get_context("spawn").Process(target=child)
            process.start()
            process.join()
            assert process.exitcode == 0
        """
    run = site.publish({"test_1.py": test}).run()
    assert run.outcomes == {"test_1.py::test_it": "passed"}, run.output


def test_a_differing_checkout_is_refused_by_name(site):
    site.publish({f"test_{n}.py": PASSING for n in range(4)})
    Project(site.checkouts["b"]).write({"test_0.py": "", "conftest.py": ""})
    run = site.run()
    assert (run.code, {attempt.worker for attempt in run.attempts}) == (0, {"a"}), run.output
    assert "Refused worker b" in run.stdout
    assert "conftest.py is only on the worker, test_0.py differs" in run.stdout

    site.project.write({"test_1.py": "def test_it():\n    assert False\n"})  # uncommitted, and only here
    run = site.run(env={"PYTEST_ADDOPTS": "-q"})
    assert (run.code, run.stderr.count("test_1.py differs")) == (3, 2), run.output
    assert "its PYTEST_ADDOPTS is not the runner's" in run.stderr


def test_differing_packages_are_refused_by_name(site, tmp_path):
    (tmp_path / "extra/left_pad-1.2.dist-info").mkdir(parents=True)
    path = f"{THIS_TESTRUNNER['PYTHONPATH']}:{tmp_path / 'extra'}"
    run = site.publish({"test_1.py": PASSING}).run(env={"PYTHONPATH": path})
    assert (run.code, "left_pad is missing there and 1.2 here" in run.stderr) == (3, True), run.output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.thorough(but=1)
def test_cancelling_ends_the_remote_work(site, standing, number):
    process, report = site.publish({f"test_{n}.py": holding(str(n)) for n in range(3)}).start()
    pids = [pid for n in range(3) for pid in site.held(str(n)).pids]
    assert not any(
        link.status == psutil.CONN_LISTEN for link in psutil.Process(process.pid).net_connections()
    )
    process.send_signal(number)
    run = site.project.finish(process, report)
    wait_until_ended(pids)
    wait_for(lambda: not psutil.Process(standing[2]["b"].pid).children())  # its warm server too
    if number != signal.SIGKILL:
        assert (run.code, len(site.lines("teardown"))) == (128 + number, 3), run.output
        assert sorted(run.outcomes.values()) == ["not run"] * 3 + ["passed"] * 3


def test_the_first_failure_starts_no_further_job(site):
    waits = "from helpers import hold\n\ndef test_it():\n    hold('held')\n"
    site.publish(
        {"test_0.py": "def test_it():\n    assert 0\n", **{f"test_{n}.py": waits for n in range(1, 6)}}
    )
    process, report = site.start("--bring-to-front", "test_0.py")
    next(line for line in process.stdout if "FAIL" in line)
    site.open_gate()
    run = site.project.finish(process, report)
    assert (run.code, sorted(run.outcomes.values())) == (1, ["failed", *["not run"] * 3, *["passed"] * 2])


def test_a_long_module_is_shared_between_workers(site):
    test = """
        import os, time, pytest
        from helpers import note

        @pytest.mark.parametrize("n", range(60))
        def test_it(n):
            note("ran", f"{n} {os.environ['WORKER']}")
            time.sleep(0 if len(set(open(os.environ["MARKS"] + "/ran").read().split()[1::2])) > 1 else 0.5)
        """
    run = site.publish({"test_long.py": test, "pyproject.toml": SETTINGS + SPLIT}).run()
    numbers, workers = zip(*(line.split() for line in site.lines("ran")), strict=True)
    assert (run.code, sorted(map(int, numbers)), set(workers)) == (0, list(range(60)), {"a", "b"}), run.output
    assert list(run.outcomes.values()) == ["passed"] * 60


@rank_faults.needs_torch
@pytest.mark.thorough
def test_a_gloo_job_runs_and_one_that_no_worker_can_hold_is_an_error(site):
    rules = """
        cluster-wait = 5
        [[tool.testrunner.rule]]
        match = ["test_ranks.py"]
        launch = "ranks"
        backends = ["gloo", "nccl"]
        init-methods = ["file"]
        world-size = 2
        [[tool.testrunner.rule]]
        match = ["test_big.py"]
        gpus = 64
        """
    ranks = """
        import os, torch, torch.distributed as dist

        def test_sum():
            dist.init_process_group("gloo", os.environ["INIT_METHOD"], rank=int(os.environ["RANK"]), world_size=2)
            total = torch.tensor(dist.get_rank() + 1)
            dist.all_reduce(total)
            assert total == 3
        """
    run = site.publish(
        {"pyproject.toml": SETTINGS + rules, "test_ranks.py": ranks, "test_big.py": PASSING}
    ).run()
    assert (run.code, "test_big.py has gpus = 64, and no worker" in run.stderr) == (3, True), run.output
    assert sorted(run.outcomes.values()) == ["not run", "passed", "skipped"]
    assert [len(attempt.logs) for attempt in run.attempts] == [2]


def test_a_killed_worker_s_cases_run_once_on_one_that_joins_later(own_site):
    site = own_site.publish({"test_1.py": holding("held")})
    process, report = site.start("-v")
    assert "Waiting up to 60 s for a worker" in process.stderr.readline()
    worker = site.cluster.workers({"a": site.checkouts["a"]})["a"]
    first = site.held("held")
    next(line for line in process.stdout if "test_before" in line and "PASS" in line)
    worker.kill()
    wait_until_ended(first.pids)
    site.open_gate()
    site.cluster.workers({"b": site.marks}, env={"TESTRUNNER_CHECKOUT": str(site.checkouts["b"])})
    run = site.project.finish(process, report)
    assert (run.code, list(run.outcomes.values())) == (0, ["passed"] * 2), run.output
    assert [(a.worker, a.ending) for a in run.attempts] == [("a", "its worker was lost"), ("b", "")]
    assert len(site.lines("before")) == 1


@pytest.mark.thorough
def test_coverage_and_traces_come_back_whole_although_a_worker_freezes(own_site):
    site = own_site.publish(
        {
            "pyproject.toml": SETTINGS + 'cluster-wait = 5\n[tool.coverage.run]\ninclude = ["app.py"]\n',
            "app.py": "def early():\n    return 1\ndef other():\n    return 2\n",
            "test_1.py": """
                import app, helpers

                def test_before():
                    app.early()

                def test_held():
                    helpers.hold("held", traced=True)
                """,
            "test_2.py": "import app\n\ndef test_it():\n    app.other()\n",
        }
    )
    workers = site.cluster.workers(site.checkouts)
    process, report = site.start("-c", "--record", "-v")
    first = site.held("held")
    next(line for line in process.stdout if "test_before" in line and "PASS" in line)
    workers[first.worker].send_signal(signal.SIGSTOP)
    assert site.held("held", times=2).worker != first.worker
    workers[first.worker].send_signal(signal.SIGCONT)
    wait_until_ended(first.pids)
    site.open_gate()
    rest = process.stdout.read()
    run = site.project.finish(process, report)
    assert (run.code, list(run.outcomes.values())) == (0, ["passed"] * 3), rest
    assert "it was silent for 5 s" in rest and "Recorded traces of 2 of 2 jobs" in rest, rest
    data = CoverageData(site.project.root / ".coverage")
    data.read()
    assert {path: sorted(data.lines(path)) for path in data.measured_files()} == {
        str(site.project.root / "app.py"): [1, 2, 3, 4]
    }
    (site.project.root / ".coverage").unlink()
    site.project.write({"app.py": "def early():\n    return 3\ndef other():\n    return 2\n"})
    assert site.project.run("--changed-since", "HEAD").modules == {"test_1.py"}


@pytest.mark.thorough
def test_a_killed_scheduler_gives_an_error_with_the_results_so_far(own_site):
    site = own_site.publish({f"test_{n}.py": holding(str(n)) for n in range(2)})
    site.cluster.workers(site.checkouts)
    process, report = site.start("-v")
    pids = site.held("0").pids + site.held("1").pids
    for _ in range(2):
        next(line for line in process.stdout if "test_before" in line and "PASS" in line)
    site.cluster.scheduler.kill()
    run = site.project.finish(process, report)
    assert (run.code, run.stderr.splitlines()[0].split(" at ")[0]) == (3, "error: lost the Dask scheduler")
    assert len(run.stderr.splitlines()) == 1, run.stderr
    assert sorted(run.outcomes.values()) == ["not run"] * 2 + ["passed"] * 2
    wait_until_ended(pids)


@pytest.mark.thorough
def test_tls_admits_only_a_runner_with_the_cluster_s_certificate(project, tmp_path):
    pytest.importorskip("cryptography")
    trusted, stranger = tls_settings(tmp_path / "trusted"), tls_settings(tmp_path / "stranger")
    site = Site(project, DaskCluster(tmp_path, "tls", trusted), {})
    try:
        site.publish({"test_1.py": PASSING, "test_2.py": PASSING})
        site.cluster.workers({"a": tmp_path, "b": tmp_path})  # they find the project at the runner's path
        run = site.run(env=trusted)
        assert (run.code, {attempt.worker for attempt in run.attempts}) == (0, {"a", "b"}), run.output
        for env in (stranger, {}):
            run = site.run(env={**env, "TESTRUNNER_CLUSTER_WAIT": "2"})
            assert (run.code, len(run.stderr.splitlines()), "TLS" in run.stderr) == (3, 1, True), run.output
    finally:
        site.cluster.close()


@pytest.mark.parametrize(
    ("address", "flags", "code", "words"),
    [
        ("127.0.0.1:{}", [], 3, "cannot reach a Dask scheduler at 127.0.0.1"),
        ("127.0.0.1", [], 2, "is no address"),
        ("127.0.0.1:{}", ["--cluster-env", "ABSENT=hidden"], 2, "Export ABSENT,"),
    ],
)
def test_a_mistake_is_one_line(project, address, flags, code, words):
    project.write({"test_1.py": PASSING})
    run = project.run(
        "--cluster", address.format(free_port()), *flags, env={"TESTRUNNER_CLUSTER_WAIT": "0.5"}
    )
    assert (run.code, len(run.stderr.splitlines()), words in run.stderr) == (code, 1, True), run.output


def test_slots_differ_across_workers_and_the_controller_hears_every_case(site):
    conftest = """
        def pytest_configure_node(node):
            node.workerinput["ticket"] = "ticket-" + node.gateway.id

        def pytest_terminal_summary(terminalreporter):
            terminalreporter.write_line(f"heard of {len(terminalreporter.stats.get('passed', []))}")
    """
    case = """
        from helpers import hold, note

        def test_it(request):
            note("tickets", request.config.workerinput["ticket"])
            hold("held")
    """
    started = site.publish({"conftest.py": conftest, **{f"test_{n}.py": case for n in range(3)}}).start()
    site.held("held", 3)
    site.open_gate()
    run = site.project.finish(*started)
    assert run.code == 0 and "heard of 3" in run.stdout, run.output
    assert sorted(site.lines("tickets")) == ["ticket-gw0", "ticket-gw1", "ticket-gw2"]
