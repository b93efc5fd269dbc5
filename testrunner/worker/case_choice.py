"""Naming the collected cases, and applying the filters of an order to them."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from testrunner.protocol.case_filters import (
    After,
    CaseFilter,
    Deselect,
    First,
    InPiece,
    Remaining,
    Select,
    Shuffle,
)
from testrunner.protocol.case_ids import class_of, digest, function_of, lies_under, module_of
from testrunner.protocol.places import cases_at
from testrunner.worker import secret_watch


def name_cases(node_ids: Iterable[str], seen: dict[str, int] | None = None) -> list[str]:
    """Return unique, valid UTF-8 ids with secrets masked. A repeated id gets a suffix such as ` #2`."""
    seen = {} if seen is None else seen
    names = []
    for node_id in secret_watch.hide_in_ids(node_ids):
        name = node_id.encode("utf-8", "backslashreplace").decode()
        seen[name] = seen.get(name, 0) + 1
        names.append(name if seen[name] == 1 else f"{name} #{seen[name]}")
    return names


@dataclass(frozen=True)
class CaseChoice:
    module: list[str]  # the module's cases that the selectors keep
    job: dict[str, int]  # the job's share of them, with their places among all that was collected
    run: dict[str, int]  # this process's share of those
    order: list[str]  # all that was collected, in the order of running


def choose(
    names: list[str],
    filters: Sequence[CaseFilter],
    *,
    ordered: bool,
    dependent: bool = False,
    ranked: Container[str] = (),
) -> CaseChoice:
    """Apply the filters in order. If the cases are `ordered`, the piece that takes the rest gets them all.

    `First` does not limit `dependent` cases. `ranked` cases belong to the job, but another attempt runs them.
    """
    everything = module = job = run = {name: place for place, name in enumerate(names)}
    for each in filters:
        match each:
            case Shuffle(seed) if not ordered:
                everything = {names[place]: place for place in _shuffled(names, seed)}
                module = job = run = {name: place for name, place in everything.items() if name in run}
            case After(text):
                order = list(everything)
                added = set(cases_at(text, order))
                module = job = run = {
                    name: everything[name] for name in order if name in run or name in added
                }
            case Select(ids):
                wanted = secret_watch.respell(ids, names)
                module = job = run = {name: run[name] for name in run if lies_under(name, wanted)}
            case Deselect(ids):
                dropped = set(secret_watch.hide_in_ids(ids))
                module = job = run = {name: run[name] for name in run if not lies_under(name, dropped)}
            case InPiece(listed, rest, whole_classes):
                named, unit = set(() if ordered else listed), class_of if whole_classes else str
                job = run = {name: run[name] for name in run if (unit(name) in named) != rest}
            case Remaining(places, total) if places.keys() <= run.keys() or len(run) != total:
                run = {name: run[name] for name in run if name in places}
            case Remaining(places):
                # The ids hold something like an address, so they changed with the process. Their order did not.
                in_order = list(run.values())
                run = {name: in_order[place] for name, place in places.items()}
            case First(count) if not (dependent and count):
                run = {name: run[name] for name in islice((n for n in run if n not in ranked), count)}
    return CaseChoice(
        list(module), job, {name: run[name] for name in run if name not in ranked}, list(everything)
    )


def _shuffled(names: list[str], seed: int) -> list[int]:
    """Parameters count by their number, since their text may differ in the next process."""
    modules: dict[str, int] = {}
    counts, keys = Counter[str](), []
    for name in names:
        function, module = function_of(name), module_of(name)
        counts[function] += 1
        own = f"{function} {counts[function]}"
        unit = own if class_of(name) == module else class_of(name)
        keys.append(
            (modules.setdefault(module, len(modules)), digest([str(seed), unit]), digest([own, str(seed)]))
        )
    return sorted(range(len(names)), key=keys.__getitem__)
