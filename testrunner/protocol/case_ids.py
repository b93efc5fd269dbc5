"""Case ids: their parts, and the digest by which two collections are compared."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from hashlib import blake2b
from itertools import accumulate

ORDERING_MARKS = ("order", "run", "dependency", "depends", "incremental", "xdist_group", "first", "last")


def misnamed(paths: Iterable[str]) -> str:
    """Return the first path whose bytes on disk are not its UTF-8 encoding, escaped for printing, or ""."""
    for path in paths:
        with suppress(UnicodeError):
            if path.isascii() or os.fsencode(path) == path.encode():
                continue
        return repr(path.encode("utf-8", "surrogateescape"))[1:]
    return ""


def digest(names: Iterable[str]) -> str:
    return blake2b("\n".join(names).encode(), digest_size=8).hexdigest()


def module_of(case: str) -> str:
    """The path before `::`, or all of an id that names no case."""
    return case.partition("::")[0]


def function_of(case: str) -> str:
    """The id without its parameters."""
    path, separator, name = case.partition("::")
    return path + separator + name.partition("[")[0].partition(" #")[0]


def class_of(case: str) -> str:
    """The id of its class, or else of its module: what xdist's `--dist loadscope` keeps together."""
    return function_of(case).rpartition("::")[0] or case


def class_boundaries(names: Sequence[str]) -> list[int]:
    """Return the indexes at which `names` can be cut without dividing a class. The last is `len(names)`."""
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
