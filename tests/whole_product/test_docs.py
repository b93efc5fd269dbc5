"""The documented commands run, and the docs name every flag and key."""

import re
import shutil
import tomllib

import msgspec
import pytest
from support import REPOSITORY, Project

from testrunner.cli.options import run_parser
from testrunner.project import config

PAGES = [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")]
REFERENCE = REPOSITORY / "docs/reference"


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text("utf-8"))


def test_the_example_passes_on_the_fork_path(tmp_path):
    pytest.importorskip("torch")
    shutil.copytree(REPOSITORY / "examples/tinynet", tmp_path / "tinynet")
    run = Project(tmp_path / "tinynet").run()
    assert run.code == 0, run.output
    assert all(attempt.forked for attempt in run.attempts)
    assert {name.partition("@")[2] for name in run.outcomes} == {"", "gloo", "gloo-file"}


@pytest.mark.parametrize("page", ["getting-started", "statistics"])
def test_the_commands_run(project, page):
    case = "def test_shape(): pass"
    project.write({"tests/test_model.py": case, "tests/test_data.py": case}).commit()
    assert project.run().code == 0
    commands = "".join(blocks(REPOSITORY / f"docs/{page}.md", "sh")).splitlines()
    assert commands
    for command in commands:
        done = project.shell(command)
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"


def test_the_settings_shown_are_valid(project):
    shown = [text for page in PAGES for text in blocks(page, "toml")]
    assert shown and all("testrunner" in tomllib.loads(text)["tool"] for text in shown)
    for text in shown:
        config.load(project.write({"pyproject.toml": text}).root, {})


def test_the_reference_names_every_flag_and_key():
    flags = set(re.findall(r"--[a-z-]+", run_parser().format_help()))
    assert flags <= set(re.findall(r"--[a-z-]+", (REFERENCE / "command-line.md").read_text("utf-8")))
    fields = [*msgspec.structs.fields(config.Config), *msgspec.structs.fields(config.Rule)]
    named = re.findall(r"`([a-z-]+)`", (REFERENCE / "settings.md").read_text("utf-8"))
    assert {field.encode_name for field in fields} - set(named) == {"rule"}


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page}: {path}"
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
                assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], page
