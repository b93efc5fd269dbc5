"""Traces that an earlier release stored still select, alone and beside new ones."""

import gzip
import sys
from pathlib import Path

import pytest
from selecting import certain, check, selector

SAMPLE = Path(__file__).with_name(f"traces-1-python3.{sys.version_info.minor}.json")
pytestmark = pytest.mark.skipif(not SAMPLE.exists(), reason="no sample was recorded on this Python")

FILES = {
    "pytest.ini": "[pytest]\npythonpath = .\n",
    "lib.py": "LIMIT = 1\n\ndef outer():\n    def inner():\n        return 1\n    return inner\n\n"
    "def limit():\n    return LIMIT\n",
    "tests/test_inner.py": check("import lib", "lib.outer()()"),
    "tests/test_outer.py": check("import lib", "lib.outer()"),
    "tests/test_limit.py": check("import lib", "lib.limit()"),
}
INNER, LIMIT = {"lib.py": ("return 1", "return 2")}, {"lib.py": ("LIMIT = 1", "LIMIT = 2")}


@pytest.fixture
def stored(project):
    """What release 0.1.0 recorded for FILES."""
    project.write({**FILES, "pyproject.toml": "[tool.testrunner]\nhistory-key = 'key'\n"}).commit()
    assert project.run("--record").code == 0
    [bundle] = project.root.glob(".testrunner/history/traces/*/*")
    bundle.write_bytes(gzip.compress(SAMPLE.read_bytes()))
    return project


def test_version_1_selects_as_it_did(stored):
    select = selector(stored, history_key="key")
    assert certain(select(INNER)) == {"inner", "outer"}
    assert certain(select(LIMIT)) == {"limit"}


def test_a_new_recording_keeps_the_old_traces_of_other_jobs(stored):
    assert stored.run("--record", "tests/test_outer.py").code == 0
    select = selector(stored, history_key="key")
    assert certain(select(INNER)) == {"inner"}
    assert certain(select(LIMIT)) == {"limit"}
