"""Pairing the cases of a run with those of plain pytest. It does no I/O."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from testrunner.protocol.case_ids import function_of, module_of
from testrunner.reporting.findings import Result

Results = Mapping[str, Result]  # by case id


class Difference(NamedTuple):
    case: str
    ours: Result
    plain: Result


def between(ours: Results, plain: Results) -> list[Difference]:
    ours, plain = _as_wholes(ours, plain), _as_wholes(plain, ours)
    partners = _renamed(ours, plain)
    taken = set(partners.values())
    found = [
        Difference(case, result, plain.get(partners.get(case, case), "absent"))
        for case, result in ours.items()
    ]
    found += [
        Difference(case, "absent", result)
        for case, result in plain.items()
        if case not in ours and case not in taken
    ]
    return sorted((each for each in found if each.ours != each.plain), key=lambda each: module_of(each.case))


def _as_wholes(own: Results, other: Results) -> Results:
    """A module that fails or skips as a whole on the other side is compared as one, by its worst case."""
    found: dict[str, Result] = {}
    for case, result in own.items():
        module = module_of(case)
        if module not in other or module in own:
            found[case] = result
        elif found.get(module) != "failed" and (module not in found or result in ("failed", "passed")):
            found[module] = result
    return found


def _renamed(ours: Results, plain: Results) -> dict[str, str]:
    """Ids that hold an address or a random value differ in each process, so they are paired by their order."""
    lone: dict[str, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
    for side, (own, other) in enumerate([(ours, plain), (plain, ours)]):
        for case in own:
            if case not in other:
                lone[function_of(case)][side].append(case)
    return {
        a: b
        for left, right in lone.values()
        if len(left) == len(right)
        for a, b in zip(left, right, strict=True)
    }
