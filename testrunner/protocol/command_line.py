"""The shape of a command line: pytest's `@file` arguments, which stand for that file's lines, and `--`."""

import os
from collections.abc import Container, Iterable, Sequence

OUR_PREFIX = "--testrunner-"  # in place of `--`, for a flag whose name the project uses too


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


def spelled(flag: str, taken: Container[str]) -> str:
    """How to type one of our long flags in a project whose conftests and plugins define those in `taken`."""
    return OUR_PREFIX + flag[2:] if flag in taken else flag
