"""Cutting a Python file into parts, each with a digest of its meaning and the names that it uses."""

import ast
import builtins
import warnings
from collections.abc import Iterable, Sequence
from inspect import cleandoc
from typing import Any

import msgspec
from msgspec.structs import replace

from testrunner.impact.outlines import lazy_tables
from testrunner.impact.outlines.function_bodies import Function, body_part, is_text, main_part
from testrunner.impact.outlines.parts import Outline, Part, Role
from testrunner.impact.outlines.side_effects import KnownNames
from testrunner.impact.outlines.used_names import Alias, Walk, aliases_of, fingerprint, last_name

_PREDEFINED = {*vars(builtins), "__file__", "__path__", "__qualname__", "__module__", "__builtins__"}
_WARNING = Part(Role.STATEMENT, 0, 1, only_binds=False)


def outline(source: bytes, *, check: bool = False) -> Outline | None:
    """Cut source into parts. Returns None if it does not parse or, with `check`, does not compile."""
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            module = ast.parse(source)
            warns = bool(caught)
            if check:
                compile(source, "", "exec", dont_inherit=True)
        # Under `-W error`, a bad escape in a function that nobody calls still breaks the import.
        return (*_OutlineBuilder(module).parts(), *[_WARNING] * warns)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def encoded_outline(source: bytes) -> bytes:
    """The outline's JSON, or nothing if the source does not parse."""
    parts = outline(source)
    return b"" if parts is None else msgspec.json.encode(parts)


def same_meaning(old: Outline | None, new: Outline | None) -> bool:
    return old is not None and new is not None and [p.digest for p in old] == [p.digest for p in new]


