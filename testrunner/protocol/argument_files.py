"""pytest's `@file` arguments, which stand for the lines of that file."""

import os
from collections.abc import Iterable


def expanded(arguments: Iterable[str], reading: frozenset[str] = frozenset()) -> list[str]:
    """A word that names no file stays as it is, and so does a file that names itself."""
    words = []
    for word in arguments:
        if word.startswith("@") and os.path.isfile(word[1:]) and word not in reading:
            with open(word[1:], "rb") as stream:
                words += expanded(
                    map(os.fsdecode, filter(None, stream.read().splitlines())), reading | {word}
                )
        else:
            words.append(word)
    return words
