"""Following top-level changes, on one real recording of a project full of indirect uses."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from selecting import certain, check, recorded, selector, short

FILES = {
    "pkg/__init__.py": "from .core import *\nfrom . import copies, plugins, shapes, options\n",
    "pkg/core.py": """
        import math
        from .base import UNIT as STEP

        __all__ = ["walk", "root", "BIG"]
        BIG = STEP * 10

        def walk(n=1):
            return n * STEP

        def root(x):
            return math.sqrt(x)

        def spare():
            return 0
    """,
    "pkg/base.py": "UNIT = 1\n",
    "pkg/options.py": "DEBUG = False\n\ntry:\n    import pkg.local\nexcept ImportError:\n    pass\n",
    "pkg/registry.py": """
        TABLE = {}

        def register(function):
            TABLE[function.__name__] = function
            return function

        def names():
            return sorted(TABLE)

        class Tag:
            tagged = []

            def __call__(self, function):
                self.tagged.append(function)
                return function

        tag = Tag()
    """,
    "pkg/copies.py": """
        import types, typing

        @typing.overload
        def original(): ...

        def copy(function):
            return types.FunctionType(function.__code__, function.__globals__)

        def original():
            return 1

        twin = copy(original)
    """,
    "pkg/plugins.py": "from .registry import register, tag\n\n@register\ndef first():\n    return 1\n"
    "@tag\ndef marked(): pass\n",
    "pkg/shapes.py": '''
        class Shape:
            """A shape."""

            sides = 0
            kinds = []

            def __init_subclass__(cls):
                Shape.kinds.append(cls)

            def describe(self):
                return self.sides

        class Square(Shape):
            sides = 4

            @property
            def side(self): ...

            @side.setter
            def side(self, value): ...

        class Plain:
            help = ""
            size = 1

            def grow(self):
                return 2
    ''',
    "tests/test_walk.py": check("import pkg", "pkg.walk() == 1"),
    "tests/test_root.py": check("from pkg import root", "root(4) == 2"),
    "tests/test_big.py": check("import pkg as p", "p.BIG == 10"),
    "tests/test_names.py": check("from pkg.registry import names", "names() == ['first']"),
    "tests/test_tagged.py": check("from pkg.registry import tag", "len(tag.tagged) == 1"),
    "tests/test_twin.py": check("import pkg", "pkg.copies.twin() == 1"),
    "tests/test_namesake.py": check(
        "import pathlib, pkg", "not pkg.options.__name__.isupper() and pathlib.Path('/').root"
    ),
    "tests/test_square.py": check("import pkg", "pkg.shapes.Square().describe() == 4"),
    "tests/test_plain.py": check("import pkg", "pkg.shapes.Plain().size == 1"),
    "tests/test_doc.py": check("import pkg", "pkg.shapes.Shape.__doc__"),
    "tests/test_reflect.py": check("from pkg import options", "not getattr(options, 'DE' + 'BUG')"),
    "tests/test_exec.py": check("import pkg", "not exec('assert pkg.base.UNIT == 1')"),
}
ALL = {short(name) for name in FILES if name.startswith("tests/")}
CORE, SHAPES = "pkg/core.py", "pkg/shapes.py"
CHANGES = {
    "a constant, through an alias, a statement and a star": (
        {"pkg/base.py": ("1", "2")},
        {"walk", "big", "exec"},
    ),
    "an import that is bound to something else": (
        {CORE: ("import math", "import operator as math")},
        {"root"},
    ),
    "an import that top-level code uses, bound to something else": (
        {"pkg/base.py": "from operator import neg as UNIT\n"},
        ALL,
    ),
    "a new function and import": (
        {CORE: ("def spare", "from itertools import chain\ndef new(): pass\ndef spare")},
        set(),
    ),
    "an import that cannot work": ({CORE: ("def spare", "from itertools import nothing\ndef spare")}, ALL),
    "an import of an unknown library": ({CORE: ("def spare", "import some_library\ndef spare")}, ALL),
    "a name that is not defined": ({CORE: ("def spare", "X = nothing\ndef spare")}, ALL),
    "a method of a string": ({CORE: ("def spare", "X = 'a b'.split()\ndef spare")}, set()),
    "a call": ({CORE: ("def spare", "print()\ndef spare")}, ALL),
    "an error that only compiling finds": ({CORE: ("return 0", "break")}, ALL),
    "a deleted function that nobody uses": ({CORE: ("def spare", "def other")}, set()),
    "a deleted function that is exported": ({CORE: ("def root", "def other")}, ALL),
    "a deleted name that another module imports": ({"pkg/base.py": ("UNIT", "ONE")}, ALL),
    "a name that leaves __all__": ({CORE: ('"walk", ', "")}, {"walk"}),
    "a new module, exported by the package": (
        {
            "pkg/more.py": "def more():\n    return 1\n",
            "pkg/__init__.py": ("from . ", "from .more import *\nfrom . "),
        },
        set(),
    ),
    "a new module that hides a name": (
        {"pkg/more.py": "BIG = 0\n", "pkg/__init__.py": ("from . ", "from .more import *\nfrom . ")},
        {"big"},
    ),
    "a new module that an import tried before": ({"pkg/local.py": ""}, ALL),
    "a new folder that an import tried before": ({"pkg/local/part.py": ""}, ALL),
    "a module that is no longer imported": ({"pkg/__init__.py": ("plugins, ", "")}, ALL),
    "a new entry in a decorator's table": (
        {"pkg/plugins.py": FILES["pkg/plugins.py"] + "@register\ndef second(): pass\n"},
        {"names"},
    ),
    "a new entry in the table of a decorator that is an object": (
        {"pkg/plugins.py": FILES["pkg/plugins.py"] + "@tag\ndef second(): pass\n"},
        ALL,
    ),
    "a function that is copied on import": ({"pkg/copies.py": ("return 1", "return 2")}, {"twin"}),
    "a default of a function whose name other things have too": ({CORE: ("root(x)", "root(x=1)")}, {"root"}),
    "an unknown decorator": ({CORE: ("def spare", "@math.floor\ndef spare")}, ALL),
    "a property that its setter still needs": ({SHAPES: ("@property", "")}, ALL),
    "a class attribute": ({SHAPES: ("size = 1", "size = 2")}, {"plain"}),
    "a new special method": ({SHAPES: ("def grow", "def __init__(self): 1 / 0\n    def grow")}, {"plain"}),
    "a base class": ({SHAPES: ("class Plain:", "class Plain(dict):")}, {"plain"}),
    "a docstring": ({SHAPES: ("A shape.", "")}, {"doc"}),
    "a name that is only read by reflection": ({"pkg/options.py": ("False", "True")}, {"reflect"}),
}


@pytest.fixture(scope="module")
def select(tmp_path_factory):
    return selector(recorded(tmp_path_factory.mktemp("names") / "project", FILES))


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_reaches_its_users(select, name):
    changes, expected = CHANGES[name]
    reasons = select(changes)
    assert certain(reasons) == expected, reasons


def test_one_job_checks_that_a_harmless_change_still_imports(select):
    [reason] = select({CORE: ("def spare", "X = math.nothing\ndef spare")}).values()
    assert reason == "it checks that a changed module still imports: pkg/core.py"


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(
    st.permutations([*(changes for changes, _ in CHANGES.values()), {"README.md": ""}, {"data.bin": ""}]),
    st.booleans(),
)
def test_more_changes_never_select_fewer_jobs(select, shuffled, traced):
    changes, before = {}, set()
    for more in shuffled[:3]:
        if changes.keys().isdisjoint(more):
            changes |= more
            after = set(select(changes, traced))
            assert after >= before
            before = after
