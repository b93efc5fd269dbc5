"""Changes whose users are easy to overlook. Each one here really fails the module that it must select."""

import pytest
from selecting import certain, check, recorded, selector
from support import Project

FILES = {
    "pkg/__init__.py": "from . import deep, heir, kinds, late, loaded, made, tables, tools, values\n"
    "from .values import NEAR\n",
    "pkg/values.py": "NEAR = 1\nDEEP = 1\nRENAMED = 1\nSTEP = 1\nclass Hint: pass\nclass Modes:\n    fast = 1\n",
    "pkg/late.py": "def near():\n    from . import NEAR\n    return NEAR\n",
    "pkg/deep.py": "VALUE = 1\n",
    "pkg/made.py": "LIMIT = 1\nexec('def limit(): return LIMIT')\n",
    "pkg/kinds.py": "class Base:\n    pass\n",
    "pkg/heir.py": "from .kinds import Base\nclass Heir(Base):\n    size = 1\n",
    "pkg/loaded/__init__.py": "from .. import tables\nfrom . import entry\ntables.LOADED.append(1)\nX = 1\n",
    "pkg/loaded/entry.py": "import pkg.loaded\n",
    "pkg/tables.py": """
        import functools

        LOADED, FILLED, KEYS = [], {}, {}

        class Settings:
            debug = False

            def set(self, value):
                self.debug = value

        settings = Settings()

        def put(table, function):
            table[function.__name__] = function

        def fill(function):
            put(FILLED, function)
            return function

        def key(function):
            KEYS[function.__name__] = function
            return function

        def is_key(name):
            return name in KEYS

        is_key("")

        @functools.singledispatch
        def show(value):
            return "any"
    """,
    "pkg/tools.py": """
        from .tables import key

        @key
        def hammer():
            pass

        def by_name(n=1):
            return n
    """,
    "pkg/filler.py": "from .tables import fill\n\n@fill\ndef one():\n    pass\n",
    "pkg/setter.py": "from .tables import settings\n",
    "pkg/shower.py": """
        from .tables import show

        def register(kind):
            pass

        register(None)
    """,
    "pkg/alias.py": "from . import values as v\n",
    "pkg/annotated.py": "from .values import Hint\n\ndef f(x: Hint):\n    pass\n",
    "pkg/default.py": "from . import values\nFAST = values.Modes.fast\n",
    "pkg/derived.py": "from .values import STEP\nNEXT = STEP + 1\n",
    "first.py": "VALUE = 1\n",
    "second.py": "VALUE = 2\n",
    "hook.txt": "pkg.tools by_name",
    "tests/test_near.py": check("from pkg.late import near", "near() == 1"),
    "tests/test_whole.py": check("import pkg", "getattr(getattr(pkg, 'DEEP'.lower()), 'value'.upper()) == 1"),
    "tests/test_renamed.py": check("from pkg.alias import v as w", "w.RENAMED == 1"),
    "tests/test_made.py": check("from pkg.made import limit", "limit() == 1"),
    "tests/test_heirs.py": check("from pkg.kinds import Base", "Base.__subclasses__()[0].size == 1"),
    "tests/test_loaded.py": check("from pkg.tables import LOADED", "LOADED"),
    "tests/test_filled.py": check("import pkg.filler\nfrom pkg.tables import FILLED", "len(FILLED) == 1"),
    "tests/test_key.py": check("from pkg.tables import is_key", "is_key('hammer')"),
    "tests/test_debug.py": check("import pkg.setter", "not pkg.tables.settings.debug"),
    "tests/test_show.py": check("import pkg.shower", "pkg.tables.show(1) == 'any'"),
    "tests/test_annotated.py": check("import pkg.annotated", 1),
    "tests/test_default.py": check("import pkg.default", 1),
    "tests/test_derived.py": check("import pkg.derived", 1),
    "tests/test_link.py": check("import link", "link.VALUE == 1"),
    "tests/test_mode.py": check("import os", "not os.access('hook' + '.txt', os.X_OK)"),
    "tests/test_hook.py": check(
        "import io, pathlib, pickle, pkg",
        "pickle.Unpickler(io.BytesIO()).find_class(*pathlib.Path('hook.txt').read_text().split())() == 1",
    ),
    "tests/test_light.py": check(
        "import subprocess, sys",
        "not subprocess.call([sys.executable, '-c', 'import pkg, sys; exit(\"fractions\" in sys.modules)'])",
    ),
    "tests/test_other.py": check("", 1),
}


def point_at_second(link):
    link.unlink()
    link.symlink_to("second.py")


CHANGES = {
    "a relative import in a function": ({"pkg/values.py": ("NEAR = 1", "NEAR = 2")}, "near"),
    "a package that is searched by computed names": ({"pkg/deep.py": "VALUE = 2\n"}, "whole"),
    "a module that is renamed twice": ({"pkg/values.py": ("RENAMED = 1", "RENAMED = 2")}, "renamed"),
    "a function made by exec on import": ({"pkg/made.py": ("= 1", "= 2")}, "made"),
    "a member of a class that is found through its base": ({"pkg/heir.py": ("1", "2")}, "heirs"),
    "a package that only its own modules still import": ({"pkg/__init__.py": (" loaded,", "")}, "loaded"),
    "a table that is filled as an argument": (
        {"pkg/filler.py": ("@fill", "@fill\ndef two(): pass\n@fill")},
        "filled",
    ),
    "a key that leaves a table": ({"pkg/tools.py": ("@key\n", "")}, "key"),
    "a method that is named like a builtin": (
        {"pkg/setter.py": ("\n", "\n_ = settings.set(True)\n")},
        "debug",
    ),
    "a library's decorator that is named like one of ours": (
        {"pkg/shower.py": ("register(None)", "register(None)\n@show.register(int)\ndef _(value): pass")},
        "show",
    ),
    "an import that only an annotation needs": ({"pkg/annotated.py": ("Hint\n", "STEP\n")}, "annotated"),
    "a member that another file's top level reads": ({"pkg/values.py": ("fast", "quick")}, "default"),
    "an import that a test forbids": ({"pkg/kinds.py": ("class", "import fractions\nclass")}, "light"),
    "a link to a module": ({"link.py": point_at_second}, "link"),
    "a file's mode": ({"hook.txt": lambda path: path.chmod(0o755)}, "mode"),
    "a function that only data names": ({"pkg/tools.py": ("n=1", "n=2")}, "hook"),
    "a warning of the compiler": ({"pkg/alias.py": ("\n", "\ndef f(): return '\\d'\n")}, "renamed"),
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = Project(tmp_path_factory.mktemp("hidden") / "project").root
    (root / "link.py").symlink_to("first.py")
    return recorded(root, {"pytest.ini": "[pytest]\npythonpath = .\nfilterwarnings = error\n", **FILES})


@pytest.fixture(scope="module")
def select(project):
    return selector(project)


@pytest.mark.parametrize("traced", [True, False], ids=["traces", "graph"])
@pytest.mark.parametrize("name", CHANGES)
def test_it_is_selected(select, name, traced):
    changes, module = CHANGES[name]
    selected = certain(select(changes, traced))
    assert module in selected
    assert "other" not in selected or (module, traced) == ("mode", False)


def test_a_file_whose_top_level_works_on_a_changed_value_is_imported_once(select):
    assert "pkg/derived.py" in select({"pkg/values.py": ("STEP = 1", "STEP = None")})["derived"]


@pytest.mark.parametrize("path", ["random.py", "tests/json.py"])
def test_a_module_that_hides_one_of_the_standard_library_runs_everything(select, path):
    assert "other" in select({path: ""})
