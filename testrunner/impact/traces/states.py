"""The present state of something that a job has used, as a fingerprint that can be stored and compared."""

import os
import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from functools import cache

from testrunner.project.file_tree import ABSENT, PRESENT, Tree, digest
from testrunner.protocol import secret_values
from testrunner.protocol.machine_variables import describes_the_machine
from testrunner.protocol.observations import LISTED, LOOKED, VARIABLE

KEPT = "kept"  # a file that the job both reads and writes, such as a cache. Only its presence counts
UNSTABLE = "unstable"  # a fingerprint that no file has
_VALUE_DIGITS = 4  # too few to tell which of many guesses is right, should a value be a secret after all


def state_of(tree: Tree, access: str, outputs: Collection[str]) -> str:
    """Return the fingerprint of an access such as `read:data.csv`. Listings ignore the `outputs`."""
    how, _, path = access.partition(":")
    if how == VARIABLE:
        return _variables(path)
    if how == LISTED:
        return tree.listing(path, outputs)
    # A `stat` of a data file depends on its content: it may ask the size, or precede a read in native code.
    only_presence = how == KEPT or (how == LOOKED and path.endswith(".py"))
    return tree.presence(path) if only_presence else tree.fingerprint(path)


def _variables(pattern: str) -> str:
    """The pattern is a variable's name, or a glob for the name in capitals with an underscore before it."""
    names = [pattern] if pattern in os.environ else []
    if "*" in pattern:
        fitting = (name for name in os.environ if fnmatchcase(f"_{name.upper()}", pattern))
        names = sorted(name for name in fitting if not describes_the_machine(name))
    return digest_of_variables(names)[:_VALUE_DIGITS] if names else ABSENT


def digest_of_variables(names: Iterable[str]) -> str:
    return digest(ascii([(name, _without_secrets(name, os.environ[name])) for name in names]).encode())


def _without_secrets(name: str, value: str) -> str:
    if value and secret_values.looks_secret(name):
        return PRESENT
    return secret_values.with_placeholders([re.sub(r"://[^/\s]*@", "://", value)], _secrets())[0]


@cache
def _secrets() -> secret_values.Secrets:
    return secret_values.find(os.environ)
