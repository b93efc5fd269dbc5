"""Editing a committed project, and asking the real command what the edit selects."""

import json
import shutil

from support import Project


def check(imports, condition):
    """The text of a test module."""
    return f"{imports}\n\ndef test_it():\n    assert {condition}\n"


def recorded(root, files):
    """A committed project whose jobs all have traces."""
    project = Project(root).write(
        {"pyproject.toml": "[tool.pytest.ini_options]\npythonpath = ['.']\n", **files}
    )
    project.commit()
    run = project.run("--record", "-j", 2)
    assert run.code == 0, run.output
    return project


def copy(project, root, traces=True):
    dropped = shutil.ignore_patterns("__pycache__", *([] if traces else ["history"]))
    return Project(shutil.copytree(project.root, root, ignore=dropped))


def edit(project, changes):
    """Each change is a file's new text, a pair of old and new text in it, or None to delete it."""
    for name, change in changes.items():
        path = project.root / name
        if change is None:
            path.unlink()
        elif isinstance(change, tuple):
            assert change[0] in path.read_text()
            path.write_text(path.read_text().replace(*change))
        else:
            project.write({name: change})


def short(module):
    return module.rpartition("test_")[2].removesuffix(".py")


class Listing:
    """What a dry run says. Modules are named by what follows `test_`."""

    def __init__(self, project, *args, **settings):
        run = project.run(*(args or ["--changed-since", "main"]), "--dry-run", "--json", **settings)
        assert run.code == 0, run.output
        document = json.loads(run.stdout)
        self.reasons = {short(job["module"]): job["reason"] for job in document["jobs"]}
        self.skipped = {short(omission["name"]): omission["reason"] for omission in document["omissions"]}
        self.selected = set(self.reasons)
        self.notes = " ".join(document["notes"])
