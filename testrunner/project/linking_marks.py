"""Reading the marks by which a module names cases elsewhere: those of pytest-dependency, pytest-order and xdist."""

import ast
import re
from collections.abc import Mapping

from msgspec.structs import replace

from testrunner.project.source import Links

_NAMES_A_NEIGHBOUR = re.compile(rb"after *=|before *=")
_WITHIN_A_MODULE = ("module", "class")


def may_have_any(text: bytes) -> bool:
    is_ordered = b"order" in text and _NAMES_A_NEIGHBOUR.search(text)
    return bool(is_ordered or b"dependency" in text or b"xdist_group" in text)


def read(text: bytes, tree: ast.Module) -> Links | None:
    if not may_have_any(text):
        return None
    links = Links()
    for node in ast.walk(tree):
        if _last_name(node) == "dependency":
            links = replace(links, takes_part=True)
        if not isinstance(node, ast.Call):
            continue
        given = {word.arg: word.value for word in node.keywords}
        match _last_name(node.func):
            case "dependency":
                links = _with_dependency(links, given)
            case "depends":  # the function that a case calls as it runs
                links = _with_dependency(
                    links, given | dict(zip(("request", "depends", "scope"), node.args, strict=False))
                )
            case "order":
                for labels in (given[word] for word in ("after", "before") if word in given):
                    # A case in another module is named by its file. If computed, try every string here.
                    named = {label for label in _literals(labels) or _strings(tree) if ".py" in label}
                    links = replace(links, neighbours=links.neighbours | named)
            case "xdist_group":
                group = given.get("name", node.args[0] if node.args else ast.Constant("default"))
                links = replace(links, groups=links.groups.union(_literals(group) or [ast.unparse(group)]))
    return None if links == Links() else links


def _with_dependency(links: Links, given: Mapping[str | None, ast.expr]) -> Links:
    hidden = None in given  # a `**kwargs` could hold any argument
    if "name" in given or hidden:
        names = _literals(given.get("name"))
        links = replace(links, offers=links.offers.union(names), offers_any=links.offers_any or not names)
    scope = _literals(given.get("scope", None if hidden else ast.Constant("module")))
    needed = given.get("depends", given.get("other"))
    if (needed or hidden) and not (scope and scope[0] in _WITHIN_A_MODULE):
        names = _literals(needed)
        links = replace(links, needs=links.needs.union(names), needs_any=links.needs_any or not names)
    return links


def _last_name(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _literals(node: ast.expr | None) -> list[str]:
    """The string, or all the strings of a list. Nothing if any of them is computed."""
    parts = node.elts if isinstance(node, ast.List | ast.Tuple | ast.Set) else [node]
    found = [part.value for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, str)]
    return found if len(found) == len(parts) else []


def _strings(tree: ast.AST) -> list[str]:
    return [n.value for n in ast.walk(tree) if isinstance(n, ast.Constant) and isinstance(n.value, str)]
