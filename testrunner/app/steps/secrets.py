"""All the places from which a command can get a secret."""

import os
from copy import copy
from pathlib import Path

from msgspec.structs import replace

from testrunner.app.options import Options
from testrunner.app.workspace import Workspace
from testrunner.masking import Masker
from testrunner.model import Job, Timings
from testrunner.record import RunRecord


def masker(workspace: Workspace, options: Options, scratch: Path | None = None) -> Masker:
    """Build a masker from the environment, pytest's arguments, `.env`, the rules and what tests have set."""
    found = Masker(os.environ, options.passthrough, scratch)
    found.learn(workspace.dotenv)
    for rule in workspace.config.rule:
        for keys in (rule, *(rule.variants or {}).values()):
            found.learn({name: str(value) for name, value in (keys.env or {}).items()}, keys.args or ())
            # A command is taken both whole, for `TOKEN=value make`, and word by word, for `--token value`.
            found.learn({}, [word for command in keys.setup or () for word in (command, *command.split())])
    return found


def hide_in_selectors(workspace: Workspace, options: Options) -> Options:
    """Return the options with secrets masked in the selectors, which go into the plan and its id."""
    hide, hidden = masker(workspace, options).ids, copy(options)
    hidden.selectors, hidden.include, hidden.exclude = map(
        hide, (options.selectors, options.include, options.exclude)
    )
    return hidden


def hide_in_timings(timings: Timings, masker: Masker) -> Timings:
    """Mask secrets in the case ids, since other tools write them into their timing files."""
    return Timings(
        {
            key: replace(
                timing, cases=dict(zip(masker.ids(timing.cases), timing.cases.values(), strict=True))
            )
            for key, timing in timings.jobs.items()
        }
    )


def hide_in_jobs(record: RunRecord, masker: Masker) -> RunRecord:
    """Mask the ids in each job's selectors again, since test processes may have reported more secrets."""

    def hidden(job: Job) -> Job:
        lists = {name: ids for name in ("select", "deselect", "rerun") if (ids := getattr(job, name))}
        return replace(job, **{name: tuple(masker.ids(ids)) for name, ids in lists.items()})

    return replace(
        record, results=tuple(replace(result, job=hidden(result.job)) for result in record.results)
    )
