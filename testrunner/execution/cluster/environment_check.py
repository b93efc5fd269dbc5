"""Whether a worker would test what the runner would: the same files, packages and pytest settings."""

import os
import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import testrunner
from testrunner.errors import RunnerError
from testrunner.execution.cluster.messages import Environment
from testrunner.files import write_atomically
from testrunner.project import git, packages
from testrunner.project.file_tree import PROGRAM, Tree, digest

CHECKOUT_VARIABLE = "TESTRUNNER_CHECKOUT"
_PYTEST_VARIABLES = ("PYTEST_ADDOPTS", "PYTEST_PLUGINS", "PYTEST_DISABLE_PLUGIN_AUTOLOAD")
_TOKEN = ".testrunner/cluster-token"
_MOST_NAMED = 5
# What running tests leaves behind, in a project that has not told git to ignore it.
_LITTER = re.compile(r"(^|/)([^/]*\.egg-info/|dask-scratch-space/|coverage\.xml$|slurm-[^/]*\.out$)")


def own_code() -> str:
    """A digest of testrunner's source as it is on disk."""
    paths = sorted(Path(testrunner.__file__).parent.rglob("*.py"))
    return digest(b"\0".join(path.read_bytes() for path in paths))


def describe(root: Path, modules: Sequence[str], outputs: Sequence[Path]) -> Environment:
    token = os.urandom(16).hex()
    write_atomically(root / _TOKEN, token.encode())
    inside = [path.relative_to(root) for path in map(Path.resolve, outputs) if root in path.parents]
    written = tuple(os.fsencode(path.as_posix()) for path in inside)
    prefix = git.ask(root, "rev-parse", "--show-prefix")
    return Environment(
        root=str(root),
        prefix=prefix,
        commit=git.ask(root, "rev-parse", "HEAD"),
        token=token,
        files=_files(root, map(os.fsencode, modules), written),
        outputs=written,
        packages=packages.versions(_top(root, prefix), os.environ),
        variables=_variables(os.environ),
    )


def locate(original: Environment, modules: Sequence[str], environ: Mapping[str, str]) -> Path:
    """The worker's checkout: the one that its variable names, the one it started in, or the runner's path."""
    named = environ.get(CHECKOUT_VARIABLE)
    base = Path(named or ".").resolve()
    places = list(dict.fromkeys([base / original.prefix, base, *([] if named else [Path(original.root)])]))
    for place in places:
        if not modules or any((place / module).exists() for module in modules):
            return place
    raise RunnerError(
        f"it has no checkout of the project at {' or '.join(map(str, places))}. "
        f"Start it in one, or set {CHECKOUT_VARIABLE} for it."
    )


def verify(original: Environment, root: Path, environ: Mapping[str, str]) -> None:
    """Raise a `RunnerError` that lists how this worker's files, packages and pytest variables differ."""
    problems = []
    token = root / _TOKEN
    if not (token.is_file() and token.read_text() == original.token):
        files = _files(root, original.files, original.outputs)
        if different := _differences(original.files, files):
            commit = git.ask(root, "rev-parse", "HEAD")
            moved = commit and original.commit and commit != original.commit
            at = f" (commit {commit[:10]}, not {original.commit[:10]})" if moved else ""
            problems.append(
                f"in its checkout {root}{at}, {_some(different)}. "
                "Bring it up to date, or have git ignore files that no test needs."
            )
    ours, theirs = packages.versions(_top(root, original.prefix), environ), original.packages
    if different := [
        f"{name} is {ours.get(name, 'missing')} there and {theirs.get(name, 'missing')} here"
        for name in sorted({*ours, *theirs})
        if ours.get(name) != theirs.get(name)
    ]:
        problems.append(f"{_some(different)}. Install the same packages on both.")
    variables = _variables(environ)
    if names := [name for name in _PYTEST_VARIABLES if variables[name] != original.variables[name]]:
        problems.append(
            f"its {_some(names)} is not the runner's. Forward it with --cluster-env, or unset it."
        )
    if problems:
        raise RunnerError(" Also, ".join(problems))


def _files(root: Path, also: Iterable[bytes], outputs: Collection[bytes]) -> dict[bytes, str]:
    """Return fingerprints, by path from the root, of the files that git does not ignore and of `also`."""
    tree = Tree(root, in_git=not git.ask(root, "check-ignore", "."))
    unignored = {path: value for path, value in tree.unignored().items() if not _LITTER.search(path)}
    files = {
        os.fsencode(posixpath.relpath(f"/{path}", f"/{tree.prefix}")): value
        for path, value in unignored.items()
    }
    files |= {
        path: tree.content(tree.path_of(os.fsdecode(path))).removesuffix(PROGRAM)
        for path in {*also} - files.keys()
    }
    left_out = tuple(output + b"/" for output in outputs)
    return {path: value for path, value in files.items() if value and not (path + b"/").startswith(left_out)}


def _differences(runner: Mapping[bytes, str], worker: Mapping[bytes, str]) -> list[str]:
    def fate(path: bytes) -> str:
        return (
            "is missing" if path not in worker else "differs" if path in runner else "is only on the worker"
        )

    paths = sorted(path for path in {*runner, *worker} if runner.get(path) != worker.get(path))
    return [f"{path.decode(errors='replace')} {fate(path)}" for path in paths]


def _some(items: Sequence[str]) -> str:
    more = len(items) - _MOST_NAMED
    return ", ".join(items[:_MOST_NAMED]) + (f", and {more} more" if more > 0 else "")


def _top(root: Path, prefix: str) -> Path:
    inside = Path(prefix).parts
    return root.parents[len(inside) - 1] if inside and root.parts[-len(inside) :] == inside else root


def _variables(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: digest(os.fsencode(environ.get(name, ""))) for name in _PYTEST_VARIABLES}
