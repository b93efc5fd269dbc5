"""Telling whether top-level code only binds names, so that a change affects only the users of those names."""

import ast
import builtins
import sys
from collections.abc import Container

from testrunner.impact.outlines.used_names import Aliases, last_name, root_name

_PURE_CALLS = {
    *("frozenset", "set", "dict", "list", "tuple", "range", "object", "len", "min", "max", "sorted"),
    *("float", "int", "str", "bool", "property", "staticmethod", "classmethod"),
    *("namedtuple", "TypeVar", "ParamSpec", "NewType", "defaultdict", "OrderedDict"),
    *("Counter", "deque", "partial", "field", "auto", "getLogger"),
    *("Lock", "RLock", "local", "ContextVar", "Path", "timedelta", "attrgetter", "itemgetter"),
    *("Size", "device", "finfo", "iinfo", "Decimal", "Fraction", "MappingProxyType"),
}
_TEXT_METHODS = {"join", "split", "splitlines", "strip", "lower", "upper", "replace"}
_WRAPPERS = {
    *("property", "staticmethod", "classmethod", "abstractmethod", "cached_property", "cache", "lru_cache"),
    *("wraps", "contextmanager", "asynccontextmanager", "overload", "final", "override", "total_ordering"),
    *("dataclass", "unique", "runtime_checkable", "ABCMeta", "no_grad", "enable_grad", "inference_mode"),
}
_ACCESSORS = {"setter", "getter", "deleter"}
_KNOWN_LIBRARIES = {*sys.stdlib_module_names, "typing_extensions", "torch"}
_GENERICS = {"list", "dict", "set", "frozenset", "tuple", "type"}
_SAFE_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Pow, ast.BitOr, ast.BitAnd, ast.LShift)


class KnownNames:
    """The names that a file has imported or defined so far. They show whether `set` is still the builtin."""

    def __init__(self, aliases: Aliases, bound: Container[str]) -> None:
        self._aliases, self._bound = aliases, bound

    def only_wraps(self, decorator: ast.expr) -> bool:
        is_accessor = isinstance(decorator, ast.Attribute) and decorator.attr in _ACCESSORS
        return is_accessor or self._is_one_of(_WRAPPERS, decorator)

    def has_no_effect(self, node: ast.AST | None) -> bool:
        """Whether evaluating `node` has no side effect, and rarely fails unless a name is missing."""
        match node:
            case None | ast.Constant() | ast.Name():
                return True
            case ast.Lambda():
                return all(map(self.has_no_effect, [*node.args.defaults, *node.args.kw_defaults]))
            case ast.Call(ast.Attribute(ast.Constant(str()), method)) if method in _TEXT_METHODS:
                pass
            case ast.Call(ast.Attribute(ast.Name(), "keys" | "values" | "items"), [], []):
                pass
            case ast.Call() if not self._is_one_of(_PURE_CALLS, node.func):
                return False
            case ast.Subscript() if not _is_generic(last_name(node.value)):
                return False
            case ast.BinOp() if not isinstance(node.op, _SAFE_OPERATORS) and not _is_nonzero(node.right):
                return False
            case ast.NamedExpr() | ast.Await() | ast.comprehension():
                return False
        return all(map(self.has_no_effect, ast.iter_child_nodes(node)))

    def has_harmless_arguments(self, decorator: ast.expr) -> bool:
        parts = ast.iter_child_nodes(decorator) if isinstance(decorator, ast.Call) else [decorator]
        return all(map(self.has_no_effect, parts))

    def _is_one_of(self, names: set[str], callee: ast.expr) -> bool:
        name, root = last_name(callee), root_name(callee)
        if name not in names or root in self._bound:
            return False
        if root in self._aliases:
            return self._aliases[root].package in _KNOWN_LIBRARIES
        return root == name and hasattr(builtins, name)


def _is_generic(name: str) -> bool:
    return name in _GENERICS or (name[0].isupper() and not name.isupper())


def _is_nonzero(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, int | float) and node.value != 0
