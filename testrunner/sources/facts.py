"""What a test file's text says about how it may be started and split. Pure, and it errs toward caution."""

import ast
import re
import warnings
from collections.abc import Iterator
from math import prod

from testrunner.model import Source

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_ORDERING = re.compile(rb"mark\.(order|run|dependency|depends|incremental|xdist_group)\b")
_CHANGES_IMPORTS = re.compile(
    rb"environ(\[[^\n=]*\] *=[^=]|\.(update|setdefault|pop)|[\"']?,)"
    rb"|(set|del|put)env|sys\.(modules|path)|syspath_prepend"
)
# torch imports its compiler, which takes as long as torch itself, on the first use of any of these.
_USES_DYNAMO = re.compile(rb"\boptim\.[A-Z]|torch\.optim import|torch\.compile\b|utils\.checkpoint\b")
_DYNAMO = ("torch.fx.experimental.symbolic_shapes", "torch._dynamo")  # many more modules need the first part
_FIXED_PORT = re.compile(rb"""(?:MASTER_PORT["']\]? *[=,:] *(?:str\()?["']?|tcp://[\w.]+:)(\d{4,5})\b""")
_CHAIN = re.compile(rb"(?<![\w.])\w++(?:\.\w++)+")
_ALIAS = re.compile(rb"(?m)^import ([\w.]+) as (\w+)")
_MUTATORS = {"append", "add", "update", "extend", "pop", "insert", "remove", "setdefault", "clear", "put"}
_CHANGES_STATE = re.compile(
    rb"(?m)^[ \t]+global |^[^=\n.\[]*+[.\[][^=\n]*+=(?!=)|\b\w++\.(?:%s)\(" % "|".join(_MUTATORS).encode()
)
_HARMLESS_CALLS = re.compile(
    r"sys\.(path\.\w+|exit)|pytest\.\w+|warnings\.\w+|logging\.\w+|print|(contextlib\.)?suppress"
)


def read(text: bytes) -> Source:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return Source(cases=1)
    top = _TopLevel()
    top.visit(tree.body)
    late = top.late
    if _CHANGES_IMPORTS.search(text):
        inner = (node for function in _functions(tree) for node in ast.walk(function))
        late += [step for node in inner for step in _steps(node)]
    early = {step.partition(":")[0] for step in top.imports}
    return Source(
        cases=sum(_count(function) for function in _functions(tree) if function.name.startswith("test")),
        lines=text.count(b"\n"),
        order_dependent=bool(_ORDERING.search(text)) or _passes_state(tree, text),
        imports=tuple(dict.fromkeys(top.imports)),
        late_imports=tuple(sorted({step.partition(":")[0] for step in late} - early)),
        tampers=top.tampers,
        patches=bool(top.tampers) and top.patched,
        lazy_imports=_DYNAMO if b"torch" in text and _USES_DYNAMO.search(text) else (),
        reaches=_reached(text, early),
        port=min(map(int, _FIXED_PORT.findall(text)), default=0),
        ranked=b"mark.distributed" in text,
    )


def _reached(text: bytes, imported: set[str]) -> tuple[str, ...]:
    tops = (name.partition(".")[0].encode() for name in imported)
    packages = {top: top for top in tops} | {alias: name for name, alias in _ALIAS.findall(text)}
    steps = (chain.partition(b".") for chain in set(_CHAIN.findall(text)))
    chains = {(packages[start] + dot + rest).decode() for start, dot, rest in steps if start in packages}
    return tuple(sorted(chains - imported))


def _dotted(node: ast.AST) -> str:
    if isinstance(node, ast.Attribute):
        return f"{_dotted(node.value)}.{node.attr}"
    if isinstance(node, ast.Subscript | ast.Call):
        return _dotted(node.value if isinstance(node, ast.Subscript) else node.func)
    return node.id if isinstance(node, ast.Name) else ""


