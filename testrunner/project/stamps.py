"""Telling that a file has been touched, without reading it."""

import os
from collections.abc import Iterable, Mapping

GONE = 0
CLOCK_SLACK = 0.02  # seconds by which the kernel's clock for files may lag behind `time.time`


def stamp_of(status: os.stat_result) -> int:
    """No program can set the time of the last change, so `cp -p` and `touch -d` give a new stamp too."""
    return hash((status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino))


def stamp(path: str) -> int:
    try:
        return stamp_of(os.stat(path))
    except (OSError, ValueError):
        return GONE


def take(paths: Iterable[str], *, since: float) -> dict[str, int] | None:
    """The stamps that the files have had from that moment on. None if one has been touched in between."""
    stamps = {}
    for path in paths:
        try:
            status = os.stat(path)
        except (OSError, ValueError):
            stamps[path] = GONE
            continue
        if status.st_ctime >= since - CLOCK_SLACK:
            return None
        stamps[path] = stamp_of(status)
    return stamps


def hold(stamps: Mapping[str, int]) -> bool:
    return all(stamp(path) == then for path, then in stamps.items())
