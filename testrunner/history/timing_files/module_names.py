"""Matching the module names in other tools' timing files to our modules."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from unicodedata import normalize


class ModuleNames:
    """Looks up names that may lack `.py`, use backslashes, or start at the root, a test folder or `/`."""

    def __init__(self, modules: Iterable[str]) -> None:
        self._places: dict[str, dict[str, str]] = {}  # end of a path -> the folder before it -> module
        for module in modules:
            stem = _stem(module)
            for tail in _tails(stem):
                self._places.setdefault(tail, {})[stem.removesuffix(tail)] = module

    def knows(self, name: str) -> bool:
        return bool(self._candidates(name))

    def match(self, names: Collection[str]) -> dict[str, str]:
        """Name -> module. Where a name fits several folders, the one that fits most other names wins."""
        candidates = {name: self._candidates(name) for name in names}
        votes = Counter(folder for places in candidates.values() for folder in places)

        def rank(folder: str) -> tuple[bool, int, int, str]:
            return bool(folder), -votes[folder], len(folder), folder

        choices = sorted(
            (min(map(rank, places)), name, places) for name, places in candidates.items() if places
        )
        matched: dict[str, str] = {}
        owners: dict[str, str] = {}  # so that the name of a deleted module cannot take another's place
        for (*_, folder), name, places in choices:
            if owners.setdefault(places[folder], folder) == folder:
                matched[name] = places[folder]
        return matched

    def _candidates(self, name: str) -> dict[str, str]:
        stem = _stem(name)
        if stem.startswith("/") or stem[1:3] == ":/":
            return next((self._places[t] for t in _tails(stem) if "" in self._places.get(t, ())), {})
        return self._places.get(stem, {})


def _stem(name: str) -> str:
    return normalize("NFC", name).replace("\\", "/").removeprefix("./").removesuffix(".py")


def _tails(path: str) -> Iterator[str]:
    """Yield a path and each shorter ending: `a/b/c`, `b/c` and `c`."""
    while path:
        yield path
        path = path.partition("/")[2]
