"""The files whose imports do not show all that they depend on. Without a trace, such a file may use any other."""

import os
import re
import sys
from collections.abc import Iterator
from itertools import filterfalse
from posixpath import dirname, join

from testrunner.impact.file_kinds import Kind
from testrunner.impact.libraries import SELF_CONTAINED, TAKE_ANY_VARIABLE
from testrunner.impact.question import Question
from testrunner.impact.traces.stored_form import Outside
from testrunner.project import packages
from testrunner.project.file_tree import Tree, digest
from testrunner.project.import_resolver import INIT
from testrunner.protocol.machine_variables import describes_the_machine

_CAPITALS = re.compile(r"\b[A-Z][A-Z0-9_]+\b")
_SETTINGS = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf")


def look_outside(tree: Tree) -> Outside:
    folders = sorted(dirname(path) for path in tree.sources if path.endswith(INIT))
    paths = (join(folder, name) for folder in folders for name in sorted(os.listdir(tree.top / folder)))
    return Outside(
        tuple(sorted({digest(os.fsencode(name)) for name in _set_variables()})),
        tuple(packages.working_copies(tree.top)),
        {dirname(path): path for path in paths if path.endswith(".py") and path not in tree.sources},
    )


def within_the_checkout(question: Question, outside: Outside) -> Iterator[tuple[str, str]]:
    """Yield each file that may load or read others that it does not name, with the reason."""
    known = SELF_CONTAINED | _own_packages(question)
    for path, facts in question.graph.facts.items():
        if unknown := set(facts.packages.split()) - known:
            yield path, f"{min(unknown)} may load it"
        elif facts.browses or facts.prefixes == "*":
            yield path, f"{path} may read or run it"
        elif path.endswith(INIT) and (generated := outside.ignored_modules.get(dirname(path))):
            yield path, f"{generated} may be made from it"


def beyond_the_checkout(question: Question, outside: Outside) -> Iterator[tuple[str, str]]:
    """Yield each file that depends on something which may have changed although no diff shows it."""
    tree, tops, variables = question.tree, _own_packages(question), set(outside.variables)

    def set_among(text: str) -> list[str]:
        names = (each for name in _CAPITALS.findall(text) for each in (name, f"{name}_"))
        return [name for name in names if digest(name.encode()) in variables]

    settings = (p for p in tree.tracked if p.endswith(_SETTINGS) and question.kind(p) is Kind.DATA)
    in_settings = [name for path in sorted(settings) for name in set_among(tree.read(path).decode("latin-1"))]
    for path, facts in question.graph.facts.items():
        libraries = sorted(set(facts.packages.split()) - tops - sys.stdlib_module_names)
        found = set_among(" ".join([facts.strings, *(name.upper() for name in libraries)]))
        found += [] if SELF_CONTAINED.issuperset(libraries) else in_settings
        if copies := set(libraries).intersection(outside.packages):
            yield path, f"{min(copies)}, which is a working copy outside the repository"
        elif facts.takes_any_variable or TAKE_ANY_VARIABLE.intersection(libraries):
            yield path, "environment variables, any of which it may read"
        elif found:
            yield path, f"the variable {found[0]}, whose earlier value is not known"


def _own_packages(question: Question) -> set[str]:
    """The top-level names that are the project's. Its own `app/celery.py` does not make `celery` one."""
    modules = question.graph.modules

    def is_nested(name: str) -> bool:
        files = modules.exactly(name, "")
        return bool(files) and all(map(modules.packages_above, files))

    return {name for name in modules.tops if not is_nested(name)}


def _set_variables() -> Iterator[str]:
    """Their names, and their prefixes such as `FLASK_`."""
    for name in filterfalse(describes_the_machine, os.environ):
        yield from (name, *(name[: end + 1] for end, letter in enumerate(name) if letter == "_"))
