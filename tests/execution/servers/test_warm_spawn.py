"""Children of multiprocessing's spawn method see the same from a warm process as from a fresh one."""

import json
import signal

import psutil
import pytest
import rank_faults
from support import Project, wait_for

from testrunner import system
from testrunner.execution.servers import library_imports

pytestmark = pytest.mark.skipif(not system.CAN_FORK_WARM, reason="children are always really spawned here")

LIBRARIES = {
    "site-packages/plain_library.py": "import os\nMODE = os.environ.get('LIBRARY_MODE')\nstate = []",
    "site-packages/threaded_library.py": """
        import threading, time
        thread = threading.Thread(target=time.sleep, args=(600,), daemon=True)
        thread.start()
    """,
    "site-packages/unrelated_library.py": "",
    "pyproject.toml": '[tool.pytest.ini_options]\npythonpath = ["site-packages"]',
    "targets.py": """
        import atexit, multiprocessing, os, random, resource, signal, stat, subprocess, sys, threading, time
        import plain_library

        state = []
        spawn = multiprocessing.get_context("spawn")

        def is_warm():
            return "testrunner.worker.server.spawned_child" in sys.modules

        def open_files():
            paths = [f"/proc/self/fd/{number}" for number in range(100)]
            return sorted(os.stat(path).st_mode for path in paths if os.path.exists(path))

        def look(connection):
            me = multiprocessing.current_process()
            connection.send({
                "warm": is_warm(),
                "variables": {k: v for k, v in os.environ.items() if k.startswith(("PROBE", "PYTEST_CURRENT"))},
                "inherited": subprocess.getoutput("echo $PROBE_SET $PROBE_NATIVE $PROBE_REMOVED"),
                "mode": plain_library.MODE,
                "cwd": os.getcwd(),
                "path": sys.path,
                "argv": sys.argv[1:2] == ["changed"],
                "state": [state, plain_library.state],
                "unrelated": "unrelated_library" in sys.modules,
                "process": [me.name, me.daemon, multiprocessing.parent_process().is_alive()],
                "method": multiprocessing.get_start_method(),
                "umask": os.umask(0),
                "files": resource.getrlimit(resource.RLIMIT_NOFILE),
                "handlers": [str(signal.getsignal(n)) for n in (2, 10, 12, 13, 15, 17)],
                "threads": threading.active_count(),
                "stdin": sys.stdin.read(),
                "recursion": sys.getrecursionlimit(),
                "descriptors": [stat.S_IFMT(mode) for mode in open_files() if not stat.S_ISFIFO(mode)],
            })

        def speak():
            atexit.register(print, "from an exit hook")
            threading.Timer(0.05, print, ["from a thread"]).start()
            print("to stdout")
            os.write(2, b"to stderr")

        def end(how):
            eval(compile(how, "<how>", "eval"))

        def draw(_):
            return random.random()

        def count(value, lock, queue):
            with lock:
                value.value += 1
            queue.put(is_warm())

        def nest(connection):
            child = spawn.Process(target=end, args=("sys.exit(4)",))
            child.start()
            child.join()
            connection.send({"warm": is_warm(), "grandchild": child.exitcode})
    """,
    "odd_targets.py": """
        import threaded_library, targets

        def look(connection):
            connection.send({"thread": threaded_library.thread.is_alive()})
    """,
    "late_targets.py": """
        import os
        os.environ["LIBRARY_MODE"] = "set before the import"
        import plain_library, targets

        def look(connection):
            connection.send({"mode": plain_library.MODE, "warm": targets.is_warm()})
    """,
    "site-packages/reading_library.py": "import plain_library\nSEEN = getattr(plain_library, 'flag', None)",
    "patching_targets.py": """
        import plain_library
        plain_library.flag = "set before the import"
        import reading_library

        def look(connection):
            connection.send({"seen": reading_library.SEEN})
    """,
}
PROBE = """
    import json, os, random, resource, signal, socket, sys, time
    from concurrent.futures import ProcessPoolExecutor
    import pytest, plain_library, targets
    from targets import spawn

    @pytest.fixture
    def note(request):
        def write(value):
            with open(f"{os.environ['NOTES']}/{request.node.name}", "w") as stream:
                json.dump(value, stream)
        return write

    def finish(target, *args, **options):
        child = spawn.Process(target=target, args=args, name="child", **options)
        child.start()
        child.join()
        return child.exitcode

    def ask(target, **options):
        ours, theirs = spawn.Pipe()
        assert finish(target, theirs, **options) == 0
        return ours.recv()

    def test_first(note):
        note(ask(targets.look))

    def test_changed(note, monkeypatch):
        import unrelated_library
        monkeypatch.setenv("PROBE_SET", "now")
        monkeypatch.delenv("PROBE_REMOVED")
        os.putenv("PROBE_NATIVE", "behind")
        monkeypatch.chdir("site-packages")
        monkeypatch.syspath_prepend("/nowhere")
        monkeypatch.setattr(sys, "argv", ["probe", "changed"])
        targets.state.append(1), plain_library.state.append(1)
        os.umask(0o27), sys.setrecursionlimit(1234), signal.signal(signal.SIGUSR1, print)
        resource.setrlimit(resource.RLIMIT_NOFILE, (500, 600))
        note(ask(targets.look, daemon=True))

    @pytest.mark.parametrize("mode", ["a", "b"])
    def test_read_at_import(note, monkeypatch, mode):
        monkeypatch.setenv("LIBRARY_MODE", mode)
        note(ask(targets.look))

    def test_output(note, capfd):
        note([finish(targets.speak), *capfd.readouterr()])

    def test_endings(note, capfd):
        ways = ["sys.exit(3)", "os._exit(4)", "sys.exit('words')", "1 / 0", "os.kill(os.getpid(), 9)"]
        note([[finish(targets.end, way) for way in ways], capfd.readouterr().err])

    def test_terminate(note):
        child = spawn.Process(target=targets.end, args=("time.sleep(600)",))
        child.start()
        child.join(0.05)
        alive = child.is_alive()
        child.terminate()
        child.join()
        note([alive, child.exitcode])
        child.close()

    def test_shared(note):
        value, lock, queue = spawn.Value("i", 1), spawn.Lock(), spawn.Queue()
        finish(targets.count, value, lock, queue)
        note({"value": value.value, "warm": queue.get()})

    def test_pools(note):
        random.seed(1)
        with spawn.Pool(2, targets.is_warm, maxtasksperchild=1) as pool:
            draws = pool.map(targets.draw, range(3), 1)
        with ProcessPoolExecutor(1, spawn, targets.is_warm) as pool:
            note({"draws": len(set(draws)), "warm": pool.submit(targets.is_warm).result()})

    def test_nested(note):
        note(ask(targets.nest))

    def test_thread_at_import(note):
        import odd_targets
        note(ask(odd_targets.look))

    def test_variable_before_import(note):
        import late_targets
        note(ask(late_targets.look))

    def test_variable_changed_again(note):
        import late_targets
        del os.environ["LIBRARY_MODE"]
        note(ask(late_targets.look))

    def test_patch_before_import(note):
        import patching_targets
        note(ask(patching_targets.look))

    def test_sockets_forbidden(note, monkeypatch):
        ours, theirs = spawn.Pipe()
        monkeypatch.setattr(socket, "socket", None)
        finish(targets.look, theirs)
        note(ours.recv())

    def test_signal_ignored(note):
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)
        note(ask(targets.look))
"""
KINSHIP = """
    import os, targets

    def test_parent():
        assert targets.spawn.Pool(1, targets.is_warm).apply(os.getppid) == os.getpid()
"""


