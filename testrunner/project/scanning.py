"""What a file's text says about the modules and files it may load.

Patterns do this ten times faster than a parser. They also match in strings and comments, which only adds
edges, and which is wanted for doctests and for code that is handed to `python -c`.
"""

import re

from msgspec import Struct

ANYTHING = ""


class References(Struct, frozen=True, array_like=True):
    """What one file may load, judging by its content alone. Each field is words joined by spaces."""

    imports: str  # dotted names, perhaps relative, each of which may be a module or a name in one
    prefixes: str  # computed imports: `pkg.*` for any module whose name starts so, `*` for any at all
    strings: str  # literals without spaces, any of which may name a file
    packages: str  # the top-level names in its import statements
    browses: bool  # it lists folders or reads source, so it may read any file
    takes_any_variable: bool  # it goes through the environment, or expands variables in a text


_NAME = rb"[\w.\x80-\xff]"
_GAP = rb"(?:[ \t]|\\\r?\n)"
_IMPORT = re.compile(
    rb"import(?:%b*\(((?:#[^\n]*|[^)#])*)|(?:%b+|(?=\*))((?:\\\r?\n|[^\n;#'\"])*))" % (_GAP, _GAP)
)
_FROM = re.compile(rb"\bfrom%b*(\.*)%b*(%b*)%b*\Z" % (_GAP, _GAP, _NAME, _GAP))
_FROM_WINDOW = 200
_ITEM = re.compile(rb"(?:\A|,)(?:\s|\\|#[^\n]*)*(%b+|\*)" % _NAME)
_STRINGS = [re.compile(rb"%b([^\s'\"]{1,200})(?=%b)" % (quote, quote)) for quote in (b'"', b"'")]
_MODULE_PATH = re.compile(r"(\.*[^\W\d][\w.]*)(?::[\w.]*)?")
_LOADERS = (
    b"import_module",
    b"__import__",
    b"importorskip",
    b"run_module",
    b"resolve_name",
    b"import_string",
)
_ARGUMENT = re.compile(rb"""\(\s*(?:(f?)["']([\w.]*)(["']\s*[,)])?|(?:f["']\{)?(__name__|__package__))?""")
# Whatever loads code by its path or starts a process may run any file.
_RUNS_ANYTHING = re.compile(
    r"\b(subprocess|runpy|pexpect|sh|plumbum|asyncio\.subprocess|importlib\.(machinery|abc)|torch\.distributed\.run"
    r"|os\.(system|popen|exec\w+|spawn\w+))( |$|\.)"
)
_CALLS_ANYTHING = (
    *(b"sys.executable", b"os.system(", b"os.popen(", b"create_subprocess_", b"spec_from_file_location"),
    *(
        b"module_from_spec",
        b"walk_packages",
        b"iter_modules",
        b"entry_points(",
        b"pytester",
        b"script_runner",
    ),
    *(b"logging.config", b"dictConfig", b"fileConfig", b".discover(", b"loadTestsFromName", b"torch.hub"),
    *(b"pickle.load", b"torch.load(", b"joblib.load(", b"hydra.", b"doctest.test"),
)
_EXEC = re.compile(rb"exec\((?<![\w.]exec\()")
_LAZY = (b"\ndef __getattr__", b"lazy_loader", b"LazyModule", b"LazyLoader")
_NAMES_MODULES = (b"pytest_plugins", b"sys.modules")


_STATEMENT = re.compile(rb"\n[ \t]*(?:from +(\w+)[\w.]* +import|import +(\w[\w., ]*))|importorskip\(.(\w+)")
_ALL_VARIABLES = re.compile(rb"environ\.(?:items|keys)\(|for \w+ in [\w.(]*environ\b(?![.\[])")
_BROWSES = (
    b"glob(",
    b"listdir(",
    b"scandir(",
    b"iterdir(",
    b".walk(",
    b"getsource",
    b"ast.parse",
    b"tokenize",
)


def scan(text: bytes) -> References:
    imports = _imports(text)
    strings = {found for pattern in _STRINGS for found in pattern.findall(text)}
    words = b" ".join(sorted(strings)).decode(errors="replace").split()
    prefixes = set()
    for loader in _LOADERS:
        for name, exact in _loaded_by(loader, text):
            if exact:
                imports.add(name)
            else:
                prefixes.add(f"{name}*")
    if any(sign in text for sign in _LAZY):
        prefixes.add(".*")
    if any(sign in text for sign in _CALLS_ANYTHING) or _EXEC.search(text) or _starts_processes(imports):
        prefixes = {"*"}
    plain_words_count = any(sign in text for sign in _NAMES_MODULES)
    for word in words:
        if (plain_words_count or "." in word or ":" in word) and (path := _MODULE_PATH.fullmatch(word)):
            imports.add(path[1])  # as in mock.patch("pkg.mod.name"), or a table of lazy attributes
    return References(
        imports=" ".join(sorted(imports)),
        prefixes=" ".join(sorted(prefixes)),
        strings=" ".join(words),
        packages=" ".join(sorted(_packages(text))),
        takes_any_variable=b"expandvars" in text
        or (b"environ" in text and bool(_ALL_VARIABLES.search(text))),
        browses=any(sign in text for sign in _BROWSES),
    )


def _packages(text: bytes) -> set[str]:
    items = (item for found in _STATEMENT.findall(b"\n" + text) for item in b"".join(found).split(b","))
    return {item.split()[0].partition(b".")[0].decode() for item in items if item.strip()}


def _starts_processes(imports: set[str]) -> bool:
    return any(map(_RUNS_ANYTHING.match, imports))


def _imports(text: bytes) -> set[str]:
    names = set()
    for match in _IMPORT.finditer(text):
        start = match.start()
        items = _ITEM.findall(match[1] or match[2] or b"")
        origin = _FROM.search(text[max(0, start - _FROM_WINDOW) : start])
        if origin and (base := origin[1] + origin[2]):
            names.add(base)
            joint = b"." if origin[2] else b""
            names.update(base + joint + item for item in items)
        else:
            names.update(items)
    return set(b" ".join(names).decode(errors="replace").split())


def _loaded_by(loader: bytes, text: bytes) -> list[tuple[str, bool]]:
    """Return (name or prefix, whether it is complete) for each use of a function like `import_module`."""
    found = []
    position = text.find(loader)
    while position >= 0:
        end = position + len(loader)
        call = _ARGUMENT.match(text, end)
        line = text[text.rfind(b"\n", 0, position) + 1 : position]
        if call is None:
            if b"import " not in line or text.startswith(b" as ", end):
                found.append((ANYTHING, False))  # it is passed on or renamed
        elif call[4]:
            found.append((".", False))
        elif (name := (call[2] or b"").decode()).startswith(".") and not _is_own_package(text, call.end()):
            found.append((ANYTHING, False))
        else:
            found.append((name, bool(call[3])))
        position = text.find(loader, end)
    return found


def _is_own_package(text: bytes, position: int) -> bool:
    """Whether the rest of this call anchors a relative name at the calling module's package."""
    return re.match(rb"[^\n]*(__name__|__package__)", text[position : position + _FROM_WINDOW]) is not None
