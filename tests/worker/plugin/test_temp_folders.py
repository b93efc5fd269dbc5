"""Each process has its own folder for `tmp_path`, which is kept as pytest's settings say."""

import sys

import pytest

MODULE = """
    def test_passes(tmp_path): (tmp_path / f"{__name__}.passed").touch()
    def test_fails(tmp_path):
        (tmp_path / f"{__name__}.failed").touch()
        assert False
"""
ALL = ["test_a.failed", "test_a.passed", "test_b.failed", "test_b.passed"]


@pytest.fixture
def temp(project, tmp_path):
    project.write({"test_a.py": MODULE, "test_b.py": MODULE})
    (tmp_path / "temp").mkdir()
    return tmp_path / "temp"


def kept(folder):
    return sorted(path.name for path in folder.rglob("test_?.*") if path.is_file())


def test_jobs_do_not_empty_each_others_basetemp(project, temp):
    for _ in range(2):
        assert project.run("-n", 2, "--", f"--basetemp={temp}/scratch").code == 1
        assert kept(temp) == ALL


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("policy=all", ALL), ("policy=failed", ALL[::2]), ("policy=none", []), ("count=0", [])],
)
def test_the_retention_settings_say_what_is_kept(project, temp, setting, expected):
    project.run("-n", 2, "--", "-o", f"tmp_path_retention_{setting}", env={"TMPDIR": str(temp)})
    assert kept(temp) == expected
    assert len(list(temp.glob("pytest-of-*/pytest-[0-9]*"))) == bool(expected)


def test_the_last_runs_are_kept_and_count_like_pytests_own(project, temp):
    env = {"TMPDIR": str(temp)}
    project.write(
        {"pytest.ini": "[pytest]\ntmp_path_retention_count = 2", "test_c.py": "def test_it(): pass"}
    )
    project.shell(f"{sys.executable} -m pytest", **env)
    for selector in ("test_a.py", "test_b.py", "test_c.py"):  # the last needs no folder, and so evicts none
        project.run(selector, env=env)
    assert sorted(path.name for path in temp.glob("*/pytest-[0-9]*")) == ["pytest-1", "pytest-2"]
    assert kept(temp) == ALL and not list(temp.rglob(".lock"))


def test_other_sessions_spare_the_folder_of_a_run_in_progress(project, temp):
    module = """
        import subprocess, sys

        def test_it(tmp_path):
            subprocess.run([sys.executable, "-m", "pytest", "-o", "tmp_path_retention_count=1", "test_a.py"])
            assert tmp_path.exists()
    """
    assert project.write({"test_c.py": module}).run("test_c.py", env={"TMPDIR": str(temp)}).code == 0
    assert kept(temp) == ALL[:2]


def test_what_jobs_share_in_basetemp_does_not_reach_the_next_run(project):
    case = """
        def test_it(tmp_path_factory):
            (tmp_path_factory.getbasetemp().parent / "built").mkdir()
    """
    project.write({"test_a.py": case, "scratch/mine.txt": ""})
    assert [project.run("--basetemp=scratch").code for _ in range(2)] == [0, 0]
    assert len(list(project.root.glob("scratch/pytest-[0-9]*/built"))) == 1
    assert (project.root / "scratch/mine.txt").exists()
