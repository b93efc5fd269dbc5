"""Finding the table from which a package's `__getattr__` imports its names when they are first used."""

import ast


def looked_up_in(module: ast.Module) -> set[str]:
    """The variables that the module's `__getattr__` indexes with the name that it is asked for."""
    statements = (
        each for node in module.body for each in (node, *(node.body if isinstance(node, ast.If) else ()))
    )
    tables = set()
    for node in statements:
        match node:
            case ast.FunctionDef("__getattr__", ast.arguments(args=[ast.arg(asked)])):
                for inner in ast.walk(node):
                    match inner:
                        case ast.Subscript(ast.Name(table), ast.Name(key)) if key == asked:
                            tables.add(table)
                        case ast.Call(ast.Attribute(ast.Name(table), "get"), [ast.Name(key), *_]) if (
                            key == asked
                        ):
                            tables.add(table)
    return tables


def read(node: ast.stmt, tables: set[str]) -> tuple[str, dict[str, ast.expr]] | None:
    """The name and entries of one of these tables, if this assigns it nothing but literals."""
    match node:
        case ast.Assign([ast.Name(name)], ast.Dict(keys, values) as table) | ast.AnnAssign(
            ast.Name(name), _, ast.Dict(keys, values) as table
        ) if name in tables and None not in keys:
            is_literal = all(
                isinstance(e, ast.Constant | ast.Tuple | ast.Dict | ast.Load) for e in ast.walk(table)
            )
            if is_literal:
                return name, {
                    str(getattr(key, "value", "")): value for key, value in zip(keys, values, strict=True)
                }
    return None
