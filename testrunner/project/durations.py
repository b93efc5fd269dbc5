"""Reading a length of time as people type it."""

import re

_UNITS = {"h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?)([hms]|$)"
PATTERN = r"^\s*(\d+(\.\d+)?([hms]\s*|$))+$"


def seconds(given: str | float) -> float:
    """A number alone is seconds. Raises ValueError for anything but the likes of 90s, 10m and 1h30m."""
    if not re.match(PATTERN, str(given)):
        raise ValueError(f"expected a time such as 90s, 10m or 1h30m, got {given!r}")
    return sum(float(number) * _UNITS[unit or "s"] for number, unit in re.findall(_PART, str(given)))
