"""The import graph has an edge wherever the source may load a file."""

import pytest

from testrunner.impact.by_imports.graph import Graph
from testrunner.project.file_tree import Tree
from testrunner.project.scanning import scan
from testrunner.project.source_index import SourceIndex

LIBRARY = {f"src/pkg/{name}.py": b"" for name in ("a", "b", "types", "sub/__init__", "sub/c")}
LIBRARY["src/pkg/__init__.py"] = b"__all__ = ['b']"
EVERY = "a b types sub c"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import os, pkg.a as x, pkg.b", "a b"),
        (
            "from pkg import (  # a note, (with brackets)\n    a as b,\n    # import nothing\n    types,\n)",
            "a types",
        ),
        ("from \\\n  pkg.sub \\\n  import c", "sub c"),
        ("if x: import pkg.a; import pkg.b", "a b"),
        ("from .sub.c import name\r\nfrom . import a\r\n", "a sub c"),
        ("from pkg import *", "b"),
        ("import types", ""),
        ("def f():\n    '''\n    >>> from pkg import a\n    '''", "a"),
        ("mock.patch('pkg.sub.c.name')", "sub c"),
        ("pytest_plugins = ['a']", "a"),
        ("importlib.import_module('pkg.a')", "a"),
        ("importlib.import_module(f'pkg.sub.{name}')", "sub c"),
        ("importlib.import_module('.a', __package__)", "a"),
        ("importlib.import_module(name)", EVERY),
        ("from importlib import import_module as load", EVERY),
        ("from subprocess import run", EVERY),
        ("\ndef __getattr__(name): ...", EVERY),
    ],
)
def test_edges(source, expected):
    files = {**LIBRARY, "src/pkg/user.py": source.encode()}
    reached = Graph({path: scan(text) for path, text in files.items()}).reached_from(["src/pkg/user.py"])
    names = {path.removesuffix(".py").removesuffix("/__init__").rpartition("/")[2] for path in reached}
    assert names == {"pkg", "user", *expected.split()}


def test_the_cache_follows_the_content_and_survives_damage(project, tmp_path):
    def imports():
        return SourceIndex(project.root, tmp_path / "cache").references(Tree(project.root))["a.py"].imports

    project.write({"a.py": "import b"}).commit()
    assert imports() == "b"
    project.write({"a.py": "import c"})
    assert imports() == "c"
    next(tmp_path.glob("cache/*")).write_bytes(b"\xc1damaged")
    assert imports() == "c"
