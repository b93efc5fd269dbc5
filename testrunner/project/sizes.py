"""Reading an amount of memory as people type it."""

import re

_PATTERN = r"^\s*(\d*\.?\d+)\s*([KMGTkmgt])[Ii]?[Bb]?\s*$"


def in_bytes(given: str) -> int:
    """G, GB and GiB all mean 1024M. Raises ValueError for anything else, and for nothing at all."""
    found = re.match(_PATTERN, given)
    size = float(found[1]) * 1024 ** ("KMGT".index(found[2].upper()) + 1) if found else 0
    if not 1 <= size < 2**60:
        raise ValueError(f"expected a size with its unit, such as 512M or 4G, got {given!r}")
    return int(size)
