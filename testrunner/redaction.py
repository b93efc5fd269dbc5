"""Blanking out secrets in a text, also where colors interrupt them or only a piece is left."""

import os
import re
from collections.abc import Iterable, Iterator

from testrunner.protocol.secret_values import spellings

MASK = "***"

# Pieces are found by searching for the secret's 4-character blocks. Any 7 characters of it contain a block.
_BLOCK = 4
_SHORTEST_PIECE = 2 * _BLOCK - 1
_LONG_PIECE = 16
_COLOR = re.compile(r"(?:\x1b|\\x1b)(?:\[[0-9;:]*[mK]|\(B)")
_RANDOM = re.compile(r"[A-Za-z]\d|\d[A-Za-z]|[a-z][A-Z]")
_SCHEME_AND_HOST = re.compile(r"[a-z+]+://(?:([^/@\s]*)@)?[^/\s]*")
# How pytest, and our own clipping, mark the place where they have left something out.
_CUT_BEFORE = ("...", "...]\n", "...]\n\n")
_CUT_AFTER = ("...", "\n[...", "\n\n[...")
_DIFF_LINE = re.compile(r"(?m)^E? *[-+] ")
_LONGEST_LINE = 1000

Span = tuple[int, int]


class Redactor:
    def __init__(self) -> None:
        self._whole: set[str] = set()
        self._divisible: set[str] = set()  # the strings whose fragments are masked too

    def add(self, secrets: Iterable[str]) -> None:
        for secret in secrets:
            self._whole |= spellings(secret)
            # Fragments of an existing path, or of a URL's scheme and host, also occur in harmless text.
            if not (os.path.isabs(secret) and os.path.exists(secret)):
                for part in filter(None, _SCHEME_AND_HOST.split(secret)):
                    lines = part.splitlines()
                    self._divisible |= {each for line in lines for each in spellings(line)}

    def __call__(self, text: str) -> str:
        """Return `text` with its secrets masked and its colors removed, or unchanged if it has no secret."""
        plain = _COLOR.sub("", text) if "\x1b" in text or r"\x1b" in text else text
        spans = [span for secret in self._whole if secret in plain for span in _occurrences(secret, plain)]
        spans += [span for secret in self._divisible for span in _pieces(secret, plain)]
        if not spans:
            return text
        kept, done = [], 0
        for start, end in sorted(spans):
            if start >= done:
                kept += [plain[done:start], MASK]
            done = max(done, end)
        return "".join([*kept, plain[done:]])


def _occurrences(secret: str, text: str) -> Iterator[Span]:
    end = 0
    while (start := text.find(secret, end)) >= 0:
        end = start + len(secret)
        yield start, end


def _pieces(secret: str, text: str) -> Iterator[Span]:
    for offset in (*range(0, len(secret) - _BLOCK, _BLOCK), len(secret) - _BLOCK):
        block, end = secret[offset : offset + _BLOCK], 0
        while (found := text.find(block, end)) >= 0:
            shift, start, end = offset - found, found, found + _BLOCK
            while start > 0 and start + shift > 0 and text[start - 1] == secret[start - 1 + shift]:
                start -= 1
            while end < len(text) and end + shift < len(secret) and text[end] == secret[end + shift]:
                end += 1
            if _is_leak(text, start, end, is_head=start + shift == 0, is_tail=end + shift == len(secret)):
                yield start, end


def _is_leak(text: str, start: int, end: int, *, is_head: bool, is_tail: bool) -> bool:
    """Whether a fragment looks cut from the secret. `testing` alone is no leak of `key-for-testing`."""
    cut_before, cut_after = text.endswith(_CUT_BEFORE, 0, start), text.startswith(_CUT_AFTER, end)
    if end - start < _SHORTEST_PIECE:
        return (is_head and cut_after) or (is_tail and cut_before)
    line = text.rfind("\n", max(0, start - _LONGEST_LINE), start) + 1
    return (
        cut_before
        or cut_after
        # If the text was clipped twice, the first "..." may be gone, and only its line break remains.
        or (is_tail and start == line)
        or (is_head and text.startswith("\n", end))
        or end - start >= _LONG_PIECE
        or bool(_RANDOM.search(text, start, end) or _DIFF_LINE.match(text, line))
    )
