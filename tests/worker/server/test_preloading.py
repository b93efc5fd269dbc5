"""A module's verdict is its own, whatever a server has imported for the other modules."""

import shutil
import sys

import pytest

ALL = ("--continue-through-error", "-v")
COUNTS = "with open('imports', 'a') as _log: _log.write('.')\n"


def users(statement, condition="True", name="user"):
    """Enough modules with the same first statement that a server imports it for them."""
    return {f"test_{name}_{n}.py": f"{statement}\ndef test_it(): assert {condition}" for n in range(5)}


def run_with_libraries(project, *args):
    return project.run(*ALL, *args, env={"PYTHONPATH": str(project.root.parent / "site-packages")})


def red(run):
    """The modules that did not pass, with how."""
    assert all(attempt.forked for attempt in run.attempts), run.output
    return {name.partition("::")[0]: outcome for name, outcome in run.outcomes.items() if outcome != "passed"}


def imports(project):
    return len((project.root / "imports").read_text())


@pytest.fixture(params=["", "../site-packages/"], ids=["project", "library"])
def place(request):
    """Where the imported code lies."""
    return request.param


def test_what_most_modules_import_is_imported_once(project, place):
    run = run_with_libraries(project.write({f"{place}app.py": COUNTS, **users("import app")}))
    assert (run.code, imports(project)) == (0, 1), run.output


def test_a_cycle_that_loads_in_one_order_fails_in_the_other(project, place):
    files = {
        f"{place}shop/__init__.py": "",
        f"{place}shop/orders.py": "def total(): pass\nfrom shop.carts import Cart",
        f"{place}shop/carts.py": "from shop.orders import total\nclass Cart: pass",
        "test_carts.py": "import shop.carts\ndef test_it(): pass",
    }
    run = run_with_libraries(project.write({**files, **users("import shop.orders")}))
    assert red(run) == {"test_carts.py": "errored"} and "partially initialized" in run.stdout


def test_an_entry_that_only_other_modules_register_is_missing(project, place):
    files = {
        f"{place}formats.py": "READERS = {}",
        f"{place}csv_format.py": "import formats\nformats.READERS['csv'] = 1",
        "test_forgets.py": "import formats\ndef test_it(): assert formats.READERS['csv']",
    }
    run = run_with_libraries(project.write({**files, **users("import csv_format")}))
    assert red(run) == {"test_forgets.py": "failed"}


@pytest.mark.parametrize("shards", [1, 2])
def test_subclasses_are_those_that_the_module_imports(project, shards):
    lister = """
        import pytest, base, small
        @pytest.mark.parametrize("kind", base.Layer.__subclasses__())
        def test_each(kind): pass
    """
    files = {
        "base.py": "class Layer: pass",
        **{f"{name}.py": f"import base\nclass {name.title()}(base.Layer): pass" for name in ("small", "big")},
    }
    project.write({**files, "test_lists.py": lister, **users("import big")}).commit()
    runs = [project.run("--shard", number + 1, shards) for number in range(shards)]
    assert [name for run in runs for name in run.by_name if "each" in name] == ["test_each[Small]"]


STRICT = {
    "ini": {"pytest.ini": "[pytest]\nfilterwarnings = error"},
    "hook": {
        "conftest.py": "def pytest_configure(config): config.addinivalue_line('filterwarnings', 'error')"
    },
}


@pytest.mark.parametrize("how", STRICT)
def test_a_warning_at_import_is_an_error_where_the_project_says_so(project, place, how):
    old = {f"{place}old.py": "import warnings; warnings.warn('going away', DeprecationWarning)"}
    run = run_with_libraries(project.write({**old, **STRICT[how], **users("import old")}))
    assert list(red(run).values()) == ["errored"] * 5 and "going away" in run.stdout


