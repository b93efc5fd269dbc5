"""The order in which a server imports: first what most jobs need, then the rest, for the earliest job first. Pure."""

import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from testrunner.execution.preloads import Needs
from testrunner.worker.protocol import package_of

HEAVY = 30  # an import that brings in this many modules is worth waiting for


@dataclass(frozen=True, eq=False)
class Batch:
    steps: tuple[str, ...]
    lazy: bool = False
    users: frozenset[str] = frozenset()  # the modules that wait for it


def plan_batches(
    modules: Mapping[str, Needs], lazy_of: Callable[[str], Mapping[str, int]], everywhere: Sequence[str]
) -> list[Batch]:
    """`modules` are in the order in which they will start. The first batch is for all of them."""
    popularity = Counter(package for need in modules.values() for package in set(map(package_of, need.steps)))
    common = {package for package, count in popularity.items() if 2 * count >= len(modules)}
    common |= sys.stdlib_module_names
    never = forbidden(modules)
    lazy = {
        module: {
            name: weight
            for name, weight in {**lazy_of(module), **dict.fromkeys(need.lazy, HEAVY)}.items()
            if not never(name)
        }
        for module, need in modules.items()
    }
    light = Counter(name for names in lazy.values() for name, weight in names.items() if weight < HEAVY)
    first = [step for need in modules.values() for step in need.steps if package_of(step) in common]
    # A batch is named by its one lazy import, or by the package that its steps lie in.
    steps: dict[tuple[str, bool], dict[str, None]] = {}
    users: dict[tuple[str, bool], set[str]] = {}
    for module, need in modules.items():
        wanted = [(package_of(step), False, step) for step in need.steps if package_of(step) not in common]
        if len(modules) > 1:
            wanted += [(name, True, name) for name, weight in lazy[module].items() if weight >= HEAVY]
        for name, is_lazy, step in wanted:
            steps.setdefault((name, is_lazy), {})[step] = None
            users.setdefault((name, is_lazy), set()).add(module)
    # One module may as well import for itself what only it was seen to need, and leave the server lighter.
    foreseen = {name for need in modules.values() for name in need.lazy}
    kept = [key for key in steps if not key[1] or len(users[key]) > 1 or key[0] in foreseen]
    kept.sort(key=lambda key: len(users[key]) < 3)  # jobs that fill the wait may need the popular ones too
    return [
        Batch(tuple(dict.fromkeys([*first, *everywhere])), users=frozenset(modules)),
        Batch(tuple(name for name, count in light.items() if count > 1), lazy=True),
        *(Batch(tuple(steps[key]), key[1], frozenset(users[key])) for key in kept),
    ]


def forbidden(modules: Mapping[str, Needs]) -> Callable[[str], bool]:
    """Whether some module prepares the ground before importing this one, so that no server may learn it."""
    never = tuple({f"{name}." for need in modules.values() for name in need.never})
    return lambda name: f"{name}.".startswith(never)
