"""A slot sets each session fixture up once and forks its modules from there, which changes no verdict."""

import signal

import pytest
from support import wait_for

HEAD = """
import os, socket, threading, time
import pytest

def note(text):
    with open(os.path.join(os.environ["ROOT"], "events.log"), "a") as log:
        print(text, file=log)
"""
DATABASE = """
@pytest.fixture(scope="session")
def database():
    note("up")
    yield {"rows": []}
    note("down")
"""
THREADED = """
@pytest.fixture(scope="session")
def server():
    note("up")
    time.sleep({seconds})
    thread = threading.Thread(target=(over := threading.Event()).wait)
    thread.start()
    yield thread
    over.set()
    thread.join()
    note("down")
"""
USES_DATABASE = "def test_it(database):\n    database['rows'].append(1)\n    assert database['rows'] == [1]"
USES_SERVER = "def test_it(server):\n    assert server.is_alive()"


def modules(text, count=4, folder=""):
    return {f"{folder}test_{number}.py": text for number in range(count)}


def run(project, conftest, files, *args, jobs=1):
    project.write({"conftest.py": HEAD + conftest, **files})
    return project.run("-j", jobs, "--keep-going", *args, env={"ROOT": str(project.root)})


def events(project):
    return (project.root / "events.log").read_text().split()


def failures(done):
    return {name: outcome for name, outcome in done.outcomes.items() if outcome != "passed"}


def test_a_modules_change_to_a_fixture_is_invisible_to_the_next(project):
    done = run(project, DATABASE, modules(USES_DATABASE, 8), jobs=2)
    assert done.code == 0 and not done.record.notes, done.output
    assert sorted(events(project)) == ["down", "down", "up", "up"]


def test_each_way_to_request_a_fixture_shares_it(project):
    conftest = """
@pytest.fixture(scope="session", autouse=True)
def everywhere(): note("autouse")

@pytest.fixture(scope="session", params=[[1], pytest.param([2], id="two")])
def size(request):
    note(f"size{request.param[0]}")
    yield request.param[0]

@pytest.fixture(scope="session")
def doubled(size):
    note("doubled")
    return 2 * size

@pytest.fixture(scope="session")
def late(request):
    note("late")
    return request.getfixturevalue("inner") + 1

@pytest.fixture(scope="session")
def inner(tmp_path_factory):
    note("inner")
    return 1

@pytest.fixture(scope="session")
def unused(): note("unused")
"""
    cases = """
        import pytest
        def test_late(request): assert request.getfixturevalue("late") == 2
        def test_sizes(size, doubled): assert doubled == 2 * size
        @pytest.mark.skip
        def test_skipped(unused): pass
    """
    done = run(project, conftest, modules(cases))
    assert set(failures(done).values()) == {"skipped"}, done.output
    assert sorted(events(project)) == ["autouse", "doubled", "doubled", "inner", "late", "size1", "size2"]


def test_overrides_get_their_own_value(project):
    conftest = """
@pytest.fixture(scope="session")
def name(): return "root"

@pytest.fixture(scope="session")
def greeting(name):
    yield f"hello {name}"
"""
    override = "import pytest\n@pytest.fixture(scope='session')\ndef name(name): return name + '{}'\n"
    check = "def test_it(greeting): assert greeting == 'hello root{}'"
    files = {
        **modules(check.format(""), 2),
        "test_own.py": override.format("-own") + check.format("-own"),
        "sub/conftest.py": override.format("-sub"),
        "sub/test_sub.py": check.format("-sub"),
        "zed/test_zed.py": check.format(""),
    }
    done = run(project, conftest, files)
    assert done.code == 0 and not done.record.notes, done.output


def test_a_package_fixture_ends_when_a_module_outside_it_starts(project):
    fixture = """
        import pytest
        from conftest import note

        @pytest.fixture(scope="package", autouse=True)
        def service():
            note(f"{__package__}-up")
            yield
            note(f"{__package__}-down")
    """
    files = {f"{name}/conftest.py": fixture for name in "ab"} | {f"{name}/__init__.py": "" for name in "ab"}
    files |= modules("def test_it(): pass", 2, "a/") | modules("def test_it(): pass", 2, "b/")
    assert run(project, "", files).code == 0
    assert events(project) == ["a-up", "a-down", "b-up", "b-down"]


