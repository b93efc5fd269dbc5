"""The steps of a run that concern its one pytest session: when to stop, and what the controller says at the end."""

from collections.abc import Sequence

from msgspec.structs import replace

from testrunner.app.options import Options
from testrunner.app.workspace import Workspace
from testrunner.errors import ExitCode
from testrunner.execution.controller import Closing
from testrunner.model import Job
from testrunner.protocol.journal import Survey
from testrunner.record import RunRecord


def most_failures(workspace: Workspace, options: Options, survey: Survey) -> int | None:
    """After how many failures no further job starts. With --keep-going, pytest's -x ends only a module."""
    if options.maxfail:
        return options.maxfail
    if options.until_failure:
        return 1
    if options.continue_through_error or options.repeat:
        return None
    goes_on = options.numprocesses is not None or options.controller or workspace.config.keep_going
    return survey.maxfail or (None if goes_on else 1)


def share_port(jobs: Sequence[Job], port: int) -> tuple[Job, ...]:
    """The project's hooks listen on this port in every session, so its pytest jobs must take turns."""
    return tuple(
        replace(job, settings=replace(job.settings, group=f"port {port}"))
        if job.settings.framework == "pytest"
        else job
        for job in jobs
    )


def conclude(record: RunRecord, closing: Closing) -> RunRecord:
    """The record with the session's warnings, and with the verdict of its hooks. They cannot make a failure green."""
    problems = [closing.problem] if closing.problem and not record.signal else []
    ran = any(result.attempts for result in record.results)  # a hook cannot know that a shard may be empty
    if closing.objection and closing.objection != ExitCode.NO_TESTS and ran and not record.signal:
        problems.append(f"A pytest hook or plugin failed the session, with exit status {closing.objection}.")
    may_be_empty = record.may_be_empty or closing.objection == 0
    return replace(
        record, warnings=closing.warnings, problems=(*record.problems, *problems), may_be_empty=may_be_empty
    )
