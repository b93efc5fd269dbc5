"""Which files changed: from a user's list, or from git."""

import codecs
import os
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path

from testrunner.errors import UsageError
from testrunner.project import git
from testrunner.project.file_tree import Tree
from testrunner.project.git import GitError

_RECENT_COMMITS = 200
_DEEPEN = "Run `git fetch --unshallow`, or check out with `fetch-depth: 0` in GitHub Actions."


def parse_list(text: str, tree: Tree) -> list[str]:
    """Parse a list of paths as `git diff --name-only` prints it, with or without `-z`."""
    lines = (line.strip() for line in re.split(r"[\r\n\0]", text))
    paths = {_normalize(line, tree.top) for line in lines if line}
    # `git diff --relative` in a project's subfolder gives paths from there.
    return sorted(
        {
            tree.prefix + path if path not in tree.tracked and tree.prefix + path in tree.tracked else path
            for path in paths
        }
    )


def _normalize(line: str, top: Path) -> str:
    if re.fullmatch(r'"(?:[^"\\]|\\[abtnvfr"\\]|\\[0-3][0-7]{2})+"', line):  # git's quoting
        path = os.fsdecode(codecs.decode(line[1:-1].encode(), "unicode_escape").encode("latin-1"))
    else:
        path = line.strip('"').replace("\\", "/")
    if os.path.isabs(path) and Path(path).resolve().is_relative_to(top):
        return Path(path).resolve().relative_to(top).as_posix()
    return posixpath.normpath(path)


def former_names(tree: Tree, paths: list[str]) -> list[str]:
    """The old names of the renamed modules in `paths`. `git diff --name-only` lists only the new ones."""
    if not any(path.endswith(".py") for path in paths):
        return []
    commits = git.ask(tree.top, "rev-list", f"-{_RECENT_COMMITS}", "HEAD", "--")
    if not commits:
        return []
    renames = ("-z", "-M", "--diff-filter=R", "--name-status")
    each = ("diff-tree", "--stdin", "-r", "--no-commit-id", "--diff-merges=first-parent")
    listing = git.run(tree.top, *each, *renames, "--", "*.py", stdin=f"{commits}\n".encode())
    listing += git.run(tree.top, "diff-index", *renames, "HEAD", "--", "*.py")
    fields, listed = os.fsdecode(listing).split("\0"), set(paths)
    pairs = zip(fields[1::3], fields[2::3], strict=False)
    return sorted({old for old, new in pairs if new in listed and old not in tree.sources} - listed)


def merge_base(tree: Tree, ref: str) -> str:
    if not tree.in_git:
        raise GitError(
            f"--changed-since needs a git checkout, and git finds none at {tree.top}. "
            "List the changed files with --determine-from."
        )
    commit = git.ask(tree.top, "rev-parse", "--verify", "--end-of-options", f"{ref}^{{commit}}")
    base = commit and git.ask(tree.top, "merge-base", commit, "HEAD")
    if base:
        return base
    shallow = git.ask(tree.top, "rev-parse", "--is-shallow-repository") == "true"
    if not commit:
        branch = ref.removeprefix("origin/")
        fetch = f"Check the name, or run `git fetch origin {branch}:refs/remotes/origin/{branch}`."
        raise UsageError(
            f"--changed-since {ref}: this checkout has no such commit. {fetch}"
            + (f" This is also a shallow clone. {_DEEPEN}" if shallow else "")
        )
    if shallow:
        raise GitError(f"--changed-since {ref}: this shallow clone lacks the merge base. {_DEEPEN}")
    raise GitError(
        f"--changed-since {ref}: it has no merge base with HEAD. "
        "Name a branch that shares history with this one, or use --run-all."
    )


def since(tree: Tree, base: str) -> list[str]:
    if not git.ask(tree.top, "rev-parse", "--verify", f"{base}^{{commit}}"):
        raise GitError(f"this checkout lacks {base[:12]}, the merge base that the shards share. {_DEEPEN}")
    return sorted({*git.changed_since(tree.top, base), *tree.overlooked()})


def contents_at(tree: Tree, commit: str, paths: Iterable[str]) -> dict[str, bytes]:
    """The content of each file at `commit`. Files that did not exist then are left out."""
    wanted = [path for path in paths if "\n" not in path]
    request = b"".join(os.fsencode(f"{commit}:{path}\n") for path in wanted)
    answer = git.run(tree.top, "cat-file", "--batch=%(objectsize)", stdin=request) if wanted else b""
    contents, position = {}, 0
    for path in wanted:
        end = answer.index(b"\n", position)
        header, position = answer[position:end], end + 1
        if header.isdigit():
            contents[path] = answer[position : position + int(header)]
            position += int(header) + 1
    return contents
