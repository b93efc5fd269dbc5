"""One walk over a piece of code, which gives a digest of its meaning and the names that it may use."""

import ast
import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from testrunner.impact.outlines.parts import Sign, Uses, Write

_SIGNS = {
    **dict.fromkeys(["globals", "eval", "exec", "__globals__", "f_globals"], Sign.OWN_GLOBALS),
    **dict.fromkeys(["__doc__", "getdoc", "doctest", "pydoc"], Sign.DOCSTRINGS),
    **dict.fromkeys(
        ["getmembers", "getmembers_static", "get_type_hints", "get_annotations", "__annotations__"],
        Sign.MEMBERS,
    ),
}
_IMPORTERS = {
    *("import_module", "__import__", "importorskip", "run_module", "run_path", "module_from_spec"),
    *("getmodule", "resolve_name", "import_string", "locate"),
}
_MUTATOR = re.compile(
    r"(append|add|update|set|insert|extend|register|pop|remove|discard|clear|connect|define)"
)
_NAME_PATH = re.compile(r"[^\W\d]\w*(?:[.:,] ?\w+)*|(?:\.\w+)+")
_WORD = re.compile(r"[^\W\d]\w*")
_AFFIX = re.compile(r"(?:%s|\{\})?(_\w*[^\W_]|\w*[^\W_]_)(?:%s|\{\})?")
_LONGEST_NAME = 200
_MEANINGLESS = {"ctx", "kind", "type_comment"}
_FIELDS: dict[type, tuple[str, ...]] = {}


class Alias(NamedTuple):
    """What an import has bound a variable to."""

    package: str  # the top-level one, or "" for a relative import
    name: str  # as it was before any `as`


Aliases = Mapping[str, Alias]


def fingerprint(shape: object) -> int:
    data = repr(shape).encode(errors="backslashreplace")
    return int.from_bytes(hashlib.blake2b(data, digest_size=6).digest())


def aliases_of(node: ast.Import | ast.ImportFrom) -> dict[str, Alias]:
    if isinstance(node, ast.ImportFrom):
        top = "" if node.level else (node.module or "").partition(".")[0]
        return {alias.asname or alias.name: Alias(top, alias.name) for alias in node.names}
    steps = [(alias.asname, alias.name.split(".")) for alias in node.names]
    return {name or path[0]: Alias(path[0], path[-1] if name else path[0]) for name, path in steps}


def last_name(node: ast.AST) -> str:
    """The name that a decorator, base or callee ends in: `c` for `a.b.c(...)` and for `a.c[...]`."""
    while isinstance(node, ast.Call | ast.Subscript):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else "?"


def root_name(node: ast.AST) -> str:
    """The variable that an expression starts from: `a` for `a.b.c(...)`."""
    while isinstance(node, ast.Call | ast.Subscript | ast.Attribute):
        node = node.func if isinstance(node, ast.Call) else node.value
    return last_name(node)


