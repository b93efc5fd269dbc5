"""What a file is, judged by its path."""

import re
from enum import Enum, auto
from posixpath import basename

from testrunner.protocol.observations import PYPROJECT


class Kind(Enum):
    PYTHON = auto()
    CONFIGURATION = auto()  # of the build, the environment, CI or pytest, so it can affect any test
    NATIVE = auto()  # compiled source, whose use no trace records
    DOCUMENTATION = auto()
    DATA = auto()


_CONFIGURATION = re.compile(
    r"""(^|/)(
        \.(github|circleci|buildkite|ci|gitlab)/.* | \.gitlab-ci\.yml | \.travis\.yml
      | azure-pipelines.* | Jenkinsfile
      | pyproject\.toml | setup\.(py|cfg) | tox\.ini | \.?pytest\.(ini|toml) | noxfile\.py | hatch_build\.py
      | MANIFEST\.in | (.*requirements|constraints)[^/]*\.(txt|in) | requirements/.* | environment[^/]*\.ya?ml
      | Pipfile | [^/]*[.-]lock(\.\w+)? | pylock[^/]*\.toml | \.python-version
      | \.gitattributes | \.gitmodules | \.env
      | (GNU)?[Mm]akefile | CMakeLists\.txt | [^/]*\.(cmake|bazel|bzl|pth) | BUILD | WORKSPACE | meson\.build
      | Cargo\.toml | Dockerfile[^/]* | (docker-)?compose[^/]*\.ya?ml | (site|user)customize\.py
    )$""",
    re.VERBOSE,
)
_NATIVE = re.compile(
    r"\.(c|cc|cpp|cxx|cu|cuh|h|hh|hpp|hxx|hip|inc|inl|m|mm|metal|rs|go|f|f90|pyx|pxd|pxi|proto|i|in|so|pyd|dll)$",
    re.IGNORECASE,
)
_DOCUMENT_NAME = re.compile(
    r"(README|LICEN[CS]E|COPYING|NOTICE|AUTHORS|CHANGES|CHANGELOG|HISTORY|NEWS|CONTRIBUTING|CITATION)"
    r"(\.(md|rst|txt|cff|bib))?",
    re.IGNORECASE,
)
# The files beside the workflows that are no part of CI.
_HOUSEKEEPING = re.compile(
    r"^\.github/((ISSUE|PULL_REQUEST)_TEMPLATE/.*|CODEOWNERS|[^/]*\.md|(dependabot|FUNDING)\.ya?ml)$"
)
_PROSE = (".md", ".markdown", ".rst", ".adoc", ".ipynb")
_DOCUMENT_FOLDERS = ("doc/", "docs/")


def builds_the_manual(path: str, prefix: str) -> bool:
    """Whether it is a file like `docs/conf.py` or `setup.py`, which names documents only to build them."""
    return path.removeprefix(prefix).startswith(_DOCUMENT_FOLDERS) or bool(_CONFIGURATION.search(path))


def kind_of(path: str, prefix: str, beside_code: bool) -> Kind:
    """Classify a path. `prefix` is the project's folder. Prose in most folders may be a template, and so is data."""
    in_manual = not beside_code and path.removeprefix(prefix).startswith(_DOCUMENT_FOLDERS)
    if _HOUSEKEEPING.search(path):
        return Kind.DATA
    if _CONFIGURATION.search(path) and (not in_manual or basename(path) == PYPROJECT):
        return Kind.CONFIGURATION
    if path.endswith(".py"):
        return Kind.PYTHON
    if _NATIVE.search(path):
        return Kind.NATIVE
    is_at_the_top = "/" not in path.removeprefix(prefix) and not beside_code
    if in_manual or _DOCUMENT_NAME.fullmatch(basename(path)) or (path.endswith(_PROSE) and is_at_the_top):
        return Kind.DOCUMENTATION
    return Kind.DATA
