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
      | Cargo\.toml | Dockerfile[^/]* | (site|user)customize\.py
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
# Files that only repository tools read, such as pre-commit or GitHub. No test run reads them.
_HOUSEKEEPING = re.compile(
    r"""^(
        \.pre-commit-config\.ya?ml | \.?readthedocs\.ya?ml | \.?codecov\.ya?ml | \.editorconfig | \.mailmap
      | \.git-blame-ignore-revs | (\.github/)?CODEOWNERS
      | \.github/((ISSUE|PULL_REQUEST)_TEMPLATE/.* | [^/]*\.md | (dependabot|FUNDING)\.ya?ml)
    )$""",
    re.VERBOSE,
)
_PROSE = (".md", ".markdown", ".rst", ".adoc", ".ipynb")
_DOCUMENT_FOLDERS = ("doc/", "docs/")
_EXAMPLE_FOLDERS = ("examples/", "tutorials/", "notebooks/", "demos/")


def builds_the_manual(path: str, prefix: str) -> bool:
    """Whether it is a file like `docs/conf.py` or `setup.py`, which names documents only to build them."""
    return path.removeprefix(prefix).startswith(_DOCUMENT_FOLDERS) or bool(_CONFIGURATION.search(path))


def example_folder(path: str, prefix: str) -> str:
    """The folder of examples at the project's root that holds this file, if one does."""
    folders = (prefix + name for name in _EXAMPLE_FOLDERS)
    return next(filter(path.startswith, folders), "")


def is_housekeeping(path: str) -> bool:
    return bool(_HOUSEKEEPING.search(path))


def kind_of(path: str, prefix: str, beside_code: bool) -> Kind:
    """Classify a path. `prefix` is the project's folder. Prose in a package or test folder counts as data."""
    in_manual = not beside_code and path.removeprefix(prefix).startswith(_DOCUMENT_FOLDERS)
    if is_housekeeping(path):
        return Kind.DATA
    if _CONFIGURATION.search(path) and (not in_manual or basename(path) == PYPROJECT):
        return Kind.CONFIGURATION
    if path.endswith(".py"):
        return Kind.PYTHON
    if _NATIVE.search(path):
        return Kind.NATIVE
    if in_manual or _DOCUMENT_NAME.fullmatch(basename(path)) or (path.endswith(_PROSE) and not beside_code):
        return Kind.DOCUMENTATION
    return Kind.DATA
