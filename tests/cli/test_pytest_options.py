"""pytest's options and the project's own need no `--`, and no short flag silently means something else."""

import re

import pytest

from testrunner.cli.options import parse, run_parser
from testrunner.errors import UsageError

FILES = {
    "tests/conftest.py": """
        def pytest_addoption(parser):
            parser.addoption("--runslow", action="store_true")
            parser.addoption("--device")
    """,
    "tests/test_a.py": "def test_it(request):\n    assert request.config.getoption('runslow')",
    "tests/test_b.py": "def test_it(request):\n    assert request.config.getoption('device') == 'test_a'",
}


@pytest.mark.parametrize(
    ("typed", "ours", "theirs"),
    [
        ("-xvs", {"maxfail": 1, "verbose": 1, "no_capture": True}, "--maxfail=1"),
        ("-x test_nn -q", {"exclude": ["test_nn"]}, "-q"),
        ("-l -x", {"last": None}, "-l --maxfail=1"),
        ("-l test_nn -c", {"last": "test_nn", "coverage": True}, ""),
        ("-c tox.ini", {"coverage": False}, "-c tox.ini"),
        ("-pt -pno:randomly test_a", {"pytest": True, "selectors": ["test_a"]}, "-pno:randomly"),
        (
            "-ra test_a --tb=short test_b -j2",
            {"selectors": ["test_a", "test_b"], "jobs": 2},
            "-ra --tb=short",
        ),
    ],
)
def test_whose_each_word_is(typed, ours, theirs):
    options = parse(run_parser(), typed.split())
    assert {name: getattr(options, name) for name in ours} == ours
    assert [word for group in options.pytest_options for word in group] == theirs.split()


@pytest.mark.parametrize(
    ("flag", "names"), [("-x", "--exclude.*--exitfirst"), ("-l", "--last.*--showlocals")]
)
def test_a_short_flag_before_a_path_is_refused(flag, names):
    with pytest.raises(UsageError, match=names):
        parse(run_parser(), [flag, __file__])


def test_a_file_of_arguments_stands_for_its_lines(tmp_path):
    (path := tmp_path / "args.txt").write_text("test_a\n-k\none or two\n")
    options = parse(run_parser(), [f"@{path}", "--", f"@{path}"])
    assert (options.selectors, options.keyword, options.passthrough) == (
        ["test_a"],
        "one or two",
        [f"@{path}"],
    )


def test_pytests_parser_says_which_words_are_values(project):
    project.write(FILES)
    for _ in ("asked", "cached"):
        assert project.run("--runslow", "test_a").outcomes == {"tests/test_a.py::test_it": "passed"}
        run = project.run("--device", "test_a", "tests/test_b.py", "-W", "error")
        assert run.outcomes == {"tests/test_b.py::test_it": "passed"}


def test_an_option_that_nobody_knows_is_named_without_its_value(project):
    run = project.write(FILES).run("--shrad=hunter2", "test_a")
    assert run.code == 2 and "--shrad" in run.stderr and "'--shard'" in run.stderr
    assert "hunter2" not in run.output


def test_a_flag_that_the_project_defines_too_must_say_whose_it_is(project):
    conftest = (
        "def pytest_addoption(parser):\n    parser.getgroup('shop').addoption('--retries', default='0')"
    )
    case = "def test_it(request):\n    assert 0, request.config.getoption('retries')"
    project.write({"conftest.py": conftest, "test_a.py": case})
    refused = project.run("--retries=3")
    assert refused.code == 2 and "after `--`" in refused.stderr and "--testrunner-retries" in refused.stderr
    run = project.run("--testrunner-retries", 1, "--", "--retries=3")
    [result] = run.cases.values()
    assert (result.reason, len(result.earlier)) == ("AssertionError: 3", 1)


def test_collect_only_lists_the_selection(project):
    run = project.write(FILES).run("--co", "-q", "-x", "test_b")
    assert run.code == 0 and "test_a.py::test_it" in run.stdout and "test_b" not in run.stdout


@pytest.mark.parametrize(
    ("args", "setting", "failures"),
    [
        ([], "", 1),
        (["--maxfail", 3], "", 3),
        (["--keep-going"], "", 5),
        ([], "keep-going = true", 5),
        (["-n", 1, "-x"], "", 1),
    ],
)
def test_failures_are_counted_over_the_whole_run(project, args, setting, failures):
    project.write({f"test_{number}.py": "def test_it(): assert 0" for number in range(5)})
    project.write({"pyproject.toml": f"[tool.testrunner]\n{setting}"})
    assert list(project.run("-j", 1, *args).outcomes.values()).count("failed") == failures


def test_a_value_typed_in_a_subfolder_is_a_path_from_there(project):
    case = "def test_it(request):\n    assert open(request.config.getoption('data')).read() == 'here'"
    project.write(
        {
            "pytest.ini": "[pytest]\ntestpaths = suite",
            "suite/conftest.py": "def pytest_addoption(parser):\n    parser.addoption('--data')",
            "suite/test_a.py": case,
            "suite/sub/test_b.py": case,
            "suite/sub/d.txt": "here",
            "d.txt": "root",
            "other/test_c.py": "def test_it(): pass",
        }
    )
    expected = {"suite/test_a.py::test_it": "passed", "suite/sub/test_b.py::test_it": "passed"}
    assert project.run("--data", "d.txt", cwd="suite/sub").outcomes == expected
    assert "'root' == 'here'" in project.run("--tb=short", "--", "--data=d.txt", cwd="suite/sub").stdout
    run = project.run("test_a", "--data=../d.txt", cwd="other")
    assert run.code == 1 and re.search(
        r"\.\./suite/test_a.py::test_it --run-seed \S+ --data=../d.txt\n", run.stdout
    ), run.output
