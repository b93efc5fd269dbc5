"""The facts that `parsing.py` finds in a Python file's text."""

from testrunner.model import Value


class Links(Value, frozen=True):
    """What one module's marks say about the cases of other modules."""

    offers: frozenset[str] = frozenset()  # the names that its `dependency` marks give to its cases
    needs: frozenset[str] = frozenset()  # the names and node ids on which its cases depend
    takes_part: bool = False  # it has a `dependency` mark, so other modules can depend on it
    offers_any: bool = False  # a `dependency` name is computed, so it could be any name
    needs_any: bool = False
    neighbours: frozenset[str] = frozenset()  # the cases that its `order` marks name
    groups: frozenset[str] = frozenset()  # from `xdist_group`


class Source(Value, frozen=True):
    """What a Python file's text shows without importing it. It depends on the file's content alone."""

    cases: int = 0  # a guess
    lines: int = 0
    is_empty: bool = False  # importing it does nothing
    first_imports: tuple[str, ...] = ()  # the imports at its very top, as `module` or `module:name`
    imports: tuple[str, ...] = ()  # the modules that its top level imports unconditionally
    reaches: tuple[str, ...] = ()  # dotted names that it uses on imported packages, as `xml.dom`
    port: int = 0  # a fixed port on which its ranks connect, or 0
    ranked: bool = False  # it mentions the `distributed` marker
    ordered: bool = False  # it mentions a mark that orders cases
    links: Links | None = None
    uses_dynamo: bool = False  # its cases make torch import its compiler
    spawns: bool = False  # it starts children with multiprocessing's spawn method
    databases: tuple[str, ...] = ()  # the Django databases that its cases name, or `__all__`
    uses_process_tree: bool = False  # it asks for a process's parent, children or group
