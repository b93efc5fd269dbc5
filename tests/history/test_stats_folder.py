"""The files in stats/ agree with the code. Run this file with Python to rewrite the schemas."""

import json
import re
from fnmatch import fnmatchcase
from pathlib import Path

import jsonschema
import msgspec
import pytest

from testrunner.history.pins import Pin
from testrunner.history.runs import StoredRun
from testrunner.history.summary import Summary
from testrunner.history.timing_files import conversion
from testrunner.history.timing_files.formats import TimesFile
from testrunner.model import Plan, Timing, Timings
from testrunner.record import RunRecord

STATS = Path(__file__).parents[2] / "stats"
FORMATS = {
    "test-times": TimesFile,
    "plan": Plan,
    "run": RunRecord,
    "stored-run": StoredRun,
    "summary": Summary,
    "pin": Pin,
}


def schema(kind):
    """Without docstrings, whose indentation depends on the Python version."""
    document = json.loads(json.dumps(msgspec.json.schema(kind)))
    for definition in document["$defs"].values():
        definition.pop("description", None)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **document}


def stored(name):
    return json.loads((STATS / f"schemas/{name}.json").read_text())


@pytest.mark.parametrize("name", FORMATS)
def test_the_schema_is_that_of_the_type(name):
    assert stored(name) == schema(FORMATS[name]), __doc__
    jsonschema.Draft202012Validator.check_schema(stored(name))


def test_exports_and_our_own_times_file_are_valid():
    export = conversion.export(Timings({"a.py": Timing(2.0, 1.0, {"a.py::x": 1.0})}), "abc", "linux")
    validator = jsonschema.Draft202012Validator(stored("test-times"))
    for data in [export, *(path.read_bytes() for path in STATS.glob("test-times.json"))]:
        assert not list(validator.iter_errors(json.loads(data)))


@pytest.mark.parametrize("repository", ["OWNER/REPOSITORY", "OWNER@OWNER_ID/REPOSITORY@REPOSITORY_ID"])
def test_each_role_of_the_bucket_trusts_its_runs_in_both_forms_of_githubs_subject(repository):
    ends = ["ref:refs/heads/main", "ref:refs/heads/main2", "pull_request"]
    subjects = [*(f"repo:{repository}:{end}" for end in ends), f"repo:{repository}2:{ends[0]}"]
    trusted = {}
    for role in set(re.findall(r"role/testrunner-([\w-]+)", (STATS / "bucket-policy.json").read_text())):
        [statement] = json.loads((STATS / f"{role}-trust-policy.json").read_text())["Statement"]
        conditions = {name: value for each in statement["Condition"].values() for name, value in each.items()}
        patterns = conditions["token.actions.githubusercontent.com:sub"]
        trusted[role] = [each for each in subjects if any(fnmatchcase(each, pattern) for pattern in patterns)]
    assert trusted == {"history-branch": subjects[:1], "other-branches": subjects[:3]}


if __name__ == "__main__":
    for name, kind in FORMATS.items():
        (STATS / f"schemas/{name}.json").write_text(json.dumps(schema(kind), indent=1) + "\n")
