"""What --record sees: other processes, ranks, compilers and pieces, beside coverage and a debugger."""

import gzip
import json

import pytest
from selecting import Listing, check, edit, recorded
from support import Project

from testrunner import system

LIBRARY = "".join(f"def {name}(x=1):\n    return x + {n}\n\n" for n, name in enumerate("abcdef"))


def selected_by(project, function):
    """What a change to the body of one function of LIBRARY selects."""
    head = f"def {function}(x=1):\n    return x"
    edit(project, {"lib.py": LIBRARY.replace(head, f"{head} * 1")})
    return Listing(project).selected


def in_process(method, function):
    return f"""
        import multiprocessing
        import lib

        def work():
            lib.{function}()

        def test_it():
            child = multiprocessing.get_context("{method}").Process(target=work)
            child.start()
            child.join()
            assert child.exitcode == 0
    """


def test_other_processes_and_native_threads(tmp_path):
    project = recorded(
        tmp_path / "project",
        {
            "lib.py": LIBRARY,
            "test_forked.py": in_process("fork", "a"),
            "test_spawned.py": in_process("spawn", "b"),
            "test_raw.py": """
                import _thread, queue
                import lib

                def test_it():
                    answers = queue.Queue()
                    _thread.start_new_thread(lambda: answers.put(lib.c()), ())
                    assert answers.get() == 3
            """,
            "test_unseen.py": check(
                "import subprocess, sys",
                "not subprocess.call([sys.executable, '-E', '-c', 'import lib; lib.d()'])",
            ),
        },
    )
    assert selected_by(project, "a") == {"forked", "unseen"}
    assert selected_by(project, "b") == {"spawned", "unseen"}
    assert selected_by(project, "c") == {"raw", "unseen"}
    assert "could not be traced" in Listing(project).reasons["unseen"]


def test_programs_that_are_not_python_and_children_of_the_warm_server(tmp_path):
    run = "import subprocess, sys"
    project = recorded(
        tmp_path / "project",
        {
            "lib.py": LIBRARY,
            "early.py": f"{run}\nOUT = subprocess.check_output([sys.executable, '-c', 'import lib; lib.a()'])",
            "test_early.py": check("import early", "not early.OUT"),
            "test_lint.py": check(run, "subprocess.call('! grep -r print --include=l*.py', shell=True) == 0"),
            "test_version.py": check(run, "subprocess.check_output(['git', 'rev-parse', 'HEAD'])"),
            "test_elsewhere.py": check(run, "subprocess.check_output(['ls'], cwd='/')"),
        },
    )
    assert selected_by(project, "a") == {"early", "lint"}


def test_a_trace_does_not_hold_once_a_variable_switches_tests_on(project):
    slow = "import os, lib\ndef test_it():\n    assert os.environ.get('RUN_SLOW', '0') == '0' or lib.a()\n"
    project.write(
        {"lib.py": LIBRARY, "test_slow.py": slow, "test_b.py": check("import lib", "lib.b()")}
    ).commit()
    assert project.run("--record", env={"RUN_SLOW": "0"}).code == 0
    edit(project, {"lib.py": ("x + 0", "0")})
    assert Listing(project, env={"RUN_SLOW": "0", "OTHER": "1"}).selected == set()
    assert Listing(project, env={"RUN_SLOW": "1"}).reasons == {
        "slow": "an environment variable has changed: it read RUN_SLOW"
    }


@pytest.mark.thorough
def test_ranks_and_compilers_that_never_call_the_function(tmp_path):
    pytest.importorskip("torch")
    rule = "[tool.pytest.ini_options]\n[[tool.testrunner.rule]]\nmatch = ['test_rank.py']\n"
    project = recorded(
        tmp_path / "project",
        {
            "pyproject.toml": rule + "launch = 'ranks'\nworld-size = 2\n",
            "lib.py": LIBRARY,
            "test_rank.py": check("import os, lib", "os.environ['RANK'] == '0' or lib.a()"),
            "test_compile.py": check(
                "import torch, compiled",
                "torch.compile(lambda x: compiled.inner(x), backend='eager', fullgraph=True)(torch.ones(1)) == 2",
            ),
            "test_frame.py": """
                import torch
                from framed import Model

                def test_it():
                    model = torch.compile(Model(), backend="eager")
                    assert model(torch.ones(1)) == 2
            """,
            "framed.py": """
                import torch

                class Model(torch.nn.Module):
                    def __call__(self, x):
                        return torch._dynamo.disable(lambda: self.step(x), recursive=False)()

                    def step(self, x):
                        return x + 1
            """,
            "test_script.py": """
                import torch
                from scripted import inner

                def outer(x):
                    return inner(x)

                def test_it():
                    script = getattr(torch.jit, "script", lambda function: function)  # gone in torch 2.16
                    assert script(outer)(torch.ones(1)) == 2
            """,
            "compiled.py": "def inner(x):\n    return x + 1\n",
            "scripted.py": "def inner(x):\n    return x + 1\n",
        },
    )
    assert selected_by(project, "a") == {"rank"}
    edit(project, {"scripted.py": ("+ 1", "+ 2"), "compiled.py": ("+ 1", "+ 2"), "framed.py": ("+ 1", "+ 2")})
    assert selected_by(project, "b") == {"compile", "script", "frame"}


