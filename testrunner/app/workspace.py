"""The project that a command works on: its root, its settings, its history and the state of its checkout."""

import os
import re
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from testrunner.app.options import Options
from testrunner.errors import RunnerError
from testrunner.history.store import FolderStore, Store, open_store
from testrunner.model import Platform
from testrunner.project import ci_build, config, git
from testrunner.project.file_tree import Tree
from testrunner.protocol import secret_values
from testrunner.reporting.text import printable


def history_key_of_job(job: str) -> str:
    """Strip the stage and shard from a CircleCI job's name: `linux_py3_test2` gives `linux_py3`."""
    return re.sub(r"(_slow_test|_test|_build)?\d*$", "", job, count=1)


@dataclass(frozen=True)
class Workspace:
    root: Path
    config: config.Config
    opened: float = field(default_factory=time.time)  # when the command began, before any test process
    asks_git: bool = True  # without git, a run has no commit and feeds no shared history
    _warned: set[str] = field(default_factory=set)

    @classmethod
    def open(cls, root: Path | None = None, **flags: object) -> "Workspace":
        """The project that holds the current directory. `flags` override the settings of the same name."""
        root = root or config.find_root(Path.cwd())
        given = {name: value for name, value in flags.items() if value is not None}
        return cls(root, replace(config.load(root, os.environ), **given))

    @cached_property
    def state(self) -> Path:
        """`.testrunner/`, which holds the local history, caches and reports, and which git ignores."""
        folder = self.root / ".testrunner"
        try:
            folder.mkdir(exist_ok=True)
            with suppress(FileExistsError), (folder / ".gitignore").open("x") as ignore:
                ignore.write("*\n")
        except OSError as error:
            raise RunnerError(f"cannot create {folder}: {error.strerror}. It must be writable.") from error
        return folder

    @cached_property
    def local_store(self) -> FolderStore:
        return FolderStore(self.state / "history")

    @cached_property
    def shared_store(self) -> Store | None:
        return open_store(self.config.store, self.root) if self.config.store else None

    def warn(self, sentence: str) -> None:
        """Print a warning, but only once, since a command may read the same history several times."""
        if sentence not in self._warned:
            self._warned.add(sentence)
            print(f"warning: {printable(sentence)}", file=sys.stderr)

    @property
    def outputs(self) -> list[Path]:
        """The runner's own files and folders that the settings name."""
        return [self.root / name for name in (self.config.times_file, self.config.store) if name]

    def outputs_in(self, tree: Tree, options: Options) -> list[str]:
        """The paths in the checkout that the runner itself reads or writes, and that no test depends on."""
        return [
            path.relative_to(tree.top).as_posix()
            for path in map(Path.resolve, [*options.paths, *self.outputs])
            if tree.top in path.parents and path != self.root and path not in self.root.parents
        ]

    @cached_property
    def tree(self) -> Tree:
        return Tree(self.root)

    @cached_property
    def dotenv(self) -> dict[str, str]:
        return secret_values.in_dotenv(str(self.root))

    @cached_property
    def build(self) -> ci_build.Build | None:
        return ci_build.from_environment(os.environ)

    @cached_property
    def checkout(self) -> git.Checkout:
        found = git.checkout(self.root, self.build) if self.asks_git else git.Checkout()
        if found.refusal:
            self.warn(f"git refuses this checkout, so its commit is unknown. git says: {found.refusal}")
        return found

    def require_git(self, feature: str) -> None:
        """Stop where a repository that git refuses would be mistaken for none at all."""
        if self.checkout.refusal:
            raise RunnerError(f"{feature} needs git to read this checkout. git says: {self.checkout.refusal}")

    @cached_property
    def _default_branch(self) -> str:
        return self.build.default_branch if self.build else ""

    @cached_property
    def base(self) -> str:
        return self.config.base or git.default_base(self.root, self._default_branch)

    @cached_property
    def changed_files(self) -> set[str]:
        """The files changed since the base branch, relative to the project's root. Empty without git."""
        root = self.root
        if self.checkout.commit and self.base:
            with suppress(git.GitError):
                prefix = git.ask(root, "rev-parse", "--show-prefix")
                fork_point = git.run(root, "merge-base", "HEAD", self.base).decode().strip()
                return {
                    path.removeprefix(prefix)
                    for path in git.changed_since(root, fork_point)
                    if path.startswith(prefix)
                }
        return set()

    def ask_git_now(self) -> None:
        """Have git read the checkout's files at this moment, and not when its answers are first needed."""
        _ = self.checkout, self.changed_files

    @property
    def feeds_history(self) -> bool:
        return not self.why_no_upload

    @cached_property
    def why_no_upload(self) -> str:
        """Empty in a clean checkout of the history branch, whose runs go to the shared store."""
        settings, checkout = self.config, self.checkout
        if not checkout.commit:
            return "git names no commit here" if self.asks_git else "it ran with --changed"
        if checkout.objection:
            return checkout.objection
        base = settings.base or self._default_branch or self.base
        if not (branch := settings.history_branch or base.removeprefix("origin/")):
            return "the default branch is unknown, so `history-branch` must name it"
        if checkout.branch != branch:
            return f"it ran on {checkout.branch or 'no branch'}, and `history-branch` is {branch}"
        return "" if checkout.clean else "tracked files differ from the commit, as `git status` shows"

    @cached_property
    def torch_build(self) -> str:
        """torch's version with its build, such as 2.13.0+cpu, read without importing it."""
        from importlib.util import find_spec

        spec = find_spec("torch")
        path = Path(spec.origin).with_name("version.py") if spec and spec.origin else None
        if path is None or not path.is_file():
            return ""
        text = path.read_text("utf-8")
        version = re.search(r"""^__version__ = ['"](.+?)(?:\+git\w+)?['"]""", text, re.MULTILINE)
        on_rocm = re.search(r"""^hip\b.*= ['"]""", text, re.MULTILINE)
        build = version[1] if version else ""
        return f"{build}+rocm" if on_rocm and "rocm" not in build else build

    @cached_property
    def platforms(self) -> tuple[Platform, ...]:
        names: dict[str, Platform] = {"win32": "windows", "darwin": "macos"}
        system = names.get(sys.platform, "linux")
        return (system, "rocm") if "rocm" in self.torch_build else (system,)

    @cached_property
    def history_key(self) -> str:
        if self.config.history_key:
            return self.config.history_key
        if job := os.environ.get("CIRCLE_JOB"):
            return history_key_of_job(job)
        key = f"{self.platforms[0]}-py{sys.version_info.major}.{sys.version_info.minor}"
        return f"{key}-torch{self.torch_build}" if self.torch_build else key
