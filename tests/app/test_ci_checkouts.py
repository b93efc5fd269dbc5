"""Which checkouts on CI feed the shared history, and what is said about the others."""

import json
import os

import pytest
from support import environment

from testrunner.app.workspace import Workspace
from testrunner.history import runs
from testrunner.history.store import open_store

GITHUB = {"GITHUB_REF": "refs/heads/main", "GITHUB_SHA": "HEAD", "GITHUB_EVENT_NAME": "push"}
GITLAB = {"CI_COMMIT_BRANCH": "develop", "CI_COMMIT_SHA": "HEAD", "CI_DEFAULT_BRANCH": "develop"}
BUILDKITE = {"BUILDKITE_BRANCH": "main", "BUILDKITE_COMMIT": "HEAD", "BUILDKITE_PULL_REQUEST": "false"}
CIRCLE = {"CIRCLE_BRANCH": "main", "CIRCLE_SHA1": "HEAD"}
JENKINS = {"JENKINS_URL": "set", "GIT_BRANCH": "origin/main", "GIT_COMMIT": "HEAD"}
BUILDS = [
    *((service, "") for service in (GITHUB, GITLAB, BUILDKITE, CIRCLE, JENKINS)),
    (JENKINS | {"BRANCH_NAME": "develop", "BRANCH_IS_PRIMARY": "true"}, ""),
    (GITHUB | {"GITHUB_EVENT_NAME": "workflow_run", "GITHUB_SHA": "f" * 40}, "CI names the commit ffff"),
    (GITHUB | {"GITHUB_EVENT_NAME": "pull_request_target"}, "pull request"),
    (GITHUB | {"GITHUB_REF": "refs/pull/1/merge"}, "pull request"),
    (GITHUB | {"GITHUB_REF": "refs/heads/topic"}, "on topic, and `history-branch` is main"),
    (GITLAB | {"CI_MERGE_REQUEST_IID": "1"}, "pull request"),
    (BUILDKITE | {"BUILDKITE_PULL_REQUEST": "1"}, "pull request"),
    (CIRCLE | {"CIRCLE_PR_NUMBER": "1"}, "pull request"),
    (JENKINS | {"CHANGE_ID": "1"}, "pull request"),
]
WHEN_DETACHED = [
    (GITHUB | {"GITHUB_SHA": ""}, "HEAD is detached"),
    (GITHUB | {"GITHUB_REF": "refs/tags/main"}, "HEAD is detached"),
    ({"CI": "true"}, "HEAD is detached"),
]


@pytest.mark.parametrize("detached", [False, True])
def test_only_the_commit_that_ci_names_for_the_history_branch_is_uploaded(project, monkeypatch, detached):
    """A checkout that is on `main` by git's word may still be that of a fork's pull request."""
    head = project.commit()
    if detached:
        project.git("switch", "-q", "--detach")
    for variables, reason in BUILDS + WHEN_DETACHED * detached:
        given = {name: value.replace("HEAD", head) for name, value in variables.items()}
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", environment(**given))
            why = Workspace.open(project.root).why_no_upload
        assert reason in why and bool(reason) == bool(why), variables


def test_githubs_default_branch_is_uploaded_and_another_commit_says_why_not(project, tmp_path):
    head = project.write({"test_a.py": "def test(): pass"}).commit()
    project.git("switch", "-qc", "develop")
    project.git("update-ref", "refs/remotes/origin/main", head)
    (event := tmp_path / "event.json").write_text(json.dumps({"repository": {"default_branch": "develop"}}))
    env = {"GITHUB_REF": "refs/heads/develop", "GITHUB_SHA": head, "GITHUB_EVENT_PATH": str(event)}
    flags = ("--store", tmp_path / "store", "--history-key", "key")
    assert "not uploaded" not in project.run(*flags, env=env).output
    other = project.commit("a pull request")
    said = " ".join(project.run(*flags, env=env).output.split())
    assert f"not uploaded to the shared history: the checkout is at {other[:12]}" in said
    stored = runs.read_runs(open_store("store", tmp_path), "key", None)
    assert [(each.branch, each.commit) for each in stored] == [("develop", head)]


def test_a_repository_that_git_refuses_is_not_taken_for_none(project, tmp_path):
    project.write({"test_a.py": "def test(): pass"}).commit()
    env = {"GIT_TEST_ASSUME_DIFFERENT_OWNER": "1", "GIT_CONFIG_NOSYSTEM": "1"}
    commands = {
        (): 0,
        ("--shard", 1, 2, "--store", tmp_path / "store"): 3,
        ("--changed-since", "main"): 3,
        ("plan", "--shards", 2): 3,
    }
    for arguments, code in commands.items():
        run = project.run(*arguments, env=env)
        assert run.code == code, run.output
        assert "dubious ownership" in run.stderr and f"--add safe.directory {project.root}" in run.stderr
    assert not list(tmp_path.glob("store/pins/*"))


def test_a_plan_must_fit_githubs_matrix(project, tmp_path):
    project.write({"test_a.py": "def test(): pass"})
    run = project.run(
        "plan", "--shards", 300, "-o", "plan.json", env={"GITHUB_OUTPUT": str(tmp_path / "out")}
    )
    assert (run.code, "GitHub's limit of 256" in run.stderr) == (2, True), run.output
    assert not (project.root / "plan.json").exists()
