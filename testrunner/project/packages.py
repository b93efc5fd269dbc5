"""The installed packages, read from their metadata folders without importing any."""

import os
import platform
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from testrunner.files import read_cache
from testrunner.project.file_tree import digest
from testrunner.protocol import origins


class _Package(NamedTuple):
    metadata: Path
    origin: dict[str, Any]  # its direct_url.json, if it was installed from a folder or a repository

    @property
    def source(self) -> Path | None:
        """The folder from which it was installed."""
        url = urlsplit(str(self.origin.get("url")))
        return Path(re.sub(r"^/(?=\w:/)", "", unquote(url.path))) if url.scheme == "file" else None

    def comes_from(self, top: Path) -> bool:
        return self.source is not None and self.source.is_relative_to(top)


def install_folders() -> list[str]:
    """The site-packages and dist-packages folders on `sys.path`."""
    return [each for each in sys.path if each.endswith("-packages") and os.path.isdir(each)]


def _installed(folders: Iterable[str]) -> Iterator[_Package]:
    for folder in filter(os.path.isdir, folders):
        for name in sorted(os.listdir(folder)):
            if name.endswith((".dist-info", ".egg-info")):
                metadata = Path(folder, name)
                yield _Package(metadata, read_cache(metadata / "direct_url.json", dict[str, Any]) or {})


def fingerprint(top: Path) -> str:
    """Hash the Python version and the installed packages, except the project itself, which traces cover."""
    outside = (
        each for each in sys.path if "-packages" in each or not Path(each).resolve().is_relative_to(top)
    )
    found = {
        package.metadata.name + str(package.origin.get("vcs_info", {}).get("commit_id", ""))
        for package in _installed(outside)
        if not package.comes_from(top)
    }
    return digest(repr((sys.version_info[:3], sorted(found))).encode())


def working_copies(top: Path) -> list[str]:
    """The top-level modules that come from a folder outside the checkout, by PYTHONPATH or `pip install -e`."""
    folders = [Path(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    for package in _installed(install_folders()):
        if (source := package.source) and package.origin.get("dir_info", {}).get("editable"):
            folders += [source, source / "src"]
    outside = (
        f
        for f in folders
        if f.is_dir() and not (f.resolve().is_relative_to(top) or origins.is_library(f"{f}/"))
    )
    return sorted(
        {name.removesuffix(".py") for folder in outside for name in os.listdir(folder)} - {"testrunner"}
    )


def versions(top: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the version of Python and of each package that a job could import, to compare two machines."""
    found = {"Python": f"{platform.python_version()} on {sys.platform} {platform.machine()}"}
    for package in _installed([*environ.get("PYTHONPATH", "").split(os.pathsep), *install_folders()]):
        name, _, version = package.metadata.stem.partition("-")
        if version:
            found.setdefault(name.lower().replace(".", "_"), _build(package, version, top))
    return {name: build for name, build in found.items() if name not in ("pip", "testrunner")}


def _build(package: _Package, version: str, top: Path) -> str:
    """Return the version, plus a source digest or "editable" if it came from a folder or a repository."""
    record = package.metadata / "RECORD"
    if not package.origin or not record.is_file():
        return version
    if package.origin.get("dir_info", {}).get("editable"):
        return "editable in the checkout" if package.comes_from(top) else f"{version} (editable elsewhere)"
    sources = sorted(
        line for line in record.read_bytes().splitlines() if b".py," in line and line[:2] != b".."
    )
    return f"{version} (source {digest(b''.join(sources))})"