def _steps(node: ast.AST) -> Iterator[str]:
    """The imports that one node makes, as `module` or `module:name,name`."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module != "__future__":
        yield f"{'.' * node.level}{node.module or ''}:{','.join(alias.name for alias in node.names)}"
    elif isinstance(node, ast.Call) and _dotted(node).endswith(("importorskip", "import_module")):
        yield from (
            a.value for a in node.args[:1] if isinstance(a, ast.Constant) and isinstance(a.value, str)
        )


class _TopLevel:
    """Follows a module's own statements, to see what it has done by the time of each import."""

    def __init__(self) -> None:
        self.imports: list[str] = []
        self.late: list[str] = []
        self.tampers = ""
        self.patched = False  # it has changed more than environment variables
        self._tuned = ""  # it has set a flag of torch's, which torch's own imports leave alone
        self._acted = False  # it has run something whose effect is unknown
        self._prepared = ""  # it has changed something that an import would see

    def visit(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            if isinstance(statement, (*_FUNCTIONS, ast.ClassDef)):
                continue
            if isinstance(statement, ast.If):
                if not re.search("__main__|TYPE_CHECKING", ast.unparse(statement.test)):
                    self._expression(statement.test)
                    self._conditional([*statement.body, *statement.orelse])
            elif isinstance(statement, ast.Try):
                self.visit([*statement.body, *statement.orelse, *statement.finalbody])
                self._conditional([inner for handler in statement.handlers for inner in handler.body])
            elif isinstance(statement, ast.With):
                for item in statement.items:
                    self._expression(item.context_expr)
                    if not _HARMLESS_CALLS.fullmatch(_dotted(item.context_expr)):
                        self._prepared, self.patched = "patches something before an import", True
                self.visit(statement.body)
            else:
                self._expression(statement)

    def _conditional(self, statements: list[ast.stmt]) -> None:
        """What may not be imported at all is left for the first job that does import it to show."""
        count = len(self.imports)
        self.visit(statements)
        del self.imports[count:]

    def _expression(self, root: ast.AST) -> None:
        for node in ast.walk(root):
            name = _dotted(node)
            if name.startswith("sys.modules"):
                self.tampers, self.patched = "uses sys.modules at import", True
            elif name.endswith("register_assert_rewrite") or name == "pytest_plugins":
                self.tampers = "registers a module for assertion rewriting"
            elif isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
                if name.startswith("torch.backends."):
                    self._tuned = f"sets {name} before an import"
                elif not name.startswith("sys.path"):
                    self._prepared = f"sets {name} before an import"
                    self.patched |= not name.endswith("environ")
            elif isinstance(node, ast.Call) and re.search(
                r"environ\.(update|setdefault|pop)|putenv|load_dotenv|patch.*start", name
            ):
                self._prepared = f"calls {name} before an import"
                self.patched |= "patch" in name
            for step in _steps(node):
                if self._tuned and not re.match(r"torch\b", step):
                    self._prepared, self.patched = self._tuned, True
                self.tampers = self.tampers or self._prepared
                (self.late if self._acted else self.imports).append(step)
        if isinstance(root, ast.Expr) and isinstance(root.value, ast.Call):
            self._acted |= not _HARMLESS_CALLS.fullmatch(_dotted(root.value))


def _functions(node: ast.Module | ast.ClassDef) -> Iterator[ast.FunctionDef | ast.AsyncFunctionDef]:
    for statement in node.body:
        if isinstance(statement, _FUNCTIONS):
            yield statement
        elif isinstance(statement, ast.ClassDef):
            yield from _functions(statement)


def _count(function: ast.FunctionDef | ast.AsyncFunctionDef) -> int:
    marks = [
        d for d in function.decorator_list if isinstance(d, ast.Call) and _dotted(d).endswith("parametrize")
    ]
    return prod(len(getattr(mark.args[1], "elts", "xx")) or 1 for mark in marks if len(mark.args) > 1)


def _passes_state(tree: ast.Module, text: bytes) -> bool:
    """Whether a case can see what an earlier one changed: a global, a class's attribute or a wide fixture."""
    functions = list(_functions(tree))
    shared = {"cls", "self.__class__", "request.cls"}
    owners: list[ast.Module | ast.ClassDef] = [
        tree,
        *(node for node in tree.body if isinstance(node, ast.ClassDef)),
    ]
    for owner in owners:
        prefix = "" if owner is tree else "self."
        for statement in owner.body:
            targets = (
                statement.targets
                if isinstance(statement, ast.Assign)
                else [getattr(statement, "target", None)]
            )
            shared.update(prefix + target.id for target in targets if isinstance(target, ast.Name))
            if isinstance(statement, ast.ClassDef):
                shared.add(statement.name)
    wide = {
        f.name
        for f in functions
        for d in f.decorator_list
        for k in getattr(d, "keywords", ())
        if k.arg == "scope"
    }
    # Walking every function is slow, so the text must first show a line that could change one of these.
    suspects = {name.rpartition(".")[2].encode() for name in (*shared, *wide)} | {b"global", b"type"}
    if not any(suspects.intersection(re.findall(rb"\w+", line)) for line in _CHANGES_STATE.findall(text)):
        return False
    for function in functions:
        if re.match(r"set_?up_?(class|module)", function.name, re.IGNORECASE) or function.name in wide:
            continue
        changed, local = set(), {argument.arg for argument in function.args.args} - wide - {"cls"}
        for node in ast.walk(function):
            if isinstance(node, ast.Name):
                if isinstance(node.ctx, ast.Store):
                    local.add(node.id)
            elif isinstance(node, ast.Global):
                return True
            elif isinstance(node, ast.Attribute | ast.Subscript) and (
                isinstance(node.ctx, ast.Store) or getattr(node, "attr", "") in _MUTATORS
            ):
                changed.add(_dotted(node.value))
        if changed & (shared | wide) - local or ("type" in changed):
            return True
    return False