def test_a_warning_at_import_is_an_error_for_the_module_that_says_so(project, place):
    files = {
        f"{place}old.py": "import warnings; warnings.warn('going away', DeprecationWarning)",
        "test_strict.py": "import warnings; warnings.simplefilter('error')\nimport old\ndef test_it(): pass",
        "test_expects.py": "import pytest\ndef test_it():\n  with pytest.warns(DeprecationWarning): import old",
    }
    run = run_with_libraries(project.write({**files, **users("import old")}))
    assert red(run) == {"test_strict.py": "errored"}


def test_a_module_that_the_test_generates_is_read_after_that(project):
    generates = "import pathlib; done = pathlib.Path('made.py').write_text('VERSION = 22')\nimport made"
    files = {"made.py": "VERSION = 1", "test_a.py": f"{generates}\ndef test_it(): assert made.VERSION == 1"}
    run = project.write({**files, **users("import made")}).run(*ALL, "-j", 1)
    assert red(run) == {"test_a.py": "failed"}


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs a C compiler")
def test_a_destructor_of_the_projects_native_code_runs_in_each_job(project):
    source = "#include <stdlib.h>\n__attribute__((destructor)) static void leave(void) { abort(); }"
    project.write({"leave.c": source, "native.py": "import ctypes; ctypes.CDLL('./leave.so')"})
    assert project.shell("gcc -shared -fPIC leave.c -o leave.so").returncode == 0
    run = project.write(users("import native")).run(*ALL)
    assert list(red(run).values()) == ["crashed"] * 5 and "SIGABRT" in run.stdout


def test_an_exit_hook_runs_in_the_jobs_that_import_it(project, place):
    hook = "import atexit\natexit.register(lambda: open('exits', 'a').write('.'))"
    files = {f"{place}app.py": COUNTS + hook, "test_other.py": "def test_it(): pass", **users("import app")}
    assert red(run_with_libraries(project.write(files))) == {}
    assert (imports(project), (project.root / "exits").read_text()) == (1, "." * 5)


def test_a_fork_hook_runs_only_in_the_jobs_that_import_it(project):
    hook = """
        import os, sys
        PID = os.getpid()
        def refresh():
            global PID
            PID = sys.forked = os.getpid()
        os.register_at_fork(after_in_child=refresh)
    """
    files = {
        "../site-packages/lib.py": hook,
        "test_other.py": "import sys\ndef test_it(): assert not hasattr(sys, 'forked')",
    }
    assert (
        red(run_with_libraries(project.write({**files, **users("import os, lib", "lib.PID == os.getpid()")})))
        == {}
    )


def test_a_library_may_load_a_second_copy_of_a_module(project):
    copies = f"""
        import sys, original
        name = original.__name__
        del sys.modules[name]
        import original as copy
        sys.modules[name] = original
        {COUNTS}
    """
    files = {"../site-packages/original.py": "", "../site-packages/copies.py": copies}
    tests = users("import original, copies", "copies.original is original is not copies.copy")
    assert (red(run_with_libraries(project.write({**files, **tests}))), imports(project)) == ({}, 1)


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_a_lazy_import_happens_in_each_job_that_uses_it(project, place):
    files = {
        f"{place}plugin.py": "import os; os.environ['LOADED'] = '1'; NAME = 1",
        f"{place}host.py": f"{COUNTS}lazy import plugin",
        f"{place}eager.py": "import host; host.plugin.NAME",
        "test_never.py": "import os, host\ndef test_it(): assert 'LOADED' not in os.environ",
        "test_later.py": "import os, host\ndef test_it(): assert host.plugin.NAME and os.environ['LOADED']",
        "test_lazy.py": "lazy import eager\nimport os\nSEEN = os.getenv('LOADED')\ndef test_it(): assert not SEEN",
    }
    assert red(run_with_libraries(project.write({**files, **users("import eager")}))) == {}


@pytest.mark.parametrize("seed", [7, 2**40])
@pytest.mark.thorough(but=1)
def test_a_torch_seed_set_at_import_is_kept(project, seed):
    pytest.importorskip("torch")
    tests = users("import seeded, torch", f"torch.initial_seed() == {seed}")
    assert red(project.write({"seeded.py": f"import torch; torch.manual_seed({seed})", **tests}).run()) == {}


