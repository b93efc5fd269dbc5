"""Each kind of change selects its users, with traces and without."""

import pytest
from selecting import Listing, certain, check, copy, edit, recorded

FILES = {
    "README.md": "Read me.\n",
    "docs/guide.md": "A guide.\n",
    "docs/conf.py": "source_suffix = '.md'\n",
    "docs/usage.md": "Usage.\n",
    "csrc/kernel.h": "int f();\n",
    "data/prices.json": "[1]\n",
    "pytest.ini": "[pytest]\npythonpath = . tests\naddopts = -p plugin\n",
    "plugin.py": "def pytest_report_header():\n    return 'plugin'\n",
    "lib/__init__.py": "",
    "lib/core.py": """
        LIMIT = 3

        def add(a, b=0):
            return a + b  # the sum

        def limited():
            return LIMIT

        def in_thread():
            return 1

        def in_fixture():
            return 2

        class Base:
            def size(self):
                return 1

        class Box(Base):
            pass
    """,
    "lib/table.py": "def build():\n    return [1]\n\nTABLE = build()\n",
    "lib/named.py": "VALUE = 1\n",
    "lib/child.py": "def work():\n    return 1\n",
    "lazy/__init__.py": """
        import importlib

        def __getattr__(name):
            return importlib.import_module(f".{name}", __name__)
    """,
    "lazy/late.py": "VALUE = 1\n",
    "tests/helper.py": "def one():\n    return 1\n",
    "tests/sub/conftest.py": """
        import pytest
        from lib import core

        @pytest.fixture(scope="session")
        def shared():
            return core.in_fixture()
    """,
    "tests/sub/test_fixture.py": "def test_it(shared):\n    assert shared == 2\n",
    "tests/test_add.py": check("from lib.core import add", "add(1) == 1"),
    "tests/test_limit.py": check("from lib import core", "core.limited() == 3"),
    "tests/test_box.py": check("from lib.core import Box", "Box().size() == 1"),
    "tests/test_table.py": check("from lib.table import TABLE", "TABLE == [1]"),
    "tests/test_thread.py": check(
        "from concurrent.futures import ThreadPoolExecutor\nfrom lib import core",
        "ThreadPoolExecutor().submit(core.in_thread).result() == 1",
    ),
    "tests/test_direct.py": check("import lib.named\nimport helper", "helper.one()"),
    "tests/test_computed.py": check(
        "from importlib import import_module", "import_module('lib.' + 'NAMED'.lower()).VALUE"
    ),
    "tests/test_lazy.py": check("import lazy", "lazy.late.VALUE == 1"),
    "tests/test_child.py": check(
        "import subprocess, sys",
        "subprocess.check_output([sys.executable, '-c', 'from lib' + '.child import *; print(work())']) == b'1\\n'",
    ),
    "tests/test_data.py": check("from pathlib import Path", "Path('data', 'pri' + 'ces.json').read_text()"),
    "tests/test_looks.py": check("import os", "not os.path.exists('over' + 'ride.cfg')"),
    "tests/test_usage.py": check("", "open('docs/usage.md').read()"),
}
ALL = {name.rpartition("test_")[2][:-3] for name in FILES if "/test_" in name}
CORE = {"add", "limit", "box", "thread", "fixture"}
BROKEN = CORE - {"fixture"} | {"tests/sub"}  # a folder whose conftest fails stands for its modules
# Without a trace, nothing shows what these two load.
ANY, ANY_LIB = {"child"}, {"child", "computed"}

