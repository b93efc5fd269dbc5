"""Generate a small project from a seed, with libraries beside it and the runs to make in it.

What a module's imports observed becomes the ids of its cases. What is observed later, in hooks and cases,
becomes the reason with which its last cases skip. So any change of state shows in the module's result.
"""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from string import Template
from textwrap import indent

from benchmarks.ingredients import INGREDIENTS

LIBRARIES = ["lib_a", "lib_b", "lib_c"]
STANDARD = """
    atexit builtins datetime decimal importlib importlib.util logging mimetypes os random string sys tempfile
    time types uuid warnings weakref zlib
"""
QUIET = {"library": 0.35, "app": 0.15, "conftest": 0.4, "test": 0.4}
# A slot runs a conftest and a session fixture once, so what these would show is among the stated limits.
ONCE_FOR_EACH_SLOT = {"conftest": r"getpid|os\.mkdir", "fixture": r"getpid|os\.mkdir|atexit|class Kind"}
NOT_WHEN_SHARED = {"exit-hooks", "seeds", "loaded-modules", "unique-names"}
HOOKS = ["pytest_configure(config)", "pytest_sessionstart()", "pytest_collection_modifyitems()"]

CASES = """
EARLY = {{tag: value for tag, value in SEEN.items() if not callable(value)}}

@pytest.mark.parametrize('seen', [f'{{tag}}={{value}}' for tag, value in sorted(EARLY.items())] or ['nothing'])
def test_seen_at_import(seen):
    pass
{late_cases}
LATER = []

def test_finish({fixtures}):
    os.environ['FINISHED'] = '{marker}'
    seen = {{tag: value for part in [SEEN, {fixtures}] for tag, value in part.items()}}
    later = {{tag: value() if callable(value) else value for tag, value in seen.items()}}
    LATER.extend(sorted(item for item in later.items() if item not in EARLY.items()))

# The runner shortens a long reason, so the text comes in parts, and a checksum covers the rest.
@pytest.mark.parametrize('start', [0, 250, 500])
def test_seen_later(start):
    text = str(LATER)
    pytest.skip(f'<{{text[start:start + 250]}}> {{zlib.crc32(text[750:].encode())}}')
"""


@dataclass(frozen=True)
class Run:
    """One command. Paths in `files` start at the folder that holds `project` and `site-packages`."""

    files: dict[str, str]
    variables: dict[str, str]
    modules: tuple[str, ...]  # none selects them all
    flags: tuple[str, ...]


@dataclass(frozen=True)
class Project:
    ingredients: tuple[str, ...]
    modules: tuple[str, ...]
    arguments: tuple[str, ...]  # for pytest
    search_path: tuple[str, ...]
    runs: tuple[Run, ...]


def generate(seed: int) -> Project:
    return Generator(seed).project()


def marker_of(module: str) -> str:
    """The name under which a module's exit hooks write."""
    return re.sub(r"\W", "_", module)


def with_standard_imports(text: str) -> str:
    used = [name for name in STANDARD.split() if re.search(rf"\b{re.escape(name)}[.,]", text)]
    return "".join(f"import {name}\n" for name in used) + text


