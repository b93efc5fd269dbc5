"""One walk over a piece of code, which gives a digest of its meaning and the names that it may use.

The names are words of these forms:

    name        a variable                      .name       an attribute, or a string that spells a name
    top:name    an attribute of something imported from the package `top`, which may not be the project's
    =name       an imported thing that is passed on whole: if it is a module, any of its names may be used
    @name       one component of a module name that the code imports; a bare `@` is a package above its file
    !word       a word of one of the first three forms, whose object the code changes in place
    ~name       a variable that the code uses only as in `key in name`
    ?globals    any name of its own file        ?modules    any name of any module        ?docs   docstrings
    ?arguments  the code fills one of its arguments in place, as in `table[key] = value`
"""

import ast
import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

GLOBALS, MODULES, DOCS, ARGUMENTS = "?globals", "?modules", "?docs", "?arguments"

# Names that give access to all of a file's globals, or to docstrings -> the word that records this.
_SIGNS = {
    **dict.fromkeys(["globals", "eval", "exec", "__globals__", "f_globals"], GLOBALS),
    **dict.fromkeys(["__doc__", "getdoc", "doctest", "pydoc"], DOCS),
}
_IMPORTERS = {
    *("import_module", "__import__", "importorskip", "run_module", "run_path", "module_from_spec"),
    *("getmodule", "resolve_name", "import_string", "locate"),
}
_MUTATOR = re.compile(
    r"(append|add|update|set|insert|extend|register|pop|remove|discard|clear|connect|define)"
)
_NAME_PATH = re.compile(r"[^\W\d]\w*(?:[.:,] ?\w+)*|(?:\.\w+)+")
_MEANINGLESS = {"ctx", "kind", "type_comment"}
_FIELDS: dict[type, tuple[str, ...]] = {}

# An imported variable -> its top-level package ("" for a relative import) and its name before any `as`.
Aliases = Mapping[str, tuple[str, str]]


def fingerprint(shape: object) -> int:
    data = repr(shape).encode(errors="backslashreplace")
    return int.from_bytes(hashlib.blake2b(data, digest_size=6).digest())


def joined(words: set[str]) -> str:
    return " ".join(sorted(words)).encode(errors="replace").decode()


