"""What makes a worker's checkout and packages the same as the runner's, on real repositories."""

import json
import os
import shutil

import pytest
from support import Project

from testrunner.errors import RunnerError
from testrunner.execution.cluster import environment_check

MODULES = ["test_a.py"]


@pytest.fixture
def runner(tmp_path):
    """A project in a subfolder of its repository, with links, an odd name and a tracked file that is ignored."""
    top = Project(tmp_path / "runner").write(
        {"app/test_a.py": "A", "app/é b.txt": "B", "app/kept.log": "C", "lib/shared.py": "D"}
    )
    for name, target in {
        "link": "test_a.py",
        "folder": "../lib",
        "dangling": "gone",
        "out": "new.log",
    }.items():
        (top.root / "app" / name).symlink_to(target)
    top.commit()
    top.write({"app/.gitignore": "*.log\n.testrunner/\n"}).commit()
    return top


def refusal(runner, worker, outputs=(), environ=os.environ):
    original = environment_check.describe(runner.root / "app", MODULES, outputs)
    root = environment_check.locate(
        original, MODULES, {environment_check.CHECKOUT_VARIABLE: str(worker.root)}
    )
    try:
        environment_check.verify(original, root, environ)
    except RunnerError as error:
        return str(error)
    return ""


@pytest.mark.parametrize("repository", [True, False])
def test_content_decides_with_or_without_a_repository(runner, tmp_path, repository):
    worker = runner.clone(tmp_path / "worker")
    if not repository:
        shutil.rmtree(worker.root / ".git")
    worker.write({"app/new.log": "", "app/__pycache__/a.pyc": "", "app/.coverage": ""})
    runner.write({"app/reports/run.json": ""})
    assert refusal(runner, worker, [runner.root / "app/reports"]) == ""

    runner.write({"lib/shared.py": "changed"}).commit()
    (worker.root / "app/é b.txt").unlink()
    worker.write({"app/conftest.py": ""})
    named = "../lib/shared.py differs, conftest.py is only on the worker, reports/run.json is missing"
    assert f"{named}, é b.txt is missing" in refusal(runner, worker)

    worker.write({"lib/shared.py": "changed", "app/é b.txt": "B", "app/reports/run.json": ""})
    runner.write({"app/conftest.py": ""})
    assert refusal(runner, worker) == ""


def test_a_change_that_git_is_told_to_overlook_counts(runner, tmp_path):
    worker = runner.clone(tmp_path / "worker")
    worker.git("update-index", "--assume-unchanged", "lib/shared.py")
    assert "../lib/shared.py differs" in refusal(runner, worker.write({"lib/shared.py": "changed"}))


def test_submodules_count(runner, tmp_path):
    library = Project(tmp_path / "library").write({"code.py": "1"})
    library.commit()
    submodule = "-c", "protocol.file.allow=always", "submodule"
    runner.git(*submodule, "add", str(library.root), "app/vendor")
    runner.commit()
    worker = runner.clone(tmp_path / "worker")
    assert "vendor/code.py is missing" in refusal(runner, worker)
    worker.git(*submodule, "update", "--init")
    assert refusal(runner, worker) == ""
    assert "vendor/code.py differs" in refusal(runner, worker.write({"app/vendor/code.py": "2"}))


def test_an_editable_install_must_lead_into_the_worker_s_own_checkout(runner, tmp_path, monkeypatch):
    def installed(name, project):
        origin = json.dumps({"url": (project.root / "app").as_uri(), "dir_info": {"editable": True}})
        files = {"app-1.dist-info/direct_url.json": origin, "app-1.dist-info/RECORD": ""}
        return str(Project(tmp_path / name).write(files).root)

    worker = runner.clone(tmp_path / "worker")
    monkeypatch.setenv("PYTHONPATH", installed("here", runner))
    assert "app is 1 (editable elsewhere) there" in refusal(runner, worker)
    assert refusal(runner, worker, environ={**os.environ, "PYTHONPATH": installed("there", worker)}) == ""


def test_a_worker_without_the_project_is_told_how_to_find_it(runner, tmp_path):
    with pytest.raises(RunnerError, match="Start it in one, or set TESTRUNNER_CHECKOUT"):
        refusal(runner, Project(tmp_path / "empty"))
