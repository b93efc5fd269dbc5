"""What --record sees: other processes, ranks, compilers and pieces, beside coverage and a debugger."""

import gzip

import pytest
from selecting import Listing, check, edit, recorded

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
        "slow": "it uses a changed name: the variable RUN_SLOW -> test_slow.py:2 test_it"
    }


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
