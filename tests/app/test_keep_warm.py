"""--keep-warm spares later commands their imports, and changes nothing else."""

import signal
import stat
import sys

import pytest
import rank_faults
from selecting import check, edit
from support import is_running, wait_for

TEST = {"test_a.py": check("import heavy, calc", "heavy.VALUE == calc.VALUE"), "calc.py": "VALUE = 1\n"}


def test_later_commands_import_no_library_and_see_each_edit(warm):
    warm.write(TEST | {"test_b.py": check("import heavy", 1)})
    assert warm.warm_run().code == 0
    imports = warm.imports
    (folder,) = warm.home.glob("tmp/testrunner-warm-*")
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert not any(each.net_connections("inet") for each in warm.servers())

    edit(warm, {"calc.py": ("1", "2")})
    assert warm.run("--keep-going").outcomes == {
        "test_a.py::test_it": "failed",
        "test_b.py::test_it": "passed",
    }
    edit(warm, {"pyproject.toml": ("pythonpath", "addopts = '--ignore test_a.py'\npythonpath")})
    assert warm.run().modules == {"test_b.py"}
    warm.write({"conftest.py": "import heavy\nheavy.VALUE = 2\n"})
    assert warm.run("test_a.py", "-s").code == 0
    assert warm.imports == imports

    assert warm.run("--keep-warm", "0").code == 0
    warm.await_clean()


def test_each_command_brings_its_variables_folder_and_input(warm):
    seen = "print('seen', heavy.MODE, os.environ.get('OTHER'), os.environ.get('FIRST'), input()) or 1"
    warm.write({"sub/test_a.py": check("import heavy, os", seen)})
    assert "seen None None 1 a" in warm.warm_run("-s", stdin="a\n", env={"FIRST": "1"}).stdout
    imports = warm.imports

    assert (
        "seen None 2 None b"
        in warm.warm_run("-s", "test_a.py", cwd="sub", stdin="b\n", env={"OTHER": "2"}).stdout
    )
    assert warm.imports == imports
    assert "seen 3 None None c" in warm.warm_run("-s", stdin="c\n", env={"HEAVY_MODE": "3"}).stdout


def test_an_edited_or_hidden_library_is_imported_again(warm):
    warm.write(TEST)
    warm.warm_run()
    edit(warm, {"../site-packages/heavy.py": ("VALUE = 1", "VALUE = 22")})
    assert warm.warm_run().code == 1

    warm.write({"heavy.py": "VALUE = 1\n"})
    assert warm.warm_run().code == 0


@pytest.mark.parametrize("order", ["{set}\nimport heavy", "import heavy\n{set}"])
@pytest.mark.thorough(but=1)
def test_a_conftest_that_sets_what_a_library_reads_gets_warm_too(warm, order):
    conftest = "import os\n" + order.format(set="os.environ['HEAVY_MODE'] = 'x'")
    expected = "'x'" if order.startswith("{") else None
    warm.write({"conftest.py": conftest, "test_a.py": check("import heavy", f"heavy.MODE == {expected}")})
    assert [warm.warm_run().code for _ in range(2)] == [0, 0]
    imports = warm.imports

    assert warm.warm_run().code == 0
    assert warm.imports == imports


@pytest.mark.parametrize(
    ("victim", "number"), [("cli.daemon", signal.SIGSTOP), ("", signal.SIGKILL), ("kept", signal.SIGKILL)]
)
@pytest.mark.thorough(but=1)
def test_a_dead_or_stuck_server_costs_only_a_cold_start(warm, victim, number):
    warm.write(TEST)
    warm.warm_run()
    for process in warm.servers(victim):
        process.send_signal(number)

    assert warm.run("--keep-warm", "2m").by_name == {"test_it": "passed"}
    if number == signal.SIGKILL:
        warm.await_restocking()
        imports = warm.imports
        assert warm.run().code == 0 and warm.imports == imports


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
@pytest.mark.thorough(but=1)
def test_a_signal_to_the_caller_ends_the_jobs(warm, number, code):
    pid = warm.home / "pid"
    warm.write(
        {
            "test_a.py": check(
                "import os, time",
                f"print(os.getpid(), file=open({str(pid)!r}, 'w'), flush=True) or time.sleep(60)",
            )
        }
    )
    process, report = warm.start("--keep-warm", "1s")
    job = int(wait_for(lambda: pid.exists() and pid.read_text()))
    process.send_signal(number)

    assert warm.finish(process, report).code == code
    wait_for(lambda: not is_running(job))
    warm.await_clean()


def test_it_works_under_pytest_and_as_a_setting(warm):
    warm.write(TEST)
    command = f"{sys.executable} -m pytest -p testrunner.pytest_plugin --testrunner"
    assert warm.shell(f"{command} --keep-warm 2m", **warm.variables).returncode == 0
    warm.await_restocking()
    imports = warm.imports
    edit(warm, {"calc.py": ("1", "2")})

    assert "1 failed" in warm.shell(command, **warm.variables).stdout
    assert warm.imports == imports
    warm.write({"pyproject.toml": "[tool.testrunner]\nkeep-warm = 'soon'\n"})
    assert "keep-warm" in warm.run().stderr


@rank_faults.needs_torch
@pytest.mark.thorough
def test_ranks_are_forked_from_the_kept_server(warm):
    ranked = """
        import heavy, pytest, torch, calc

        @pytest.mark.distributed(world_size=2)
        def test_sum(dist):
            torch.distributed.all_reduce(total := torch.ones(1))
            assert total == 2 * calc.VALUE
    """
    warm.write({"calc.py": "VALUE = 1", "test_sum.py": ranked})
    assert warm.warm_run().code == 0
    imports = warm.imports
    edit(warm, {"calc.py": ("1", "2")})

    assert warm.run().by_name == {"test_sum[gloo]": "failed"}
    assert warm.imports == imports
