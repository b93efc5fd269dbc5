"""Building the outline part for a function's body, including the functions nested in it."""

import ast
from collections.abc import Sequence

from msgspec.structs import replace

from testrunner.impact.outlines.parts import Part, Role, Sign
from testrunner.impact.outlines.used_names import Aliases, Walk, fingerprint, last_name
from testrunner.protocol.observations import AS_A_PROGRAM

Function = ast.FunctionDef | ast.AsyncFunctionDef


def body_part(
    definition: Part, node: Function, body: Sequence[ast.stmt], aliases: Aliases
) -> tuple[Part, bool]:
    """Return the body's part and whether it is a generator. Empties the nested functions in `body`."""
    walk, start = Walk([body], aliases, node.args), first_line(node)
    if Sign.DOCSTRINGS in walk.signs and not _reads_docs(body):
        walk.signs.discard(Sign.DOCSTRINGS)
    layers = _unnest(start, body) if "FunctionDef" in walk.shape or "AsyncFunctionDef" in walk.shape else []
    part = Part(
        *(Role.BODY, fingerprint((definition.full_name, walk.shape)), start),
        *(definition.names, definition.owner, walk.uses),
        end=node.end_lineno or 0,
        layers=tuple((line, fingerprint(layer.shape)) for line, layer in layers),
    )
    return part, _yields(layers[0][1] if layers else walk)


def main_part(blocks: list[list[ast.stmt]], aliases: Aliases) -> Part:
    """The code under `if __name__ == "__main__"` is like a function that only `python file.py` calls.

    But what it imports is there for the whole file, so it counts as passing those modules on.
    """
    walk = Walk(blocks, aliases)
    uses = replace(walk.uses, passed=tuple(sorted({*walk.uses.passed, *walk.uses.modules})))
    return Part(Role.BODY, fingerprint(walk.shape), AS_A_PROGRAM, ("__main__",), uses=uses)


def first_line(node: Function) -> int:
    """The line of the first decorator, or else of the `def`. It equals `co_firstlineno`."""
    return min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])


def _yields(walk: Walk) -> bool:
    """Whether the code yields. Becoming a generator also affects callers that never ran the body."""
    return "Yield" in walk.shape or "YieldFrom" in walk.shape


def _unnest(line: int, body: Sequence[ast.stmt]) -> list[tuple[int, Walk]]:
    """Empty the nested functions in place. Returns (first line, walk) for `body`, then for each of them."""
    nodes = [node for statement in body for node in ast.walk(statement) if isinstance(node, Function)]
    layers = []
    for node in reversed(nodes):  # the innermost first
        layers.append((first_line(node), walk := Walk([node.body], {})))
        node.body = [*filter(is_text, node.body[:1]), *[ast.Pass()] * _yields(walk)]
    return [(line, Walk([body], {})), *layers]


def is_text(node: ast.stmt) -> bool:
    return (
        isinstance(node, ast.Expr)
        and isinstance(node.value, ast.Constant)
        and isinstance(node.value.value, str)
    )


def _reads_docs(body: Sequence[ast.stmt]) -> bool:
    """Whether a function does more with docstrings than copy them, as in `wrapper.__doc__ = f.__doc__`."""
    nodes = [node for statement in body for node in ast.walk(statement)]
    copies = [
        node for node in nodes if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Attribute)
    ]
    copying = {inner for copy in copies if "doc" in last_name(copy.targets[0]) for inner in ast.walk(copy)}
    leaves = (node for node in nodes if isinstance(node, ast.Name | ast.Attribute | ast.Constant))
    return any(Sign.DOCSTRINGS in Walk([node], {}).signs for node in leaves if node not in copying) or any(
        isinstance(node, ast.Call) and last_name(node) == "help" for node in nodes
    )
