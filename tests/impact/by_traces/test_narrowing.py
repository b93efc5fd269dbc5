"""Changes that look as if they concern every job, each beside the variant that does concern more."""

import pytest
from selecting import certain, check, recorded, selector, short
from support import Project

LIBRARY = {
    "shelf.py": """
        class Simple:
            def run(self):
                return 1

        class Keeper:
            heirs = []

            def __init_subclass__(cls):
                Keeper.heirs.append(cls)
    """,
    "formats.py": "class Format: ...\n\ndef sizes():\n    return [c.size for c in Format.__subclasses__()]\n",
}
FILES = {
    "pkg/__init__.py": "from .early import EARLY\nfrom . import docs, hints, kept, manual, middle, simple, wraps\n"
    "from .late import LATE\nfrom . import added, found, heavy, typed\nfrom .deep import leaf\n",
    "pkg/early.py": "EARLY = 1\n",
    "pkg/heavy.py": "import xml.dom.minidom\nfrom .early import EARLY\n",
    "pkg/deep/__init__.py": "from ..early import EARLY\n",
    "pkg/deep/leaf.py": "LEAF = 1\n",
    "pkg/added.py": "def k():\n    'Text.'\n\nk.__doc__ += 'More.'\n",
    "pkg/found.py": "import formats\n\nclass Found(formats.Format):\n    size = 1\n",
    "pkg/middle.py": "",
    "pkg/test_helpers.py": "",
    "pkg/typed.py": "from typing import Any\n",
    "pkg/late.py": "LATE = 1\n",
    "pkg/wraps.py": """
        def times(factor):
            def decorate(function):
                def wrapper():
                    'Says it.'
                    return function() * factor

                return wrapper

            return decorate

        @times(2)
        def two():
            return 1
    """,
    "pkg/simple.py": "from shelf import Simple as Base\n\nclass Model(Base):\n    size = 1\n",
    "pkg/kept.py": "import shelf\n\nclass Kept(shelf.Keeper):\n    size = 1\n",
    "pkg/hints.py": "from __future__ import annotations\n\ndef typed(x: int): ...\n"
    "def outer():\n    def inner(x: Unknown): ...\n",
    "tests/test_local.py": check("from pkg.hints import outer", "not outer()"),
    "pkg/docs.py": "def f():\n    'Text.'\n\ndef g(): ...\n\ng.__doc__ = 'Other.'\n",
    "pkg/manual.py": "def h():\n    'Text.'\n\ndef g(): ...\n\ng.__doc__ = h.__doc__.lower()\n",
    "pkg/plugins/__init__.py": "from importlib import import_module\n"
    "def load(name):\n    return vars(import_module(f'pkg.plugins.{name}'))['SI' + 'ZE']\n",
    "pkg/plugins/small.py": "SIZE = 1\n",
    "pkg/plugins/large.py": "SIZE = 1\n",
    "tests/test_small.py": check("from pkg.plugins import large, load, small", "load('sm' + 'all') == 1"),
    "tests/test_large.py": check("from pkg.plugins import large, load, small", "load('la' + 'rge') == 1"),
    "tools/tool.py": "def show():\n    print(short.SHOWN)\n\n"
    "if __name__ == '__main__':\n    import tools.shown as short\n    show()\n",
    "tools/__init__.py": "",
    "tools/shown.py": "SHOWN = 1\n",
    "tests/test_tool.py": check(
        "import pkg, subprocess, sys",
        "subprocess.check_output([sys.executable, '-m', 'tools.tool']) == b'1\\n'",
    ),
    "tests/test_beside_tool.py": check("import pkg, tools.tool, tools.shown", 1),
    "examples/sample.bin": "1",
    "pyproject.toml": "[tool.pytest.ini_options]\npythonpath = ['.', '../site-packages']\n"
    "testpaths = ['tests']\n[tool.ruff]\nfix = true\nexclude = ['pkg/early.pyi']\n",
    ".pre-commit-config.yaml": "repos: []\n",
    "tests/test_wrapper.py": check("from pkg.wraps import two", "two() == 2"),
    "tests/test_model.py": check("from pkg.simple import Model", "Model.size == 1"),
    "tests/test_typed.py": check("from pkg.hints import typed", "typed.__annotations__ == {'x': 'int'}"),
    "tests/test_formats.py": check("import formats, pkg", "formats.sizes() == [1]"),
    "tests/test_settings.py": check("import pkg", "open('pypro' + 'ject.toml').read()"),
    "tests/test_watch.py": check("import pkg, sys", "sys.meta_path"),
    "tests/test_other.py": check("import pkg", 1),
}
ALL = {short(name) for name in FILES if name.startswith("tests/")}
WRAPS = "pkg/wraps.py"
CHANGES = {
    "the wrapper that a decorator makes": ({WRAPS: ("* factor", "+ factor")}, {"wrapper"}),
    "what makes the wrapper": ({WRAPS: ("return wrapper", "return None")}, ALL),
    "the wrapper's signature": ({WRAPS: ("wrapper():", "wrapper(x=1 / 0):")}, ALL),
    "the wrapper's docstring": ({WRAPS: ("Says it.", "")}, ALL),
    "a wrapper that becomes a generator": ({WRAPS: ("return function", "yield function")}, ALL),
    "a member of a class whose base is a library's": ({"pkg/simple.py": ("1", "2")}, {"model"}),
    "the same, where that base knows its heirs": ({"pkg/kept.py": ("1", "2")}, ALL),
    "a new class with the first base": (
        {"pkg/middle.py": "from shelf import Simple\nclass New(Simple): ...\n"},
        {"watch"},
    ),
    "a new class with the second": (
        {"pkg/middle.py": "from shelf import Keeper\nclass New(Keeper): ...\n"},
        ALL,
    ),
    "a function beside a helper that is named like a test": (
        {"pkg/early.py": ("1", "1\ndef f(): ...")},
        set(),
    ),
    "one more name from a module that the file imports": ({"pkg/typed.py": ("Any", "Any, cast")}, set()),
    "a base that becomes such a one": ({"pkg/simple.py": ("Simple", "Keeper")}, ALL),
    "an import of what the package has by then": ({"pkg/middle.py": "from . import EARLY\n"}, set()),
    "an import of what the package gets later": ({"pkg/middle.py": "from . import LATE\n"}, ALL),
    "annotations that stop being strings": (
        {"pkg/hints.py": ("from __future__ import annotations", "")},
        {"typed", "local"},
    ),
    "a docstring, where the top level only sets one": ({"pkg/docs.py": ("Text", "")}, set()),
    "a docstring, where it reads one": ({"pkg/manual.py": ("Text", "")}, ALL),
    "a new module that imports from its package": (
        {
            "pkg/new.py": "from . import EARLY as NEW\n",
            "pkg/__init__.py": ("from .late", "from .new import NEW\nfrom .late"),
        },
        {"watch"},
    ),
    "the same, too early": (
        {
            "pkg/new.py": "from . import LATE as NEW\n",
            "pkg/__init__.py": ("from .late", "from .new import NEW\nfrom .late"),
        },
        ALL,
    ),
    "a docstring that the top level adds to": ({"pkg/added.py": ("'Text.'", "pass")}, ALL),
    "the same, where the library looks for heirs": ({"pkg/found.py": ("1", "2")}, ALL),
    "a module that imports one which needs it": (
        {"pkg/early.py": ("EARLY", "from . import heavy\nEARLY")},
        ALL,
    ),
    "the same, through the package on the way": (
        {"pkg/early.py": ("EARLY", "from .deep.leaf import LEAF\nEARLY")},
        ALL,
    ),
    "a module that one job gets by a computed name": ({"pkg/plugins/small.py": ("1", "2")}, {"small"}),
    "the code of a file as a program": ({"tools/tool.py": ("    show()", "    pass")}, {"tool"}),
    "a name that such code imports for the file": ({"tools/shown.py": ("1", "2")}, {"tool"}),
    "a standard module": ({"pkg/late.py": ("LATE", "from urllib.parse import quote\nLATE")}, {"watch"}),
    "a standard submodule that goes": ({"pkg/heavy.py": ("import xml.dom.minidom", "")}, ALL),
    "a name that it lacks": ({"pkg/late.py": ("LATE", "from urllib.parse import quot\nLATE")}, ALL),
    "data that nothing opens": ({"examples/sample.bin": "2"}, set()),
    "native source among the examples": ({"examples/kernel.cu": ""}, ALL),
    "new data in a folder that nothing lists": ({"assets/sample.bin": ""}, set()),
    "a stub that only a linter's table names": ({"pkg/early.pyi": "EARLY: int"}, set()),
    "the settings of pre-commit": ({".pre-commit-config.yaml": ""}, set()),
    "a linter's table in pyproject.toml": ({"pyproject.toml": ("true", "false")}, {"settings"}),
    "any other table": ({"pyproject.toml": ("[tool.ruff]", "[tool.ruff]\n[project]")}, ALL),
    "a pyproject.toml that does not parse": ({"pyproject.toml": ("true", "")}, ALL),
    "an issue template": ({".github/ISSUE_TEMPLATE/bug.yml": ""}, set()),
    "a workflow": ({".github/workflows/ci.yml": ""}, ALL),
}


@pytest.fixture(scope="module")
def select(tmp_path_factory):
    home = tmp_path_factory.mktemp("narrowing")
    Project(home / "site-packages").write(LIBRARY)
    return selector(recorded(home / "project", FILES))


@pytest.mark.parametrize("name", CHANGES)
def test_it_selects_those_who_can_notice(select, name):
    changes, expected = CHANGES[name]
    reasons = select(changes)
    assert certain(reasons) == expected, reasons


@pytest.mark.parametrize(
    "name", ["data that nothing opens", "the settings of pre-commit", "a linter's table in pyproject.toml"]
)
def test_without_traces_any_job_may_read_it(select, name):
    assert set(select(CHANGES[name][0], traced=False)) == ALL


def test_without_traces_a_comment_in_a_test_selects_what_starts_programs(select):
    assert "tool" in select({"tests/test_other.py": ("import pkg", "import pkg  # x")}, traced=False)