# A change -> what it selects with traces, and without.
ROWS = {
    "header": ({"csrc/kernel.h": "int g();\n"}, ALL, ALL),
    "lock file": ({"uv.lock": ""}, ALL, ALL),
    "documentation": ({"README.md": "More.\n", "docs/guide.md": "More.\n"}, set(), {"child"}),
    "documentation that a test reads": ({"docs/usage.md": "More.\n"}, {"usage"}, {"usage", "child"}),
    "comment": ({"lib/core.py": ("a + b  # the sum", "(a\n + b)")}, set(), ANY),
    "body": ({"lib/core.py": ("a + b", "a - b")}, {"add"}, CORE | ANY_LIB),
    "renamed": ({"lib/table.py": None, "lib/rows.py": FILES["lib/table.py"]}, {"table"}, {"table"} | ANY_LIB),
    "syntax error": ({"lib/core.py": ("LIMIT = 3", "LIMIT = ")}, BROKEN, BROKEN | ANY_LIB),
    "__init__": (
        {"lazy/__init__.py": ("import importlib", "import importlib\nX = 1")},
        set(),
        {"lazy"} | ANY,
    ),
    "conftest and helper": (
        {"tests/sub/conftest.py": ("session", "module"), "tests/helper.py": ("def one", "X = 1\ndef one")},
        {"fixture"},
        {"fixture", "direct"} | ANY,
    ),
    "plugin": ({"plugin.py": ("header", "collectionfinish")}, ALL, ALL),
    "computed import, lazy attribute and child process": (
        {"lib/named.py": ("1", "0"), "lazy/late.py": ("1", "0"), "lib/child.py": ("1", "0")},
        {"computed", "lazy", "child"},
        {"computed", "lazy", "child", "direct"},
    ),
    "data that is read or looked for": ({"data/prices.json": "", "override.cfg": ""}, {"data", "looks"}, ALL),
    "constant, default and override": (
        {
            "lib/core.py": FILES["lib/core.py"]
            .replace("= 3", "= 4")
            .replace("b=0", "b=1")
            .replace("pass", "def size(self): return 2")
        },
        {"limit", "add", "box"},
        CORE | ANY_LIB,
    ),
    "run on import, in a fixture or in a thread": (
        {"lib/table.py": ("[1]", "[2]"), "lib/core.py": ("():\n    return ", "():\n    return 1 + ")},
        {"table", "fixture", "thread", "limit"},
        CORE | ANY_LIB | {"table"},
    ),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("selection") / "project", FILES)


@pytest.fixture
def traced(original, tmp_path):
    return copy(original, tmp_path / "copy")


@pytest.fixture(params=[True, False], ids=["traces", "graph"])
def either(original, tmp_path, request):
    project = copy(original, tmp_path / "copy", traces=request.param)
    project.has_traces = request.param
    return project


@pytest.mark.parametrize("row", ROWS)
def test_a_change_selects_its_users(either, row):
    changes, with_traces, without = ROWS[row]
    edit(either, changes)
    listing = Listing(either)
    assert certain(listing.reasons) == (with_traces if either.has_traces else without), listing.reasons
    assert len(listing.selected) + len(listing.skipped) == len(ALL)


def test_a_run_says_what_it_skipped_and_a_change_that_affects_nothing_passes(traced):
    edit(traced, {"README.md": "More.\n"})
    run = traced.run("--changed-since", "main")
    assert (run.code, run.modules) == (0, set())
    assert f"Only documentation changed. Selection skips {len(ALL)} of {len(ALL)} jobs" in run.output


def test_an_empty_diff_or_list_runs_everything(either):
    for listing, reason in [
        (Listing(either), "nothing differs"),
        (Listing(either, "--determine-from", "-", stdin="\n"), "is empty"),
    ]:
        assert listing.selected == ALL
        assert reason in listing.notes


def test_a_list_as_people_save_it_in_a_project_in_a_subfolder(either, tmp_path):
    top = tmp_path / "top"
    top.mkdir()
    (either.root / ".git").rename(top / ".git")
    either.root = either.root.rename(top / "py")
    type(either)(top).commit()
    if either.has_traces:
        assert either.run("--record").code == 0
    (tmp_path / "list").write_bytes(b'\xef\xbb\xbf.\\py\\lib\\table.py\r\n\r\n"py/docs/caf\\303\\251.md"\r\n')
    assert Listing(either, "--determine-from", tmp_path / "list").selected == {"table"} | (
        set() if either.has_traces else ANY_LIB | {"lazy"}  # the file's old path counts as deleted
    )


def test_a_list_that_has_only_the_new_name_of_a_renamed_module(original, tmp_path):
    project = copy(original, tmp_path / "copy", traces=False)
    project.git("mv", "lib/table.py", "lib/rows.py")
    project.commit()
    project.git("mv", "tests/helper.py", "lib/aid.py")
    listed = project.git("diff", "--name-only", "HEAD^")
    assert "table" not in listed
    selected = Listing(project, "--determine-from", "-", stdin=listed).selected
    assert selected == {"table", "direct", "lazy"} | ANY_LIB  # a deleted file may have imported `lazy.late`


