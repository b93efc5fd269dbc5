"""What differs in meaning between two versions of a Python file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import cache, cached_property
from operator import attrgetter

from msgspec import Raw, json

from testrunner.impact.outlines.parts import Outline, Part, Role
from testrunner.project.file_tree import ABSENT, Tree

DECORATED = (Role.DEFINITION, Role.CLASS)


@dataclass(frozen=True)
class Edit:
    new: Outline
    bodies: dict[int, int]  # index in the old outline of each changed body -> its current line
    removed: frozenset[int]  # indexes in the old outline of the other parts that are gone or moved
    added: tuple[Part, ...]
    # For each of `bodies` in which only nested functions changed: their old first line -> their new one.
    nested: dict[int, dict[int, int]] = field(default_factory=dict)


def compare(old: Outline, new: Outline) -> Edit:
    before, after = _bodies(old), _bodies(new)
    bodies = {
        index: after.get(part.full_name, [part])[0].line
        for index, part in enumerate(old)
        if part.role is Role.BODY
        and [each.digest for each in before[part.full_name]]
        != [each.digest for each in after.get(part.full_name, ())]
    }
    # What runs on import is compared in order, since a later statement sees the work of earlier ones.
    olds = [index for index, part in enumerate(old) if part.role is not Role.BODY]
    news = [part for part in new if part.role is not Role.BODY]
    matcher = SequenceMatcher(
        None, [old[index].digest for index in olds], [part.digest for part in news], False
    )
    removed: list[int] = []
    added: list[Part] = []
    for verb, start, end, new_start, new_end in matcher.get_opcodes():
        if verb != "equal":
            removed += olds[start:end]
            added += news[new_start:new_end]
    same_named = (
        (index, before[old[index].full_name], after.get(old[index].full_name, [])) for index in bodies
    )
    nested = {index: lines for index, then, now in same_named if (lines := _changed_layers(then, now))}
    return Edit(new, bodies, frozenset(removed), tuple(added), nested)


def _changed_layers(then: list[Part], now: list[Part]) -> dict[int, int]:
    """Map each changed nested function's old line to its new one. Empty if the outer one changed too."""
    if len(then) != 1 or len(now) != 1 or len(then[0].layers) != len(now[0].layers):
        return {}
    pairs = zip(then[0].layers, now[0].layers, strict=True)
    changed = {old[0]: new[0] for old, new in pairs if old[1] != new[1]}
    return {} if then[0].line in changed else changed


def _bodies(parts: Outline) -> dict[str, list[Part]]:
    """The function bodies by name. One name can have several, such as a property's getter and setter."""
    named: dict[str, list[Part]] = {}
    for part in parts:
        if part.role is Role.BODY:
            named.setdefault(part.full_name, []).append(part)
    return named


def entries(old: Outline, new: Outline) -> list[Part]:
    """The added or removed definitions that a decorator or base class may register under their name."""
    before, after = (
        {p.full_name: p for p in parts if p.role in DECORATED and (p.makers or p.bases)}
        for parts in (old, new)
    )
    return [(before | after)[name] for name in sorted(before.keys() ^ after.keys())]


def makes_alike(parts: Outline, part: Part) -> bool:
    """Whether one of `parts` binds the same name as `part`, with the same origin, decorators or bases."""
    made = attrgetter("role", "names", "owner", "module", "symbol", "makers", "bases", "decorators")
    return any(made(each) == made(part) for each in parts)


def built_on(old: Outline, new: Outline, part: Part) -> list[Part]:
    """The unchanged definitions that use `part` in a decorator or base, as `@size.setter` uses `size`."""
    name, unchanged = part.name, {each.digest for each in old}
    return [
        each
        for each in new
        if each.role in DECORATED
        and each.digest in unchanged
        and name in each.uses.variables
        and (each.full_name == part.full_name or name in (*each.makers, *each.bases, *each.given))
    ]


class Versions:
    """The recorded and the current outline of each file, and the edits between them. Each is made once."""

    def __init__(self, tree: Tree, recorded: Mapping[str, Raw]) -> None:
        self.tree = tree
        self._recorded = recorded
        self._outlines: dict[str, Outline | None] = {}
        self._edits: dict[tuple[str, str], Edit] = {}
        self._part_texts = cache(
            lambda key: [bytes(each) for each in json.decode(recorded[key], type=list[Raw])]
        )
        self._mentions: dict[str, dict[str, list[int]]] = {}

    def then(self, fingerprint: str) -> Outline | None:
        if fingerprint not in self._outlines and fingerprint in self._recorded:
            self._outlines[fingerprint] = json.decode(self._recorded[fingerprint], type=Outline)
        return self._outlines.get(fingerprint)

    def now(self, path: str) -> Outline | None:
        """The file's current outline, or None if the file is gone or does not compile."""
        value = self.tree.fingerprint(path)
        if value != ABSENT and value not in self._recorded and value not in self._outlines:
            from testrunner.impact.outlines.outline import outline

            self._outlines[value] = outline(self.tree.read(path), check=True)
        return self.then(value)

    def edit(self, path: str, fingerprint: str) -> Edit | None:
        """The edit from that recorded outline to the current one, or None if either is missing."""
        old, new = self.then(fingerprint), self.now(path)
        if old is None or new is None:
            return None
        if (path, fingerprint) not in self._edits:
            self._edits[path, fingerprint] = compare(old, new)
        return self._edits[path, fingerprint]

    def mentioning(self, name: str) -> dict[str, list[int]]:
        """For each recorded outline, the indexes of its parts that have a string that ends in `name`.

        Searching the JSON spares decoding the outlines that a change has nothing to do with.
        """
        if name not in self._mentions:
            end = f'{name}"'.encode(errors="replace")
            self._mentions[name] = {
                key: [index for index, part in enumerate(self._part_texts(key)) if end in part]
                for key, text in self._texts.items()
                if end in text
            }
        return self._mentions[name]

    @cached_property
    def _texts(self) -> dict[str, bytes]:
        return {key: bytes(text) for key, text in self._recorded.items()}