def aliases_of(node: ast.Import | ast.ImportFrom) -> dict[str, tuple[str, str]]:
    if isinstance(node, ast.ImportFrom):
        top = "" if node.level else (node.module or "").partition(".")[0]
        return {alias.asname or alias.name: (top, alias.name) for alias in node.names}
    steps = [(alias.asname, alias.name.split(".")) for alias in node.names]
    return {name or path[0]: (path[0], path[-1] if name else path[0]) for name, path in steps}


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
    """A walk over syntax nodes. `shape` lists their structure, for a digest, and `words` the names used."""

    def __init__(
        self, nodes: Iterable[Any], aliases: Aliases, signature: ast.arguments | None = None
    ) -> None:
        self.shape: list[object] = []
        self.words: set[str] = set()
        self._aliases = aliases
        self._values: dict[str, ast.expr] = {}  # local variable -> what was assigned to it
        self._parameters: set[str] = set()
        self._not_passed_on: set[ast.expr] = set()  # expressions whose value is not passed on
        self._replaced: set[ast.expr] = set()  # the targets of plain assignments
        self._uses: dict[str, int] = {}  # variable -> how often it is used, other than after `in`
        if signature:
            self._signature(signature)
        self._run(list(nodes)[::-1])
        self.words.update(f"~{name}" for name, count in self._uses.items() if not count)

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
                if type(value) is str and len(value) < 200:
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
        self.words.add(name)
        self._uses[name] = self._uses.get(name, 0) + 1
        if whole and name in self._aliases:
            self.words.add(f"={self._aliases[name][1]}")
        elif whole and "*" in self._aliases and name not in self._values and name not in self._parameters:
            self.words.add(f"={name}")
        if name in _SIGNS:
            self.words.add(_SIGNS[name])

    def _string(self, text: str) -> None:
        if _NAME_PATH.fullmatch(text):
            names = re.findall(r"\w+", text)
            self.words.update(f".{name}" for name in names)
            self.words.update(_SIGNS[name] for name in names if name.startswith("__") and name in _SIGNS)
        elif "{" in text:
            self.words.update(re.findall(r"\.[^\W\d]\w*(?=[.!:}\[])", text))  # as in "{0.name}".format

    def _chain(self, node: ast.expr) -> ast.expr | None:
        """Record the words of `a.b.c`. If the chain starts from an expression like `f()`, return that."""
        names, is_passed = [], node not in self._not_passed_on
        sets_docs = node in self._replaced and last_name(node) == "__doc__"
        while isinstance(node, ast.Attribute):
            names.append(node.attr)
            node = node.value
        self.shape.append(names)
        read = names[sets_docs:]
        self.words.update(_SIGNS[name] for name in read if name in _SIGNS and name not in ("eval", "exec"))
        if isinstance(node, ast.Name) and node.id in self._aliases:
            top, own = self._aliases[node.id]
            self.words.update(f"{top}:{name}" for name in names)
            passed = next((name for name in (*names, own) if name not in ("__dict__", "__all__")), own)
            self.words.update([f"={passed}"] if is_passed or "__dict__" in names else ())
            if (own, names[-1]) == ("sys", "modules"):
                self.words.add(MODULES)
        else:
            self.words.update(f".{name}" for name in names)
            if "*" in self._aliases and names[0] == "__dict__":
                self.words.add(f"={last_name(node)}")
        if not isinstance(node, ast.Name):
            return node
        self.shape.append(node.id)
        self._variable(node.id, whole=False)
        return None

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        local = aliases_of(node)
        self._aliases = {**self._aliases, **local}
        self.words.update(f"{top}:{name}" for top, name in local.values())
        modules = [alias.name for alias in node.names]
        modules += [node.module or ""] if isinstance(node, ast.ImportFrom) else []
        self.words.update(f"@{step}" for module in modules for step in module.split("."))

    def _call(self, node: ast.Call) -> None:
        name, first = last_name(node.func), node.args[0] if node.args else None
        self._not_passed_on.add(node.func)
        if name in _IMPORTERS:
            literal = first.value if isinstance(first, ast.Constant) and name != "run_path" else None
            steps = re.findall(r"\w+", literal) if isinstance(literal, str) else []
            self.words.update([f"={step}" for step in steps[-1:]] or [MODULES])
        elif name in ("vars", "locals", "dir") and not first and not self._parameters:
            self.words.add(GLOBALS)
        elif name == "help":
            self.words.add(DOCS)
        elif name in ("setattr", "delattr") and first:
            self._write(first, fills=True)
        elif isinstance(node.func, ast.Attribute) and _MUTATOR.match(name):
            self._write(node.func.value, fills=True)

    def _assign(self, node: ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Delete) -> None:
        for target in node.targets if isinstance(node, ast.Assign | ast.Delete) else [node.target]:
            self._not_passed_on.add(target)
            self._replaced.update([target] if isinstance(node, ast.Assign) else ())
            if isinstance(target, ast.Subscript | ast.Attribute):
                self._write(target.value, fills=isinstance(target, ast.Subscript))
                if last_name(target) == "doctest_namespace" and isinstance(node, ast.Assign):
                    self._not_passed_on.add(node.value)  # the tracer sees which of its names doctests use
            elif isinstance(target, ast.Name) and isinstance(node, ast.Assign):
                self._values[target.id] = node.value

    def _compare(self, node: ast.Compare) -> None:
        if isinstance(node.ops[-1], ast.In | ast.NotIn) and isinstance(
            table := node.comparators[-1], ast.Name
        ):
            self._uses[table.id] = self._uses.get(table.id, 0) - 1

    def _global(self, node: ast.Global) -> None:
        self.words.update(f"!{name}" for name in node.names)

    def _signature(self, node: ast.arguments) -> None:
        self._parameters.update(each.arg for each in (*node.posonlyargs, *node.args, *node.kwonlyargs))

    def _write(self, node: ast.expr, fills: bool) -> None:
        """Record which name's object is changed in place. After `t = TABLE`, `t[k] = v` changes `TABLE`."""
        if isinstance(node, ast.Name) and node.id in self._values:
            self.words.add(f"!{node.id}")
            node = self._values[node.id]
        while isinstance(node, ast.Subscript) or (
            isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
        ):
            node = node.value if isinstance(node, ast.Subscript) else node.func.value  # type: ignore[attr-defined]
        if isinstance(node, ast.Name | ast.Attribute):
            root, is_variable = root_name(node), isinstance(node, ast.Name)
            if alias := self._aliases.get(root):
                self.words.add(f"!{alias[0]}:{alias[1] if is_variable else last_name(node)}")
            elif is_variable and fills and root in self._parameters and root != "self":
                self.words.add(ARGUMENTS)
            else:
                self.words.update({f"!{root}", f"!{'' if is_variable else '.'}{last_name(node)}"})

    _SPECIAL: dict[type, Any] = {
        ast.Import: _import,
        ast.ImportFrom: _import,
        ast.Call: _call,
        ast.Compare: _compare,
        ast.Global: _global,
        ast.arguments: _signature,
        **dict.fromkeys([ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Delete], _assign),
    }
