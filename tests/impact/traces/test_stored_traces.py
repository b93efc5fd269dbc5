"""Traces that 6edddb0 and 218f6b3 stored still open. They lack what safety needs, so they skip nothing."""

import gzip
import json
from pathlib import Path

import msgspec
import pytest
from selecting import Listing, check, edit

from testrunner.app.steps import select_by_change
from testrunner.model import Evidence

FILES = {
    "pytest.ini": "[pytest]\npythonpath = .\n",
    "pyproject.toml": "[tool.testrunner]\nhistory-key = 'key'\n",
    "lib.py": "LIMIT = 1\n\ndef outer():\n    def inner():\n        return 1\n    return inner\n\n"
    "def limit():\n    return LIMIT\n",
    "tests/test_inner.py": check("import lib", "lib.outer()()"),
    "tests/test_outer.py": check("import lib", "lib.outer()"),
    "tests/test_limit.py": check("import lib", "lib.limit()"),
}


@pytest.fixture(params=[1, 2])
def sample(request):
    return Path(__file__).with_name(f"traces-{request.param}.json").read_bytes()


def test_the_run_says_to_record_again_and_new_traces_replace_the_old(project, sample):
    project.write(FILES).commit()
    assert project.run("--record").code == 0
    [bundle] = project.root.glob(".testrunner/history/traces/*/*")
    bundle.write_bytes(gzip.compress(sample))
    assert project.run("--record", "tests/test_outer.py").code == 0
    edit(project, {"lib.py": ("LIMIT = 1", "LIMIT = 2")})
    listing = Listing(project)
    assert "an earlier release recorded it" in listing.reasons["inner"] and "limit" in listing.reasons
    assert "outer" not in listing.selected or "still imports" in listing.reasons["outer"]
    assert "Record again" in listing.notes and "damaged" not in listing.notes


def test_the_traces_that_earlier_shards_have_pinned_open(sample):
    pinned = msgspec.msgpack.encode({"traces": json.loads(sample)["traces"], "switches": {}})
    [recording] = select_by_change.knowledge_in(Evidence("", pinned)).traces.recordings
    assert [trace.flaw for trace in recording.traces] == ["an earlier release recorded it"] * 3