def test_it_works_beside_coverage_and_a_debugger(project, isolation):
    debugged = """
        import io, pdb
        import lib

        def test_it():
            debugger = pdb.Pdb(stdin=io.StringIO("next\\ncontinue\\n"), stdout=io.StringIO(), nosigint=True)
            assert debugger.runcall(lib.b) == 2
    """
    project.write({"lib.py": LIBRARY, "test_a.py": check("import lib", "lib.a()"), "test_b.py": debugged})
    project.write({".gitignore": "htmlcov\n"}).commit()
    run = project.run("--record", "--coverage", *isolation)
    assert run.code == 0, run.output
    assert selected_by(project, "b") == {"b"}


def test_a_filtered_run_or_one_piece_is_not_enough(project, tmp_path):
    cases = "import lib\n" + "".join(f"def test_{name}():\n    assert lib.{name}()\n" for name in "ab")
    project.write({"lib.py": LIBRARY, "test_both.py": cases}).commit()
    assert project.run("--record", "-k", "test_a").code == 0
    assert selected_by(project, "f") == {"both"}
    edit(project, {"lib.py": LIBRARY})
    (tmp_path / "times").write_text('{"test_both.py::test_a": 100, "test_both.py::test_b": 100}')
    for index, expected in ((1, {"both"}), (2, set())):
        run = project.run("--record", "--times", tmp_path / "times", "--shard", index, 2)
        assert len(run.cases) == 1
        assert selected_by(project, "f") == expected
        edit(project, {"lib.py": LIBRARY})
    assert selected_by(project, "a") == selected_by(project, "b") == {"both"}


def test_a_copy_that_is_installed_outside_the_checkout_is_judged_by_imports(project, tmp_path):
    project.write({"src/lib.py": LIBRARY, "test_a.py": check("import lib", "lib.a()")}).commit()
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/lib.py").write_text(LIBRARY)
    env = {"PYTHONPATH": str(tmp_path / "site-packages")}
    assert "imports lib from outside the checkout" in project.run("--record", env=env).output
    edit(project, {"src/lib.py": ("x + 0", "0")})
    assert Listing(project, env=env).selected == {"a"}


def test_only_the_history_branch_shares_traces_and_bad_ones_are_passed_over(project, tmp_path):
    store = ("--store", tmp_path / "store")
    project.write({"lib.py": LIBRARY, "test_a.py": check("import lib", "lib.a()")}).commit()
    project.git("checkout", "-q", "-b", "feature")
    assert project.run("--record", *store).code == 0
    assert not list(tmp_path.glob("store/traces/*/*"))
    [local] = project.root.glob(".testrunner/history/traces/*/*")
    local.write_bytes(gzip.compress(b'{"version": 99}'))
    edit(project, {"lib.py": ("x + 5", "0")})
    listing = Listing(project)
    assert listing.selected == {"a"}
    assert "has format 99" in listing.notes


def test_the_value_of_a_variable_counts_and_a_secret_leaves_no_mark(project):
    settings = "class BaseSettings: ...\nclass Settings(BaseSettings):\n    pool_size: int = 1\n"
    files = {
        "test_mode.py": check(
            "import os", "os.getenv('MODE') and os.environ['API_TOKEN'] and os.environ['DB_URL']"
        ),
        "test_copy.py": check("import os", "dict(os.environ) and os.environ.copy() and {**os.environ}"),
        "test_prefix.py": check("import os", "not [k for k in os.environ if k.startswith('SHOP_')]"),
        "test_settings.py": check(settings, 1),
        "README.md": "",
    }
    project.write(files).commit()

    def record(password):
        env = {
            "MODE": "a",
            "OTHER": "a",
            "API_TOKEN": password,
            "DB_URL": f"postgres://ann:{password}@host/db",
        }
        assert project.run("--record", env=env).code == 0
        [bundle] = project.root.glob(".testrunner/history/traces/*/*")
        touched = json.loads(gzip.decompress(bundle.read_bytes()))["traces"]["recordings"][0]["touched"]
        return env, {key: state for key, (state, _) in touched.items() if key.startswith("variable:")}

    (_, first), (env, second) = record("abc"), record("a longer one".replace(" ", "-"))
    assert first == second and "variable:DB_URL" in first
    edit(project, {"README.md": "More."})
    assert Listing(project, env=env | {"OTHER": "b", "API_TOKEN": "renewed"}).selected == set()
    changes = {"MODE": "b", "SHOP_NAME": "x", "APP_POOL_SIZE": "2"}
    assert Listing(project, env=env | changes).selected == {"mode", "prefix", "settings"}
    assert Listing(project, env=env | {"DB_URL": "sqlite://"}).selected == {"mode"}


