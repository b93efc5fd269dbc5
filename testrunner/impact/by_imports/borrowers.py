"""The test modules that use a submodule which neither they nor its package import, and count on another to."""

import re
from collections.abc import Iterator
from functools import cache
from itertools import accumulate

from testrunner.impact.question import Question
from testrunner.project.import_resolver import INIT, stem


def borrowers(question: Question) -> dict[str, list[str]]:
    """By submodule."""
    graph, above = question.graph, question.modules.packages_above
    loaded_by = cache(lambda package: graph.reached_from([package]))
    loose = {path for path in question.modules.paths if above(path) and path not in loaded_by(above(path)[0])}
    homes = {package for path in loose for package in above(path)}
    found: dict[str, list[str]] = {}
    for path in sorted(question.tree.sources.keys() & question.test_modules):
        if packages := homes & graph.imports.get(path, set()):
            text = question.tree.read(path)
            spelled = {file for package in packages for file in _spelled(package, text)} & loose
            for file in spelled - graph.imports[path] - {path}:
                found.setdefault(file, []).append(path)
    return found


def _spelled(package: str, text: bytes) -> Iterator[str]:
    """The files that `package.a.b` may stand for, also under an alias."""
    name = re.escape(stem(package).encode(errors="replace"))
    for alias in {name, *re.findall(rb"%b as (\w+)" % name, text)}:
        for chain in set(re.findall(rb"%b\.([\w.]+)" % alias, text)):
            for steps in accumulate(chain.decode().split("."), "{}/{}".format):
                yield from (f"{package.removesuffix(INIT)}{steps}{end}" for end in (".py", f"/{INIT}"))
