"""Questions to git about the checkout that holds the project."""

import os
import subprocess
from pathlib import Path

from testrunner.errors import RunnerError, shortage
from testrunner.model import Value
from testrunner.project.ci_build import Build


class GitError(RunnerError):
    """git is missing, or refused a command."""


def run(folder: Path, *args: str, stdin: bytes = b"") -> bytes:
    try:
        command = ["git", "--no-optional-locks", *args]
        env = {**os.environ, "LANGUAGE": "en"}  # `checkout` tells git's errors apart by their words
        done = subprocess.run(command, cwd=folder, env=env, input=stdin, capture_output=True, check=False)
    except OSError as error:
        # Callers take a GitError to mean that there is no repository, which a lack of descriptors does not show.
        raise shortage(error) or GitError(f"cannot run git: {error.strerror}. Install git.") from None
    if done.returncode:
        raise GitError(f"git {' '.join(args)}: {os.fsdecode(done.stderr).strip() or 'failed'}")
    return done.stdout


def ask(folder: Path, *args: str) -> str:
    """Return the stripped output of a git command, or "" if it fails."""
    try:
        return os.fsdecode(run(folder, *args)).strip()
    except GitError:
        return ""


def paths(folder: Path, command: str, *args: str) -> list[str]:
    """The paths that a listing command prints."""
    return [os.fsdecode(name) for name in run(folder, command, "-z", *args).split(b"\0") if name]


class Checkout(Value, frozen=True):
    """The state of a git checkout. All fields are empty outside a repository."""

    commit: str = ""
    branch: str = ""
    clean: bool = False  # no tracked file differs from the commit
    objection: str = ""  # why a commit on CI has no branch
    refusal: str = ""  # git's own words, where there is a repository that it will not read


def checkout(folder: Path, build: Build | None) -> Checkout:
    try:
        status = run(folder, "status", "--porcelain=v2", "--branch", "--untracked-files=no")
    except GitError as error:
        is_absent = any(words in str(error) for words in ("not a git repository (or any", "cannot run git"))
        return Checkout(refusal="" if is_absent else " ".join(str(error).partition(": ")[2].split()))
    lines = os.fsdecode(status).splitlines()
    headers = dict(line[2:].split(" ", 1) for line in lines if line.startswith("# "))
    if (commit := headers.get("branch.oid", "(initial)")) == "(initial)":
        return Checkout()
    branch, objection = headers["branch.head"].replace("(detached)", ""), ""
    if build:
        objection = build.objection(commit, detached=not branch)
        branch = "" if objection else (build.commit and build.branch) or branch
    return Checkout(commit, branch, len(headers) == len(lines), objection)


def default_base(folder: Path, default_branch: str) -> str:
    """The remote's default branch, else main or master; nothing where none exists."""
    names = [
        *([f"remotes/origin/{default_branch}"] if default_branch else []),
        "remotes/origin/HEAD",
        "remotes/origin/main",
        "remotes/origin/master",
        "heads/main",
        "heads/master",
    ]
    listing = ask(
        folder, "for-each-ref", "--format=%(refname) %(symref)", *(f"refs/{name}" for name in names)
    )
    targets = {line.split()[0]: line.split()[-1] for line in listing.splitlines()}
    found = next((targets[f"refs/{name}"] for name in names if f"refs/{name}" in targets), "")
    return found.removeprefix("refs/remotes/").removeprefix("refs/heads/")


def changed_since(folder: Path, commit: str) -> list[str]:
    """Paths from the repository's top that differ from `commit`, uncommitted and untracked ones included."""
    tracked = paths(
        folder,
        "diff",
        "--name-only",
        "--no-renames",
        "--no-relative",
        "--ignore-submodules=none",
        commit,
        "--",
    )
    untracked = paths(folder, "ls-files", "--others", "--exclude-standard", "--full-name", "--", ":/")
    return sorted({*tracked, *untracked})
