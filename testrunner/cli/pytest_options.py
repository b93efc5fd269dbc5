"""Telling our own options from pytest's, so that those need no `--`."""

import os
import re
from collections.abc import Collection, Sequence

from testrunner.errors import UsageError
from testrunner.protocol.case_ids import module_of
from testrunner.protocol.command_line import OUR_PREFIX

_SWITCHES = re.compile(r"-[xvsql]{2,}")  # several of pytest's in one word, as in -xvs
_SETTINGS_FILES = (".ini", ".toml", ".cfg")
# The short flags that pytest has too, and that take a selector here: our long name, and pytest's.
_SHARED = {"-x": ("--exclude", "--exitfirst"), "-l": ("--last", "--showlocals")}
_EXITFIRST = ("-x", "--exitfirst")


def split(arguments: Sequence[str], our_flags: Collection[str]) -> tuple[list[str], list[list[str]]]:
    """Return our arguments, and each of pytest's options with the words that follow it.

    Only pytest can say which of those words are the option's value. The others are selectors.
    """
    ours: list[str] = []
    theirs: list[list[str]] = []
    current = ours
    for word, following in zip(arguments, [*arguments[1:], "-"], strict=False):
        if not _is_flag(word):
            current.append(word)
            continue
        is_cluster = _SWITCHES.fullmatch(word)
        for flag in [f"-{letter}" for letter in word[1:]] if is_cluster else [word]:
            current = ours
            if not _is_pytests(flag, "-" if is_cluster else following, our_flags):
                ours.append(flag)
            elif flag in _EXITFIRST:
                ours.append("--maxfail=1")
            else:
                theirs.append([flag])
                has_its_value = "=" in flag or is_cluster or (flag[1] != "-" and len(flag) > 2)
                current = ours if has_its_value else theirs[-1]
    return ours, theirs


def without_prefix(word: str) -> str:
    return f"--{word.removeprefix(OUR_PREFIX)}" if word.startswith(OUR_PREFIX) else word


def _is_flag(word: str) -> bool:
    return len(word) > 1 and word[0] == "-" and " " not in word.partition("=")[0]


def _is_pytests(flag: str, following: str, our_flags: Collection[str]) -> bool:
    if flag == "-c":
        return following.endswith(_SETTINGS_FILES)
    if flag in _SHARED:
        if os.path.exists(module_of(following)) and following != "-":
            here, there = _SHARED[flag]
            raise UsageError(
                f"{flag} {following} is ambiguous: {flag} is {here} here, and {there} in pytest. Write one of those."
            )
        return following == "-" or _is_flag(following)
    name = without_prefix(flag).partition("=")[0]
    return name not in our_flags and (flag[1] == "-" or flag[:2] not in our_flags)
