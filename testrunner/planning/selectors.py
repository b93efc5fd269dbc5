"""Resolving what users type, from paths to `module.Class.method`, against the project's modules."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from testrunner.errors import UsageError, suggestion
from testrunner.project import globs
from testrunner.protocol.case_ids import module_of

_TEST_FOLDER = re.compile(r"tests?|testing|tests?_.*|.*_tests?")


@dataclass(frozen=True)
class Match:
    modules: tuple[str, ...]
    case: str = ""  # a node id within the one module


class Selectors:
    def __init__(
        self, modules: Sequence[str], root: str = "", here: str = "", test_folders: Sequence[str] = ()
    ) -> None:
        """`here` is the current directory relative to the root. A path is tried from there first."""
        self._modules = modules
        self._root = root
        self._here = here
        self._test_folders = set(test_folders)

    @cached_property
    def _under(self) -> dict[str, list[str]]:
        """The modules at or below each path."""
        under = defaultdict(list)
        for module in self._modules:
            parts = module.split("/")
            for depth in range(len(parts) + 1):
                under["/".join(parts[:depth]) or "."].append(module)
        return dict(under)

    def _spellings(self, module: str) -> list[str]:
        """The module's path from the root, and from each test folder above it."""
        parts = module.split("/")
        inside = [
            d
            for d in range(1, len(parts))
            if _TEST_FOLDER.fullmatch(parts[d - 1]) or "/".join(parts[:d]) in self._test_folders
        ]
        return ["/".join(parts[depth:]) for depth in (0, *inside)]

    @cached_property
    def _named(self) -> dict[str, list[str]]:
        named = defaultdict(list)
        for module in self._modules:
            stems = [spelling.removesuffix(".py") for spelling in self._spellings(module)]
            for name in {*self._spellings(module), *stems, *(stem.replace("/", ".") for stem in stems)}:
                named[name].append(module)
        return dict(named)

    def find(self, selector: str) -> Match | None:
        text, _, case = selector.partition("::")
        text = text.replace("\\", "/")
        if modules := self._by_path(text) or self._by_name(text, selector):
            if case and len(modules) == 1:
                return Match(modules, f"{modules[0]}::{case}")
            return None if case else Match(modules)
        if case:
            return None
        head, bracket, parameters = selector.partition("[")
        words = head.replace("\\", "/").split(".")
        for cut in range(len(words) - 1, 0, -1):
            if (modules := self._by_name(".".join(words[:cut]), selector)) and all(
                map(str.isidentifier, words[cut:])
            ):
                return Match(modules, "::".join([modules[0], *words[cut:]]) + bracket + parameters)
        return Match(modules) if (modules := self._by_glob(text)) else None

    def resolve(self, selector: str, flag: str = "") -> Match:
        if match := self.find(selector):
            return match
        text = module_of(selector)
        # Only spellings of the kind that was typed, so that one module is not offered three times.
        alike = [name for name in self._named if _kind(name) == _kind(text)]
        near = (
            suggestion(text, alike)
            or suggestion(text, list(self._named))
            or " --dry-run lists the modules, and --help the commands."
        )
        raise UsageError(f"{flag}{' ' if flag else ''}{selector!r} names no test module.{near}")

    def _paths(self, text: str) -> list[str]:
        if self._root and (posixpath.isabs(text) or text[1:2] == ":"):
            return [posixpath.relpath(text, self._root)]
        return [posixpath.normpath(posixpath.join(base, text)) for base in (self._here, "")] if text else []

    def _by_path(self, text: str) -> tuple[str, ...]:
        return next((tuple(self._under[path]) for path in self._paths(text) if path in self._under), ())

    def _by_name(self, name: str, selector: str) -> tuple[str, ...]:
        modules = self._named.get(name, [])
        exact = [module for module in modules if module == f"{name}.py"]
        if len(exact or modules) > 1:
            raise UsageError(f"{selector!r} is ambiguous. Give one of: {', '.join(modules)}")
        return tuple(exact or modules)

    def _by_glob(self, text: str) -> tuple[str, ...]:
        """The modules that a glob or folder matches, also from a test folder. `a_*` matches at any depth."""
        anywhere = ["**/" + text] if "/" not in text and any(c in text for c in "*?[") else []
        for glob in [*anywhere, *self._paths(text)]:
            matches = globs.matcher(glob)
            if found := tuple(
                module
                for module in self._modules
                if any(matches(name) or matches(name.removesuffix(".py")) for name in self._spellings(module))
            ):
                return found
        return ()

    def matching(self, pattern: str) -> tuple[str, ...]:
        """The modules that a rule's pattern covers. Unlike a selector, it may be ambiguous or match none."""
        return self._by_path(pattern) or tuple(self._named.get(pattern, ())) or self._by_glob(pattern)


def _kind(spelling: str) -> tuple[bool, bool, bool]:
    return spelling.endswith(".py"), "/" in spelling, "." in spelling