def test_what_a_fixture_changes_shows_only_once_it_is_requested(project):
    conftest = """
import random
from unittest import mock

@pytest.fixture(scope="session")
def patched():
    note("up")
    import shop
    os.environ["MODE"] = "test"
    shop.settings.debug = True
    random.seed(1)
    with mock.patch("shop.send", lambda: "mocked"):
        yield
"""
    shop = "class Settings: debug = False\nsettings = Settings()\ndef send(): return 'real'"
    cases = """
        import os, random, shop
        from shop import send

        def state():
            is_seeded = random.random() == random.Random(1).random()
            return os.environ.get("MODE"), shop.settings.debug, shop.send(), is_seeded

        AT_IMPORT = state()
        def test_before(): assert state() == AT_IMPORT == (None, False, "real", False)
        def test_with(patched): assert state() == ("test", True, "mocked", True) and send() == "real"
    """
    done = run(project, conftest, {"shop.py": shop, **modules(cases)})
    assert done.code == 0 and not done.record.notes, done.output
    assert events(project) == ["up"]


@pytest.mark.parametrize("change", ["os.environ['MODE'] = 'broken'", "shop.PLUGINS.append('broken')"])
def test_a_module_that_changes_what_a_fixture_reads_gets_its_own(project, change):
    conftest = """
import shop

@pytest.fixture(scope="session")
def app():
    assert "broken" not in [os.environ.get("MODE"), *shop.plugins()]
    yield
"""
    case = "def test_it(app): pass"
    shop = "PLUGINS = []\ndef plugins(): return PLUGINS"
    done = run(
        project,
        conftest,
        {"shop.py": shop, **modules(case, 2), "test_z.py": f"import os, shop\n{change}\n{case}"},
        "--bring-to-front",
        "test_0",
    )
    assert failures(done) == {"test_z.py::test_it": "errored"}


def test_a_teardown_sees_what_the_cases_left_and_its_error_fails_the_run(project):
    conftest = """
@pytest.fixture(scope="session")
def make_user():
    created = []
    yield created.append
    raise OSError(f"cannot delete {len(created)} users")
"""
    done = run(project, conftest, modules("def test_it(make_user): make_user('ann')"))
    assert (done.code, failures(done)) == (1, {})
    assert "make_user" in done.record.problems[0] and "cannot delete 4 users" in done.record.problems[0]


def test_a_fixture_that_fails_is_an_error_of_each_case_that_needs_it(project):
    conftest = "@pytest.fixture(scope='session')\ndef broken(): raise KeyError('no server')"
    done = run(project, conftest, modules("def test_it(broken): pass\ndef test_other(): pass", 2))
    assert sorted(done.outcomes.values()) == ["errored", "errored", "passed", "passed"]
    assert "no server" in done.cases["test_1.py::test_it"].reason


def test_the_teardown_runs_once_after_a_crash_and_a_timeout(project):
    files = {
        "test_crash.py": "import os\ndef test_it(database): os._exit(1)",
        "test_hang.py": "import time\ndef test_it(database): time.sleep(60)",
        **modules(USES_DATABASE, 2),
    }
    done = run(project, DATABASE, files, "--timeout", 2)
    assert sorted(failures(done).values()) == ["crashed", "timed out"]
    assert events(project) == ["up", "down"]


@pytest.mark.parametrize(
    ("conftest", "name"), [(DATABASE, "database"), (THREADED.format(seconds=0.3), "server")]
)
def test_the_teardown_runs_after_ctrl_c(project, conftest, name):
    case = f"import os, time\ndef test_it({name}):\n    os.mkdir('started')\n    time.sleep(60)"
    project.write({"conftest.py": HEAD + conftest, **modules(case)})
    process, report = project.start("-j", 1, env={"ROOT": str(project.root)})
    wait_for((project.root / "started").exists)
    process.send_signal(signal.SIGINT)
    assert project.finish(process, report).code == 130
    assert events(project) == ["up", "down"]


