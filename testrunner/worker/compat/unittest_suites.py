"""Narrowing a script's unittest suite, which neither unittest nor pytest offers a public way to do."""

import re
import unittest
from collections.abc import Callable, Container, Iterator
from typing import Any


def leaves(suite: Any) -> Iterator[Any]:
    for test in suite:
        yield from leaves(test) if isinstance(test, unittest.BaseTestSuite) else [test]


def prune(suite: Any, keep: Container[int]) -> None:
    """Drop the cases whose identity is not in `keep`. A suite that stores them in another way runs whole."""
    tests = getattr(suite, "_tests", [])
    tests[:] = [test for test in tests if isinstance(test, unittest.BaseTestSuite) or id(test) in keep]
    for test in tests:
        if isinstance(test, unittest.BaseTestSuite):
            prune(test, keep)


def marks_of(test: Any) -> set[str]:
    method = getattr(test, getattr(test, "_testMethodName", "") or test.id().rpartition(".")[2], None)
    return {mark.name for owner in (test, method) for mark in getattr(owner, "pytestmark", ())}


def matches(expression: str, holds: Callable[[str], bool]) -> bool:
    """Evaluate an expression of -k or -m, whose syntax the survey has checked."""
    if not expression:
        return True
    try:
        from _pytest.mark.expression import Expression

        return Expression.compile(expression).evaluate(lambda word, /, **_: holds(word))
    except (ImportError, AttributeError):
        words = re.findall(r"[()]|[^\s()]+", expression)
        return bool(
            eval(" ".join(w if w in ("(", ")", "and", "or", "not") else str(holds(w)) for w in words))
        )
