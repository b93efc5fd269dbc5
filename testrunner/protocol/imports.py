"""Import statements as text: `a.b` stands for `import a.b`, and `a.b:c` for `from a.b import c`."""

import ast
from collections.abc import Iterable, Iterator
from itertools import accumulate


def imports_of(statements: Iterable[ast.stmt]) -> Iterator[str]:
    """Yield a module's top-level imports as `module` or `module:name`, except those inside an `if`."""
    for statement in statements:
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            module = "." * statement.level + (statement.module or "")
            yield from (f"{module}:{alias.name}" for alias in statement.names)
        elif isinstance(statement, ast.Try | ast.With):
            yield from imports_of([*statement.body, *getattr(statement, "orelse", ())])
        elif isinstance(statement, ast.Assign | ast.Expr):
            match statement.value:
                case ast.Call(
                    ast.Attribute(ast.Name("pytest"), "importorskip"), [ast.Constant(str(name)), *_]
                ):
                    yield name


def package_of(step: str) -> str:
    return step.partition(":")[0].partition(".")[0]


def lineage(step: str) -> list[str]:
    """The modules that `a.b:c` may import: `a`, `a.b` and `a.b.c`."""
    return list(accumulate(step.replace(":", ".").split("."), "{}.{}".format))


def submodules(step: str) -> list[str]:
    return lineage(step)[1:]
