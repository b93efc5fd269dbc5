"""Finding the modules whose marks name each other's cases, and which therefore have to share a process.

The marks are read from the text and not from a collection, so that every shard finds the same links.
"""

import ast
import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from testrunner.model import CaseResult, Job, Outcome

# For each kind of mark, the words without which a file cannot hold it.
_CLUES = {"dependency": rb"dependency", "order": rb"\b(?:after|before) *=", "xdist_group": rb"xdist_group"}
_WITHIN_A_MODULE = ("module", "class")


@dataclass
class _Marks:
    """What one module's marks say."""

    offers: set[str] = field(default_factory=set)  # the names that it gives to its cases
    needs: set[str] = field(default_factory=set)  # names and node ids of cases anywhere
    groups: set[str] = field(default_factory=set)
    takes_part: bool = False  # it has a dependency mark, so others can depend on it
    offers_any: bool = False  # it computes a name, which could be any
    needs_any: bool = False


def linked_modules(texts: Iterable[tuple[str, bytes]], kinds: Collection[str]) -> list[tuple[str, str]]:
    """Pairs of modules that must run together. `kinds` are the marks that the project's plugins act on."""
    clue = re.compile(b"|".join(_CLUES[kind] for kind in kinds))
    marks = {module: _read(text, kinds) if clue.search(text) else _Marks() for module, text in texts}
    holders: dict[tuple[str, str], list[str]] = defaultdict(list)
    for module, own in marks.items():
        parts = module.split("/")
        keys = [("file", "/".join(parts[depth:])) for depth in range(len(parts))]
        keys += [("name", name) for name in own.offers] + [("group", name) for name in own.groups]
        keys += [("any", "name")] * own.offers_any + [("any", "case")] * own.takes_part
        for key in keys:
            holders[key].append(module)
    return [(module, other) for module, own in marks.items() for other in _partners(own, holders)]


def missed(cases: Iterable[tuple[Job, CaseResult]]) -> list[str]:
    """A sentence on each case that pytest-dependency skipped, though what it needs has passed in another job."""
    cases = list(cases)
    needs = [
        (job, case.id, found[1])
        for job, case in cases
        if case.outcome is Outcome.SKIPPED and (found := re.fullmatch(r".+ depends on (.+::.+)", case.reason))
    ]
    passed = {case.id for _, case in cases if case.outcome is Outcome.PASSED} if needs else set()
    return [
        f"{name} was skipped because it depends on {need}, which ran in another process. "
        "Give both modules the same `batch`."
        for job, name, need in needs
        if need in passed and need.partition("::")[0] not in job.modules
    ]


def _partners(own: _Marks, holders: Mapping[tuple[str, str], list[str]]) -> set[str]:
    keys = [("group", name) for name in own.groups] + [("any", "case")] * own.needs_any
    for need in own.needs:
        keys += [("name", need), ("file", need.partition("::")[0]), ("any", "name")]
    return {module for key in keys for module in holders.get(key, ())}


def _read(text: bytes, kinds: Collection[str]) -> _Marks:
    marks = _Marks()
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # its job will report that
        return marks
    for node in ast.walk(tree):
        marks.takes_part |= "dependency" in kinds and _last_name(node) == "dependency"
        if not isinstance(node, ast.Call):
            continue
        name, given = _last_name(node.func), {word.arg: word.value for word in node.keywords}
        if name in ("dependency", "depends") and "dependency" in kinds:
            if name == "depends":  # the function that a case calls as it runs
                given |= zip(("request", "depends", "scope"), node.args, strict=False)
            _read_dependency(given, marks)
        elif name == "order" and name in kinds:
            for labels in (given[word] for word in ("after", "before") if word in given):
                # A label in another module starts with its file, which shows in some string of this one.
                strings = _literals(labels) or _strings(tree)
                marks.needs.update(label for label in strings if ".py" in label)
        elif name == "xdist_group" and name in kinds:
            group = given.get("name", node.args[0] if node.args else ast.Constant("default"))
            marks.groups.update(_literals(group) or [ast.unparse(group)])
    return marks


def _read_dependency(given: Mapping[str | None, ast.expr], marks: _Marks) -> None:
    hidden = None in given  # behind ** could be any argument
    if "name" in given or hidden:
        names = _literals(given.get("name"))
        marks.offers.update(names)
        marks.offers_any |= not names
    scope = _literals(given.get("scope", None if hidden else ast.Constant("module")))
    needed = given.get("depends", given.get("other"))
    if (needed or hidden) and not (scope and scope[0] in _WITHIN_A_MODULE):
        names = _literals(needed)
        marks.needs.update(names)
        marks.needs_any |= not names


def _last_name(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _literals(node: ast.expr | None) -> list[str]:
    """The string, or all the strings of a list. Nothing if any of them is computed."""
    parts = node.elts if isinstance(node, ast.List | ast.Tuple | ast.Set) else [node]
    found = [part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str)]
    return found if len(found) == len(parts) else []


def _strings(tree: ast.AST) -> list[str]:
    return [n.value for n in ast.walk(tree) if isinstance(n, ast.Constant) and isinstance(n.value, str)]
