"""A package whose `__getattr__` imports its names from a table passes a change on only to their users."""

import pytest
from selecting import certain, check, recorded, selector

INIT = "pkg/__init__.py"
FILES = {
    INIT: """
        import importlib

        _LAZY = {"one": (".first", "one"), "uno": (".first", "ONE"), "two": (".second", "two")}
        __all__ = list(_LAZY.keys())

        def __getattr__(name):
            if name not in _LAZY:
                raise AttributeError(name)
            module, attribute = _LAZY[name]
            return getattr(importlib.import_module(module, __name__), attribute)
    """,
    "pkg/first.py": "import sys\none = 1\nONE = 1\n",
    "pkg/second.py": "two = 2\n",
    "tests/test_one.py": check("from pkg import one", "one == 1"),
    "tests/test_uno.py": check("import pkg", "pkg.uno == 1"),
    "tests/test_two.py": check("import pkg", "pkg.two == 2"),
    "tests/test_all.py": check("import pkg", "len(pkg.__all__) == 3"),
    "tests/test_light.py": check("import pkg.first, sys", "'fractions' not in sys.modules"),
}
CHANGES = {
    "a new entry": ({INIT: ('{"one"', '{"dos": (".second", "two"), "one"')}, {"all"}),
    "an entry that leads elsewhere": ({INIT: ('".second", "two"', '".first", "one"')}, {"two", "all"}),
    "a value that it hands on": ({"pkg/first.py": ("one = 1", "one = 2")}, {"one"}),
    "one that it renames": ({"pkg/first.py": ("ONE = 1", "ONE = 2")}, {"uno"}),
    "an import that a test looks for": ({"pkg/first.py": ("sys", "sys, fractions")}, {"light"}),
    "any other import": ({"pkg/first.py": ("sys", "sys, math")}, set()),
}


@pytest.fixture(scope="module")
def select(tmp_path_factory):
    return selector(recorded(tmp_path_factory.mktemp("lazy") / "project", FILES))


@pytest.mark.parametrize("name", CHANGES)
def test_it_selects_those_who_can_notice(select, name):
    changes, expected = CHANGES[name]
    reasons = select(changes)
    assert certain(reasons) == expected, reasons
