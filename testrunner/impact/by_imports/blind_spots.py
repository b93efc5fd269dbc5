"""The files whose imports do not show all that they depend on. Without a trace, such a file may use any other."""

import os
import re
import sys
from collections.abc import Iterator
from posixpath import dirname

from testrunner.impact.question import Question
from testrunner.impact.traces.stored_form import Outside
from testrunner.project.file_tree import digest
from testrunner.project.import_resolver import INIT

# These libraries load none of a project's code by convention or configuration. Any other may, as Django does.
_SELF_CONTAINED = {
    *sys.stdlib_module_names,
    *("pytest", "_pytest", "testrunner", "hypothesis", "mock", "parameterized", "expecttest", "freezegun"),
    *("numpy", "scipy", "pandas", "sklearn", "matplotlib", "sympy", "mpmath", "networkx", "PIL"),
    *("torch", "torchvision", "torchaudio", "jax", "jaxlib", "einops", "jaxtyping"),
    *("typing_extensions", "attr", "attrs", "packaging", "tqdm", "six", "requests", "dateutil", "pytz"),
}
_CAPITALS = re.compile(r"(?<!\S)[A-Z][A-Z0-9_]+(?!\S)")


def within_the_checkout(question: Question) -> Iterator[tuple[str, str]]:
    """Yield each file that may load or read others that it does not name, with the reason."""
    graph = question.graph
    for path, facts in graph.facts.items():
        if unknown := set(facts.packages.split()) - _SELF_CONTAINED - graph.modules.tops:
            yield path, f"{min(unknown)} may load it"
        elif facts.browses or facts.prefixes == "*":
            yield path, f"{path} may read or run it"
        elif path.endswith(INIT) and (generated := _ignored_module(question, dirname(path))):
            yield path, f"{generated} may be made from it"


def beyond_the_checkout(question: Question, outside: Outside) -> Iterator[tuple[str, str]]:
    """Yield each file that depends on something which may have changed although no diff shows it."""
    variables, packages = set(outside.variables), set(outside.packages) - question.graph.modules.tops
    for path, facts in question.graph.facts.items():
        if found := packages.intersection(facts.packages.split()):
            yield path, f"{min(found)}, which is a working copy outside the repository"
        elif found := {
            name for name in _CAPITALS.findall(facts.strings) if digest(name.encode()) in variables
        }:
            yield path, f"the variable {min(found)}, whose earlier value is not known"


def _ignored_module(question: Question, folder: str) -> str:
    paths = (os.path.join(folder, name) for name in sorted(os.listdir(question.tree.top / folder)))
    return next((path for path in paths if path.endswith(".py") and path not in question.tree.sources), "")