class _OutlineBuilder:
    def __init__(self, module: ast.Module) -> None:
        self._module = module
        self._parts: list[Part] = []
        self._aliases: dict[str, Alias] = {}
        self._defined = set(_PREDEFINED)
        self._own: set[str] = set()  # the top-level names that no import bound
        self._scope = KnownNames(self._aliases, self._own)
        self._starred = self._lazy_annotations = False
        self._owner: tuple[str, ...] = ()  # the enclosing classes
        self._place = 0  # digest of the enclosing statements
        self._bodies: list[tuple[int, Function, Sequence[ast.stmt]]] = []
        self._main_blocks: list[list[ast.stmt]] = []
        self._exports: list[tuple[int, str, int]] = []
        self._split_tables: set[str] = set()
        self._lazy_tables = lazy_tables.looked_up_in(module)

    def parts(self) -> Outline:
        self._block(self._module.body, documented=True)
        # Function bodies and `__all__` take effect after the whole file has run, so they need all its names.
        for index, node, body in self._bodies:
            definition = self._parts[index - 1]
            self._parts[index], is_generator = body_part(definition, node, body, self._aliases)
            if definition.full_name == "__getattr__":
                part = self._parts[index]
                others = tuple(name for name in part.uses.variables if name not in self._split_tables)
                self._parts[index] = replace(part, uses=replace(part.uses, variables=others))
            if is_generator:
                self._parts[index - 1] = replace(definition, digest=definition.digest + 1)
        if self._main_blocks:
            self._parts.append(main_part(self._main_blocks, self._aliases))
        for line, name, place in self._exports:
            exists = self._starred or name in self._defined
            self._parts.append(
                Part(Role.EXPORT, fingerprint((name, exists, place)), line, (name,), only_binds=exists)
            )
        return tuple(self._parts)

    def _block(self, body: Sequence[ast.stmt], documented: bool = False) -> None:
        if documented and body and is_text(body[0]):
            self._docstring((), body[0])
        for node in body:
            match node:
                case ast.FunctionDef() | ast.AsyncFunctionDef():
                    self._function(node)
                case ast.ClassDef():
                    self._class(node)
                case ast.Import() | ast.ImportFrom():
                    self._import(node)
                case ast.If(test=test) if last_name(test) == "TYPE_CHECKING" and not node.orelse:
                    self._add(Role.STATEMENT, [], test.lineno, [test], [test], only_binds=True)
                case ast.If(
                    ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]), block, []
                ) if not (self._owner or self._place):
                    self._add(Role.STATEMENT, [], node.lineno, [node.test], [], only_binds=False)
                    self._main_blocks.append(block)
                case (
                    ast.If() | ast.Try() | ast.TryStar() | ast.With() | ast.For() | ast.While() | ast.Match()
                ):
                    self._compound(node)
                case ast.Pass() | ast.Expr(ast.Constant()):
                    pass
                case _ if not self._owner and (exported := _exported(node)) is not None:
                    self._exports += [(node.lineno, name, self._place) for name in exported]
                    self._add(Role.EXPORT, ["__all__"], node.lineno, [], [], only_binds=True, unused=[node])
                case _ if not self._owner and (table := lazy_tables.read(node, self._lazy_tables)):
                    self._lazy_table(node.lineno, *table)
                case _:
                    self._statement(node)

    def _add(
        self,
        role: Role,
        names: Sequence[str],
        line: int,
        nodes: Iterable[Any],
        evaluated: Iterable[ast.AST | None],
        *,
        only_binds: bool,
        makers: Sequence[ast.expr] = (),
        unused: Iterable[Any] = (),
        **further: Any,
    ) -> None:
        """Add a part. Names in `evaluated` must be defined. `unused` adds to the digest, not to `uses`."""
        walk = Walk(nodes, self._aliases)
        only_binds = only_binds and (
            self._starred or all(_variables(node) <= self._defined for node in evaluated if node)
        )
        shapes = walk.shape, Walk(unused, {}).shape
        digest = fingerprint((role.value, self._owner, names, shapes, only_binds, len(makers), self._place))
        self._parts.append(
            Part(
                *(role, digest, line, tuple(names), self._owner, walk.uses),
                only_binds=only_binds,
                conditional=bool(self._place),
                makers=tuple(map(last_name, makers)),
                given=tuple(sorted({last_name(each) for maker in makers for each in _arguments(maker)})),
                **further,
            )
        )
        self._defined.update(names)
        self._own.update(() if self._owner or role is Role.IMPORT else names)

    def _docstring(self, names: tuple[str, ...], node: Any) -> None:
        """Its indentation is left out, since formatters may change that."""
        digest = fingerprint((self._owner, names, cleandoc(node.value.value).strip()))
        self._parts.append(Part(Role.DOCSTRING, digest, node.lineno, names, self._owner))

    def _function(self, node: Function) -> None:
        arguments, body = node.args, node.body
        every = [
            *arguments.posonlyargs,
            *arguments.args,
            arguments.vararg,
            *arguments.kwonlyargs,
            arguments.kwarg,
        ]
        annotations = [*(argument.annotation for argument in every if argument), node.returns]
        defaults = [*arguments.defaults, *arguments.kw_defaults]
        scope = self._scope
        active = [decorator for decorator in node.decorator_list if not scope.only_wraps(decorator)]
        if is_text(body[0]):
            self._docstring((node.name,), body[0])
            body = body[1:]
        strict = [] if self._lazy_annotations or getattr(node, "type_params", None) else annotations
        self._add(
            Role.DEFINITION,
            [node.name],
            node.lineno,
            [node.decorator_list, defaults, annotations if active else None],
            [*node.decorator_list, *defaults, *strict],
            only_binds=all(map(scope.has_no_effect, [*defaults, *strict]))
            and all(map(scope.has_harmless_arguments, node.decorator_list)),
            makers=active,
            unused=[type(node).__name__, arguments, node.returns, getattr(node, "type_params", None)],
            needs=Walk(annotations, self._aliases).uses,
            decorators=_digest_of(node.decorator_list),
        )
        self._bodies.append((len(self._parts), node, body))
        self._parts.append(Part(Role.BODY, 0, 0))

    def _class(self, node: ast.ClassDef) -> None:
        makers = [*node.decorator_list, *(word.value for word in node.keywords if word.arg == "metaclass")]
        scope = self._scope
        active = [maker for maker in makers if not scope.only_wraps(maker)]
        head = [*node.decorator_list, *node.bases, *node.keywords]
        self._add(
            Role.CLASS,
            [node.name],
            node.lineno,
            [node.decorator_list, node.bases, node.keywords, getattr(node, "type_params", None)],
            head,
            only_binds=all(map(scope.has_no_effect, [*node.bases, *node.keywords]))
            and all(map(scope.has_harmless_arguments, node.decorator_list)),
            makers=active,
            bases=tuple(map(last_name, node.bases)),
            decorators=_digest_of(node.decorator_list),
        )
        outer = self._owner, self._defined
        self._owner, self._defined = (*self._owner, node.name), self._defined - {node.name}
        self._block(node.body, documented=True)
        self._owner, self._defined = outer

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        self._aliases.update(aliases_of(node))
        for alias in node.names:
            module, symbol = alias.name, ""
            if isinstance(node, ast.ImportFrom):
                module, symbol = "." * node.level + (node.module or ""), alias.name
            self._starred |= symbol == "*"
            self._lazy_annotations |= (module, symbol) == ("__future__", "annotations")
            self._add(
                *(Role.IMPORT, [alias.asname or symbol or module.partition(".")[0]], node.lineno, [], []),
                only_binds=not self._owner,
                unused=[module, symbol, getattr(node, "is_lazy", 0)],
                module=module,
                symbol=symbol,
            )

    def _statement(self, node: ast.stmt) -> None:
        targets: list[ast.expr] = []
        values: list[ast.AST | None] = []
        if isinstance(node, ast.Assign):
            targets, values = node.targets, [node.value]
        elif isinstance(node, ast.AnnAssign):
            targets, values = [node.target], [node.value, None if self._lazy_annotations else node.annotation]
        plain = bool(targets) and all(isinstance(target, ast.Name) for target in targets)
        only_binds = plain and all(map(self._scope.has_no_effect, values))
        names = _bound(targets if plain else [node])
        made = [value for value in values[:1] if plain and isinstance(value, ast.Call)]
        self._add(Role.STATEMENT, names, node.lineno, [node], values, only_binds=only_binds, makers=made)

    def _lazy_table(self, line: int, name: str, entries: dict[str, ast.expr]) -> None:
        """Each entry counts as a variable of the module, so `__getattr__` need not count as using the table."""
        self._add(Role.STATEMENT, [name, "__getattr__"], line, [], [], only_binds=True)
        for key, value in entries.items():
            self._add(Role.STATEMENT, [key, name], value.lineno, [value], [], only_binds=True)
        self._split_tables.add(name)

    def _compound(self, node: ast.stmt) -> None:
        """Add an `if`, `try`, loop or the like: a part for its headers, and one for each inner statement."""
        heads: list[Any] = [type(node).__name__]
        blocks: list[list[ast.stmt]] = []
        for holder in [node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())]:
            for field, value in ast.iter_fields(holder):
                if field in ("body", "orelse", "finalbody"):
                    blocks.append(value)
                elif field not in ("handlers", "cases"):
                    heads.append(value)
        self._add(Role.STATEMENT, _bound(heads), node.lineno, heads, [], only_binds=False)
        outer, head = self._place, self._parts[-1].digest
        for index, block in enumerate(blocks):
            self._place = fingerprint((head, index))
            self._block(block)
        self._place = outer


