"""Parsing a Python file for the facts in `Source`: its size, its imports and its marks. It does no I/O."""

import ast
import re
import warnings
from collections.abc import Iterator
from itertools import takewhile
from math import prod

from msgspec.structs import replace

from testrunner.project import linking_marks
from testrunner.project.source import Source
from testrunner.protocol.case_ids import ORDERING_MARKS
from testrunner.protocol.imports import imports_of

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_USES_DYNAMO = re.compile(rb"\boptim\.[A-Z]|torch\.optim import|torch\.compile\b|utils\.checkpoint\b")
_SPAWNS = re.compile(rb"""\b(?:mp|multiprocessing)\.spawn\(|(?:context|method)\(["']spawn""")
_FIXED_PORT = re.compile(rb"""(?:MASTER_PORT["']\]? *[=,:] *(?:str\()?["']?|tcp://[\w.]+:)(\d{4,5})\b""")
_ORDERING_MARK = re.compile(rb"mark\.(?:%s)\b" % "|".join(ORDERING_MARKS).encode())
_PROCESS_TREE_WORDS = (
    *(b"getppid", b"os.wait", b"psutil", b"killpg", b"getpg", b"setpg", b"getsid"),
    *(b"SIGCHLD", b"RUSAGE_CHILDREN", b"PDEATHSIG"),
)
_CHAIN = re.compile(rb"(?<![\w.])\w++(?:\.\w++)+")
_ALIAS = re.compile(rb"(?m)^import ([\w.]+) as (\w+)")


def read_marks(text: bytes) -> Source:
    """Only the facts that decide which jobs there are. Few files must be parsed for those."""
    if linking_marks.may_have_any(text):
        return read(text)
    return _from_patterns(text)


def _from_patterns(text: bytes) -> Source:
    return Source(
        port=min(map(int, _FIXED_PORT.findall(text)), default=0),
        ranked=b"mark.distributed" in text,
        ordered=bool(_ORDERING_MARK.search(text)),
    )


def read(text: bytes) -> Source:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return Source(cases=1)
    statements = [statement for statement in tree.body if not _does_nothing(statement)]
    imports = tuple(dict.fromkeys(imports_of(statements)))
    return replace(
        _from_patterns(text),
        cases=sum(_count(function) for function in _functions(tree) if function.name.startswith("test")),
        lines=text.count(b"\n"),
        is_empty=not statements,
        first_imports=tuple(dict.fromkeys(imports_of(takewhile(_only_imports, statements)))),
        imports=imports,
        reaches=_reached(text, {step.partition(":")[0] for step in imports}),
        links=linking_marks.read(text, tree),
        uses_dynamo=b"torch" in text and bool(_USES_DYNAMO.search(text)),
        uses_process_tree=any(word in text for word in _PROCESS_TREE_WORDS),
        spawns=b"spawn" in text and bool(_SPAWNS.search(text)),
        databases=_databases(tree) if b"databases" in text else (),
    )


def _databases(tree: ast.Module) -> tuple[str, ...]:
    """The aliases in a class's `databases = {...}` and in a mark's `databases=[...]`."""
    values: list[ast.expr] = []
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Name("databases")], value) | ast.keyword("databases", value):
                values += getattr(value, "elts", [value])
    return tuple(sorted({str(value.value) for value in values if isinstance(value, ast.Constant)}))


def _does_nothing(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Constant()) | ast.Pass() | ast.ImportFrom("__future__"):
            return True
        case ast.If(ast.Name("TYPE_CHECKING") | ast.Attribute(ast.Name("typing"), "TYPE_CHECKING"), _, []):
            return True
    return False


def _only_imports(statement: ast.stmt) -> bool:
    """Whether this is an import that is not `lazy`, or `pytest.importorskip` with only the module's name."""
    match statement:
        case ast.Assign([ast.Name()], ast.Call(_, [_], [])) | ast.Expr(ast.Call(_, [_], [])):
            return any(imports_of([statement]))
    return isinstance(statement, ast.Import | ast.ImportFrom) and not getattr(statement, "is_lazy", False)


def _reached(text: bytes, imported: set[str]) -> tuple[str, ...]:
    tops = (name.partition(".")[0].encode() for name in imported)
    packages = {top: top for top in tops} | {alias: name for name, alias in _ALIAS.findall(text)}
    steps = (chain.partition(b".") for chain in set(_CHAIN.findall(text)))
    chains = {(packages[start] + dot + rest).decode() for start, dot, rest in steps if start in packages}
    return tuple(sorted(chains - imported))


def _functions(node: ast.Module | ast.ClassDef) -> Iterator[ast.FunctionDef | ast.AsyncFunctionDef]:
    for statement in node.body:
        if isinstance(statement, _FUNCTIONS):
            yield statement
        elif isinstance(statement, ast.ClassDef):
            yield from _functions(statement)


def _count(function: ast.FunctionDef | ast.AsyncFunctionDef) -> int:
    """How many cases it makes. A computed list of parameters is taken to have two."""
    calls = [decorator for decorator in function.decorator_list if isinstance(decorator, ast.Call)]
    marks = [call for call in calls if ast.unparse(call.func).endswith("parametrize") and len(call.args) > 1]
    return prod(len(getattr(mark.args[1], "elts", range(2))) or 1 for mark in marks)
