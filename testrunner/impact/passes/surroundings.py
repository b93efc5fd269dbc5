"""What all passes depend on besides the project: the installed libraries and the variables that Python starts with."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

from testrunner.impact.passes.database import Database
from testrunner.impact.traces import library_names
from testrunner.impact.traces.states import digest_of_variables
from testrunner.project import packages, stamps
from testrunner.project.file_tree import digest
from testrunner.protocol import origins
from testrunner.protocol.machine_variables import READ_AT_START

ALL_LIBRARIES = "all"  # the one key of `Traces.looked_for`
_STAMPS, _NAMES = "library stamps", "library names"
_OURS = ("TESTRUNNER_TIMEOUT", "TESTRUNNER_ISOLATION", "PYTEST_")


def fingerprint(top: Path, flags: Sequence[object]) -> str:
    """`flags` are those of the runner that can change a verdict."""
    names = sorted(name for name in os.environ if name == "PATH" or name.startswith((*READ_AT_START, *_OURS)))
    if "PYTEST_ADDOPTS" in names:  # it is in each trace's id, without its secrets
        names.remove("PYTEST_ADDOPTS")
    return digest(ascii((packages.fingerprint(top), digest_of_variables(names), flags)).encode())


def forget_if_libraries_differ(database: Database) -> None:
    """This notices a print that someone has put into a library, and a new build of the same version."""
    if not stamps.hold(database.fact(_STAMPS, dict[str, int]) or {}):
        database.clear()


def add_libraries(database: Database, files: Collection[tuple[str, str]], since: float) -> bool:
    """`files` are as for `library_names`. Returns False if a new one was touched during the run."""
    known = database.fact(_STAMPS, dict[str, int]) or {}
    new = [(package, path) for package, path in files if path not in known and origins.is_library(path)]
    if (taken := stamps.take((path for _, path in new), since=since)) is None:
        return False
    if new:
        database.set_fact(_STAMPS, known | taken)
        database.set_fact(_NAMES, " ".join(library_names.looked_for(new).union(looked_for(database).split())))
    return True


def looked_for(database: Database) -> str:
    return database.fact(_NAMES, str) or ""