def test_what_git_cannot_answer_is_an_error_that_names_the_fix(traced, tmp_path):
    def error(project, *args):
        run = project.run(*args, "--dry-run")
        assert run.code in (2, 3), run.output
        return run.stderr

    assert "git fetch origin nope" in error(traced, "--changed-since", "origin/nope")
    assert "Check the path" in error(traced, "--determine-from", "missing.txt")
    traced.git("checkout", "-q", "-b", "feature")
    traced.commit()
    traced.git(
        "clone", "-q", "--depth=1", "--no-single-branch", traced.root.as_uri(), str(tmp_path / "shallow")
    )
    assert "fetch-depth: 0" in error(type(traced)(tmp_path / "shallow"), "--changed-since", "origin/main")
    traced.git("checkout", "-q", "--orphan", "alone")
    traced.commit("alone")
    assert "no merge base" in error(traced, "--changed-since", "main")


def test_an_old_trace_selects_for_all_that_changed_since(traced):
    edit(traced, {"lib/core.py": ("a + b", "b + a")})
    traced.commit()
    edit(traced, {"README.md": "More.\n"})
    assert traced.run("--changed-since", "main", "--record").modules == {"tests/test_add.py"}
    assert Listing(traced).selected == set()


def test_no_job_is_skipped_on_a_trace_that_failed_or_is_for_other_packages(traced, tmp_path):
    edit(traced, {"tests/test_box.py": ("== 1", "== 2")})
    traced.commit()
    assert traced.run("--record", "tests/test_box.py").code == 1
    edit(traced, {"lib/core.py": ("a + b", "b + a")})
    listing = Listing(traced)
    assert listing.selected == {"add", "box"}
    assert "it failed" in listing.reasons["box"]
    (tmp_path / "site-packages/new-1.0.dist-info").mkdir(parents=True)
    listing = Listing(traced, env={"PYTHONPATH": str(tmp_path / "site-packages")})
    assert listing.selected == CORE | ANY_LIB
    assert "installed packages differ" in listing.reasons["limit"]


def test_why_gives_the_chain_or_the_evidence(traced):
    edit(traced, {"lib/core.py": ("LIMIT = 3", "LIMIT = 4")})
    run = traced.run("why", "test_limit", "test_lazy", "--changed-since", "main")
    assert run.stdout.splitlines()[:4] == [
        "tests/test_lazy.py does not run: nothing that it ran, loaded or read has changed since its trace at "
        + traced.git("rev-parse", "HEAD")[:10],
        "tests/test_limit.py runs: it uses a changed name",
        "     lib/core.py:1 LIMIT",
        "  -> lib/core.py:6 limited",
    ]
    run = traced.run("why", "test_lazy", "--changed-since", "main", "--run-all", "--shard", 1, 2)
    assert "of 2: --run-all overrides change selection" in run.stdout


def test_the_likeliest_failures_start_first(traced):
    edit(traced, {"lib/core.py": FILES["lib/core.py"].replace("= 3", "= 4").replace("a + b", "a - b")})
    assert list(Listing(traced).reasons)[:2] == ["add", "limit"]


def test_audit_reports_the_failure_that_selection_would_have_skipped(project):
    project.write(
        {"test_a.py": check("import os", "'BRE' + 'AK' not in os.environ"), "README.md": ""}
    ).commit()
    edit(project, {"README.md": "More.\n"})
    run = project.run("--changed-since", "main", "--audit", env={"BREAK": "1"})
    assert run.code == 1
    assert "selection would have skipped test_a.py, where test_a.py::test_it failed" in run.output


def test_inputs_always_run_and_ignore_changes(project):
    settings = """
        [tool.testrunner]
        ignore-changes = ["assets/**"]
        [[tool.testrunner.rule]]
        match = ["test_build.py"]
        inputs = ["csrc/**"]
        [[tool.testrunner.rule]]
        match = ["test_smoke.py"]
        always-run = true
    """
    project.write(
        {
            "pyproject.toml": settings,
            **{f"test_{name}.py": check("", 1) for name in ("build", "smoke", "other")},
        }
    )
    project.commit()
    edit(project, {"assets/logo.bin": "", "csrc/kernel.cu": ""})
    assert Listing(project).selected == {"build", "smoke"}


