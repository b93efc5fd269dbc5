"""The parts into which an outline cuts a Python file, and what each part uses."""

from enum import IntEnum, StrEnum

from msgspec import Struct


class Role(IntEnum):
    BODY = 0  # of a function or method, with all that is nested in it: it acts only when it is called
    DEFINITION = 1  # the rest of a `def`: decorators, signature and defaults
    CLASS = 2  # the head of a class
    IMPORT = 3  # of one name
    EXPORT = 4  # one name in `__all__`
    STATEMENT = 5  # any other that runs on import
    DOCSTRING = 6


class Sign(StrEnum):
    """A way in which code reaches things that it does not name."""

    OWN_GLOBALS = "its globals"  # as with `globals()` or `eval`
    ANY_MODULE = "any module"  # as with `sys.modules`
    COMPUTED_IMPORT = "a computed import"  # through `importlib.import_module`, whose results the tracer sees
    LOADED_MODULES = "loaded modules"  # it looks at or changes `sys.modules`
    OWN_PACKAGE = "its package"  # `from . import name` inside a function
    DOCSTRINGS = "any docstring"
    MEMBERS = "any member"  # as with `dir(value)`
    BUILT_NAMES = "built names"  # as in `getattr(self, f"visit_{kind}")`
    FILLS_ARGUMENT = "its argument"  # as in `table[key] = value`


class Write(Struct, frozen=True, array_like=True, gc=False):
    """An object that code changes in place, by the name under which the code finds it."""

    name: str
    is_attribute: bool = False
    package: str | None = None  # if it is imported: the package that it comes from, as in `Uses.imported`


class Uses(Struct, frozen=True, omit_defaults=True, gc=False):
    variables: tuple[str, ...] = ()
    attributes: tuple[str, ...] = ()  # of anything but an import. Also the strings that spell a name
    words: tuple[str, ...] = ()  # its keywords, and the words in its strings, as in "list[Mode]"
    imported: tuple[tuple[str, str], ...] = ()  # (package, attribute). The package of a relative import is ""
    passed: tuple[str, ...] = ()  # imports that it passes on whole. Any name of such a module may be used
    modules: tuple[str, ...] = ()  # each component of the modules that it imports
    keys_of: tuple[str, ...] = ()  # the variables that it uses only as in `key in table`
    affixes: tuple[str, ...] = ()  # strings like "visit_", from which it may build a member's name
    writes: tuple[Write, ...] = ()
    signs: tuple[Sign, ...] = ()

    def spells(self, name: str) -> bool:
        """Whether it has this name as a variable, or in a string that a library may look up among its variables."""
        return name in self.variables or name in self.words

    def packages_with(self, name: str) -> list[str]:
        return [package for package, attribute in self.imported if attribute == name]


class Part(Struct, frozen=True, omit_defaults=True, gc=False):
    """A unit of a Python file, such as a function's body."""

    role: Role
    digest: int  # ignores comments and formatting
    line: int
    names: tuple[str, ...] = ()  # what it binds. For a docstring: its function, if it is not its owner's
    owner: tuple[str, ...] = ()  # the classes around it, outermost first
    uses: Uses = Uses()
    needs: Uses = Uses()  # of its annotations, which matter only in that they can be evaluated
    end: int = 0  # the last line of a body
    # Apart from its `makers` and `bases`, running it only binds names and cannot fail.
    only_binds: bool = True
    conditional: bool = False  # it stands in an `if`, a `try` or the like
    makers: tuple[str, ...] = ()  # decorators that may do more than wrap; a metaclass; `f` in `x = f()`
    given: tuple[str, ...] = ()  # the other names in those calls: `app` and `TABLE` in `@app.route(TABLE)`
    bases: tuple[str, ...] = ()
    decorators: int = 0  # a digest of all of them, if there are any
    module: str = ""  # for an import: as written, with the dots of a relative one
    symbol: str = ""  # what it takes from that module, if anything
    # For a body with nested functions: (first line, digest) of the body and of each, without inner bodies.
    layers: tuple[tuple[int, int], ...] = ()

    @property
    def name(self) -> str:
        return self.names[0] if self.names else ""

    @property
    def full_name(self) -> str:
        return ".".join((*self.owner, *self.names[:1]))

    @property
    def globals(self) -> tuple[str, ...]:
        """The top-level names whose values it makes or is a part of."""
        return self.owner[:1] or self.names


Outline = tuple[Part, ...]
