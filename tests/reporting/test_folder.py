import pytest
from records import case, record, result

from testrunner.errors import ExitCode, UsageError
from testrunner.model import Omission
from testrunner.record import Attempt, RerunCommand
from testrunner.reporting import folder, logs, rerun_commands


def test_the_record_reads_back_and_junit_is_copied(tmp_path):
    written = record(result(case("t.py::a", "failed", detail="E boom")))
    folder.write_reports(written, tmp_path / "report", tmp_path / "new/copy.xml")
    assert folder.read_record(tmp_path / "report") == written
    assert (tmp_path / "new/copy.xml").read_bytes() == (tmp_path / "report/junit.xml").read_bytes()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "holds no run.json"),
        ("", "is damaged"),
        ('{"version": 1, "id": "a', "is damaged"),
        ('{"version": 1}', "is damaged"),
        ('{"x": ' + "[" * 100_000, "is damaged"),
        ('{"version": 99, "other": "shape"}', "format 99.*Upgrade"),
    ],
    ids=["missing", "empty", "cut", "incomplete", "nested", "newer"],
)
def test_an_unusable_record_is_explained(tmp_path, content, message):
    if content is not None:
        (tmp_path / "run.json").write_text(content)
    with pytest.raises(UsageError, match=message):
        folder.read_record(tmp_path)


def test_a_merge_is_one_run(tmp_path):
    omissions = (Omission("x.py", "exclude", "by -x"), Omission("b.py", "shard", "in shard 2"))
    shards = [
        record(result(case("a.py::a", seconds=3)), shard=(1, 2), omissions=omissions),
        record(result(case("b.py::b", seconds=5)), shard=(2, 2), omissions=omissions[:1], problems=("odd",)),
    ]
    merged = folder.write_merged(shards, ["a gap"], tmp_path, None)
    assert folder.read_record(tmp_path) == merged
    assert (merged.seconds, len(merged.results), merged.omissions) == (5, 2, omissions[:1])
    assert merged.problems == ("a gap", "shard 2 of 2: odd")


@pytest.mark.parametrize(("step", "code"), [("impact", ExitCode.PASSED), ("exclude", ExitCode.NO_TESTS)])
def test_empty_shards_pass_only_when_something_explains_them(tmp_path, step, code):
    shard = record(shard=(1, 1), may_be_empty=True, omissions=(Omission("a.py", step, "why"),))
    assert folder.write_merged([shard], [], tmp_path, None).exit_code == code


def test_only_a_shards_own_logs_are_copied(tmp_path):
    shard, merged, private = tmp_path / "shard", tmp_path / "merged", tmp_path / "private-0123abcd.0.log"
    good, linked = "logs/a.py-0123abcd.0.log", "logs/b.py-0123abcd.0.log"
    for path in (private, shard / good, shard / "logs/app.log", merged / "logs/app.log"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(path.parent.parent.name)
    (shard / linked).symlink_to(private)
    bad = [linked, str(private), f"logs/../../{private.name}", "logs/app.log", "logs/c-0123abcd.0.log", "\0"]
    run = record(result(case("a.py::t"), attempts=[Attempt(0, 1, logs=(name,)) for name in (good, *bad)]))
    copied, [note] = logs.copy(run, shard, merged)
    assert [each.logs for each in copied.results[0].attempts] == [(good,)] + [()] * len(bad)
    assert "6 of the attempts" in note
    assert {path.name: path.read_text() for path in merged.glob("logs/*")} == {
        "a.py-0123abcd.0.log": "shard",
        "app.log": "merged",
    }
    logs.remove(merged)
    assert [path.name for path in merged.glob("logs/*")] == ["app.log"]
    (tmp_path / "other").mkdir()
    (tmp_path / "other/logs").symlink_to(shard / "logs")
    assert logs.copy(run, tmp_path / "other", merged)[0].results[0].attempts[0].logs == ()


def test_a_merge_keeps_each_shards_own_notes_and_command(tmp_path):
    seeded = {"rerun_command": RerunCommand(arguments="-- --seed=2", folder="sub"), "notes": ("all", "mine")}
    shards = [
        record(
            result(case("-a.py::t #2", "failed")), shard=(1, 2), notes=("all",)
        ),  # as earlier releases wrote
        record(result(case("sub/b.py::t[a/../$b]", "failed")), shard=(2, 2), **seeded),
    ]
    merged = folder.write_merged(shards, [], tmp_path, None, ["rerun"])
    assert merged.notes == ("rerun", "all", "shard 2 of 2: mine")
    assert [rerun_commands.rerun_in(shards)(*pair) for pair in merged.cases()] == [
        "testrunner './-a.py::t #2'",
        "testrunner 'b.py::t[a/../$b]' -- --seed=2",
    ]


def test_a_failure_is_found_without_parsing_the_record(tmp_path):
    flaky = case("t.py::flaky", earlier=(case("t.py::flaky", "timed out"),))
    cases = case("t.py::good"), case('t.py::bad["é\\"]', "failed"), flaky
    assert not folder.may_hold_failure(tmp_path, "t.py")
    folder.write_reports(record(result(*cases)), tmp_path, None)
    for prefix in ("t.py", "t.py::bad", cases[1].id, "t.py::flaky"):
        assert folder.may_hold_failure(tmp_path, prefix)
    for prefix in ("t.py::good", "u.py", "t.py::\udcff"):
        assert not folder.may_hold_failure(tmp_path, prefix)
