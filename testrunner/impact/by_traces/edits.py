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
    bodies: dict[int, int]  # index in the old outline of each changed body -> its line now
    removed: frozenset[int]  # indexes in the old outline of the other parts that are gone or moved
    added: tuple[Part, ...]
    # For those of `bodies` where only nested functions changed: the first line of each, then and now.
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
    namesakes = ((index, before[old[index].name], after.get(old[index].name, [])) for index in bodies)
    nested = {index: lines for index, then, now in namesakes if (lines := _changed_layers(then, now))}
    return Edit(new, bodies, frozenset(removed), tuple(added), nested)


def _changed_layers(then: list[Part], now: list[Part]) -> dict[int, int]:
    """Nothing, unless the function itself is the same and so are the functions nested in it, bodies apart."""
    if len(then) != 1 or len(now) != 1 or len(then[0].layers) != len(now[0].layers):
        return {}
    pairs = zip(then[0].layers, now[0].layers, strict=True)
    changed = {old[0]: new[0] for old, new in pairs if old[1] != new[1]}
    return {} if then[0].line in changed else changed


def _bodies(parts: Outline) -> dict[str, list[Part]]:
    """A name may have several, such as a property's getter and setter."""
    named: dict[str, list[Part]] = {}
    for part in parts:
        if part.role is Role.BODY:
            named.setdefault(part.name, []).append(part)
    return named


def entries(old: Outline, new: Outline) -> list[Part]:
    """The decorated functions and classes that came or went, whose names may be the keys of a table."""
    before, after = ({p.name: p for p in parts if p.role in DECORATED and p.calls} for parts in (old, new))
    return [(before | after)[name] for name in sorted(before.keys() ^ after.keys())]


def makes_alike(parts: Outline, part: Part) -> bool:
    """Whether one of these binds the same name, from the same origin or with the same decorators and bases."""
    made = (part.role, part.name, part.calls, part.uses)
    return any((each.role, each.name, each.calls, each.uses) == made for each in parts)


def built_on(old: Outline, new: Outline, part: Part) -> list[Part]:
    """The unchanged parts with it in a decorator or a base, as `@size.setter` has. They may now fail."""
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
    """The outlines of files as they were recorded and as they are now, each made and searched once."""

    def __init__(self, tree: Tree, recorded: Mapping[str, Outline]) -> None:
        self.tree = tree
        self.recorded = recorded
        self._current: dict[str, Outline | None] = {}
        self._edits: dict[tuple[str, str], Edit] = {}
        self._lines: dict[str, list[str]] = {}  # the words of each part
        self._texts: dict[str, str] = {}
        self._mentions: dict[str, dict[str, list[int]]] = {}

    def now(self, path: str) -> Outline | None:
        """None for a file that is gone or does not compile."""
        value = self.tree.fingerprint(path)
        if (key := outline_key(value)) in self.recorded:
            return self.recorded[key]
        if value != ABSENT and value not in self._current:
            from testrunner.impact.outlines.outline import outline

            self._current[value] = outline(self.tree.read(path), check=True)
        return self._current.get(value)

    def edit(self, path: str, old: str) -> Edit | None:
        """From the version with the outline key `old` to the present one, where both can be understood."""
        new = self.now(path)
        if new is None or old not in self.recorded:
            return None
        if (path, old) not in self._edits:
            self._edits[path, old] = compare(self.recorded[old], new)
        return self._edits[path, old]

    def mentioning(self, name: str) -> dict[str, list[int]]:
        """For each recorded version, its parts in which some word ends in `name`."""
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
