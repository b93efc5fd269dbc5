"""Cutting long texts down to a head and a tail, so that a noisy test cannot fill a report."""

import os
import re

TEXT_LIMIT = 32_000
REASON_LIMIT = 300
_GAP = re.compile(r"\n\[\.\.\. (\d{1,18}) (characters|bytes) left out \.\.\.\]\n")


def clip(text: str, limit: int = TEXT_LIMIT) -> str:
    """Cut out the middle. The count includes what earlier cuts have left out there."""
    if len(text) <= limit:
        return text
    start, end, earlier, unit = limit // 2, len(text) - limit // 2, 0, "characters"
    for gap in _GAP.finditer(text):
        if gap.end() > start and gap.start() < end:
            start, end, unit = min(start, gap.start()), max(end, gap.end()), gap[2]
            earlier += int(gap[1]) - len(gap[0])
    return f"{text[:start]}\n[... {end - start + earlier} {unit} left out ...]\n{text[end:]}"


def clipped_file(path: str, start: int = 0, limit: int = TEXT_LIMIT) -> str:
    """The head and tail of a file from `start` on, in bounded memory."""
    try:
        with open(path, "rb") as stream:
            size = stream.seek(0, os.SEEK_END) - start
            stream.seek(start)
            if size <= limit:
                return stream.read(limit).decode("utf-8", "replace")
            head = stream.read(limit // 2)
            stream.seek(-limit // 2, os.SEEK_END)
            gap = f"\n[... {size - limit} bytes left out ...]\n".encode()
            return (head + gap + stream.read(limit // 2)).decode("utf-8", "replace")
    except FileNotFoundError:
        return ""


def first_line(text: str) -> str:
    line = text.strip()[: REASON_LIMIT + 1].partition("\n")[0]
    return line if len(line) <= REASON_LIMIT else f"{line[:REASON_LIMIT].rpartition(' ')[0]} ..."