class Walk:
    """A walk over syntax nodes. `shape` lists their structure, for a digest."""

    def __init__(
        self, nodes: Iterable[Any], aliases: Aliases, signature: ast.arguments | None = None
    ) -> None:
        self.shape: list[object] = []
        self.signs: set[Sign] = set()
        self._aliases = aliases
        self._variables: dict[str, int] = {}  # with how often each is used, other than after `in`
        self._attributes: set[str] = set()  # this and the next six are as in `Uses`
        self._words: set[str] = set()
        self._imported: set[tuple[str, str]] = set()
        self._passed: set[str] = set()
        self._modules: set[str] = set()
        self._affixes: set[str] = set()
        self._writes: set[Write] = set()
        self._values: dict[str, ast.expr] = {}  # local variable -> what was assigned to it
        self._assignments = Counter[str]()
        self._parameters: set[str] = set()
        self._not_passed_on: set[ast.expr] = set()  # expressions whose value is not passed on
        self._only_changed: set[ast.expr] = set()  # tables whose values the code does not take
        self._replaced: set[ast.expr] = set()  # the targets of plain assignments
        if signature:
            self._signature(signature)
        self._run(list(nodes)[::-1])

    @property
    def uses(self) -> Uses:
        builds_names = not self._variables.keys().isdisjoint(("getattr", "hasattr", "setattr"))
        return Uses(
            variables=tuple(sorted(self._variables)),
            attributes=tuple(sorted(self._attributes)),
            words=tuple(sorted(self._words)),
            imported=tuple(sorted(self._imported)),
            passed=tuple(sorted(self._passed)),
            modules=tuple(sorted(self._modules)),
            keys_of=tuple(sorted(name for name, count in self._variables.items() if not count)),
            affixes=tuple(sorted(self._affixes)) if builds_names else (),
            writes=tuple(sorted(self._writes, key=repr)),
            signs=tuple(
                sorted(self.signs | ({Sign.BUILT_NAMES} if builds_names and self._affixes else set()))
            ),
        )

    def _run(self, stack: list[Any]) -> None:
        note, push, special = self.shape.append, stack.append, self._SPECIAL
        while stack:
            node = stack.pop()
            kind = type(node)
            if kind is ast.Name:
                note(node.id)
                self._variable(node.id, whole=node not in self._not_passed_on)
            elif kind is ast.Constant:
                value = node.value
                note((hex(value), 0) if type(value) is int else (value,))
                if type(value) is str:
                    self._string(value)
            elif kind is ast.Attribute:
                push(self._chain(node))
            elif kind is list:
                note(len(node))
                stack += node[::-1]
            elif isinstance(node, ast.AST):
                note(kind.__name__)
                if kind in special:
                    special[kind](self, node)
                if kind not in _FIELDS:
                    _FIELDS[kind] = tuple(field for field in node._fields if field not in _MEANINGLESS)[::-1]
                for field in _FIELDS[kind]:
                    push(getattr(node, field, None))
            else:
                note(node)

    def _variable(self, name: str, whole: bool) -> None:
        self._variables[name] = self._variables.get(name, 0) + 1
        if whole and name in self._aliases:
            self._passed.add(self._aliases[name].name)
        elif whole and "*" in self._aliases and name not in self._values and name not in self._parameters:
            self._passed.add(name)
        if name in _SIGNS:
            self.signs.add(_SIGNS[name])

    def _string(self, text: str) -> None:
        if len(text) < _LONGEST_NAME and _NAME_PATH.fullmatch(text):
            self._attributes.update(names := re.findall(r"\w+", text))
            self.signs.update(_SIGNS[name] for name in names if name.startswith("__") and name in _SIGNS)
        elif "{" in text:  # as in "{0.name}".format, or a template
            self._attributes.update(re.findall(r"\.([^\W\d]\w*)(?= ?[.!:}\[(|%])", text))
        if len(text) < _LONGEST_NAME:
            self._words.update(_WORD.findall(text))
            if affix := _AFFIX.fullmatch(text):
                self._affixes.add(affix[1])

    def _chain(self, node: ast.expr) -> ast.expr | None:
        """Record the names in `a.b.c`. If the chain starts from an expression like `f()`, return that."""
        names, is_passed = [], node not in self._not_passed_on
        is_handled = node in self._only_changed
        sets_docs = node in self._replaced and last_name(node) == "__doc__"
        while isinstance(node, ast.Attribute):
            names.append(node.attr)
            node = node.value
        self.shape.append(names)
        read = names[sets_docs:]
        self.signs.update(_SIGNS[name] for name in read if name in _SIGNS and name not in ("eval", "exec"))
        if "__dict__" in names and (last_name(node), names[-1]) != ("self", "__dict__"):
            self.signs.add(Sign.MEMBERS)
        if isinstance(node, ast.Name) and node.id in self._aliases:
            package, own = self._aliases[node.id]
            self._imported.update((package, name) for name in names)
            passed = next((name for name in (*names, own) if name not in ("__dict__", "__all__")), own)
            self._passed.update([passed] if is_passed or "__dict__" in names else ())
            if (own, names[-1]) == ("sys", "modules"):
                self.signs.add(Sign.LOADED_MODULES)
                self.signs.update([] if is_handled or names[0] == "pop" else [Sign.ANY_MODULE])
        else:
            self._attributes.update(names)
            if "*" in self._aliases and names[0] == "__dict__":
                self._passed.add(last_name(node))
        if not isinstance(node, ast.Name):
            return node
        self.shape.append(node.id)
        self._variable(node.id, whole=False)
        return None

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        local = aliases_of(node)
        self._aliases = {**self._aliases, **local}
        self._imported.update(local.values())
        modules = [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom):
            modules += [node.module] if node.module else []
            self.signs.update([] if node.module else [Sign.OWN_PACKAGE])
        self._modules.update(step for module in modules for step in module.split("."))

    def _call(self, node: ast.Call) -> None:
        name, first = last_name(node.func), node.args[0] if node.args else None
        self._not_passed_on.add(node.func)
        self._words.update(keyword.arg for keyword in node.keywords if keyword.arg)
        self._only_changed.update(
            node.args[:1] if name == "dict" and isinstance(node.func, ast.Attribute) else ()
        )
        if name in _IMPORTERS:
            if (
                isinstance(first, ast.Name)
                and self._assignments[first.id] == 1
                and first.id not in self._parameters
            ):
                first = self._values[first.id]
            literal = first.value if isinstance(first, ast.Constant) and name != "run_path" else None
            self._passed.update(last := _WORD.findall(literal)[-1:] if isinstance(literal, str) else [])
            origin = self._aliases.get(root_name(node.func))
            is_traced = name == "import_module" and origin and origin.package == "importlib"
            self.signs.update([] if last else [Sign.COMPUTED_IMPORT if is_traced else Sign.ANY_MODULE])
        elif name in ("vars", "locals", "dir") and not first and not self._parameters:
            self.signs.add(Sign.OWN_GLOBALS)
        elif name in ("vars", "dir") and first:
            self.signs.add(Sign.MEMBERS)
        elif name in ("getattr", "hasattr") and len(node.args) > 1:
            key = node.args[1]  # a name that a call has made, as by `.lower()`, is spelled nowhere
            is_made = isinstance(
                self._values.get(key.id, key) if isinstance(key, ast.Name) else key, ast.Call
            )
            self.signs.update([Sign.MEMBERS] if is_made else ())
        elif name == "help":
            self.signs.add(Sign.DOCSTRINGS)
        elif name in ("setattr", "delattr") and first:
            self._write(first, fills=True)
        elif isinstance(node.func, ast.Attribute) and _MUTATOR.match(name):
            self._write(node.func.value, fills=True)

    def _assign(self, node: ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Delete) -> None:
        for target in node.targets if isinstance(node, ast.Assign | ast.Delete) else [node.target]:
            self._not_passed_on.add(target)
            self._replaced.update([target] if isinstance(node, ast.Assign) else ())
            if isinstance(target, ast.Subscript | ast.Attribute):
                self._only_changed.add(target.value)
                self._write(target.value, fills=isinstance(target, ast.Subscript))
                if last_name(target) == "doctest_namespace" and isinstance(node, ast.Assign):
                    self._not_passed_on.add(node.value)  # the tracer sees which of its names doctests use
            elif isinstance(target, ast.Name) and isinstance(node, ast.Assign):
                self._values[target.id] = node.value
                self._assignments[target.id] += 1

    def _compare(self, node: ast.Compare) -> None:
        self._only_changed.update(node.comparators[-1:])
        if isinstance(node.ops[-1], ast.In | ast.NotIn) and isinstance(
            table := node.comparators[-1], ast.Name
        ):
            self._variables[table.id] = self._variables.get(table.id, 0) - 1

    def _pattern(self, node: ast.MatchClass) -> None:
        self._attributes.update(node.kwd_attrs)

    def _global(self, node: ast.Global) -> None:
        self._writes.update(map(Write, node.names))

    def _signature(self, node: ast.arguments) -> None:
        self._parameters.update(each.arg for each in (*node.posonlyargs, *node.args, *node.kwonlyargs))

    def _write(self, node: ast.expr, fills: bool) -> None:
        """Record which name's object is changed in place. After `t = TABLE`, `t[k] = v` changes `TABLE`."""
        if isinstance(node, ast.Name) and node.id in self._values:
            self._writes.add(Write(node.id))
            node = self._values[node.id]
        while isinstance(node, ast.Subscript) or (
            isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
        ):
            node = node.value if isinstance(node, ast.Subscript) else node.func.value  # type: ignore[attr-defined]
        if isinstance(node, ast.Name | ast.Attribute):
            root, is_attribute = root_name(node), isinstance(node, ast.Attribute)
            if alias := self._aliases.get(root):
                self._writes.add(Write(last_name(node) if is_attribute else alias.name, True, alias.package))
            elif not is_attribute and fills and root in self._parameters and root != "self":
                self.signs.add(Sign.FILLS_ARGUMENT)
            else:
                self._writes.update({Write(root), Write(last_name(node), is_attribute)})

    _SPECIAL: dict[type, Any] = {
        ast.Import: _import,
        ast.ImportFrom: _import,
        ast.Call: _call,
        ast.Compare: _compare,
        ast.MatchClass: _pattern,
        ast.Global: _global,
        ast.arguments: _signature,
        **dict.fromkeys([ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Delete], _assign),
    }
