"""What differs in meaning between two versions of a Python file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from testrunner.impact.traces.stored_form import Outline, Part, Role, outline_key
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
        index: after.get(part.name, [part])[0].line
        for index, part in enumerate(old)
        if part.role is Role.BODY
        and [each.digest for each in before[part.name]] != [each.digest for each in after.get(part.name, ())]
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
    same_named = ((index, before[old[index].name], after.get(old[index].name, [])) for index in bodies)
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
            named.setdefault(part.name, []).append(part)
    return named


def entries(old: Outline, new: Outline) -> list[Part]:
    """The added or removed definitions that a decorator or base class may register under their name."""
    before, after = ({p.name: p for p in parts if p.role in DECORATED and p.calls} for parts in (old, new))
    return [(before | after)[name] for name in sorted(before.keys() ^ after.keys())]


def makes_alike(parts: Outline, part: Part) -> bool:
    """Whether one of `parts` binds the same name as `part`, with the same origin, decorators or bases."""
    made = (part.role, part.name, part.calls, part.uses)
    return any((each.role, each.name, each.calls, each.uses) == made for each in parts)


def built_on(old: Outline, new: Outline, part: Part) -> list[Part]:
    """The unchanged definitions that use `part` in a decorator or base, as `@size.setter` uses `size`."""
    name, unchanged = part.name.rpartition(".")[2], {each.digest for each in old}
    return [
        each
        for each in new
        if each.role in DECORATED
        and each.digest in unchanged
        and name in each.uses.split()
        and (each.name == part.name or name in f"{each.calls} {each.given}".replace("@", "").split())
    ]


class Versions:
    """A cache of the recorded and the current outline of each file, and of the edits between them."""

    def __init__(self, tree: Tree, recorded: Mapping[str, Outline]) -> None:
        self.tree = tree
        self.recorded = recorded
        self._current: dict[str, Outline | None] = {}
        self._edits: dict[tuple[str, str], Edit] = {}
        self._lines: dict[str, list[str]] = {}  # the words of each part
        self._texts: dict[str, str] = {}
        self._mentions: dict[str, dict[str, list[int]]] = {}

    def now(self, path: str) -> Outline | None:
        """The file's current outline, or None if the file is gone or does not compile."""
        value = self.tree.fingerprint(path)
        if (key := outline_key(value)) in self.recorded:
            return self.recorded[key]
        if value != ABSENT and value not in self._current:
            from testrunner.impact.outlines.outline import outline

            self._current[value] = outline(self.tree.read(path), check=True)
        return self._current.get(value)

    def edit(self, path: str, old: str) -> Edit | None:
        """The edit from the outline with the key `old` to the current one, or None if either is missing."""
        new = self.now(path)
        if new is None or old not in self.recorded:
            return None
        if (path, old) not in self._edits:
            self._edits[path, old] = compare(self.recorded[old], new)
        return self._edits[path, old]

    def mentioning(self, name: str) -> dict[str, list[int]]:
        """Map each recorded outline's key to the indexes of its parts with a word that ends in `name`."""
        if not self._texts:
            self._lines = {value: list(map(_words, parts)) for value, parts in self.recorded.items()}
            self._texts = {value: "".join(lines) for value, lines in self._lines.items()}
        if name not in self._mentions:
            word = f"{name} "
            self._mentions[name] = {
                value: [index for index, line in enumerate(self._lines[value]) if word in line]
                for value, text in self._texts.items()
                if word in text
            }
        return self._mentions[name]


def _words(part: Part) -> str:
    return f"{part.name.replace('.', ' ')} {part.uses} {part.calls} {part.needs} "