def test_a_connection_that_a_module_closes_is_made_again(project):
    conftest = """
@pytest.fixture(scope="session")
def connection():
    ours, theirs = socket.socketpair()
    yield ours, theirs
    ours.close()
"""
    case = """
        import socket
        def test_it(connection):
            connection[0].send(b".")
            assert connection[1].recv(1)
            connection[0].shutdown(socket.SHUT_RDWR)
    """
    done = run(project, conftest, modules(case, 3))
    assert done.code == 0 and not done.record.notes, done.output


def test_a_job_leaves_the_slots_processes_and_files_alone(project):
    conftest = """
import atexit, multiprocessing, subprocess, tempfile

@pytest.fixture(scope="session")
def things():
    atexit.register(note, "exit")
    (process := multiprocessing.get_context("fork").Process(target=time.sleep, args=[60], daemon=True)).start()
    with open("rows.txt", "w") as rows:
        rows.write("head ")
        yield process, tempfile.TemporaryDirectory(), rows, (server := subprocess.Popen(["sleep", "60"]))
    server.kill()
    process.terminate()
    process.join()
"""
    case = """
        import os, psutil
        from unittest import mock
        def test_it(things):
            assert psutil.Process(things[0].pid).status() != "zombie" and os.path.isdir(things[1].name)
            with mock.patch("builtins.open", mock.mock_open(read_data=b"a b")):
                assert things[3].poll() is None
            things[2].write("row ")
    """
    done = run(project, conftest, modules(case, 3))
    assert done.code == 0 and not done.record.notes, done.output
    assert events(project) == ["exit"] and (project.root / "rows.txt").read_text() == "head row row row "


def test_hooks_that_start_something_run_once_for_each_slot(project):
    conftest = """
seen = []
def pytest_sessionstart(session):
    if hasattr(session.config, "workerinput"): note("start")
def pytest_runtest_call(item): seen.append(item.nodeid)
def pytest_sessionfinish(session):
    if hasattr(session.config, "workerinput"): session.config.workeroutput["cases"] = len(seen)
def pytest_testnodedown(node): note(node.workeroutput["cases"])
"""
    assert run(project, conftest, modules("def test_it(): pass")).code == 0
    assert events(project) == ["start", "4"]


def test_a_costly_fixture_that_cannot_be_forked_shares_a_process(project):
    plain = "import sys\ndef test_it():\n    assert not hasattr(sys, 'mark')\n    sys.mark = 1"
    marking = USES_SERVER + "\n    import sys; sys.mark = 1"
    done = run(
        project, THREADED.format(seconds=0.3), {**modules(marking), "test_a.py": plain, "test_b.py": plain}
    )
    assert done.code == 0 and events(project) == ["up", "down"], done.output
    assert "the session fixture server starts a thread" in done.stdout.replace("\n", " ")


def test_a_costly_start_that_cannot_be_forked_ends_before_a_module_runs_alone(project):
    conftest = """
def pytest_sessionstart(session):
    if hasattr(session.config, "workerinput"):
        time.sleep(1)
        threading.Thread(target=time.sleep, args=[60], daemon=True).start()
        pytest.lock = socket.socket(socket.AF_UNIX)
        socket.socket.__base__.bind(pytest.lock, "\\0" + os.environ["ROOT"][-90:])
"""
    done = run(
        project,
        conftest,
        {**modules("def test_it(): pass", 2), "test_z.py": "def test_it(): assert 0"},
        "--bring-to-front",
        "test_0",
        "test_1",
    )
    assert (
        failures(done) == {"test_z.py::test_it": "failed"}
        and "the start of the session" in done.record.notes[0]
    )