def _digest_of(decorators: list[ast.expr]) -> int:
    return fingerprint(Walk([decorators], {}).shape) if decorators else 0


def _arguments(decorator: ast.expr) -> list[ast.AST]:
    """The variables and attributes in a decorator, except the one that is called."""
    callee = decorator.func if isinstance(decorator, ast.Call) else decorator
    inner = ast.walk(decorator)
    return [each for each in inner if each is not callee and isinstance(each, ast.Name | ast.Attribute)]


def _variables(node: ast.AST) -> set[str]:
    inner = list(ast.walk(node))
    parameters = {each.arg for each in inner if isinstance(each, ast.arg)}
    return {each.id for each in inner if isinstance(each, ast.Name)} - parameters


def _bound(nodes: Iterable[Any]) -> list[str]:
    flat = [
        node
        for item in nodes
        for node in (item if isinstance(item, list) else [item])
        if isinstance(node, ast.AST)
    ]
    names = (each for node in flat for each in ast.walk(node) if isinstance(each, ast.Name))
    return sorted({name.id for name in names if not isinstance(name.ctx, ast.Load)})


def _exported(node: ast.stmt) -> list[str] | None:
    """The names in `__all__ = [...]` or `__all__ += [...]`, where all are literal."""
    match node:
        case (
            ast.Assign([ast.Name("__all__")], ast.List(items) | ast.Tuple(items))
            | ast.AnnAssign(ast.Name("__all__"), _, ast.List(items) | ast.Tuple(items))
            | ast.AugAssign(ast.Name("__all__"), ast.Add(), ast.List(items) | ast.Tuple(items))
        ):
            names = [
                item.value for item in items if isinstance(item, ast.Constant) and isinstance(item.value, str)
            ]
            return sorted(names) if len(names) == len(items) else None
    return None
