"""What the globs in selectors and settings match."""

import pytest

from testrunner.project.globs import matcher

PATHS = ["a.py", "b.md", "t/a.py", "t/u/a.py", "t/u/b.md", "tx/a.py", "!a", "#a", "../a.py"]


@pytest.mark.parametrize(
    ("glob", "expected"),
    [
        ("*.py", "a.py"),
        ("?.md", "b.md"),
        ("[!a].md", "b.md"),
        ("t", "t/a.py t/u/a.py t/u/b.md"),
        ("t/", "t/a.py t/u/a.py t/u/b.md"),
        ("t/*", "t/a.py t/u/a.py t/u/b.md"),
        ("t/*.py", "t/a.py"),
        ("t/**/a.py", "t/a.py t/u/a.py"),
        ("**/b.md", "b.md t/u/b.md"),
        ("**.md", "b.md t/u/b.md"),
        ("t**.py", "t/a.py t/u/a.py tx/a.py"),
        ("../*.py", "../a.py"),
        ("", ""),
        ("/", ""),
        ("a.py ", ""),
        ("!a", "!a"),
        ("#a", "#a"),
    ],
)
def test_what_a_glob_matches(glob, expected):
    assert list(filter(matcher(glob), PATHS)) == expected.split()