def test_a_failure_in_a_shared_process_is_confirmed_alone(project):
    leaky = USES_SERVER + "\n    import sys; assert not hasattr(sys, 'mark'); sys.mark = 1"
    files = {**modules(leaky, 2), "test_crash.py": "import os\ndef test_it(server): os._exit(1)"}
    done = run(project, THREADED.format(seconds=0.3), files)
    assert failures(done) == {"test_crash.py::test_it": "crashed"}
    assert "passed alone" in " ".join(done.record.notes) and not done.record.problems


@pytest.mark.parametrize(("seconds", "flags"), [(0, []), (0.3, ["--isolation", "fork"])])
def test_it_is_repeated_if_it_is_cheap_or_isolation_is_set(project, seconds, flags):
    done = run(project, THREADED.format(seconds=seconds), modules(USES_SERVER, 3), *flags)
    assert done.code == 0 and events(project) == ["up", "down"] * 4  # the slot has tried it once
    assert "server by itself, because it starts a thread" in done.record.notes[0]


def test_coverage_and_traces_count_what_the_slot_did(project):
    conftest = """
import shop
@pytest.fixture(scope="session")
def app():
    time.sleep(0.3)
    yield shop.start()
    shop.stop()
"""
    shop = "def start():\n    return 1\ndef stop():\n    return 2\ndef unused():\n    return 3\n"
    project.write(
        {"conftest.py": HEAD + conftest, "shop.py": shop, **modules("def test_it(app): pass", 3)}
    ).commit()
    done = run(project, conftest, {}, "-c", "--record")
    assert done.code == 0, done.output
    report = project.shell("python -m coverage report -m --include=shop.py").stdout
    assert report.splitlines()[2].split()[-1] == "6", report
    for line, selected in (("1", 3), ("2", 3), ("3", 0)):
        project.write({"shop.py": shop.replace(line, "4")})
        assert len(project.run("--changed-since", "HEAD").modules) == selected


def test_a_quick_fixture_that_only_makes_a_value_is_repeated(project):
    conftest = "@pytest.fixture(scope='session')\ndef pid(): return os.getpid()"
    done = run(project, conftest, modules("import os\ndef test_it(pid): assert pid == os.getpid()"))
    assert done.code == 0 and not done.record.notes, done.output


def test_a_flaky_failure_stands_and_one_that_the_slot_causes_does_not(project):
    conftest = """
@pytest.fixture(scope="session")
def pid():
    yield os.getpid()
"""
    files = {
        "test_flaky.py": "import os\ndef test_it(pid):\n    assert os.path.exists('warm') or os.mkdir('warm'), 'cold'",
        "test_pid.py": "import os\ndef test_it(pid): assert pid == os.getpid()",
        "test_unstable.py": """
            import os, pytest
            @pytest.mark.parametrize("name", [os.getpid()])
            def test_it(pid, name): assert os.path.exists("hot") or os.mkdir("hot")
        """,
        "test_wrong.py": "def test_it(pid): assert not pid",
    }
    done = run(project, conftest, files, "--bring-to-front", "test_pid", "test_flaky", "test_unstable")
    failed = {name.partition(".")[0] for name, outcome in done.outcomes.items() if outcome == "failed"}
    assert failed == {"test_flaky", "test_unstable", "test_wrong"}
    assert "cold" in done.cases["test_flaky.py::test_it"].reason
    assert [note.split()[0] for note in done.record.notes] == ["test_pid.py::test_it"]


@pytest.mark.parametrize(
    "fixture",
    [
        "with contextlib.ExitStack() as stack: yield lambda path: stack.callback(os.rmdir, path)",
        "made = collections.defaultdict(list); yield lambda path: made[0].append(path); [*map(os.rmdir, made[0])]",
        "made = {'last': None}; yield lambda path: made.update(last=path); made['last'] and os.rmdir(made['last'])",
    ],
)
def test_whatever_a_teardown_cleans_up_is_cleaned_up(project, fixture):
    conftest = (
        f"import collections, contextlib\n@pytest.fixture(scope='session')\ndef remove():\n    {fixture}"
    )
    case = "import os\ndef test_it(remove):\n    os.mkdir(path := f'made-{__name__}')\n    remove(path)"
    done = run(project, conftest, modules(case))
    assert done.code == 0 and not list(project.root.glob("made-*")), done.output


