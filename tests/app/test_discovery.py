"""Listing a project's modules gives pytest's result, or says why it cannot."""

import sys

import pytest

PASS = "def test_it(): pass"
FAIL = "def test_it(): assert False"
ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def test_pyargs_name_packages_and_modules(project, isolation):
    options = "[pytest]\npythonpath = src\naddopts = --pyargs\ntestpaths = shop.cart shop.till shop.test_top"
    modules = ["src/shop/cart/test_v.py", "src/shop/till/test_v.py", "src/shop/test_top.py"]
    packages = dict.fromkeys(["src/shop/cart/__init__.py", "src/shop/till/__init__.py"], "")
    project.write({"pytest.ini": options, "src/shop/test_unnamed.py": FAIL, **packages})
    run = project.write(dict.fromkeys(modules, PASS)).run(*isolation)
    assert (run.code, run.outcomes) == (0, {f"{module}::test_it": "passed" for module in modules})


@pytest.mark.parametrize("rule", ["", "[[tool.testrunner.rule]]\nmatch = ['tests']\ncwd = 'tests'"])
def test_a_configuration_file_in_a_selected_folder_sets_the_rootdir(project, rule):
    module = """
        def test_root(request): assert request.config.rootpath.name == "tests"
        def test_live(): assert False
        def test_other(): pass
    """
    options = "[pytest]\naddopts = --deselect=test_a.py::test_live"
    project.write({"pyproject.toml": rule, "tests/pytest.ini": options, "tests/test_a.py": module})
    run = project.run("tests", "--exclude", "tests/test_a.py::test_other")
    assert (run.code, run.outcomes) == (0, {"tests/test_a.py::test_root": "passed"})


def test_hooks_that_refuse_an_empty_session_see_none(project):
    guards = """
        import pytest

        def pytest_collection_modifyitems(items):
            if not items: raise pytest.UsageError("nothing was collected")
        def pytest_collection_finish(session):
            assert session.items
        def pytest_sessionfinish(session):
            if not session.testscollected: pytest.exit("nothing ran", 4)
    """
    run = project.write({"conftest.py": guards, "test_a.py": PASS}).run()
    assert (run.code, run.by_name) == (0, {"test_it": "passed"})


@pytest.mark.parametrize(
    ("args", "ran"),
    [
        ("--model TestNet.test_x", {"test_x", "test_y"}),
        ("--model TestNet.test_x TestNet.test_x", {"test_x"}),
        ("--model=TestNet.test_x -v TestNet.test_y", {"test_y"}),
    ],
)
def test_pytests_parser_tells_the_name_of_a_case_from_an_options_value(project, args, ran):
    module = """
        class TestNet:
            def test_x(self, request): assert request.config.getoption("model") == "TestNet.test_x"
            def test_y(self): pass
    """
    conftest = "def pytest_addoption(parser): parser.addoption('--model')"
    project.write({"pytest.ini": "[pytest]\ntestpaths = a/b", "a/b/conftest.py": conftest})
    run = project.write({"a/b/test_a.py": module, "test_unlisted.py": "import absent"}).run(
        "--", *args.split()
    )
    assert (run.code, set(run.by_name)) == (0, ran)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere file names are always read as UTF-8")
def test_a_locale_that_misreads_a_modules_name_is_named(project):
    project.write({"test_é.py": PASS, "test_a.py": "def test_it(): assert not 'é'"})
    run = project.run("--shard", 1, 2, env=ASCII_LOCALE)
    assert run.code == 2 and "test_\\xc3\\xa9.py" in run.stderr and "LC_ALL=C.UTF-8" in run.stderr
    assert project.run("test_a.py", env=ASCII_LOCALE).by_name == {"test_it": "failed"}
    assert project.run("test_é.py", env={**ASCII_LOCALE, "PYTHONUTF8": "1"}).code == 0


def test_packages_that_collide_get_pytests_message(project):
    for name in "ab":
        project.write({f"{name}/tests/{file}": "" for file in ("__init__.py", "conftest.py")})
        project.write({f"{name}/tests/test_{name}.py": PASS})
    run = project.write({"c/test_c.py": PASS}).run("--continue-through-error", "--", "-x")
    assert run.modules == {"a/tests/test_a.py", "b/tests", "c/test_c.py"}
    assert run.code == 1 and "ImportPathMismatchError" in run.cases["b/tests"].reason
    assert "a/tests/conftest.py" in run.stdout


def test_a_pattern_that_fits_no_module_is_named(project):
    rule = "[[tool.testrunner.rule]]\nmatch = ['test_a.py', 'test_b', 'test_gone.py']\nserial = true"
    project.write({"pyproject.toml": rule, "test_a.py": PASS, "test_b.py": PASS})
    run = project.run()
    assert run.code == 0 and "No module fits 'test_gone.py' in" in run.stdout
    assert "No module fits" not in project.run("test_a.py").stdout


def test_a_module_that_skips_itself_is_no_match_for_a_filter(project):
    optional = "import pytest\npytest.importorskip('absent')\n" + PASS
    project.write({"test_a.py": PASS, "test_optional.py": optional})
    assert [project.run(*flags).code for flags in (["-m", "sloww"], ["-k", "test_it"])] == [5, 0]
    shards = [project.run("--shard", index, 2, "-k", "typo") for index in (1, 2)]
    assert [shard.code for shard in shards] == [0, 0]
    assert project.run("merge", *(shard.report for shard in shards)).code == 5


@pytest.mark.parametrize("hiding", [{"PYTEST_ADDOPTS": "-k one"}, {"QUICK": "1"}])
def test_a_failure_is_remembered_until_its_case_runs_or_is_gone(project, hiding):
    conftest = """
        import os
        def pytest_collection_modifyitems(items):
            if "QUICK" in os.environ: del items[1:]
    """
    one = "def test_one(): pass\n"
    project.write({"conftest.py": conftest, "test_a.py": one + "def test_two(): assert False"}).run()
    assert project.run(env=hiding).by_name == {"test_one": "passed"}
    assert project.run("--lf").by_name == {"test_two": "failed"}
    project.write({"test_a.py": one}).run()
    assert project.run("--lf").by_name == {"test_one": "passed"}


def test_a_torch_that_cannot_be_imported_fails_what_needs_its_answer(project):
    rules = """
        [[tool.testrunner.rule]]
        match = ["test_backend.py"]
        backends = ["gloo", "nccl"]
        [[tool.testrunner.rule]]
        match = ["test_gpu.py"]
        gpus = 1
    """
    marked = "import pytest\n@pytest.mark.distributed\ndef test_it(dist): pass"
    project.write({"pyproject.toml": rules, "torch.py": "raise OSError('libcudnn.so is missing')"})
    project.write({"test_backend.py": PASS, "test_gpu.py": PASS, "test_marked.py": marked, "test_a.py": PASS})
    run = project.run("--continue-through-error")
    failed = {name for name, case in run.cases.items() if case.blocks and "libcudnn.so" in case.reason}
    assert (run.code, run.outcomes.keys() - failed, len(failed)) == (1, {"test_a.py::test_it"}, 4)
    assert "SKIP" not in run.stdout


def test_tests_may_be_named_after_the_dashes_or_before_them(project):
    project.write({"test_a.py": f"{PASS}\ndef test_other(): 1 / 0", "test_b.py": FAIL})
    assert project.run("--", "test_a.py::test_it").outcomes == {"test_a.py::test_it": "passed"}
    both = project.run("test_a.py::test_it", "--", "test_b.py")
    assert both.code == 2 and "test_b.py. Give it before `--`" in both.stderr