@pytest.mark.parametrize("name", ["uuid.uuid4().hex", "str(random.random())", "str(time.time_ns())"])
@pytest.mark.parametrize("file", ["conftest", "names"])
@pytest.mark.thorough(but=2)
def test_each_job_draws_its_own_name_at_import(project, file, name):
    drawn = {f"{file}.py": f"import random, time, uuid\nNAME = {name}"}
    run = project.write({**drawn, **users(f"import os, {file}", f"not os.mkdir({file}.NAME)")}).run("-v")
    assert red(run) == {} and f"(at {file}.py:2)" in run.stdout


def test_a_conftest_applies_only_in_its_own_folder(project):
    sets = "import os; os.environ['{0}'] = '1'"
    sees = (
        "import os\ndef test_it(): assert {{'ABOVE', 'ONE', 'TWO'}} & set(os.environ) == {{'ABOVE', '{0}'}}"
    )
    files = {"tests/conftest.py": sets.format("ABOVE")}
    for folder in ("ONE", "TWO"):
        files[f"tests/{folder}/conftest.py"] = sets.format(folder)
        files |= {f"tests/{folder}/test_{folder}_{n}.py": sees.format(folder) for n in range(3)}
    for selectors in ([], ["tests/ONE", "tests/TWO"]):
        assert red(project.write(files).run(*ALL, *selectors)) == {}


@pytest.mark.parametrize("selectors", [[], ["test_borrows.py"], ["--shard", 1, 1]])
def test_a_submodule_that_another_test_imports_works_whatever_is_selected(project, selectors):
    files = {
        "app/__init__.py": "",
        "app/lent.py": "VALUE = 1",
        "app/unused.py": "VALUE = 1",
        "test_lends.py": "import app.lent\ndef test_it(): pass",
        "test_borrows.py": "import app\ndef test_lent(): app.lent.VALUE\ndef test_unused(): app.unused.VALUE",
    }
    run = project.write(files).run(*ALL, *selectors)
    assert (run.by_name["test_lent"], run.by_name["test_unused"]) == ("passed", "failed")
    assert "Tests use app.lent without importing it" in run.stdout.partition("--------")[2]
    assert any("app.lent" in note for note in run.record.notes)


def test_a_job_starts_again_when_a_case_changes_what_a_library_read(project):
    late = """
        STATE = []
        def test_first(): STATE.append(1)
        def test_second(monkeypatch):
            monkeypatch.setenv("MODE", "special")
            import lib
            assert (lib.MODE, STATE) == ("special", [1])
    """
    library = {"../site-packages/lib.py": "import os; MODE = os.environ.get('MODE')"}
    project.write({**library, "test_late.py": late, **users("import lib", "lib.MODE is None")})
    for _ in ("cold cache", "warm cache"):
        run = run_with_libraries(project)
        assert (red(run), len(run.outcomes)) == ({}, 7)


def test_a_patch_reaches_a_submodule_that_the_server_imported_through_another(project):
    files = {
        "../site-packages/config.py": "LIMIT = 1",
        "../site-packages/lib/__init__.py": "",
        "../site-packages/lib/outer.py": "import config\nimport lib.inner",
        "../site-packages/lib/inner.py": "from config import LIMIT",
        "test_patches.py": "import config; config.LIMIT = 0\nimport lib.inner\ndef test_it(): assert lib.inner.LIMIT",
    }
    run = run_with_libraries(project.write({**files, **users("import lib.outer")}))
    assert red(run) == {"test_patches.py": "failed"}


def test_a_librarys_patch_of_a_native_class_reaches_only_its_importers(project):
    pytest.importorskip("torch")
    files = {
        "../site-packages/patcher.py": "import torch; torch.ScriptFunction.patched = True",
        "test_plain.py": "import torch\ndef test_it(): assert not hasattr(torch.ScriptFunction, 'patched')",
        **users("import patcher, torch", "torch.ScriptFunction.patched"),
    }
    assert red(run_with_libraries(project.write(files))) == {}


