"""Small, seeded changes of every kind to a suite's library code and data."""

import ast
import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

KINDS = ["body", "constant", "default", "decorator", "import", "override", "deletion", "data"]


@dataclass(frozen=True, order=True)
class Mutant:
    """The bytes of `path` from `start` to `end` become `text`."""

    path: str
    start: int
    end: int
    text: str
    kind: str

    @property
    def name(self) -> str:
        return f"{self.kind} {self.path} bytes {self.start}-{self.end}"

    def overlaps(self, other: "Mutant") -> bool:
        return self.path == other.path and self.start <= other.end and other.start <= self.end


def apply(root: Path, mutants: list[Mutant]) -> None:
    for mutant in sorted(mutants, reverse=True):
        data = (root / mutant.path).read_bytes()
        (root / mutant.path).write_bytes(data[: mutant.start] + mutant.text.encode() + data[mutant.end :])


def choose(root: Path, reached: dict[str, set[str]], data: list[str], count: int, seed: int) -> list[Mutant]:
    """Each kind in turn, none overlapping another. `reached` has each file's functions that some test runs."""
    modules = {path: ast.parse((root / path).read_bytes()) for path in sorted(reached)}
    methods = defaultdict(set)
    for path in modules:
        for name in reached[path]:
            methods[name.rpartition(".")[0]].add(name.rpartition(".")[2])
    pools = defaultdict(list)
    for path, module in modules.items():
        for mutant in _Source(path, (root / path).read_bytes(), reached[path], methods).mutants(module.body):
            pools[mutant.kind].append(mutant)
    for path in data:
        size = (root / path).stat().st_size
        pools["data"] += [
            Mutant(path, size * n // 5, size * n // 5 + 8, "damaged!", "data") for n in range(5)
        ]
    for kind in KINDS:
        random.Random(f"{seed} {kind}").shuffle(pools[kind])
    chosen: list[Mutant] = []
    while len(chosen) < count and any(pools.values()):
        for mutant in (pools[kind].pop() for kind in KINDS if pools[kind]):
            if not any(map(mutant.overlaps, chosen)):
                chosen.append(mutant)
    return chosen[:count]


class _Source:
    def __init__(self, path: str, text: bytes, reached: set[str], methods: dict[str, set[str]]) -> None:
        self._path, self._reached, self._methods = path, reached, methods
        self._starts = [0]
        for line in text.splitlines(keepends=True):
            self._starts.append(self._starts[-1] + len(line))

    def _replace(
        self, kind: str, first: ast.AST, text: str, last: ast.AST | None = None, back: int = 0
    ) -> Mutant:
        start = self._starts[first.lineno - 1] + first.col_offset - back
        end = self._starts[(last or first).end_lineno - 1] + (last or first).end_col_offset
        return Mutant(self._path, start, end, text, kind)

    def mutants(self, body: list[ast.stmt], owner: str = "") -> Iterator[Mutant]:
        for node in body:
            match node:
                case ast.FunctionDef() if owner + node.name in self._reached:
                    yield from self._function(node)
                case ast.ClassDef():
                    yield from self.mutants(node.body, f"{owner}{node.name}.")
                    yield from self._overrides(node)
                case ast.Assign(value=value) | ast.AnnAssign(value=value) if value:
                    for constant in [each for each in ast.walk(value) if isinstance(each, ast.Constant)][:2]:
                        yield self._replace("constant", constant, _other(constant.value))
                case ast.Import(names) | ast.ImportFrom(_, names) if (
                    getattr(node, "module", "") != "__future__"
                ):
                    yield self._replace("import", node, "pass")
                    if names[0].name != "*":
                        bound = names[0].asname or names[0].name.partition(".")[0]
                        swapped = f"{ast.unparse(node)}; from operator import neg as {bound}"
                        yield self._replace("import", node, swapped)

    def _function(self, node: ast.FunctionDef) -> Iterator[Mutant]:
        first = node.decorator_list[0] if node.decorator_list else node
        yield self._replace("deletion", first, "pass", node, back=bool(node.decorator_list))
        for decorator in node.decorator_list:
            yield self._replace("decorator", decorator, "", back=1)
        for default in [*node.args.defaults, *node.args.kw_defaults]:
            if isinstance(default, ast.Constant):
                yield self._replace("default", default, _other(default.value))
        for inner in (each for statement in node.body for each in ast.walk(statement)):
            if isinstance(inner, ast.If):
                yield self._replace("body", inner.test, f"not ({ast.unparse(inner.test)})")
            elif isinstance(inner, ast.Return) and inner.value:
                yield self._replace("body", inner, "return None")

    def _overrides(self, node: ast.ClassDef) -> Iterator[Mutant]:
        own = {each.name for each in node.body if isinstance(each, ast.FunctionDef)}
        inherited = {
            name for base in node.bases for name in self._methods[ast.unparse(base).rpartition(".")[2]]
        }
        end, indent = self._starts[node.end_lineno], " " * node.body[0].col_offset
        for name in sorted(inherited - own) if node.body[0].lineno > node.lineno else ():
            yield Mutant(
                self._path, end, end, f"{indent}def {name}(self, *args, **kwargs): return None\n", "override"
            )


def _other(value: object) -> str:
    if isinstance(value, bool):
        return repr(not value)
    if isinstance(value, int | float):
        return repr(value + 7)
    return repr(f"{value}X") if isinstance(value, str) else "7"
