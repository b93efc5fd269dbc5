"""The reusable workflow's own shell steps, run here with stand-ins for GitHub's artifacts and cache."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import yaml
from support import REPOSITORY, environment

WORKFLOW = yaml.safe_load((REPOSITORY / ".github/workflows/sharded.yml").read_text())
ACTION_PATH = REPOSITORY / ".github/actions/testrunner"
ACTION = yaml.safe_load((ACTION_PATH / "action.yml").read_text())
COVERAGE_PLUGIN = """
    import coverage

    def coverage_init(registry, options):
        registry.add_configurer(coverage.CoveragePlugin())
"""


def evaluate(expression, context):
    """GitHub's expressions, as far as our files use them. `context` is flat: {"inputs.name": value}."""
    python = re.sub(
        r"'[^']*'|\b[a-z]+(\.[\w-]+)+", lambda m: repr(context.get(m[0], "")) if m[1] else m[0], expression
    )
    python = python.replace("&&", "and").replace("||", "or")
    return eval(python, {"always": lambda: True, "fromJSON": json.loads})


def expand(table, context):
    return {
        name: re.sub(r"\$\{\{(.*?)\}\}", lambda m: str(evaluate(m[1].strip(), context)), str(value))
        for name, value in table.items()
    }


def defaults(inputs):
    return {f"inputs.{name}": entry.get("default", "") for name, entry in inputs.items()}


class Machine:
    """One job, in a fresh clone."""

    def __init__(self, project, folder, shared):
        self.folder, self.shared, self.log, self.failed = folder, shared, "", False
        self.root = project.clone(folder / "checkout").root
        self.github = {
            "runner.temp": str(folder),
            "github.event_name": "push",
            "github.secret_source": "Actions",
            "github.ref_name": "main",
            "github.event.repository.default_branch": "main",
        }

    def run(self, steps, context):
        context = {**context, **self.github}
        for step in steps:
            condition = step.get("if", "True")
            if (self.failed and "always()" not in condition) or not evaluate(condition, context):
                continue
            outputs = self.shell(step, context) if "run" in step else self.use(step, context)
            context[f"steps.{step.get('id')}.outcome"] = "success"
            context |= {f"steps.{step.get('id')}.outputs.{name}": value for name, value in outputs.items()}
        return context

    def shell(self, step, context):
        output = self.folder / "output"
        output.write_text("")
        env = environment(
            **expand(step.get("env", {}), context),
            GITHUB_ACTIONS="true",
            GITHUB_ACTION_PATH=str(ACTION_PATH),
            GITHUB_OUTPUT=str(output),
            GITHUB_STEP_SUMMARY=str(self.folder / "summary"),
            RUNNER_TEMP=str(self.folder),
            PIP_NO_INDEX="1",
            PYTHONPATH=str(REPOSITORY),
        )
        command = ["bash", "-eo", "pipefail", "-c", step["run"]]
        done = subprocess.run(command, cwd=self.root, env=env, capture_output=True, text=True)
        self.log += done.stdout + done.stderr
        self.failed |= done.returncode != 0
        return dict(line.split("=", 1) for line in output.read_text().splitlines())

    def use(self, step, context):
        given = expand(step.get("with", {}), context)
        path, cache = self.root / given.get("path", ""), self.shared / "cache"
        match step["uses"].partition("@")[0]:
            case "$/.github/actions/testrunner":
                assert given.keys() <= ACTION["inputs"].keys()
                inputs = defaults(ACTION["inputs"]) | {f"inputs.{name}": v for name, v in given.items()}
                after = self.run(ACTION["runs"]["steps"], inputs)
                return expand({name: entry["value"] for name, entry in ACTION["outputs"].items()}, after)
            case "actions/upload-artifact" if path.exists():
                shutil.rmtree(self.shared / given["name"], ignore_errors=True)
                (self.shared / given["name"]).mkdir(parents=True)
                copy(path, self.shared / given["name"])
            case "actions/download-artifact":
                found = list(self.shared.glob(given.get("name") or given["pattern"]))
                for artifact in found:
                    copy(artifact, path / artifact.name if len(found) > 1 else path)
            case "aws-actions/configure-aws-credentials":
                self.log += f"credentials for {given['role-duration-seconds']} seconds"
            case "actions/cache/save":
                copy(path, cache)
            case "actions/cache/restore" if cache.exists():
                copy(cache, path)
                return {"cache-matched-key": "earlier"}
        return {}


def copy(source: Path, folder: Path):
    shutil.copytree(source, folder, dirs_exist_ok=True) if source.is_dir() else shutil.copy(source, folder)


def test_plan_three_shards_and_merge(project, tmp_path):
    project.write({f"test_{name}.py": "def test_it():\n    pass\n" for name in "abc"})
    project.write({".coveragerc": "[run]\nplugins = installed_plugin\n", "plugin.txt": COVERAGE_PLUGIN})
    project.write({"test_d.py": "def test_it():\n    assert 1 == 2\n\ndef test_slow():\n    pass\n"}).commit()
    context = defaults(WORKFLOW[True]["workflow_call"]["inputs"])  # YAML reads the key `on` as True
    context |= {
        "inputs.shards": 3,
        "inputs.install": "cp plugin.txt installed_plugin.py",
        "inputs.args": "--coverage --continue-through-error -k 'not slow'",
    }
    context["env.SUITE"] = expand(WORKFLOW["env"], context)["SUITE"]

    def job(name, folder, **more):
        machine = Machine(project, tmp_path / folder, tmp_path / "shared")
        after = machine.run(WORKFLOW["jobs"][name]["steps"], context | more)
        outputs = expand(WORKFLOW["jobs"][name].get("outputs", {}), after)
        context.update({f"needs.{name}.outputs.{key}": value for key, value in outputs.items()})
        return machine

    assert "estimated from the source" in job("plan", "plan").log
    matrix = json.loads(context["needs.plan.outputs.matrix"])
    role = {"inputs.aws-role": "a-role", "inputs.aws-role-seconds": 7200}
    shards = [job("shard", f"shard{index}", **{"matrix.shard": index}, **role) for index in matrix["shard"]]
    assert "credentials for 7200 seconds" in shards[0].log
    assert sorted(shard.failed for shard in shards) == [False, False, True], shards[0].log

    assert WORKFLOW["jobs"]["merge"]["if"] == "always()"
    merge = job("merge", "merge", **{"needs.shard.result": "success"})
    assert merge.failed
    assert "::error file=test_d.py,line=1," in merge.log
    assert "1 failed, 3 passed" in (merge.folder / "summary").read_text()
    report = tmp_path / "shared" / f"{context['env.SUITE']}-report"
    assert (report / "junit.xml").exists()
    assert (report / "coverage/reports/htmlcov/index.html").exists(), merge.log
    bare = project.run("merge", merge.folder / "testrunner/shards")  # where the plugin is not installed
    assert (bare.code, "cannot be imported" in bare.output, "Traceback" in bare.stderr) == (1, True, False)
    assert "estimated from the history" in job("plan", "next-plan").log