def test_a_counter_that_a_case_advances_keeps_a_library_preloaded(project):
    files = {
        "../site-packages/ids.py": "class Handle:\n  next_id = 0",
        "../site-packages/lib.py": f"{COUNTS}import ids",
        "test_late.py": "import ids\ndef test_it():\n  ids.Handle.next_id += 1\n  import lib",
    }
    assert red(run_with_libraries(project.write({**files, **users("import lib")}))) == {}
    assert imports(project) == 1


def test_a_late_library_that_fills_a_table_does_not_cost_the_projects_preload(project):
    """JAX's parts register their rules through private modules, and equinox adds to the same table."""
    files = {
        "../site-packages/core/__init__.py": "",
        "../site-packages/core/rules.py": "from core._tables import RULES",
        "../site-packages/core/_tables.py": "RULES = {}",
        "../site-packages/core/extras.py": "from core._tables import RULES\nRULES['extra'] = 1\n"
        + "".join(f"import core.part_{n}\n" for n in range(30)),
        **{f"../site-packages/core/part_{n}.py": "" for n in range(30)},  # jobs wait for a large library
        "conftest.py": "import core.rules",
        "app.py": COUNTS + "import core.rules\ncore.rules.RULES['app'] = 1",
        **users("import app", "__import__('core.extras').rules.RULES == {'app': 1, 'extra': 1}"),
    }
    for runs in (1, 2):  # the second knows of the late import from the start
        run = run_with_libraries(project.write(files), "-j", 1)
        assert (run.code, imports(project)) == (0, runs), run.output


def test_a_library_is_not_imported_again_for_each_unsafe_one_after_it(project):
    unsafe = {
        f"../site-packages/unsafe_{n}.py": "import tempfile\ntempfile.TemporaryDirectory()" for n in range(6)
    }
    names = ", ".join(f"unsafe_{n}" for n in range(6))
    project.write({"../site-packages/large.py": COUNTS, **unsafe, **users(f"import large, {names}")})
    run = run_with_libraries(project)
    assert run.code == 0 and imports(project) <= 3, run.output


def test_an_import_that_moves_an_entry_of_the_search_path_does_so_in_each_job(project, place):
    files = {
        "conftest.py": "import sys\nsys.path.append('vendor')",
        f"{place}app.py": "import sys\nsys.path.remove('vendor')\nsys.path.insert(0, 'vendor')",
        **users("import app, sys\nFIRST = sys.path[0]", "FIRST == 'vendor'"),
    }
    run = run_with_libraries(project.write(files))
    assert run.code == 0, run.output


def test_a_patched_builtin_that_a_library_names_only_in_prose_keeps_it_preloaded(project):
    case = "def test_it(monkeypatch):\n    monkeypatch.setattr('builtins.print', len)\n    import late"
    project.write({"../site-packages/late.py": "'Use print to see it.'\n" + COUNTS})
    project.write({"test_patches.py": case, **users("X = 1\nimport late")})
    run = run_with_libraries(project)
    assert run.code == 0 and "COLD" not in run.stdout and imports(project) == 1, run.output


def test_libraries_see_the_variables_that_a_hook_sets(project):
    files = {
        "../site-packages/lib.py": f"{COUNTS}import os; MODE = os.environ.get('MODE')",
        "conftest.py": "import os\ndef pytest_configure(): os.environ['MODE'] = 'special'",
    }
    assert red(run_with_libraries(project.write({**files, **users("import lib", "lib.MODE")}))) == {}
    assert imports(project) <= 2  # one may come before the hook's variables are known


def test_plain_pytest_agrees_on_a_module_that_counts_on_another(project):
    files = {"flags.py": "ON = False", "test_counts.py": "import flags\ndef test_it(): assert flags.ON"}
    run = project.write(
        {**files, "enable.py": "import flags; flags.ON = True", **users("import enable")}
    ).run(*ALL)
    assert red(run) == {"test_counts.py": "failed"}
    assert project.shell(f"{sys.executable} -m pytest test_counts.py").returncode == 1


