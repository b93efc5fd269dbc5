"""Two real shards, merged, moved elsewhere and read in a browser."""

import os
import re
import shutil

import pytest
from support import Project

TOKEN = "tk_9fQ2xLr7pW4"
FILES = {
    "pyproject.toml": """
        [tool.pytest.ini_options]
        addopts = "-m 'not slow'"
        markers = ["slow"]
    """,
    "conftest.py": """
        def pytest_addoption(parser):
            parser.addoption("--flavor")
            parser.addoption("--api-token")
    """,
    "test_loud.py": """
        import os, pytest
        pytestmark = pytest.mark.slow

        @pytest.fixture
        def talks():
            yield
            print("in the teardown")

        def test_loud(talks):
            print("x" * 100_000 + "MIDDLE" + "y" * 100_000)
            assert 0

        def test_crashes():
            print("before the crash", os.environ["API_TOKEN"], flush=True)
            os.abort()
    """,
    "test_slow.py": """
        import pytest, time
        pytestmark = pytest.mark.slow

        def test_hangs():
            print("before the hang", flush=True)
            time.sleep(60)

        def test_flavor(pytestconfig):
            raise ValueError(pytestconfig.getoption("flavor"), pytestconfig.getoption("tbstyle"))
    """,
    "test_untouched.py": "def test_it(): pass",
}
FLAGS = ("--changed-since", "main", "-m", "slow", "--timeout", 1.5, "--keep-going", "--coverage")
ARGUMENTS = ("--", "--flavor=it's $(hot)", f"--api-token={TOKEN}")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("merged") / "project").write(FILES)
    project.commit()
    return project.write({name: f"{FILES[name]}\n        x = 1" for name in ("test_loud.py", "test_slow.py")})


@pytest.fixture(scope="module")
def shards(project):
    env = {"API_TOKEN": TOKEN, "PYTEST_ADDOPTS": "--tb=short"}
    started = [project.start("--shard", index, 2, *FLAGS, *ARGUMENTS, env=env) for index in (1, 2)]
    return [project.finish(*each) for each in started]


@pytest.fixture(scope="module")
def moved(project, shards):
    """The first shard also has an earlier run, which it replaces."""
    earlier = shutil.copytree(shards[0].report, project.root.parent / "earlier")
    text = (earlier / "run.json").read_text()
    (earlier / "run.json").write_text(
        re.sub(r'"id":"[^"]*","started":\d', '"id":"a","started":', text, count=1)
    )
    merged = project.run("merge", earlier, *(each.report for each in shards), "--report-dir", "../merged")
    assert merged.code == 1, merged.output
    return merged.report.rename(project.root.parent / "moved")


def open_failure(page, name):
    page.locator("#cases").get_by_role("link", name=name).click()
    return page.locator(".failure", has=page.locator("summary", has_text=name))


def test_the_logs_move_with_the_folder_and_hold_output_and_stacks(visit, moved):
    wanted = {
        "test_loud.py::test_loud": [
            "E   assert 0",
            "x" * 100_000 + "MIDDLE" + "y" * 100_000,
            "in the teardown",
        ],
        "test_crashes": ["before the crash ***", "in test_crashes"],
        "test_hangs": ["before the hang", "in test_hangs"],
    }
    page = visit(moved / "report.html")
    for name, parts in wanted.items():
        open_failure(page, name).get_by_role("link", name="open").click()
        page.wait_for_url(f"{moved.as_uri()}/logs/*")
        log = page.locator("body").text_content()
        assert [log.count(part) for part in parts] == [1] * len(parts), name
        page.go_back()
    assert not [path for path in moved.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]


def test_the_count_of_what_was_left_out_is_true(shards):
    [output] = [
        case.output for run in shards for name, case in run.cases.items() if name.endswith("test_loud")
    ]
    head, count, tail = re.split(r"\n\[\.\.\. (\d+) characters left out \.\.\.\]\n", output)
    assert head.count("x") + int(count) + tail.count("y") == 200_006


def test_the_command_fails_the_same_way_without_the_environment(visit, moved, project):
    card = open_failure(visit(moved / "report.html"), "test_flavor")
    again = project.shell(card.locator(".rerun code").inner_text(), PATH=os.defpath, API_TOKEN=TOKEN)
    assert again.stdout.endswith("] 1 failed\n"), again.stdout + again.stderr
    assert card.locator(".reason").inner_text() in again.stdout
    assert """ValueError: ("it's $(hot)", 'short')""" in again.stdout


def test_the_page_has_the_notes_and_what_selection_skipped(visit, moved, project):
    page = visit(moved / "report.html")
    header, base = page.locator("header").inner_text(), project.git("rev-parse", "main")[:10]
    assert "Shard 1 of 2 was rerun" in header and "Coverage is" in header and "This shard's" not in header
    assert f"Changed since main (merge base {base}): test_loud.py, test_slow.py." in header
    page.get_by_label("Search cases").fill("test_untouched.py::test_it")
    [omission] = page.locator("#cases td.name").all_inner_texts()
    assert re.fullmatch(r"test_untouched.py\n.+", omission)


def test_a_missing_shard_shows_and_a_merge_of_nothing_leaves_no_report(visit, project, shards, tmp_path):
    assert "This shard's coverage" in visit(shards[0].report / "report.html").locator("header").inner_text()
    outputs = ("--report-dir", tmp_path / "out", "--junit-xml", tmp_path / "out/copy.xml")
    page = visit(project.run("merge", shards[0].report, *outputs).report / "report.html")
    assert "1 of 2 shards" in page.locator(".facts").inner_text()
    assert (
        page.locator(".gap").bounding_box()["width"] > 0.45 * page.locator(".shares").bounding_box()["width"]
    )
    (tmp_path / "empty").mkdir()
    assert project.run("merge", tmp_path / "empty", *outputs).code == 1
    assert [path for path in (tmp_path / "out").rglob("*") if path.is_file()] == []