@pytest.fixture(scope="module")
def notes(tmp_path_factory):
    """What the probe saw with each isolation."""
    project = Project(tmp_path_factory.mktemp("spawn") / "project")
    project.write({**LIBRARIES, "test_probe.py": PROBE, "test_kinship.py": KINSHIP})
    found = {}
    for isolation in ("fork", "spawn"):
        folder = tmp_path_factory.mktemp(isolation)
        run = project.run(
            "--isolation", isolation, "-j", 1, env={"NOTES": str(folder), "PROBE_REMOVED": "old"}
        )
        assert run.code == 0, run.output
        found[isolation] = {path.name: json.loads(path.read_text()) for path in folder.iterdir()}
    return found


def warm_cases(seen):
    return {name for name, note in seen.items() if isinstance(note, dict) and note.get("warm")}


def test_a_warm_child_sees_what_a_fresh_one_does(notes):
    def comparable(seen):
        return {
            name: {**note, "warm": None} if isinstance(note, dict) else note for name, note in seen.items()
        }

    assert len(notes["fork"]) == 16
    assert comparable(notes["fork"]) == comparable(notes["spawn"])
    assert notes["fork"]["test_changed"]["inherited"] == "now behind"
    assert notes["fork"]["test_endings"][0] == [3, 4, 1, 1, -9]


def test_children_are_warm_by_default_unless_they_would_differ(notes):
    names = ["first", "changed", "read_at_import[a]", "read_at_import[b]", "shared", "pools", "nested"]
    names += ["variable_before_import"]
    assert warm_cases(notes["fork"]) == {f"test_{name}" for name in names}
    assert warm_cases(notes["spawn"]) == set()


