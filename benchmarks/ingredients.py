"""The ways in which an import can change a result, as pieces of code for `random_projects` to combine.

Every generated file has a dictionary `SEEN`, in which it notes what it observes. In a piece of code, `$tag`
stands for a name that is unique to that place, `$number` for a small number, `$library` for one of the
libraries, and `$import` for the import of some module. The standard library's imports are added later.

Jobs run in parallel, so whatever a piece writes to disk is either its own or the same for every writer.
`../scratch` is empty at the start of each command.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Ingredient:
    changes: tuple[str, ...]  # statements that any file may run
    reads: tuple[str, ...] = ()  # statements that end in an expression, whose value goes into SEEN
    not_in_libraries: str = "(?!)"  # a pattern for what docs/limits.md says that a shared library must not do
    in_cases: tuple[str, ...] = ()
    in_configure: tuple[str, ...] = ()
    ini: tuple[str, ...] = ()  # lines of pytest.ini, of which a project may get one
    arguments: tuple[str, ...] = ()  # for pytest's command line, likewise
    files: dict[str, str] = field(default_factory=dict)  # `app/` and `site-packages/` move with the layout
    modules: tuple[str, ...] = ()  # those among its files that `$import` may choose


def cycle(folder: str, package: str) -> dict[str, str]:
    """`first` and `second` load in only that order. `left` and `right` load in both, with different results."""
    return {
        f"{folder}/first.py": f"SEEN = {{}}\nA = 1\nfrom {package}.second import B\n",
        f"{folder}/second.py": f"from {package}.first import A\nB = 2\nSEEN = {{}}\n",
        **{
            f"{folder}/{one}.py": f"from {package} import {other}\nSEEN = {{__name__: hasattr({other}, 'SEEN')}}\n"
            for one, other in [("left", "right"), ("right", "left")]
        },
    }


CYCLES = Ingredient(
    changes=("import app.first", "import lib_cycle.first", "import app.left", "import lib_cycle.right"),
    reads=("import app.right\napp.right.SEEN.copy()", "import lib_cycle.left\nlib_cycle.left.SEEN.copy()"),
    files={
        **cycle("app", "app"),
        **cycle("site-packages/lib_cycle", "lib_cycle"),
        "site-packages/lib_cycle/__init__.py": "",
    },
    modules=tuple(
        f"{package}.{name}"
        for package in ("app", "lib_cycle")
        for name in ("first", "second", "left", "right")
    ),
)

# `keep` holds on to each class, since `__subclasses__` would otherwise depend on the garbage collector.
REGISTRY = "ENTRIES = []\nKEPT = []\nkeep = KEPT.append\nclass Base: pass\n"
REGISTRIES = Ingredient(
    changes=(
        "from app import registry\nregistry.ENTRIES.append('$tag')",
        "from app import registry\nclass Kind_$tag(registry.Base): pass\nregistry.keep(Kind_$tag)",
        "import lib_registry\nlib_registry.ENTRIES.append('$tag')",
        "import lib_registry\nclass Kind_$tag(lib_registry.Base): pass\nlib_registry.keep(Kind_$tag)",
        "import lib_registry\nclass Kind_$tag(string.Formatter): pass\nlib_registry.keep(Kind_$tag)",
        "mimetypes.types_map['.made-up'] = 'text/$tag'",
    ),
    reads=(
        "from app import registry\nregistry.ENTRIES + [c.__name__ for c in registry.Base.__subclasses__()]",
        "import lib_registry\nlist(lib_registry.ENTRIES)",
        "import lib_registry\n[c.__name__ for c in lib_registry.Base.__subclasses__()]",
        "[c.__name__ for c in string.Formatter.__subclasses__() if c.__name__.startswith('Kind')]",
        "mimetypes.types_map.get('.made-up')",
    ),
    not_in_libraries="class Kind|__subclasses__|mimetypes",
    files={"app/registry.py": REGISTRY, "site-packages/lib_registry/__init__.py": REGISTRY},
)

SETTINGS = "LIMIT = 0\ndef name(): return 'original'\nclass Options:\n    level = 0\n"
PATCHES = Ingredient(
    changes=(
        "from app import settings\nsettings.LIMIT += $number",
        "from app import settings\nsetattr(settings, 'name', lambda: '$tag')",
        "from app.settings import Options\nOptions.level = $number",
        "import lib_settings\nlib_settings.LIMIT += $number",
        "import lib_settings\nlib_settings.name = lambda: '$tag'",
        "from lib_settings import Options\nOptions.level = $number",
    ),
    reads=(
        "from app.settings import LIMIT, Options, name\nLIMIT, Options.level, name()",
        "from lib_settings import LIMIT, Options, name\nLIMIT, Options.level, name()",
    ),
    in_cases=("import lib_settings\nmonkeypatch.setattr(lib_settings, 'LIMIT', $number)\n$import",),
    files={"app/settings.py": SETTINGS, "site-packages/lib_settings/__init__.py": SETTINGS},
)

STANDARD_LIBRARY = Ingredient(
    changes=(
        "string.capwords = lambda text: '$tag'",
        "builtins.made_up = '$tag'",
        "decimal.getcontext().prec = 10 + $number",
        "sys.setrecursionlimit(2000 + $number)",
        "logging.getLogger('made_up').setLevel($number)",
    ),
    reads=(
        "string.capwords('plain'), getattr(builtins, 'made_up', None)",
        "decimal.getcontext().prec, sys.getrecursionlimit()",
        "logging.getLogger('made_up').level",
    ),
    not_in_libraries="decimal|getLogger",
    in_cases=("monkeypatch.setattr(string, 'capwords', lambda text: '$tag')\n$import",),
)

WARNINGS = Ingredient(
    changes=(
        "warnings.warn('made up by $tag', UserWarning)",
        "warnings.warn('made up by $tag', DeprecationWarning)",
        "warnings.warn('made up by $tag', DeprecationWarning, stacklevel=2)",
        "warnings.simplefilter('error')\n$import",
        "warnings.filterwarnings('ignore', 'made up')",
        "warnings.filterwarnings('error', 'made up', UserWarning)",
        "with warnings.catch_warnings():\n    warnings.simplefilter('ignore')\n    $import",
    ),
    reads=(
        "with warnings.catch_warnings(record=True) as caught:\n    warnings.simplefilter('always')\n    $import\n"
        "[str(each.message) for each in caught if 'made up' in str(each.message)]",
        "[rule[0] for rule in warnings.filters if rule[1] and 'made up' in str(rule[1])]",
    ),
    not_in_libraries=r"in warnings\.filters",
    in_cases=(
        "with pytest.warns(Warning, match='made up'):\n    $import",
        "with pytest.warns(DeprecationWarning):\n    import lib_old",
        "with pytest.warns(UserWarning):\n    import app.old",
    ),
    in_configure=(
        "config.addinivalue_line('filterwarnings', 'error:made up')",
        "config.addinivalue_line('filterwarnings', 'ignore::UserWarning')",
    ),
    ini=(
        "filterwarnings = error",
        "filterwarnings = error::DeprecationWarning",
        "filterwarnings =\n    error\n    ignore:::lib_old",
        "filterwarnings = error:::app.*",
    ),
    arguments=("-Werror::UserWarning", "-Werror::DeprecationWarning"),
    files={
        "app/old.py": "import warnings\nwarnings.warn('made up by old', UserWarning)\nSEEN = {}\n",
        "site-packages/lib_old/__init__.py": (
            "import warnings\nwarnings.warn('made up by lib_old', DeprecationWarning)\nSEEN = {}\n"
        ),
    },
    modules=("app.old", "lib_old"),
)

VARIABLES = Ingredient(
    changes=(
        "os.environ['MADE_UP'] = '$tag'",
        "os.environ.setdefault('MADE_UP', '$tag')",
        "os.environ.update(MADE_UP=os.environ.get('MADE_UP', '') + '$number')",
        "os.environ.pop('MADE_UP', None)",
        "os.environ['MADE_UP_TOO'] = '$tag'\n$import",
    ),
    reads=(
        "os.environ.get('MADE_UP')",
        "os.getenv('MADE_UP'), 'MADE_UP_TOO' in os.environ",
        "os.environ.copy().get('MADE_UP')",
        "sorted(name for name in os.environ if name.startswith('MADE_UP'))",
        "'PYTEST_CURRENT_TEST' in os.environ",
    ),
    in_cases=("monkeypatch.setenv('MADE_UP', '$tag')\n$import",),
)

SEARCH_PATH = Ingredient(
    changes=(
        "sys.path.insert(0, os.path.abspath('vendor'))",
        "sys.path.insert(0, os.path.abspath('vendor'))\nimport $library\nSEEN.update($library.SEEN)",
        "sys.path.append(os.path.abspath('vendor'))",
        "sys.path[:] = [entry for entry in sys.path if not entry.endswith('vendor')]",
    ),
    reads=(
        "try:\n    import optional\nexcept ImportError:\n    optional = None\noptional is not None",
        "importlib.util.find_spec('optional') is not None",
        "import $library\nos.path.relpath($library.__file__)",
    ),
    files={
        "vendor/optional.py": "",
        **{f"vendor/lib_{letter}.py": "SEEN = {__name__: 'vendored'}\n" for letter in "ab"},
    },
)

LOADED_MODULES = Ingredient(
    changes=(
        "sys.modules['$library'] = types.SimpleNamespace(SEEN={'$library': 'stub'})",
        "sys.modules.setdefault('$library', types.SimpleNamespace(SEEN={'$library': 'default'}))",
        "sys.modules['lib_extra'] = None",
        "sys.modules.pop('lib_extra', None)",
        "import lib_extra.part",
        "import lib_extra\nlib_extra.MARK = '$tag'",
    ),
    reads=(
        "'$library' in sys.modules",
        "sys.modules.get('lib_extra') is not None",
        "sorted(name for name in sys.modules if name.partition('.')[0] == 'app')",
        "sorted(name for name in sys.modules if name.startswith('lib_'))",
        "try:\n    import lib_extra\nexcept ImportError:\n    lib_extra = None\n"
        "lib_extra and (lib_extra.MARK, 'part' in vars(lib_extra))",
    ),
    not_in_libraries="for name in sys.modules",
    in_cases=("monkeypatch.setitem(sys.modules, '$library', None)\n$import",),
    files={"site-packages/lib_extra/__init__.py": "MARK = None\n", "site-packages/lib_extra/part.py": ""},
)

# Each command starts with the stale files, and nothing reads one without bringing it up to date first.
# The new text is longer than the old, because bytecode goes by a file's size and by whole seconds.
WRITE = """\
import importlib, os
def write(path, text):
    draft = f'../scratch/draft-{os.getpid()}'
    with open(draft, 'w') as file:
        file.write(text)
    os.replace(draft, path)
    importlib.invalidate_caches()
