"""Changes that reach a test only by way of a library, a data file or git. Each really fails its module."""

import shutil

import pytest
from selecting import Listing, certain, check, edit, recorded, selector
from support import Project

FRAMEWORK = """
    import importlib, inspect, os, sys, typing

    class Model:
        @classmethod
        def schema(cls):
            return cls.__doc__, typing.get_type_hints(cls)

        def help(self, name):
            return getattr(self, name).__doc__

        def save(self):
            return getattr(self, "be" + "fore_save", list)()

    def command(name):
        return importlib.import_module(f"app.commands.{name}").run()

    def query(text):
        return sys._getframe(1).f_globals[text.rpartition("@")[2]]

    def build(path):
        module, _, name = open(path).read().rpartition(".")
        return vars(sys.modules[module])[name].width

    def render(path, value):
        return getattr(value, open(path).read().strip("{}").rpartition(".")[2], None)

    def describe(function):
        return inspect.getdoc(function), str(inspect.signature(function))

    def export(value):
        return hasattr(value, "to_record")

    def options(prefix="FRAMEWORK"):
        prefix += "_"
        return [name for name in sorted(os.environ) if name.startswith(prefix)]

    def route(router, action="db_for_read"):
        return getattr(router, action, None)

    def stamp(folder):
        return os.stat(os.path.join(folder, "sized" + ".py")).st_size
"""
FILES = {
    "pyproject.toml": "[tool.pytest.ini_options]\npythonpath = ['.', '../site-packages']\ntestpaths = ['tests']",
    "app/__init__.py": "from . import things\n",
    "app/commands/hello.py": "def run():\n    return 1\n",
    "app/sized.py": "# A comment.\n",
    "app/things.py": '''
        import typing, framework

        Mode = typing.Literal["safe"]
        Unit = int
        LIMIT = 2

        class Saving:
            pass

            def label(self):
                """Saves."""

        class User(Saving, framework.Model):
            """A user."""
            modes: "list[Mode]"

        class Short:
            width = 5

        class Book:
            def price(self, unit: Unit = 1):
                """The price."""

        def big():
            return framework.query("x > @LIMIT")
    ''',
    "settings.txt": "app.things.Short",
    "page.html": "{{book.title}}",
    "prompts/rules.md": "one",
    "cases/a.py": "x = 1\n",
    "shared/real.py": "def one():\n    return 1\n",
    "shared/checks.py": check("", "1 == 1"),
    "tests/test_command.py": check("import framework", "framework.command('hello') == 1"),
    "tests/test_schema.py": check(
        "import app", "(s := app.things.User.schema())[0] == 'A user.' and 'safe' in str(s)"
    ),
    "tests/test_save.py": check("import app", "app.things.User().save() == []"),
    "tests/test_label.py": check("import app", "app.things.User().help('label') == 'Saves.'"),
    "tests/test_query.py": check("import app", "app.things.big() == 2"),
    "tests/test_build.py": check("import app, framework", "framework.build('settings.txt') == 5"),
    "tests/test_render.py": check(
        "import app, framework", "not framework.render('page.html', app.things.Book())"
    ),
    "tests/test_export.py": check("import app, framework", "not framework.export(app.things.Book())"),
    "tests/test_describe.py": check(
        "import app, framework",
        "framework.describe(app.things.Book.price) == ('The price.', '(self, unit: int = 1)')",
    ),
    "tests/test_options.py": check("import framework", "not framework.options()"),
    "tests/test_route.py": check("import app, framework", "not framework.route(app.things.Book())"),
    "tests/test_lower.py": check("import app", "not hasattr(app.things.Book, 'FETCH_COVER'.lower())"),
    "tests/test_hints.py": check("import app, typing", "not typing.get_type_hints(app.things.Book)"),
    "tests/test_stamp.py": check("import framework", "framework.stamp('app') == 13"),
    "tests/test_prompt.py": check(
        "import pathlib", "[p.read_text() for p in pathlib.Path('pro' 'mpts').iterdir()] == ['one']"
    ),
    "tests/test_cases.py": check(
        "import pathlib", "all('#' not in p.read_text() for p in pathlib.Path('cases').glob('*.py'))"
    ),
    "tests/test_link.py": check("from linked import one", "one() == 1"),
    "tests/test_other.py": check("", 1),
}
THINGS = "app/things.py"
CHANGES = {
    "a module that is loaded by convention": ({"app/commands/hello.py": ("1", "2")}, "command"),
    "the docstring of a library's heir": ({THINGS: ("A user", "A customer")}, "schema"),
    "a name in a quoted annotation": ({THINGS: ('"safe"', '"fast"')}, "schema"),
    "a hook in a mixin of a library's heir": (
        {THINGS: ("    pass", "    def before_save(self): ...")},
        "save",
    ),
    "a docstring there": ({THINGS: ("Saves.", "Stores.")}, "label"),
    "a hook of a plain class": (
        {THINGS: ("class Book:", "class Book:\n    def db_for_read(s): ...")},
        "route",
    ),
    "a member whose name is computed": (
        {THINGS: ("class Book:", "class Book:\n    def fetch_cover(s): ...")},
        "lower",
    ),
    "a bare annotation": ({THINGS: ("class Book:", "class Book:\n    pages: int")}, "hints"),
    "a name in a query": ({THINGS: ("LIMIT = 2", "LIMIT = 3")}, "query"),
    "a class that a data file names": ({THINGS: ("width = 5", "width = 6")}, "build"),
    "a member that a template names": ({THINGS: ("class Book:", "class Book:\n    title = 'x'")}, "render"),
    "a member that a library looks for": (
        {THINGS: ("class Book:", "class Book:\n    def to_record(s): ...")},
        "export",
    ),
    "a method's docstring": ({THINGS: ("The price", "The cost")}, "describe"),
    "a default that is only shown": ({THINGS: ("Unit = 1", "Unit = 2")}, "describe"),
    "a name in an annotation": ({THINGS: ("Unit = int", "Unit = float")}, "describe"),
    "a module whose size is asked": ({"app/sized.py": "# Another comment.\n"}, "stamp"),
    "a template in Markdown": ({"prompts/rules.md": "two"}, "prompt"),
    "a new one": ({"prompts/more.md": "two"}, "prompt"),
    "Python that is read as text": ({"cases/a.py": "x = 1  # one\n"}, "cases"),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    home = tmp_path_factory.mktemp("library")
    Project(home / "site-packages").write({"framework.py": FRAMEWORK})
    root = Project(home / "project").write({"tests/test_other.py": ""}).root
    (root / "linked.py").symlink_to("shared/real.py")
    (root / "tests/test_linked.py").symlink_to("../shared/checks.py")
    return recorded(root, FILES)


@pytest.fixture(scope="module")
def select(original):
    return selector(original)


@pytest.mark.parametrize("traced", [True, False], ids=["traces", "graph"])
@pytest.mark.parametrize("name", CHANGES)
def test_it_is_selected(select, name, traced):
    changes, module = CHANGES[name]
    selected = certain(select(changes, traced))
    assert module in selected
    assert "other" not in selected or not traced


@pytest.mark.thorough
def test_each_change_fails_its_module(original):
    for changes, module in CHANGES.values():
        edit(original, changes)
        code = original.run(f"tests/test_{module}.py", env={"PYTHONDONTWRITEBYTECODE": "1"}).code
        original.git("checkout", "-q", ".")
        original.git("clean", "-q", "-f", "-d")
        assert code == 1, changes


@pytest.fixture(params=[True, False], ids=["traces", "graph"])
def project(original, request, tmp_path):
    project = Project(shutil.copytree(original.root, tmp_path / "project", symlinks=True))
    (tmp_path / "site-packages").symlink_to(original.root.with_name("site-packages"))
    if not request.param:
        shutil.rmtree(project.root / ".testrunner")
    return project


def test_the_target_of_a_link(project):
    edit(project, {"shared/real.py": ("1", "2"), "shared/checks.py": ("== 1", "== 2")})
    assert {"link", "linked"} <= certain(Listing(project).reasons)


def test_a_variable_with_a_librarys_prefix(project):
    edit(project, {"README.md": ""})
    assert "options" not in Listing(project).selected
    assert "options" in Listing(project, env={"FRAMEWORK_DEBUG": "1"}).selected


def test_a_file_that_git_assumes_unchanged(project):
    project.git("update-index", "--assume-unchanged", THINGS)
    edit(project, {THINGS: ("LIMIT = 2", "LIMIT = 3"), "README.md": ""})
    assert "query" in Listing(project).selected


def test_a_submodule_that_git_is_told_to_ignore(project, tmp_path):
    Project(tmp_path / "vendor").write({"lib.py": "X = 1"}).commit()
    project.git("-c", "protocol.file.allow=always", "submodule", "add", "-q", str(tmp_path / "vendor"))
    project.git("config", "-f", ".gitmodules", "submodule.vendor.ignore", "all")
    project.commit()
    edit(project, {"vendor/lib.py": "X = 2", "README.md": ""})
    assert not Listing(project).skipped


def test_what_may_generate_an_ignored_module(tmp_path):
    files = {".gitignore": "_table.py", "app/__init__.py": "", "app/_table.py": "", "app/generate.py": ""}
    tests = {
        "test_table.py": check("import app._table", 1),
        "test_other.py": check("", 1),
        "tools/make.py": "",
    }
    project = Project(tmp_path).write({**files, **tests})
    project.commit()
    edit(project, {"app/generate.py": "X = 1"})
    assert Listing(project).selected == {"table"}
    edit(project, {"tools/make.py": "X = 1"})
    assert Listing(project).selected == {"table", "other"}


@pytest.mark.parametrize("code", ["os.path.expandvars(open('x').read())", "[k for k in os.environ if k]"])
def test_code_that_may_read_any_variable_needs_a_trace(tmp_path, code):
    project = Project(tmp_path).write({"test_it.py": check("import os", code), "test_other.py": check("", 1)})
    project.commit()
    edit(project, {"README.md": ""})
    assert Listing(project).selected == {"it"}


def test_a_library_stays_one_beside_a_module_of_its_name(tmp_path):
    files = {"app/__init__.py": "", "app/celery.py": "", "app/tasks.py": ""}
    project = Project(tmp_path).write({**files, "test_it.py": "def test_it():\n    import celery\n"})
    project.commit()
    edit(project, {"app/tasks.py": "X = 1"})
    assert "celery may load it" in Listing(project).reasons["it"]


def test_django_may_load_any_module(tmp_path):
    files = {"pytest.ini": "[pytest]\nDJANGO_SETTINGS_MODULE = site_.settings", "site_/settings.py": ""}
    project = Project(tmp_path).write({**files, "blog/__init__.py": "", "test_it.py": check("", 1)})
    project.commit()
    edit(project, {"blog/migrations/0002_drop.py": "X = 1"})
    assert "Django may load it" in Listing(project).reasons["it"]
