"""Formatting that all reports share: durations, plurals, and escaping of control characters."""

import math
import re
from collections.abc import Sequence

# Controls other than tab and newline, marks that reorder text, and what XML and UTF-8 cannot hold.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_COLOR = re.compile(r"\x1b\[[0-9;]*m")


def inline(name: str) -> str:
    """A name or message on one line, with its control characters spelled out."""
    if name.isprintable():
        return name
    return _spell_out(name).replace("\n", r"\n").replace("\t", r"\t")


def printable(block: str) -> str:
    """A traceback or output without its colors, and with other control characters spelled out."""
    return _spell_out(_COLOR.sub("", block).replace("\r\n", "\n").replace("\r", "\n"))


def _spell_out(text: str) -> str:
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text)


def duration(seconds: float) -> str:
    if seconds < 9.995:
        return f"{seconds:.2f}s"
    if seconds < 59.95:
        return f"{seconds:.1f}s"
    return rough_duration(seconds)


def rough_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h{minutes % 60:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(names: Sequence[str], most: int = 3) -> str:
    """A list that is cut short, such as "a, b, c and 12 more"."""
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def size(count: int) -> str:
    """Bytes, in the units of `--memory`: 1G is 1024M."""
    return f"{count / 2**30:.1f}G" if count >= 1000 * 2**20 else f"{math.ceil(count / 2**20)}M"


def rate(count: int, runs: int) -> str:
    percent = 100 * count / runs
    return f"{count:,} of {plural(runs, 'run')} ({percent:{'.0f' if percent >= 1 else '.1g'}}%)"
