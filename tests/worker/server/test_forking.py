"""A forked job behaves as in a fresh interpreter, whatever the modules that it imports do."""

import sys

import probe_suite
import pytest

ALL = ("--continue-through-error", "-v")
# What a module does as it is imported, what must then hold in each job, and the reason shown.
HAZARDS = {
    "thread": (
        "import threading; t = threading.Thread(target=threading.Event().wait, daemon=True); t.start()",
        "thread.t.is_alive()",
        "starts a thread",
    ),
    "file": ("f = open(__file__, 'rb', buffering=0)", "file.f.read(1) == b'f'", "keeps"),
    "listener": (
        "import socket; a, b = socket.socketpair(); a.send(b'12')",
        "listener.b.recv(1) == b'1'",
        "keeps socket",
    ),
    "child": (
        "import subprocess; p = subprocess.Popen(['sh', '-c', 'exit 7'])",
        "child.p.wait() == 7",
        "starts a process",
    ),
    "memory": (
        "import mmap; m = mmap.mmap(-1, 1)",
        "memory.m[0] == 0 and memory.m.write(b'x')",
        "maps memory",
    ),
    "folder": (
        "import tempfile; d = tempfile.mkdtemp()",
        "not os.mkdir(folder.d + '/mine')",
        "draws a random number",
    ),
    "pid": ("import os; n = os.getpid()", "pid.n == os.getpid()", "process id"),
}


def users(name, condition, count=3):
    text = f"import os, shared, {name}\ndef test_it(): assert {condition}"
    return {f"tests/test_{name}_{n}.py": text for n in range(count)}


@pytest.fixture
def counted(project):
    """`shared` is harmless, and notes each process that imports it."""
    return project.write({"shared.py": "with open('imports', 'a') as _log: _log.write('.')"})


def imports(project):
    return len((project.root / "imports").read_text())


def test_the_probe_prints_the_same_forked_spawned_and_under_plain_pytest(project, tmp_path):
    project.write(probe_suite.FILES)
    seen = {}
    for way in ("plain", "fork", "spawn"):
        (folder := tmp_path / way).mkdir()
        env = {"PROBE": str(folder), "OMP_NUM_THREADS": "1", "PWD": str(project.root)}
        if way == "plain":
            assert project.shell(f"exec {sys.executable} -m pytest", **env).returncode == 0
        else:
            run = project.run("--isolation", way, env=env)
            assert run.code == 0, run.output
            assert {(attempt.forked, attempt.note) for attempt in run.attempts} == {(way == "fork", "")}
        seen[way] = {path.name: path.read_text().splitlines() for path in folder.iterdir()}
    assert len(seen["plain"]) == 8
    for name, lines in seen["plain"].items():
        assert seen["fork"][name] == lines
        assert seen["spawn"][name] == lines


@pytest.mark.parametrize("name", HAZARDS)
def test_an_unsafe_import_is_left_out_and_the_rest_is_imported_once(counted, tmp_path, name):
    text, condition, reason = HAZARDS[name]
    run = counted.write({f"{name}.py": text, **users(name, condition)}).run(
        *ALL, env={"TMPDIR": str(tmp_path)}
    )
    assert run.code == 0, run.output
    assert any(f"not preloaded: {name} " in line and reason in line for line in run.stdout.splitlines())
    assert imports(counted) == 1 and all(attempt.forked for attempt in run.attempts)


def test_the_installed_plugin_does_not_keep_the_project_from_being_preloaded(counted):
    run = counted.write(users("sys", "1")).run("--", "-p", "testrunner.pytest_plugin")
    assert (run.code, imports(counted)) == (0, 1)


def test_an_import_that_crashes_fails_only_its_users(counted):
    counted.write({"bomb.py": "import os; os.abort()", **users("bomb", "1"), **users("sys", "1")})
    assert sorted(counted.run(*ALL).outcomes.values()) == ["crashed"] * 3 + ["passed"] * 3


def test_a_conftest_that_starts_a_thread_runs_in_each_job(counted):
    text, condition, reason = HAZARDS["thread"]
    counted.write({"thread.py": text, "conftest.py": "import thread", **users("thread", condition)})
    run = counted.run(*ALL)
    assert run.code == 0, run.output
    assert all(reason in attempt.note for attempt in run.attempts) and reason in run.stdout


def test_each_job_sees_its_own_variables_at_import(counted):
    rule = (
        '[[tool.testrunner.rule]]\nmatch = ["tests/**"]\nbackends = ["test"]\ninit-methods = ["env", "file"]'
    )
    reader = "import os; METHOD, PORT = os.environ['INIT_METHOD'], os.getenv('MASTER_PORT')"
    same = "(reader.METHOD, reader.PORT) == (os.environ['INIT_METHOD'], os.environ['MASTER_PORT'])"
    run = counted.write({"pyproject.toml": rule, "reader.py": reader, **users("reader", same)}).run(*ALL)
    assert (run.code, len(run.outcomes)) == (0, 6), run.output