def test_a_fixture_that_reads_the_cases_gets_those_of_each_module(project):
    conftest = "@pytest.fixture(scope='session', autouse=True)\ndef cases(request): return [*request.session.items]\n"
    done = run(
        project,
        conftest + DATABASE,
        modules("def test_it(request, cases, database): assert cases == [request.node]"),
    )
    assert done.code == 0 and events(project) == ["up", "down"], done.output


def test_what_cases_write_to_a_hooks_file_is_not_lost(project):
    conftest = """
def pytest_sessionstart(session):
    global rows
    rows = open("rows.txt", "a")
def pytest_runtest_call(item): rows.write("row ")
def pytest_unconfigure(config): rows.close()
"""
    assert run(project, conftest, modules("def test_it(): pass", 3)).code == 0
    assert (project.root / "rows.txt").read_text() == "row row row "


def test_a_job_that_runs_a_teardown_still_reports_to_the_slots_hooks(project):
    conftest = """
ran = []
def pytest_sessionstart(session): note("start")
def pytest_runtest_call(item): ran.append(item.name)
def pytest_sessionfinish(session): note(f"ran-{len(ran)}")

@pytest.fixture(scope="session")
def close_later():
    files = []
    yield files.append
    [file.close() for file in files]
"""
    done = run(project, conftest, modules("def test_it(close_later): close_later(open(__file__))", 3))
    counts = [int(each[4:]) for each in events(project) if each.startswith("ran-")]
    assert done.code == 0 and sum(counts) == 3, (counts, done.output)


@pytest.mark.thorough
def test_jobs_that_alternate_between_servers_reuse_their_slots(project):
    slow = "import select\nselect.select([], [], [], 0.4)"
    case = "import os, psutil\ndef test_it(): os.makedirs(f'slots/{psutil.Process().parent().ppid()}', exist_ok=True)"
    files = {f"test_{n:02}.py": f"import {'ab'[n % 2]}\n{case}" for n in range(20)}
    done = run(project, "", {"a.py": slow, "b.py": slow, **files})
    assert done.code == 0 and 2 <= len(list(project.root.glob("slots/*"))) <= 6, done.output


@pytest.mark.parametrize(
    ("value", "change", "check"),
    [
        ("io.StringIO()", "it.write('ERROR')", "'ERROR' not in it.getvalue()"),
        ("[1, 2]", "it.pop()", "it == [1, 2]"),
        ("{1, 2}", "it.discard(1)", "it == {1, 2}"),
        (
            "sqlite3.connect(':memory:')",
            "it.execute('create table t(x)').execute('insert into t values(1)')",
            "not it.total_changes",
        ),
        ("[]", "os.environ['LEAKED'] = '1'", "'LEAKED' not in os.environ"),
    ],
)
@pytest.mark.thorough(but=2)
def test_a_teardown_that_checks_something_sees_the_change(project, value, change, check):
    conftest = f"""
import io, sqlite3
@pytest.fixture(scope="session")
def it():
    time.sleep(0.05)
    it = {value}
    yield it
    assert {check}
"""
    files = {**modules("def test_it(it): pass"), "test_2.py": f"import os\ndef test_it(it): {change}"}
    done = run(project, conftest, files)
    assert done.code == 1 and "AssertionError" in done.output, done.output


@pytest.mark.parametrize(("module", "code"), [("test_0", 1), ("test_3", 0)])
def test_a_single_crash_in_a_shared_process_stands_or_is_named(project, module, code):
    once = """
        import os
        def test_it(server):
            if not os.path.exists("once"):
                os.mkdir("once")
                os._exit(1)
    """
    files = {**modules(USES_SERVER), f"{module}.py": once}
    order = ["--bring-to-front", "test_0", "test_1", "test_2"]
    done = run(project, THREADED.format(seconds=0.3), files, *order)
    assert done.code == code and (code or "test_3.py crashed or timed out" in done.output), done.output
