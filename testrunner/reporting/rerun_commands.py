"""The shell commands that reports give for running a failure again."""

import posixpath
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence

from testrunner.model import Job, Seeds
from testrunner.protocol.case_ids import module_of
from testrunner.protocol.command_line import spelled
from testrunner.record import CaseResult, RerunCommand, RunRecord

Rerun = Callable[[Job, CaseResult], str]  # the shell command that reruns a failure
CASE_FLAGS = ("--backend", "--shuffle", "--run-seed", "--run-after", "--repeat", "--isolation")
PLUGIN_SEED = re.compile(r"--randomly-seed=(\d+)")


def rerun(command: RerunCommand, job: Job, case: CaseResult) -> str:
    """The shell command that runs one case again, with the same seeds and after the same cases."""
    tried = case.earlier[-1] if case.flaky else case
    seeds, module = tried.seeds, module_of(case.id)
    values = {
        "--run-seed": seeds and f"{seeds.hash}-{seeds.random}",
        "--run-after": tried.after or None,
    }
    # The places count through all the modules of a batch.
    others = [each for each in job.modules if each != module and tried.after]
    return command_for(command, job, [case.id, *others], values, seeds)


def command_for(
    command: RerunCommand,
    job: Job,
    selectors: Iterable[str],
    values: Mapping[str, object],
    seeds: Seeds | None,
) -> str:
    """`values` are by flag. None leaves a flag out, and True gives it no value."""
    words = [selector_from(command.folder, each) for each in selectors]
    always = {"--backend": job.settings.backend, "--shuffle": seeds and seeds.shuffle}
    for flag, value in {**always, **values}.items():
        name = spelled(flag, command.taken_flags)
        words += [] if value is None else [name] if value is True else [name, str(value)]
    arguments = command.arguments
    if seeds and seeds.plugin is not None:
        arguments = PLUGIN_SEED.sub(f"--randomly-seed={seeds.plugin}", arguments)
    return " ".join(filter(None, [command.program, shlex.join(words), arguments]))


def selector_from(folder: str, case: str) -> str:
    path, separator, rest = case.partition("::")
    path = posixpath.relpath(f"/{path}", f"/{folder}") if folder != "." else path
    prefix = "./" if path.startswith(("-", "@")) else ""  # or it would be a flag, or a file of arguments
    return prefix + path + separator + rest


def rerun_in(records: Sequence[RunRecord]) -> Rerun:
    """Gives each job the command of its own shard, since a plugin's seed differs between shards."""
    commands = {result.job.id: record.rerun_command for record in records for result in record.results}
    return lambda job, case: rerun(commands[job.id], job, case)