ERRORS = "filterwarnings = error"
# pytest's options, what a shared module does as it is imported, and a case of each module that imports it.
UNDER_PYTEST = {
    "basic config": (
        "",
        "import logging; logging.basicConfig(level='INFO')",
        "assert logging.root.level == 20",
    ),
    "log level": ("log_level = DEBUG", "import logging; ON = logging.root.isEnabledFor(10)", "assert app.ON"),
    "kept stream": ("", "import sys; OUT = sys.stdout", "assert app.OUT is sys.stdout"),
    "unknown mark": ("addopts = --strict-markers", "import pytest; slow = pytest.mark.sloww", "pass"),
    "compiler's warning": (ERRORS, "SAME = 1 is 1", "pass"),
    "thread": (
        ERRORS,
        "import threading as t; (x := t.Thread(target=lambda: 1 / 0)).start(); x.join()",
        "pass",
    ),
    "finalizer": (
        ERRORS,
        "class Bad:\n  def __del__(self): 1 / 0\nbad = Bad(); bad.me = bad; del bad",
        "pass",
    ),
    "thread hook": (
        "",
        "import threading; threading.excepthook = print",
        "assert threading.excepthook is print",
    ),
    "cycle": (
        "",
        "class Node: pass\nnode = Node(); node.me = node",
        "seen = weakref.ref(app.node); del app.node; gc.collect(); assert not seen()",
    ),
    "main module": ("", "", "assert sys.modules['__main__'].__file__.endswith('__main__.py')"),
    "plugin's setting": (
        "addopts = -p _hypothesis_pytestplugin --hypothesis-profile=ci",
        "import hypothesis; STEADY = hypothesis.settings().derandomize",
        "assert app.STEADY",
    ),
}


@pytest.mark.parametrize("name", UNDER_PYTEST)
@pytest.mark.thorough(but=3)
def test_an_import_finds_what_pytest_has_set_up_by_then(project, name):
    options, shared, case = UNDER_PYTEST[name]
    test = f"import gc, logging, sys, threading, weakref, app\ndef test_it(): {case}"
    project.write({"pytest.ini": f"[pytest]\n{options}", "app.py": shared})
    project.write({f"test_{number}.py": test for number in range(3)})
    passes = project.shell(f"{sys.executable} -B -m pytest test_0.py").returncode == 0
    assert len(red(project.run(*ALL))) == (0 if passes else 3)


def test_a_logger_of_a_library_exists_only_once_that_is_imported(project):
    configures = """
        import logging.config
        def test_it():
            logging.config.dictConfig({"version": 1})
            import lib
            assert not lib.LOG.disabled
    """
    files = {
        "../site-packages/lib.py": "import logging; LOG = logging.getLogger('lib')",
        "test_z.py": configures,
    }
    assert red(run_with_libraries(project.write({**files, **users("import lib")}))) == {}


def test_a_library_that_a_hook_imports_is_preloaded_unless_its_stream_matters(project):
    files = {
        "../site-packages/lib.py": COUNTS.replace("imports", "../site-packages/count")
        + "import sys; OUT = sys.stdout",
        "conftest.py": "def pytest_configure(): import lib",
        "test_z.py": "import lib\ndef test_it(capfd): print(file=lib.OUT, flush=True); assert capfd.readouterr().out",
    }
    assert red(run_with_libraries(project.write({**files, **users("import lib")}))) == {}
    count = (
        project.root / "../site-packages/count"
    ).read_text()  # no job takes a file there for changed input
    assert len(count) <= 3  # the server, the controller and test_z.py


def test_a_library_that_mypyc_has_compiled_imports_its_own_modules(project):
    pytest.importorskip("mypy")
    late = users("from mypy import api", "api.run(['--version'])[2] == 0")
    early = {f"test_early_{n}.py": "import mypy.build\ndef test_it(): pass" for n in range(5)}
    run = project.write({**late, **early}).run("-j", 1)
    assert run.code == 0, run.output