def test_a_module_may_change_what_a_preloaded_import_would_find(counted):
    expect = "\nimport lib\ndef test_it(): assert lib.MODE == 'special'"
    counted.write(
        {
            "lib.py": "import os; MODE = os.environ.get('MODE', 'usual')",
            "other/lib.py": "MODE = 'special'",
            "prepare.py": "import os\ndef special():\n os.environ['MODE'] = 'special'",
            **users("lib", "lib.MODE == 'usual'"),
            "tests/test_variable.py": "import os; os.environ['MODE'] = 'special'" + expect,
            "tests/test_helper.py": "import prepare; done = prepare.special()" + expect,
            "tests/test_path.py": "import sys; sys.path.insert(0, 'other')" + expect,
            "tests/test_stub.py": "import sys, types; sys.modules['lib'] = types.SimpleNamespace(MODE='special')"
            + expect,
            "tests/deep/conftest.py": "import os; os.environ['MODE'] = 'special'",
            "tests/deep/test_conftest.py": expect,
        }
    )
    run = counted.run(*ALL)
    assert (run.code, len(run.outcomes)) == (0, 8), run.output


def test_a_case_may_set_a_variable_before_its_own_import(counted):
    late = """
        def test_it(monkeypatch):
            monkeypatch.setenv("MODE", "special")
            import lib
            assert lib.MODE == "special"
    """
    counted.write({"lib.py": "import os; MODE = os.environ.get('MODE')", "tests/test_late.py": late})
    run = counted.write(users("lib", "lib.MODE is None")).run(*ALL)
    assert run.code == 0, run.output


@pytest.mark.parametrize("seeded", [False, True])
def test_jobs_draw_their_own_numbers_unless_a_conftest_seeds(project, seeded):
    pytest.importorskip("numpy")
    draw = """
        import random, numpy.random
        def test_it(): print(random.random(), numpy.random.rand(), file=open("draws", "a"))
    """
    seeds = "import random, numpy; random.seed(0); numpy.random.seed(0)"
    project.write({"conftest.py": seeds * seeded, "test_a.py": draw, "test_b.py": draw})
    assert project.run().code == 0
    one, other = (line.split() for line in (project.root / "draws").read_text().splitlines())
    assert [a == b for a, b in zip(one, other, strict=True)] == [seeded, seeded]


def test_an_openmp_pool_is_not_forked(counted):
    pytest.importorskip("torch")
    work = "import torch\ndef total(): return torch.ones(4_000_000).exp().sum()\nFIRST = total()"
    counted.write({"pool.py": work, **users("pool", "pool.total() == pool.FIRST", count=2)})
    run = counted.run(*ALL, "--timeout", 120, env={"OMP_NUM_THREADS": "2"})
    assert run.code == 0 and "pool starts a native thread" in run.stdout, run.output


@pytest.mark.parametrize("platform", ["win32", "darwin"])
def test_other_platforms_start_without_what_only_linux_has(project, platform):
    script = f"""
        import os, signal, sys
        import coverage, msgspec, psutil, pytest, rich.console, subprocess, unittest, uuid, testrunner
        sys.platform = {platform!r}
        if sys.platform == "win32":
            for name in ("fork", "killpg", "setsid", "lockf", "F_LOCK", "sched_getaffinity", "WNOHANG"):
                delattr(os, name)
            for name in ("SIGKILL", "SIGCHLD", "SIGRTMAX", "SIGPIPE", "SIGUSR1"):
                delattr(signal, name)
            sys.modules.update(dict.fromkeys(["fcntl", "resource", "termios", "pty", "pwd", "grp"]))
        import testrunner.app.run, testrunner.cli.plan, testrunner.cli.merge, testrunner.cli.why
        import testrunner.worker.main, testrunner.worker.plugin.session, testrunner.worker.script
        from testrunner import system
        assert not system.CAN_FORK_WARM
    """
    done = project.write({"start.py": script}).shell(f"{sys.executable} start.py")
    assert done.returncode == 0, done.stderr


def test_the_holders_of_a_preloaded_object_are_found(project):
    test = """
        import gc, holder

        def test_leak():
            mine = [leaked := []]
            holder.HELD.append(leaked)
            gc.collect()
            if len([each for each in gc.get_referrers(leaked) if type(each) is list]) != 2:
                open("missed", "w").close()  # a failure would be tried again with nothing frozen

        def test_it():
            assert gc.get_referrers(holder.HELD[0]) == [holder.HELD]
            assert type(gc.get_referrers) is type(len)  # a wrapper would add the calling frame
    """
    project.write({"../site-packages/holder.py": "HELD = [[]]", "test_a.py": test, "test_b.py": test})
    run = project.run(env={"PYTHONPATH": str(project.root.parent / "site-packages")})
    assert run.code == 0 and all(attempt.forked for attempt in run.attempts), run.output
    assert not (project.root / "missed").exists()


def test_a_package_that_deletes_its_submodule_gets_no_attribute_of_ours(project):
    test = """
        import package

        def test_it():
            assert "__getattr__" not in vars(package)

        def unused():
            return package.part
    """
    files = {"package/__init__.py": "from . import part\ndel part", "package/part.py": "", "test_a.py": test}
    assert project.write(files).run().code == 0


def test_a_job_that_starts_again_ends_without_an_error_of_its_own(project):
    conftest = """
        import pytest, sys, time

        sys.excepthook = lambda *_: open("crashed", "w")

        @pytest.fixture(scope="session", autouse=True)
        def costly():
            time.sleep(0.3)
    """
    project.write({"conftest.py": conftest} | {f"test_{name}.py": "def test_it(): pass" for name in "abc"})
    assert project.run("-j", 1).code == 0 and not (project.root / "crashed").exists()
