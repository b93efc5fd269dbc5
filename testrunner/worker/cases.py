"""Naming the collected cases, and choosing those that an order asks for."""

from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import blake2b

from testrunner.worker import secret_watch
from testrunner.worker.protocol import Order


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


def choose(names: list[str], order: Order) -> Choice:
    order = secret_watch.respell(order, names)
    places = {name: place for place, name in enumerate(names)}
    for ids in map(set, order.select):
        places = {name: place for name, place in places.items() if lies_under(name, ids)}
    if dropped := set(order.deselect):
        places = {name: place for name, place in places.items() if not lies_under(name, dropped)}
    module = list(places)
    if order.piece is not None:
        named = set(order.piece)
        places = {name: place for name, place in places.items() if (name in named) != order.rest}
    if order.only is None:
        return Choice(module, places, places)
    if order.only.keys() <= places.keys() or len(places) != order.expected:
        return Choice(module, places, {name: place for name, place in places.items() if name in order.only})
    # The ids hold something like an address, so they changed with the process. The order still tells them apart.
    in_order = list(places.values())
    return Choice(module, places, {name: in_order[index] for name, index in order.only.items()})