@pytest.mark.skipif(not system.LINUX, reason="the watch is Linux's")
def test_what_native_code_opens_counts_for_the_jobs_of_that_time(project):
    opens = "ctypes.CDLL(None).open(b'assets/' + {!r}, 0) >= 0".format
    files = {
        **{f"assets/{name}.bin": "1" for name in ("case", "early", "python", "unused")},
        "early.py": f"import ctypes\nassert {opens(b'early.bin')}",
        **{f"test_early_{n}.py": check("import early", 1) for n in range(3)},
        "test_case.py": check(
            "import ctypes, time", f"not time.sleep(0.2) and {opens(b'case.bin')} and not time.sleep(0.2)"
        ),
        "test_python.py": check("", "open('assets/pyt' + 'hon.bin').read()"),
        "test_sizes.py": check("import os", "os.stat('assets/case.bin').st_size"),
    }
    project.write(files).commit()
    assert project.run("--record", "-j", 1).code == 0

    def selected(name):
        edit(project, {f"assets/{name}.bin": "2"})
        listing = Listing(project)
        project.git("checkout", "-q", ".")
        return listing.selected

    assert selected("case") == {"case", "sizes"}
    assert selected("early") >= {"early_0", "early_1", "early_2"}
    assert "python" in selected("python") and selected("unused") == set()


def test_a_child_with_its_own_pythonpath_is_traced_and_finds_it_unchanged(tmp_path):
    code = "import lib, os; lib.a(); print(os.environ['PYTHONPATH'], 'TESTRUNNER_TRACE' in os.environ)"
    child = f"subprocess.check_output([sys.executable, '-c', {code!r}], env={{'PYTHONPATH': '.'}}) == b'. False\\n'"
    project = recorded(
        tmp_path / "project",
        {
            "lib.py": LIBRARY,
            "test_a.py": check("import subprocess, sys", child),
            "test_b.py": check("import lib", "lib.b()"),
        },
    )
    assert (selected_by(project, "a"), selected_by(project, "b")) == ({"a"}, {"b"})


def test_a_cache_in_the_checkout_is_no_input(project):
    caching = """
        import os, pathlib, time
        def test_it():
            os.makedirs(".cache", exist_ok=True)
            path = pathlib.Path(".cache/seen")
            path.write_text(f"{path.exists() and path.read_text()} {time.time()}")
    """
    project.write({"lib.py": LIBRARY, "test_cache.py": caching, ".gitignore": ".cache\n__pycache__"}).commit()
    for _ in range(2):  # the first makes the cache, and the second finds it
        edit(project, {"lib.py": LIBRARY})
        assert project.run("--record").code == project.run().code == 0
        assert selected_by(project, "a") == set()


@pytest.mark.parametrize("flags", [["--record"], []], ids=["traces", "graph"])
@pytest.mark.thorough(but=1)
def test_a_working_copy_outside_the_repository(project, tmp_path, flags):
    reads = "import pathlib\ndef size(): return pathlib.Path(__file__).with_name('size.txt').read_text()"
    sibling = Project(tmp_path / "sibling").write({"core/__init__.py": reads, "core/size.txt": "1"})
    project.write(
        {"test_a.py": check("import core", "core.size()"), "test_b.py": check("", 1), "README.md": ""}
    )
    project.commit()
    env = {"PYTHONPATH": str(sibling.root)}
    assert project.run(*flags, env=env).code == 0
    edit(project, {"README.md": "More."})
    assert Listing(project, env=env).selected == (set() if flags else {"a"})
    for name, text in {"core/size.txt": "2", "core/__init__.py": ""}.items():
        sibling.write({name: text})
        assert Listing(project, env=env).selected == {"a"}


def test_a_job_that_has_to_start_again_still_gets_a_trace(project, tmp_path):
    library = Project(tmp_path / "site-packages").write(
        {"moded.py": "import os\nSEEN = dict(os.environ.items())"}
    )
    changes = "import os\nos.environ['MODE'] = 'b'\n"
    tests = {f"test_{n}.py": check(f"{changes * (n == 0)}import moded", "moded.SEEN") for n in range(4)}
    run = project.write(tests).run(
        "--record", "-j", 1, "-v", env={"PYTHONPATH": str(library.root), "MODE": "a"}
    )
    assert "Recorded traces of 4 of 4" in run.output and run.output.count("COLD") == 1, run.output