"""
WRITE_SCHEMA = "from lib_files import write\nwrite('schema.py', 'FIELDS = [1, 2, 3]')\n"
WRITE_DATA = "from lib_files import write\nwrite('data.txt', 'up to date')\n"
READ_DATA = "import pathlib\nTEXT = pathlib.Path('data.txt').read_text()\n"
FILES = Ingredient(
    changes=(WRITE_SCHEMA + "import schema", WRITE_DATA + "import lib_data", WRITE_DATA + "import app.data"),
    reads=(
        WRITE_SCHEMA + "import schema\nschema.FIELDS",
        "import app.generate\nimport schema\nschema.FIELDS",
        WRITE_DATA + "import lib_data\nlib_data.TEXT",
        WRITE_DATA + "import app.data\napp.data.TEXT",
        "import app.generate\nimport lib_data\nlib_data.TEXT",
        "import lib_files\nlib_files.write('../scratch/$tag', '')\nlambda: os.path.exists('../scratch/$tag')",
    ),
    files={
        "schema.py": "FIELDS = [1]",
        "data.txt": "stale",
        "app/generate.py": WRITE_SCHEMA + WRITE_DATA + "SEEN = {}\n",
        "app/data.py": READ_DATA,
        "site-packages/lib_data/__init__.py": READ_DATA,
        "site-packages/lib_files/__init__.py": WRITE,
    },
    modules=("app.generate",),
)

# A function in SEEN is called once, by a module's `test_finish`. `os.mkdir` fails if another job had the name.
UNIQUE_NAMES = Ingredient(
    changes=(
        *(
            f"SEEN['$tag'] = lambda name={draw}: os.mkdir(f'../scratch/$tag-{{name}}')"
            for draw in (
                "uuid.uuid4()",
                "random.getrandbits(64)",
                "random.Random().random()",
                "os.urandom(8).hex()",
                "time.time_ns()",
                "datetime.datetime.now().isoformat()",
                "os.getpid()",
            )
        ),
        "SEEN['$tag'] = lambda folder=tempfile.mkdtemp(dir='../scratch'): os.mkdir(folder + '/mine')",
        "SEEN['$tag'] = lambda owner=os.getpid(): owner == os.getpid()",
        "SEEN['$tag'] = lambda own=random.Random(): os.mkdir(f'../scratch/$tag-{own.random()}')",
    ),
    not_in_libraries=r"uuid|random|urandom|time|getpid",
)

# The read gives how many numbers were drawn since the seed was set, or None if it never was.
SEEDS = Ingredient(
    changes=("random.seed(7)", "random.seed(7)\n$import", "random.random()", "random.seed()"),
    reads=("known = random.Random(7)\n{known.random(): place for place in range(99)}.get(random.random())",),
    not_in_libraries=r"random\.random",
)

# A module's `test_finish` sets FINISHED, so a hook can tell in which job it runs.
EXIT_HOOKS = Ingredient(
    changes=(
        "import lib_exit\natexit.register(lib_exit.note, '$tag')",
        "import lib_exit\natexit.register(lambda: lib_exit.note('$tag'))",
        "import lib_exit\nweakref.finalize(lib_exit, lib_exit.note, '$tag')",
        "atexit.register(lambda: 'FINISHED' in os.environ and os._exit(70))",
        "import lib_exit\natexit.register(lib_exit.fail)",
        "import lib_exit\natexit.unregister(lib_exit.fail)",
    ),
    not_in_libraries="weakref",
    files={
        "site-packages/lib_exit/__init__.py": """\
import os
def note(tag):
    if 'FINISHED' in os.environ:
        with open(f"../scratch/exit-{os.environ['FINISHED']}", 'a') as file:
            file.write(tag + ' ')
def fail():
    os._exit(70)
"""
    },
)

INGREDIENTS = {
    "cycles": CYCLES,
    "registries": REGISTRIES,
    "patches": PATCHES,
    "standard-library": STANDARD_LIBRARY,
    "warnings": WARNINGS,
    "variables": VARIABLES,
    "search-path": SEARCH_PATH,
    "loaded-modules": LOADED_MODULES,
    "files": FILES,
    "unique-names": UNIQUE_NAMES,
    "seeds": SEEDS,
    "exit-hooks": EXIT_HOOKS,
}