def test_shards_with_different_local_traces_agree_and_main_feeds_them(original, tmp_path):
    store = ("--store", tmp_path / "store")
    one, two = copy(original, tmp_path / "one"), copy(original, tmp_path / "two", traces=False)

    def shards(*args):
        for project in (one, two):
            edit(project, {"lib/core.py": FILES["lib/core.py"].replace("a + b", "a - b")})
        listings = [
            Listing(p, "--changed-since", "main", "--shard", i, 2, *args) for i, p in enumerate((one, two), 1)
        ]
        return sorted(name for listing in listings for name in listing.selected)

    main = copy(original, tmp_path / "main", traces=False)
    assert shards() == sorted(CORE | ANY_LIB)
    for index in (1, 2):
        assert main.run("--record", "--shard", index, 2, *store).code == 0
    assert shards(*store) == ["add"]


@pytest.mark.parametrize("has_traces", [True, False], ids=["traces", "graph"])
@pytest.mark.thorough(but=1)
def test_a_submodule_that_only_another_test_module_imports(tmp_path, has_traces):
    files = {
        "app/__init__.py": "",
        "app/extra.py": "def one():\n    return 1\n",
        "test_lends.py": check("import app.extra", 1),
        "test_borrows.py": check("import app", "app.extra.one() == 1"),
        "app/prose.py": "'See app.extra.'\n",
        "test_alias.py": check("import app as a", "a.extra.one() == 1"),
        "test_other.py": check("import app.prose", 1),
    }
    original = recorded(tmp_path / "project", files)
    for index, changes in enumerate(
        [{"app/extra.py": ("1", "2")}, {"test_lends.py": (".extra", "")}, {"test_lends.py": None}]
    ):
        project = copy(original, tmp_path / f"copy{index}", has_traces)
        edit(project, changes)
        run = project.run("--changed-since", "main", "--continue-through-error")
        assert run.outcomes["test_borrows.py::test_it"] == run.outcomes["test_alias.py::test_it"] == "failed"
        assert "test_other.py" not in run.modules


@pytest.mark.parametrize("has_traces", [True, False], ids=["traces", "graph"])
def test_the_same_for_a_submodule_of_a_library(tmp_path, has_traces):
    files = {
        "test_lends.py": check("import wsgiref.util", 1),
        "test_borrows.py": check("import wsgiref", "wsgiref.util"),
    }
    project = copy(recorded(tmp_path / "project", files), tmp_path / "copy", has_traces)
    edit(project, {"test_lends.py": None})
    assert project.run("--changed-since", "main").outcomes == {"test_borrows.py::test_it": "failed"}


@pytest.mark.parametrize("has_traces", [True, False], ids=["traces", "graph"])
@pytest.mark.parametrize("change", [(".extra", ""), None], ids=["edited", "deleted"])
@pytest.mark.thorough(but=1)
def test_the_module_that_imports_it_may_have_any_name_and_place(tmp_path, has_traces, change):
    files = {
        "pyproject.toml": '[tool.pytest.ini_options]\npython_files = ["test_*.py", "checks.py"]\n',
        "app/__init__.py": "def later():\n    import app.extra\n",
        "app/extra.py": "",
        "other/checks.py": check("import app.extra", 1),
        "tests/test_borrows.py": check("import app", "app.extra"),
    }
    project = copy(recorded(tmp_path / "project", files), tmp_path / "copy", has_traces)
    edit(project, {"other/checks.py": change})
    assert "borrows" in Listing(project).selected
    assert "borrows" in Listing(project, "--determine-from", "-", stdin="other/checks.py").selected


def test_a_new_test_file_selects_only_itself_though_its_folder_could_not_be_imported(project):
    test = "def test_it():\n    try: import unit\n    except ImportError: pass"
    project.write({"tests/unit/test_a.py": test}).commit()
    assert project.run("--changed").code == 0
    run = project.write({"tests/unit/test_b.py": "def test_it(): pass"}).run("--changed")
    assert list(run.outcomes) == ["tests/unit/test_b.py::test_it"]
