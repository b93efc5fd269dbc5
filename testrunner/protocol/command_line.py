"""The shape of a command line: pytest's `@file` arguments, which stand for that file's lines, and `--`."""

import os
from collections.abc import Iterable, Sequence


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


def cut_at_dashes(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The words before `--`, and the rest, which starts with it."""
    cut = arguments.index("--") if "--" in arguments else len(arguments)
    return list(arguments[:cut]), list(arguments[cut:])