def test_starting_a_child_does_not_wait_for_its_imports_while_other_threads_go_on(project):
    """The library's import ends only once `start` has returned, so waiting for it would never end."""
    library = """
        import multiprocessing, os, sys, time
        while "pytest" not in sys.modules and not os.path.exists("started"):
            time.sleep(0.01)
        def work(): pass
    """
    case = """
        import multiprocessing, threading
        def test_it():
            import slow
            process = multiprocessing.get_context("spawn").Process(target=slow.work)
            (starter := threading.Thread(target=process.start, daemon=True)).start()
            starter.join(20)
            has_returned = not starter.is_alive()
            open("started", "w").close()
            starter.join()
            process.join()
            assert has_returned and process.exitcode == 0
    """
    project.write({"site-packages/slow.py": library, "test_a.py": case})
    run = project.run(env={"PYTHONPATH": str(project.root / "site-packages")})
    assert run.code == 0, run.output


def test_a_script_is_imported_again_in_its_children(project):
    script = """
        import unittest, targets

        def child():
            assert __name__ == "__mp_main__" and targets.is_warm()

        class Test(unittest.TestCase):
            def test(self):
                process = targets.spawn.Process(target=child)
                process.start()
                process.join()
                self.assertEqual(process.exitcode, 0)

        if __name__ == "__main__":
            unittest.main()
    """
    rule = '[[tool.testrunner.rule]]\nmatch = ["check.py"]\nframework = "script"'
    project.write({**LIBRARIES, "check.py": script, "pyproject.toml": rule})
    run = project.run(env={"PYTHONPATH": str(project.root / "site-packages")})
    assert run.outcomes == {"check.py::Test::test": "passed"}, run.output


@pytest.mark.parametrize("ending", ["crash", signal.SIGINT, signal.SIGKILL])
def test_a_warm_child_does_not_outlive_its_job(project, ending):
    test = """
        import os, time, targets

        def test_starts():
            wait = "is_warm() and open(f'{os.getpid()}.pid', 'w') and time.sleep(600)"
            targets.spawn.Process(target=targets.end, args=(wait,)).start()
            while not os.path.exists("crash"):
                time.sleep(0.02)
            os.abort()

        def test_waits():
            time.sleep(600)
    """
    process, report = project.write({**LIBRARIES, "test_a.py": test}).start("-j", 1)
    child = int(wait_for(lambda: list(project.root.glob("*.pid")))[0].stem)
    if ending == "crash":
        (project.root / "crash").touch()
    else:
        process.send_signal(ending)
    wait_for(lambda: not psutil.pid_exists(child))
    process.terminate()
    project.finish(process, report)


@rank_faults.needs_torch
def test_torch_spawns_ranks_that_form_a_group_and_report_their_errors(project):
    test = """
        import sys, pytest, torch, torch.distributed as dist, torch.multiprocessing as mp

        torch.backends.cuda.matmul.allow_tf32 = False
        if not dist.is_available():
            sys.exit(0)

        from torch.testing._internal.common_distributed import MultiProcessTestCase

        def add(rank, file, shared):
            assert "testrunner.worker.server.spawned_child" in sys.modules
            dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)
            dist.all_reduce(one := torch.ones(1))
            shared[rank] = torch.tensor([one.item(), torch.rand(1).item()])
            dist.barrier()

        def fail(rank):
            assert rank == 0, "the real failure"

        def test_spawn(tmp_path):
            shared = torch.zeros(2, 2).share_memory_()
            mp.spawn(add, (tmp_path / "file", shared), nprocs=2)
            assert shared[:, 0].tolist() == [2, 2]

        def test_error():
            with pytest.raises(mp.ProcessRaisedException, match="the real failure"):
                mp.spawn(fail, nprocs=2)

        class TestRanks(MultiProcessTestCase):
            world_size = 2

            def setUp(self):
                super().setUp()
                self._spawn_processes()

            def test_passes(self):
                add(self.rank, self.file_name, torch.zeros(2, 2))

            def test_fails(self):
                fail(self.rank)
    """
    run = project.write({"test_a.py": test}).run("-j", 1, "-k", "not MultiProcessTestCase")
    assert list(run.outcomes.values()) == ["passed", "passed", "failed", "passed"], run.output
    assert "the real failure" in run.cases["test_a.py::TestRanks::test_fails"].detail


def test_the_imports_of_a_library_that_reads_the_rank_are_listed_before_it(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    Project(folder).write(
        {
            "ranked/__init__.py": "",
            "ranked/main.py": "import os, missing\nfrom . import heavy\nRANK = os.environ['RANK']",
            "ranked/heavy.py": "import ranked.unlisted",
            "ranked/unlisted.py": "",
        }
    )
    monkeypatch.syspath_prepend(folder)
    imports = library_imports.follow(["ranked.main:RANK"], library_imports.installed_file, {})
    assert (imports.libraries, imports.doubtful) == (
        ["ranked", "ranked.heavy", "ranked.main"],
        {"ranked.main"},
    )
