"""Which top-level code does nothing but bind names, so that only the users of those names can notice it."""

import ast

from testrunner.impact.mentions import last_name

_PURE_CALLS = {
    *("frozenset", "set", "dict", "list", "tuple", "range"),
    *("object", "len", "min", "max", "sorted", "float"),
    *("int", "str", "bool", "property", "staticmethod", "classmethod"),
    *("namedtuple", "TypeVar", "ParamSpec", "NewType", "defaultdict", "OrderedDict"),
    *("Counter", "deque", "partial", "field", "auto", "getLogger"),
    *("Lock", "RLock", "local", "ContextVar", "Path", "timedelta"),
    *("attrgetter", "itemgetter"),
}
_WRAPPERS = {
    *("property", "setter", "getter", "deleter", "staticmethod", "classmethod"),
    *("abstractmethod", "cached_property", "cache", "lru_cache", "wraps", "contextmanager"),
    *("asynccontextmanager", "overload", "final", "override", "total_ordering", "dataclass"),
    *("unique", "runtime_checkable", "ABCMeta", "no_grad", "enable_grad", "inference_mode"),
}
_GENERICS = {"list", "dict", "set", "frozenset", "tuple", "type"}
_SAFE_OPERATORS = (ast.Add, ast.Sub, ast.Mult, ast.Pow, ast.BitOr, ast.BitAnd, ast.LShift)


def only_wraps(decorator: ast.expr) -> bool:
    return last_name(decorator) in _WRAPPERS


def is_inert(node: ast.AST | None) -> bool:
    """Whether evaluating it has no effect, and fails only where a name or attribute is missing."""
    match node:
        case None | ast.Constant() | ast.Name():
            return True
        case ast.Lambda():
            return all(map(is_inert, [*node.args.defaults, *node.args.kw_defaults]))
        case ast.Call() if last_name(node.func) not in _PURE_CALLS:
            return False
        case ast.Subscript() if not _is_generic(last_name(node.value)):
            return False
        case ast.BinOp() if not isinstance(node.op, _SAFE_OPERATORS) and not _is_nonzero(node.right):
            return False
        case ast.NamedExpr() | ast.Await() | ast.comprehension():
            return False
    return all(map(is_inert, ast.iter_child_nodes(node)))


def has_inert_arguments(decorator: ast.expr) -> bool:
    parts = (
        [decorator.func, *decorator.args, *decorator.keywords]
        if isinstance(decorator, ast.Call)
        else [decorator]
    )
    return all(map(is_inert, parts))


def _is_generic(name: str) -> bool:
    return name in _GENERICS or (name[0].isupper() and not name.isupper())


def _is_nonzero(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, int | float) and node.value != 0
