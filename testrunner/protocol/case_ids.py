"""Naming the collected cases, and choosing those that an order asks for."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import blake2b
from itertools import accumulate

from testrunner.protocol.requests import Order
from testrunner.worker import secret_watch

ORDERING_MARKS = ("order", "run", "dependency", "depends", "incremental", "xdist_group", "first", "last")


def misnamed(paths: Iterable[str]) -> str:
    """The first path, in escapes, whose name on disk is not the UTF-8 of the name that Python gives it."""
    for path in paths:
        with suppress(UnicodeError):
            if path.isascii() or os.fsencode(path) == path.encode():
                continue
        return repr(path.encode("utf-8", "surrogateescape"))[1:]
    return ""


def name_cases(node_ids: Iterable[str], seen: dict[str, int] | None = None) -> list[str]:
    """Ids that are unique and valid UTF-8."""
    seen = {} if seen is None else seen
    names = []
    for node_id in secret_watch.hide_in_ids(node_ids):
        name = node_id.encode("utf-8", "backslashreplace").decode()
        seen[name] = seen.get(name, 0) + 1
        names.append(name if seen[name] == 1 else f"{name} #{seen[name]}")
    return names


def digest(names: Iterable[str]) -> str:
    return blake2b("\n".join(names).encode(), digest_size=8).hexdigest()


def function_of(case: str) -> str:
    """The id without its parameters."""
    path, separator, name = case.partition("::")
    return path + separator + name.partition("[")[0].partition(" #")[0]


def class_of(case: str) -> str:
    """The id of its class, or else of its module: what xdist's `--dist loadscope` keeps together."""
    return function_of(case).rpartition("::")[0] or case


def class_boundaries(names: Sequence[str]) -> list[int]:
    """The places at which `names` can be cut without parting a class. The last is their number."""
    classes = list(map(class_of, names))
    ends = {name: place + 1 for place, name in enumerate(classes)}
    reach = accumulate((ends[name] for name in classes), max)
    return [place for place, end in enumerate(reach, 1) if place == end]


def lies_under(case: str, ids: set[str]) -> bool:
    """Whether `ids` hold the case, its function, one of its classes or its module."""
    if case in ids:
        return True
    base = case.rpartition(" #")[0] if case.rpartition(" #")[2].isdigit() else case
    path, _, name = base.partition("::")
    parts = [path, *name.partition("[")[0].split("::")]
    return base in ids or any("::".join(parts[: depth + 1]) in ids for depth in range(len(parts)))


@dataclass(frozen=True)
class Choice:
    module: list[str]  # the module's cases that the selectors keep
    job: dict[str, int]  # the job's share of them, with their places among all that was collected
    run: dict[str, int]  # this process's share of those


def narrows(order: Order) -> bool:
    return bool(order.select or order.deselect) or order.piece is not None or order.only is not None


def choose(names: list[str], order: Order, *, ordered: bool = False) -> Choice:
    """If the cases are `ordered`, all go to the one piece that takes the rest. Every shard sees that alike."""
    order = secret_watch.respell(order, names)
    places = {name: place for place, name in enumerate(names)}
    for ids in map(set, order.select):
        places = {name: place for name, place in places.items() if lies_under(name, ids)}
    if dropped := set(order.deselect):
        places = {name: place for name, place in places.items() if not lies_under(name, dropped)}
    module = list(places)
    if order.piece is not None:
        named, unit = set(() if ordered else order.piece), class_of if order.whole_classes else str
        places = {name: place for name, place in places.items() if (unit(name) in named) != order.rest}
    if order.only is None:
        return Choice(module, places, places)
    if order.only.keys() <= places.keys() or len(places) != order.expected:
        return Choice(module, places, {name: place for name, place in places.items() if name in order.only})
    # The ids hold something like an address, so they changed with the process. The order still tells them apart.
    in_order = list(places.values())
    return Choice(module, places, {name: in_order[index] for name, index in order.only.items()})
