"""Each timing format, and how its names are matched to our modules."""

import bz2
import codecs
import json

import pytest
from made_up_runs import record, result

from testrunner.errors import UsageError
from testrunner.history import summary
from testrunner.history.timing_files import conversion, formats
from testrunner.history.timing_files.module_names import ModuleNames
from testrunner.model import Job, Timing, Timings
from testrunner.reporting import junit

NN, C10D = "test/test_nn.py", "test/distributed/test_c10d.py"
NAMES = ModuleNames([NN, C10D, "test/mobile/test_nn.py"])
REPORT = {
    "format_version": 2,
    "files": {
        "test_nn": {
            "total_seconds": 5,
            "suites": {"Net": {"total_seconds": 4, "cases": {"test_a": {"seconds": 4, "status": None}}}},
        },
        "distributed/test_c10d": {
            "total_seconds": 1,
            "suites": {"G": {"total_seconds": 1, "cases": {"test_b": {"seconds": 1, "status": "skipped"}}}},
        },
    },
}
TABLES = {
    "default": {"default": {"test_nn": 1}, "slow": {"test_nn": 2}},
    "unit / py (3.12)": {"default": {"test_nn": 3}, "slow": {"test_nn": 4}},
}


def sheet(content, key="linux"):
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    return formats.read(data, "the.file", NAMES, key)


def read(content, key="linux"):
    return conversion.timings_of(sheet(content, key), NAMES).jobs


def test_our_export_is_read_back():
    jobs = {
        f"{C10D}@gloo-env": Timing(3.0, 1.0, {f"{C10D}::G::test_b[x::y@z]": 2.0}, whole=True),
        NN: Timing(7.0),
        "batch:db": Timing(2.0, 1.0, {f"{NN}::test_a": 1.0}, partial=True),
    }
    exported = conversion.export(Timings(jobs), "abc", "linux")
    assert read(exported) == read(codecs.BOM_UTF8 + exported.replace(b"\n", b"\r\n")) == jobs
    assert json.loads(exported)["job_times"][NN] == 7.0


def test_names_start_at_the_root_a_test_folder_or_the_top_of_the_disk():
    old = {"commit": "abc", "CIRCLE_JOB": "job", "job_times": {"test_nn": 2, "distributed\\test_c10d": 3}}
    assert read(old) == {NN: Timing(2), C10D: Timing(3)}
    assert read({"job_times": {"/home/ci/test/test_nn": 2, f"./{C10D}": 3}}) == read(old)
    assert NAMES.match(["test_c10d", "distributed/test_c10d", "test_nn"]) == {
        "distributed/test_c10d": C10D,
        "test_nn": NN,
    }


@pytest.mark.parametrize(
    ("key", "seconds"),
    [("linux", 1), ("other/slow", 2), ("unit / py (3.12)", 3), ("unit / py (3.12)/slow", 4)],
)
def test_the_history_key_chooses_among_pytorchs_tables(key, seconds):
    assert read(TABLES, key) == {NN: Timing(seconds)}


def test_pytest_split_durations():
    durations = {f"{NN}::test_a[1]": 1.5, f"{NN}::Net::test_b": 2}
    assert read(durations) == read(list(durations.items())) == {NN: Timing(3.5, cases=durations)}


@pytest.mark.parametrize(
    "case",
    [
        'classname="test.test_nn.Net"',
        'classname="test.test_nn.Net" file="test/base.py"',
        'classname="Net" file="test/test_nn.py"',
        'classname="__main__.Net" file="test_nn.py"',
    ],
)
def test_junit_from_pytest_and_xmlrunner(case):
    xml = f'<?xml version="1.0"?><testsuite><testcase {case} name="test_a[1.5]" time="2.5"/></testsuite>'
    assert read(xml.encode()) == {NN: Timing(2.5, cases={f"{NN}::Net::test_a[1.5]": 2.5})}


def test_our_own_junit_keeps_variants_apart():
    xml = junit.render(record(*(result(Job(NN, f"v{n}"), {"Net::test_a[x]": float(n)}) for n in (1, 2))))
    assert read(xml) == {f"{NN}@v{n}": Timing(n, cases={f"{NN}::Net::test_a[x]": n}) for n in (1, 2)}


def test_pytorch_reports_give_no_time_for_a_skipped_module():
    data = bz2.compress(json.dumps(REPORT).encode())
    assert read(data) == {NN: Timing(5, cases={f"{NN}::Net::test_a": 4})}
    run = conversion.run_of(sheet(data), NAMES, "id", 1.0, "linux")
    imported = summary.extend(summary.Summary(summary.VERSION), [run]).timings.jobs
    assert imported == {NN: Timing(5, 1, {f"{NN}::Net::test_a": 4}, partial=True)}
    with pytest.raises(formats.NamesNoModules):
        read({"total_seconds": 1, "suites": {}})


def test_few_matching_names_are_pointed_out():
    foreign = sheet({"job_times": {"test_nn": 1, "x": 1, "y": 1}})
    assert "Only 1 of the 3 modules in the.file" in conversion.mismatch(foreign, NAMES, "the.file")
    assert not conversion.mismatch(sheet(TABLES), NAMES, "the.file")


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"BZh9junk",
        b"<html/>",
        b"<testsuite><testcase",
        b'<testsuite><testcase classname="a" time="nan"/></testsuite>',
        b"[" * 100_000,
        "{}".encode("utf-16"),
        [["a", 1, 2]],
        {"job_times": {"a": -1}},
        {"job_times": {"a": "1"}},
        {"version": 99},
        {"format_version": 3},
        {"job": {"config": {"a": 1}}},
    ],
    ids=lambda content: str(content)[:20],
)
def test_a_bad_file_is_named(content):
    with pytest.raises(UsageError, match=r"^the\.file "):
        read(content)
