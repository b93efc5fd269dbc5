"""Editing a committed project, and asking what the edit selects."""

import json
import shutil

from msgspec.structs import replace
from support import Project

from testrunner.app.steps import stored_traces
from testrunner.app.workspace import Workspace
from testrunner.impact.decisions import Decider
from testrunner.impact.question import Question
from testrunner.impact.traces import stored_form
from testrunner.impact.traces.stored_form import Knowledge
from testrunner.model import Job
from testrunner.project.config import Config
from testrunner.project.file_tree import Tree
from testrunner.project.source_index import SourceIndex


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
    """Each change is a file's new text, a pair of old and new text in it, a function of its path, or None."""
    for name, change in changes.items():
        path = project.root / name
        if change is None:
            path.unlink()
        elif callable(change):
            change(path)
        elif isinstance(change, tuple):
            assert change[0] in path.read_text()
            path.write_text(path.read_text().replace(*change))
        else:
            project.write({name: change})


def short(module):
    return module.rpartition("test_")[2].removesuffix(".py")


def certain(reasons):
    """The modules that run for more than a check of the imports."""
    return {module for module, reason in reasons.items() if "still imports" not in reason}


def selector(project, history_key=None):
    """A function from changes to the reasons of the modules that they select. It starts no runner."""
    workspace = Workspace(project.root, Config(history_key=history_key))
    traces = stored_form.join(stored_traces.StoredTraces(workspace.local_store, workspace, print).sets)
    anywhere = tuple(replace(each, packages="") for each in traces.recordings)
    known = Knowledge(replace(traces, recordings=anywhere))
    jobs = [Job(path) for path in project.git("ls-files", "tests/test_*.py").split()]
    base = project.git("rev-parse", "HEAD")

    def reasons(changes, traced=True):
        edit(project, changes)
        sources = SourceIndex(project.root, workspace.state)
        question = Question(Tree(project.root), jobs, sources, sorted(changes), base)
        decider = Decider(question, known if traced else Knowledge())
        everything, verdicts = decider.why_everything(), decider.decisions()
        project.git("checkout", "-q", ".")
        project.git("clean", "-q", "-f", "-d")
        return {short(key): each.reason for key, each in verdicts.items() if everything or each.runs}

    return reasons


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
