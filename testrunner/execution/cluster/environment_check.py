"""Whether a worker would test what the runner would: the same files, packages and pytest settings."""

import hashlib
import os
import platform
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

import msgspec

import testrunner
from testrunner.errors import RunnerError
from testrunner.execution.cluster import checkout
from testrunner.execution.cluster.messages import Environment
from testrunner.files import write_atomically
from testrunner.project import git

CHECKOUT_VARIABLE = "TESTRUNNER_CHECKOUT"
_PYTEST_VARIABLES = ("PYTEST_ADDOPTS", "PYTEST_PLUGINS", "PYTEST_DISABLE_PLUGIN_AUTOLOAD")
_TOKEN = ".testrunner/cluster-token"
_MOST_NAMED = 5


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def own_code() -> str:
    """A digest of testrunner's source as it is on disk."""
    paths = sorted(Path(testrunner.__file__).parent.rglob("*.py"))
    return _digest(b"\0".join(path.read_bytes() for path in paths))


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
        files=checkout.listing(root, map(os.fsencode, modules), written),
        outputs=written,
        packages=_packages(_top(root, prefix), os.environ),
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
    """Raises with all that differs."""
    problems = []
    token = root / _TOKEN
    if not (token.is_file() and token.read_text() == original.token):
        files = checkout.listing(root, original.files, original.outputs)
        if different := checkout.differences(original.files, files):
            commit = git.ask(root, "rev-parse", "HEAD")
            moved = commit and original.commit and commit != original.commit
            at = f" (commit {commit[:10]}, not {original.commit[:10]})" if moved else ""
            problems.append(
                f"in its checkout {root}{at}, {_some(different)}. "
                "Bring it up to date, or have git ignore files that no test needs."
            )
    ours, theirs = _packages(_top(root, original.prefix), environ), original.packages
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


def _some(items: Sequence[str]) -> str:
    more = len(items) - _MOST_NAMED
    return ", ".join(items[:_MOST_NAMED]) + (f", and {more} more" if more > 0 else "")


def _top(root: Path, prefix: str) -> Path:
    inside = Path(prefix).parts
    return root.parents[len(inside) - 1] if inside and root.parts[-len(inside) :] == inside else root


def _variables(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: _digest(os.fsencode(environ.get(name, ""))) for name in _PYTEST_VARIABLES}


def _packages(top: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """The interpreter and what a job could import, read from the names of metadata folders."""
    found = {"Python": f"{platform.python_version()} on {sys.platform} {platform.machine()}"}
    extra = filter(None, environ.get("PYTHONPATH", "").split(os.pathsep))
    for folder in map(Path, [*extra, *(entry for entry in sys.path if entry.endswith("-packages"))]):
        for metadata in sorted([*folder.glob("*.dist-info"), *folder.glob("*-*.egg-info")]):
            name, _, version = metadata.stem.partition("-")
            found.setdefault(name.lower().replace(".", "_"), _build(metadata, version, top))
    return {name: build for name, build in found.items() if name not in ("pip", "testrunner")}


def _build(metadata: Path, version: str, top: Path) -> str:
    """A version says little of a package that was installed from a folder or a repository."""
    try:
        origin = msgspec.json.decode((metadata / "direct_url.json").read_bytes())
        record = (metadata / "RECORD").read_bytes().splitlines()
    except (OSError, msgspec.DecodeError):
        return version
    if not origin.get("dir_info", {}).get("editable"):
        sources = sorted(line for line in record if b".py," in line and not line.startswith(b".."))
        return f"{version} (source {_digest(b''.join(sources))})"
    folder = Path(url2pathname(urlparse(origin["url"]).path)).resolve()
    return "editable in the checkout" if folder.is_relative_to(top) else f"{version} (editable elsewhere)"
