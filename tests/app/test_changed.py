"""--changed runs what has not passed on exactly this code, in a project without git."""

import os
import sqlite3

import pytest
from selecting import Listing, check, edit, short
from support import wait_for

FILES = {
    "pyproject.toml": "[tool.pytest.ini_options]\npythonpath = ['.']\n",
    "calc.py": "def one():\n    return 1\n\ndef two():\n    return 2\n",
    "test_one.py": check("import calc", "calc.one() == 1"),
    "test_two.py": check("import calc", "calc.two() == 2"),
}


def ran(project, *args, code=0, **settings):
    run = project.run("--changed", "--keep-going", *args, **settings)
    assert run.code == code, run.output
    return set(map(short, run.modules))


def test_an_edit_runs_its_users_and_an_undo_runs_nothing(project):
    project.write(FILES)
    assert ran(project) == {"one", "two"}

    edit(project, {"calc.py": ("return 2", "return 3")})
    run = project.run("--changed")
    assert run.by_name == {"test_it": "failed"}
    assert [(each.name, each.step) for each in run.record.omissions] == [("test_one.py", "unchanged")]
    assert "1 job unchanged" in run.stdout and "1 passed" not in run.stdout
    assert ran(project, code=1) == {"two"}

    edit(project, {"calc.py": ("return 3", "return 2")})
    assert ran(project) == set()
    assert "does not run" in project.run("why", "test_two.py", "--changed").stdout


def test_with_nothing_changed_pytest_is_not_started_but_a_new_module_is_found(project):
    counter = project.root.parent / "starts"
    project.write({**FILES, ".gitignore": "made/\n", "made/README": ""})
    project.write({"conftest.py": f"open({str(counter)!r}, 'a').write('x')\n"})
    command = "python -m testrunner --changed"
    assert project.shell(command).returncode == 0
    starts = counter.read_text()

    assert project.shell(command).stdout.strip() == "Nothing to run: 2 jobs unchanged"
    assert counter.read_text() == starts

    project.write({"made/test_made.py": check("", False)})
    assert project.shell(command).returncode == 1


def test_the_last_failure_starts_first_and_then_the_module_named_after_the_edit(project):
    project.write(FILES | {f"test_{name}.py": FILES["test_one.py"] for name in ("a", "calc", "z")})
    project.write({"test_two.py": check("", False)})
    ran(project, code=1)
    edit(project, {"calc.py": ("return 1", "return 0 + 1")})

    assert list(Listing(project, "--changed").reasons)[:2] == ["two", "calc"]


def test_a_changed_import_is_checked_once(project):
    project.write(FILES)
    ran(project)
    edit(project, {"calc.py": ("def one", "UNUSED = 1\ndef one")})

    assert len(ran(project)) == 1
    assert ran(project) == set()


@pytest.mark.parametrize(
    "flags", [["-k", "it"], ["test_one.py::test_it"], ["--deselect", "test_one.py::test_other"]]
)
@pytest.mark.thorough(but=1)
def test_a_filtered_run_is_not_remembered(project, flags):
    project.write({"test_one.py": "def test_it(): ...\ndef test_other(): ...\n"})
    assert ran(project, *flags) == ran(project, *flags) == {"one"}


def test_a_pass_on_retry_is_not_remembered_and_a_failure_undoes_an_earlier_pass(project):
    marks = project.root.parent / "marks"
    project.write(
        {"test_one.py": check("import os", f"not os.path.exists(m := {str(marks)!r}) or os.remove(m)")}
    )
    marks.touch()
    assert ran(project, "--retries", 1) == ran(project, "--retries", 1) == {"one"}
    assert ran(project) == set()

    for flags in (["--changed", "--run-all"], ["--changed", "-k", "it"], []):
        marks.touch()
        assert project.run(*flags).code == 1
        assert ran(project) == {"one"}


@pytest.mark.parametrize(
    ("condition", "change"),
    [
        ("open('data/a').read() == '1'", {"data/a": "2"}),
        ("os.listdir('data') == ['a']", {"data/b": ""}),
        ("os.path.exists('data/a')", {"data/a": None}),
    ],
    ids=["edited", "added", "deleted"],
)
def test_a_job_whose_input_changes_while_it_runs_is_not_remembered(project, condition, change):
    gate = project.root.parent / "gate"
    waiting = (
        f"    open({str(gate)!r}, 'w')\n    while os.path.exists({str(gate)!r}):\n        time.sleep(0.01)\n"
    )
    project.write({"data/a": "1", "test_one.py": check("import os, time", condition) + waiting})
    started = project.start("--changed")
    wait_for(gate.exists)
    edit(project, change)
    gate.unlink()
    assert project.finish(*started).code == 0

    assert ran(project, code=1) == {"one"}


def test_what_a_test_writes_is_no_change_but_an_edit_of_its_golden_file_is(project):
    golden = """
        import os, pathlib

        def test_it():
            pathlib.Path("log.txt").write_text(str(os.getpid()))
            assert pathlib.Path("log.txt").read_text()
            if not (golden := pathlib.Path("golden.txt")).exists():
                golden.write_text("1")
            assert golden.read_text() == "1"
    """
    project.write({"test_one.py": golden})
    assert [ran(project) for _ in range(3)] == [{"one"}, {"one"}, set()]

    project.write({"golden.txt": "2"})
    assert ran(project, code=1) == {"one"}


def test_bytecode_from_the_same_second_is_not_used(project):
    project.write(FILES)
    ran(project)
    status = (project.root / "calc.py").stat()
    edit(project, {"calc.py": ("return 2", "return 3")})
    os.utime(project.root / "calc.py", ns=(status.st_atime_ns, status.st_mtime_ns))

    assert ran(project, code=1) == {"two"}


def test_a_coverage_threshold_is_not_held_against_a_part_of_the_suite(project):
    project.write(FILES | {".coveragerc": "[run]\ninclude = calc.py\n[report]\nfail_under = 100\n"})
    project.write({"htmlcov/.gitignore": "*"})
    ran(project, "--coverage")
    edit(project, {"calc.py": ("return 2", "return 1 + 1")})

    assert ran(project, "--coverage") == {"two"}


def test_a_damaged_database_costs_one_run(project):
    project.write(FILES)
    ran(project)
    (database,) = project.root.glob(".testrunner/cache/passes*.sqlite")
    with sqlite3.connect(database) as connection:
        connection.execute("UPDATE recordings SET body = x'c1'")
    connection.close()

    assert [ran(project), ran(project)] == [{"one", "two"}, set()]
