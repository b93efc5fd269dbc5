"""Matching paths against the globs in selectors and settings."""

import re
from collections.abc import Callable
from functools import cache

from testrunner.errors import UsageError


@cache
def matcher(glob: str) -> Callable[[str], object]:
    """`*` and `?` stay within a folder, `**` crosses folders, and a folder stands for all that is in it."""
    if not glob.strip("/ "):
        return lambda path: False
    from pathspec.patterns.gitignore.basic import GitIgnoreBasicPattern

    # In git's syntax, a leading slash ties a pattern to the root, and `**` crosses folders only between slashes.
    parts = re.split(r"(?<=[^/])\*\*|\*\*(?=[^/])", re.sub(r"[\\ ]", r"\\\g<0>", glob.rstrip("/")))
    lines = [f"/{parts[0]}"]
    for part in parts[1:]:
        lines = [line + stars + part for line in lines for stars in ("*", "*/**/*")]
    try:
        regexes = [
            GitIgnoreBasicPattern.pattern_to_regex(line + end)[0] for line in lines for end in ("", "/**")
        ]
        return re.compile("|".join(filter(None, regexes)) or "(?!)").match
    except (ValueError, re.error) as error:
        raise UsageError(f"{glob!r} is not a valid glob: {error}. Correct its brackets.") from error
