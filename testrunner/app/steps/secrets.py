"""All the places from which a command can get a secret."""

import os
from copy import copy
from pathlib import Path

from msgspec.structs import replace

from testrunner.app.options import Options
from testrunner.app.workspace import Workspace
from testrunner.masking import Masker
from testrunner.model import Job, RunRecord, Timings


def masker(workspace: Workspace, options: Options, scratch: Path | None = None) -> Masker:
    """For the variables, the arguments after `--`, `.env`, the rules, and what the processes in `scratch` set."""
    found = Masker(os.environ, options.passthrough, scratch)
    found.learn(workspace.dotenv)
    for rule in workspace.config.rule:
        for keys in (rule, *(rule.variants or {}).values()):
            found.learn({name: str(value) for name, value in (keys.env or {}).items()}, keys.args or ())
            # A command is taken both whole, for `TOKEN=value make`, and word by word, for `--token value`.
            found.learn({}, [word for command in keys.setup or () for word in (command, *command.split())])
    return found


def hide_in_selectors(workspace: Workspace, options: Options) -> Options:
    """Selectors go into the plan, and into the plan's id, so they must lose their secrets first."""
    hide, hidden = masker(workspace, options).ids, copy(options)
    hidden.selectors, hidden.include, hidden.exclude = map(
        hide, (options.selectors, options.include, options.exclude)
    )
    return hidden


def hide_in_timings(timings: Timings, masker: Masker) -> Timings:
    """Other tools leave secrets in the ids of their timing files."""
    return Timings(
        {
            key: replace(
                timing, cases=dict(zip(masker.ids(timing.cases), timing.cases.values(), strict=True))
            )
            for key, timing in timings.jobs.items()
        }
    )


def hide_in_jobs(record: RunRecord, masker: Masker) -> RunRecord:
    """The ids that chose a job's cases may hold a secret of which only a test process could tell."""

    def hidden(job: Job) -> Job:
        lists = {name: ids for name in ("select", "deselect", "rerun") if (ids := getattr(job, name))}
        return replace(job, **{name: tuple(masker.ids(ids)) for name, ids in lists.items()})

    return replace(
        record, results=tuple(replace(result, job=hidden(result.job)) for result in record.results)
    )
