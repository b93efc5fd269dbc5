"""A process that runs only some cases never makes syrupy delete, or complain of, the snapshots of the others."""

import json
import re

import pytest

MODULE = """
    import os, time, pytest

    @pytest.mark.parametrize("n", range(6))
    def test_value(n, snapshot):
        time.sleep(float(os.environ.get("PAUSE", 0)))
        if n == 3 and os.path.exists("trouble"):
            trouble = open("trouble").read()
            os.remove("trouble")
            exec(trouble)
        assert snapshot == n

    def test_other(snapshot): assert snapshot == "other"
"""
NAMES = {"test_other", *(f"test_value[{n}]" for n in range(6))}
UPDATE = ("--", "--snapshot-update")


def stored(project, module="test_a"):
    text = (project.root / f"__snapshots__/{module}.ambr").read_text()
    return set(re.findall(r"# name: (.*)", text))


@pytest.fixture
def project(project):
    def entries(values):
        return "# serializer version: 1\n" + "".join(
            f"# name: {n}\n  {v!r}\n# ---\n" for n, v in values.items()
        )

    return project.write(
        {
            "pytest.ini": "[pytest]\naddopts = -p syrupy",
            "test_a.py": MODULE,
            "test_b.py": "def test_b(snapshot): assert snapshot == 1",
            "__snapshots__/test_a.ambr": entries(
                {"test_other": "other"} | {f"test_value[{n}]": n for n in range(6)}
            ),
            "__snapshots__/test_b.ambr": entries({"test_b": 1}),
        }
    )


@pytest.mark.parametrize(
    "flags", ["test_a.py::test_value[1]", "--exclude test_a.py::test_value[1]", "test_a.test_other"]
)
def test_selected_cases(project, flags):
    assert project.run(*flags.split()).code == 0
    assert project.run(*flags.split(), *UPDATE).code == 0
    assert (stored(project), stored(project, "test_b")) == (NAMES, {"test_b"})


@pytest.mark.parametrize("update", [(), ("--snapshot-update",)])
def test_a_node_id_among_pytests_arguments(project, update):
    assert project.run("--", "test_a.py::test_other", *update).code == 0
    assert stored(project) == NAMES


def test_a_resume_after_a_crash(project):
    run = project.write({"trouble": "os._exit(1)"}).run(*UPDATE)
    assert (run.by_name["test_value[3]"], run.by_name["test_other"]) == ("crashed", "passed")
    assert stored(project) == NAMES


def test_a_retry(project):
    run = project.write({"trouble": "1 / 0"}).run("--retries", 1, *UPDATE)
    assert run.code == 0 and run.cases["test_a.py::test_value[3]"].flaky
    assert stored(project) == NAMES


def test_last_failed(project):
    project.write({"trouble": "1 / 0"}).run()
    assert project.run("--lf", *UPDATE).by_name == {"test_value[3]": "passed"}
    assert stored(project) == NAMES


def test_a_split_module_writes_all_its_snapshots(project):
    (project.root / "__snapshots__/test_a.ambr").unlink()
    run = project.run("-n", 2, "test_a.py", *UPDATE, env={"PAUSE": "0.5"})
    assert run.code == 0 and run.record.results[0].was_split
    assert stored(project) == NAMES
    assert {path.name for path in (project.root / "__snapshots__").iterdir()} == {
        "test_a.ambr",
        "test_b.ambr",
    }


def test_shards(project):
    project.write({"times": json.dumps({f"test_a.py::{name}": 10 for name in sorted(NAMES)})})
    for index in (1, 2):
        run = project.run("--shard", index, 2, "--times", "times", *UPDATE)
        assert run.code == 0 and any(result.was_split for result in run.record.results)
    assert (stored(project), stored(project, "test_b")) == (NAMES, {"test_b"})


def test_a_whole_module_still_finds_and_deletes_its_unused_snapshots(project):
    module = project.root / "test_a.py"
    module.write_text(module.read_text().partition("def test_other")[0])
    run = project.run("--continue-through-error")
    assert (run.code, run.outcomes["test_a.py"], "test_b.py" in run.outcomes) == (1, "errored", False)
    assert project.run(*UPDATE).code == 0
    assert (stored(project), stored(project, "test_b")) == (NAMES - {"test_other"}, {"test_b"})


def test_other_plugins_hear_of_the_deselection_before_the_collection_ends(project):
    hooks = """
        dropped = []
        def pytest_deselected(items): dropped.extend(items)
        def pytest_collection_finish(session):
            with open("seen", "w") as seen:
                print(len(session.items), len(dropped), file=seen)
    """
    assert project.write({"conftest.py": hooks}).run("test_a.py::test_other").code == 0
    assert (project.root / "seen").read_text() == "1 6\n"


def test_inline_snapshot_rewrites_no_source_file_as_under_xdist(project):
    test = "from inline_snapshot import snapshot\ndef test_it(): assert 2 == snapshot(1)\n"
    arguments = ("test_inline.py", "-p", "inline_snapshot.pytest_plugin")
    run = project.write({"test_inline.py": test}).run(*arguments, "--inline-snapshot=fix")
    assert run.code == 2 and "cannot be combined with xdist" in run.stderr
    assert project.run(*arguments, env={"INLINE_SNAPSHOT_DEFAULT_FLAGS": "fix"}).code == 1
    assert "snapshot(1)" in (project.root / "test_inline.py").read_text()