class Generator:
    def __init__(self, seed: int) -> None:
        self.seed, self.random = seed, random.Random(seed)
        self.tags = 0
        # Few ingredients meet more often in one project, and make a difference easier to explain.
        self.names = self.random.sample(list(INGREDIENTS), self.random.choice([1, 1, 2, 2, 3]))
        if "seeds" in self.names and "unique-names" in self.names:  # Seeded names collide under pytest too.
            self.names.remove("seeds")
        self.ingredients = [INGREDIENTS[name] for name in self.names]
        self.changes, self.reads = self.some("changes", 4), self.some("reads", 3)
        # A runner may give up preloading where everything has side effects, so some kinds of file have none.
        self.quiet = {kind for kind, share in QUIET.items() if self.chance(share)}
        self.source = self.random.choice(["", "src/"])
        self.import_mode = self.random.choice(["prepend", "prepend", "append", "importlib"])
        self.folders = self.random.choice([[""], ["tests/"], ["tests/"], ["tests/", "tests/a/", "tests/b/"]])
        self.packaged = self.folders != [""] and self.chance(0.5)
        # An ingredient's own modules often fail to import, so in most projects only test modules use them.
        self.special = self.some("modules", 4)
        extra = self.special if self.chance(0.3) else []
        self.libraries = [name for name in extra if name.startswith("lib_")] + LIBRARIES + ["lib_c.sub"]
        self.apps = [name for name in extra if name.startswith("app.")] + ["app.a", "app.b", "app.c"]
        self.shared = self.random.sample(self.libraries + self.apps * 2, self.random.randint(1, 3))

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def all(self, field: str) -> list[str]:
        return [piece for ingredient in self.ingredients for piece in getattr(ingredient, field)]

    def some(self, field: str, count: int) -> list[str]:
        groups = [getattr(ingredient, field) for ingredient in self.ingredients]
        return [piece for group in groups for piece in self.random.sample(group, min(count, len(group)))]

    def import_of(self, module: str) -> tuple[str, str]:
        """An import statement, and the name that it gives to the module's SEEN."""
        package, _, last = module.rpartition(".")
        alias = "seen_" + marker_of(module)
        forms = [(f"import {module}", f"{module}.SEEN"), (f"from {module} import SEEN as {alias}", alias)]
        forms += [(f"from {package} import {last} as m{alias}", f"m{alias}.SEEN")] * bool(package)
        return self.random.choice(forms)

    def fill(self, piece: str, importable: list[str]) -> str:
        self.tags += 1
        module = self.random.choice(importable or [""])
        statement = "{}; SEEN.update({})".format(*self.import_of(module)) if module else "pass"
        # A dotted name in a string would look like a submodule that is used without being imported.
        if module and "." not in module and self.chance(0.25):
            statement = f"SEEN.update(importlib.import_module('{module}').SEEN)"
        values = {
            "tag": f"t{self.tags}",
            "number": self.random.randint(1, 9),
            "library": self.random.choice(LIBRARIES[:2]),  # The last is a package with a submodule.
            "import": statement,
        }
        return Template(piece).substitute(values) + "\n"

    @staticmethod
    def noted(read: str) -> str:
        *statements, expression = read.split("\n")
        return "\n".join([*statements, f"SEEN['$tag'] = {expression}"])

    def steps(self, kind: str, importable: list[str], most: int) -> str:
        guarded = "try:\n    $import\nexcept Exception as error:\n    SEEN['$tag'] = type(error).__name__"
        pieces = [self.noted(read) for read in self.reads]
        pieces += [] if kind in self.quiet else self.changes * 2
        if kind == "library":  # Libraries know nothing of the project, and import each other in one order.
            banned = [r"(import|from) (app|\$library)", *(each.not_in_libraries for each in self.ingredients)]
            pieces = [piece for piece in pieces if not re.search("|".join(banned), piece)]
        if kind in ("conftest", "fixture"):
            pieces = [piece for piece in pieces if not re.search(ONCE_FOR_EACH_SLOT[kind], piece)]
        pieces += ["$import", guarded]
        chosen = self.random.choices(pieces, k=self.random.randint(most // 3, most))
        return "".join(self.fill(piece, importable) for piece in chosen)

    def opening(self, modules: list[str]) -> str:
        """Plain imports come before all else, as in most real files, and these are what a runner preloads."""
        imports = [self.import_of(module) for module in modules]
        statements = [statement for statement, _ in imports]
        seen = ", ".join(f"**{name}" for _, name in imports)
        return "\n".join([*statements, f"SEEN = {{{seen}}}", ""])

    def few(self, modules: list[str], most: int) -> list[str]:
        return self.random.sample(modules, min(len(modules), self.random.randint(0, most)))

    def plain_module(self, kind: str, importable: list[str]) -> str:
        return with_standard_imports(self.opening(self.few(importable, 1)) + self.steps(kind, importable, 3))

    def conftest(self, fixture: str) -> str:
        importable = self.libraries + self.apps
        text = self.opening(self.shared[:1] if self.chance(0.3) else []) + self.steps(
            "conftest", importable, 2
        )
        for hook in HOOKS:
            body = self.steps("conftest", importable, 2) if self.chance(0.3) else ""
            if "config" in hook and self.all("in_configure") and self.chance(0.5):
                body += self.fill(self.random.choice(self.all("in_configure")), importable)
            text += f"\ndef {hook}:\n{indent(body, '    ')}" if body else ""
        return with_standard_imports(
            f"import pytest\n{text}\n{self.session_fixture(fixture)}"
            f"@pytest.fixture\ndef {fixture}(own_{fixture}):\n    return SEEN | own_{fixture}\n"
        )

    def session_fixture(self, name: str) -> str:
        """One that observes and changes things as it is set up. Its chances leave the rest of the project as it is."""
        usual, self.random = self.random, random.Random(f"{self.seed} {self.tags}")
        importable = self.libraries + self.apps
        body = "SEEN = {}\n" + (self.steps("fixture", importable, 3) if self.chance(0.7) else "")
        # Slots share one that has a teardown, and repeat the others.
        body += (
            "yield SEEN\n" if NOT_WHEN_SHARED.isdisjoint(self.names) and self.chance(0.8) else "return SEEN\n"
        )
        options = f"scope='session', autouse={self.chance(0.3)}"
        self.random = usual
        return f"@pytest.fixture({options})\ndef own_{name}():\n{indent(body, '    ')}\n"

    def test_module(self, path: str, neighbours: list[str], fixtures: list[str]) -> str:
        importable = self.libraries + self.apps + self.special + neighbours * 2
        # Most modules start alike and then diverge. A few start differently, or do something first.
        first = self.shared[: self.random.randint(1, 4)] if self.chance(0.8) else self.few(self.shared, 3)
        text = self.opening(list(dict.fromkeys(first + self.few(importable, 3))))
        if self.chance(0.15):
            before = self.steps("test", importable, 2)
            text = "SEEN = {}\n" + before + text.replace("SEEN = {", "SEEN |= {")
        elif self.reads and self.chance(0.6):  # The imports of a read continue the plain ones.
            read = self.fill(self.noted(self.random.choice(self.reads)), importable)
            imports = re.match(r"((import|from) .*\n)*", read)[0]
            text = text.replace("SEEN = {", imports + "SEEN = {") + read.removeprefix(imports)
        text += self.steps("test", importable, 3) if self.chance(0.4) else ""
        text += "".join(self.fill(self.noted(read), importable) for read in self.reads if self.chance(0.6))
        late_cases = ""
        for number in range(self.random.randint(0, 2)):
            body = self.steps("test", importable, 2)
            body += self.fill(self.random.choice([*self.all("in_cases"), "$import"]), importable)
            late_cases += f"\ndef test_late_{number}(monkeypatch):\n{indent(body, '    ')}"
        text += CASES.format(late_cases=late_cases, fixtures=", ".join(fixtures), marker=marker_of(path))
        return with_standard_imports("import pytest\n" + text)

    def name_of(self, path: str) -> str:
        """How a test module imports a file beside it."""
        file = PurePosixPath(path).with_suffix("")
        return ".".join(file.parts) if self.packaged or self.import_mode == "importlib" else file.name

    def place(self, path: str) -> str:
        if path.startswith("site-packages/"):
            return path
        return f"project/{self.source if path.startswith('app/') else ''}{path}"

    def writers(self) -> tuple[dict[str, Callable[[], str]], list[str]]:
        """For each random file a function that writes a new version of it, and which files are test modules."""
        writers = {}
        for place, name in enumerate(self.libraries):
            if name.split(".")[0] in LIBRARIES:
                path = "site-packages/" + name.replace(".", "/") + (".py" if "." in name else "/__init__.py")
                writers[path] = partial(self.plain_module, "library", self.libraries[:place])
        writers["app/__init__.py"] = (
            partial(self.plain_module, "app", self.libraries) if self.chance(0.4) else str
        )
        for place, name in list(enumerate(self.apps))[-3:]:
            importable = self.libraries + self.apps[:place] * 2
            writers[name.replace(".", "/") + ".py"] = partial(self.plain_module, "app", importable)
        conftests = [folder for folder in dict.fromkeys(["", *self.folders]) if self.chance(0.45)]
        if self.import_mode == "append" and not self.packaged:  # pytest would confuse two of them.
            conftests = conftests[-1:]
        for folder in conftests:
            writers[f"{folder}conftest.py"] = partial(self.conftest, f"seen_by_{marker_of(folder)}conftest")
        # Files in different folders share their names on purpose: each job must get its own `helper`.
        beside = {folder: [f"{folder}helper.py"] for folder in self.folders}
        for (helper,) in beside.values():
            writers[helper] = partial(self.plain_module, "app", self.libraries + self.apps)
        modules = []
        for _ in range(self.random.randint(3, 5)):
            folder = self.random.choice(self.folders)
            path = f"{folder}test_{len(beside[folder])}.py"
            fixtures = [
                f"seen_by_{marker_of(above)}conftest" for above in conftests if folder.startswith(above)
            ]
            writers[path] = partial(self.test_module, path, list(map(self.name_of, beside[folder])), fixtures)
            beside[folder].append(path)
            modules.append(path)
        return writers, modules

    def fixed_files(self, installed: bool) -> dict[str, str]:
        options = f"--import-mode={self.import_mode} --tb=line" + " -p lib_a" * self.chance(0.1)
        ini = ["[pytest]", f"addopts = {options}"]
        ini += ["testpaths = tests"] * (self.folders != [""] and self.chance(0.5))
        ini += ["pythonpath = src"] * bool(self.source and not installed)
        ini += self.few(self.all("ini"), 1) if self.chance(0.6) else []
        files = {"pytest.ini": "\n".join(ini) + "\n"}
        files |= {f"{folder}__init__.py": "" for folder in self.folders if self.packaged}
        for ingredient in self.ingredients:
            files |= ingredient.files
        return files

    def run(self, files: dict[str, str], variables: dict[str, str], modules: list[str], whole: float) -> Run:
        flags = ["-j", str(self.random.choice([1, 1, 2, 3]))]
        chosen = (
            [] if self.chance(whole) else self.random.sample(modules, self.random.randint(2, len(modules)))
        )
        if self.chance(0.25):
            flags += ["--shard", str(self.random.randint(1, 2)), "2"]
        placed = {self.place(path): text for path, text in files.items()}
        return Run(placed, variables, tuple(chosen), tuple(flags))

    def project(self) -> Project:
        writers, modules = self.writers()
        installed = bool(self.source) and self.chance(0.5)
        files = self.fixed_files(installed) | {path: write() for path, write in writers.items()}
        variables = {"MADE_UP": "outside"} if self.chance(0.3) else {}
        runs = [self.run(files, variables, modules, 0.6), self.run(files, variables, modules, 0.3)]
        if self.chance(0.6):
            path = self.random.choice(list(writers))
            # Python would trust the old bytecode if the file kept its size and changed within a second.
            text = writers[path]()
            text += "\n" * (len(text) == len(files[path]))
            variables = {"MADE_UP": "changed"} if self.chance(0.3) else variables
            runs.append(self.run(files | {path: text}, variables, modules, 0.3))
        return Project(
            ingredients=tuple(self.names),
            modules=tuple(modules),
            arguments=tuple(self.few(self.all("arguments"), 1) if self.chance(0.4) else []),
            search_path=("site-packages", *["project/src"] * installed),
            runs=tuple(runs),
        )
